/* Denormal numbers can slow arithmetic a hundredfold, so they count as zero during a call, as they do in
   TensorFlow. The caller's setting is put back afterwards. */
#ifndef FASTINFER_DENORMALS_H
#define FASTINFER_DENORMALS_H

#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#define FI_FLUSH_BITS 0x8040 /* flush results, and treat operands as zero */
static inline uint64_t fi_float_mode(void) { return _mm_getcsr(); }
static inline void fi_set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#elif defined(__aarch64__)
#define FI_FLUSH_BITS (1 << 24)
static inline uint64_t fi_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void fi_set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "fastinfer runs on x86-64 and AArch64"
#endif

/* Returns the mode to restore. */
static inline uint64_t fi_flush_denormals(void) {
    uint64_t mode = fi_float_mode();
    fi_set_float_mode(mode | FI_FLUSH_BITS);
    return mode;
}

#endif
