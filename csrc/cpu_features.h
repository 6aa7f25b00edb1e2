/* The two instructions by which an x86-64 CPU describes itself. Elsewhere, both give zeros. */
#ifndef FASTINFER_CPU_FEATURES_H
#define FASTINFER_CPU_FEATURES_H

#if defined(__x86_64__)
#include <cpuid.h>
#endif

/* EAX, EBX, ECX and EDX. They are zeros for a leaf that the CPU does not have. */
static inline void fi_cpuid(unsigned leaf, unsigned subleaf, unsigned words[4]) {
    words[0] = words[1] = words[2] = words[3] = 0;
#if defined(__x86_64__)
    __get_cpuid_count(leaf, subleaf, &words[0], &words[1], &words[2], &words[3]);
#endif
}

/* The lower half of XCR0: a bit for each kind of register that the system saves when it switches threads. */
static inline unsigned fi_saved_registers(void) {
    unsigned low = 0;
#if defined(__x86_64__)
    unsigned words[4], high;
    fi_cpuid(1, 0, words);
    if (words[2] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
#endif
    return low;
}

#endif
