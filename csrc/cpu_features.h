/* The two instructions by which an x86-64 CPU describes itself. Elsewhere, both give zeros. */
#ifndef FASTINFER_CPU_FEATURES_H
#define FASTINFER_CPU_FEATURES_H

#include "platform.h"

/* EAX, EBX, ECX and EDX, for a leaf that the CPU has. */
static inline void fi_cpuid_unchecked(unsigned leaf, unsigned subleaf, unsigned words[4]) {
#if defined(_MSC_VER)
    __cpuidex((int *)words, (int)leaf, (int)subleaf);
#elif defined(FI_X86)
    __asm__("cpuid" : "=a"(words[0]), "=b"(words[1]), "=c"(words[2]), "=d"(words[3]) : "a"(leaf), "c"(subleaf));
#else
    (void)leaf, (void)subleaf;
    words[0] = words[1] = words[2] = words[3] = 0;
#endif
}

/* The same, with zeros for a leaf that the CPU does not have. */
static inline void fi_cpuid(unsigned leaf, unsigned subleaf, unsigned words[4]) {
    fi_cpuid_unchecked(leaf & 0x80000000, 0, words);
    if (leaf <= words[0]) fi_cpuid_unchecked(leaf, subleaf, words);
    else words[0] = words[1] = words[2] = words[3] = 0;
}

/* The lower half of XCR0: a bit for each kind of register that the system saves when it switches threads. */
static inline unsigned fi_saved_registers(void) {
    unsigned words[4];
    fi_cpuid(1, 0, words);
    if (!(words[2] >> 27 & 1)) return 0; /* OSXSAVE */
#if defined(_MSC_VER)
    words[0] = (unsigned)_xgetbv(0);
#elif defined(FI_X86)
    __asm__ volatile("xgetbv" : "=a"(words[0]), "=d"(words[3]) : "c"(0));
#endif
    return words[0];
}

#endif
