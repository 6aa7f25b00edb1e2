/* Conversions between the common dtypes, which cost a few nanoseconds for a row where NumPy's cost hundreds. */
#include "cpu_features.h"
#include "fastinfer.h"

/* Each source type: its name, kind, C type, and the type that it passes through. */
#define EACH_SOURCE(X, ...)                         \
    X(f32, 'f', float, float, __VA_ARGS__)          \
    X(f64, 'f', double, double, __VA_ARGS__)        \
    X(i64, 'i', int64_t, int64_t, __VA_ARGS__)      \
    X(i32, 'i', int32_t, int32_t, __VA_ARGS__)      \
    X(i16, 'i', int16_t, int16_t, __VA_ARGS__)      \
    X(i8, 'i', int8_t, int8_t, __VA_ARGS__)         \
    X(u16, 'u', uint16_t, uint16_t, __VA_ARGS__)    \
    X(u8, 'u', uint8_t, uint8_t, __VA_ARGS__)       \
    X(bool, 'b', uint8_t, _Bool, __VA_ARGS__)

#define DEFINE(name, kind, source, through, target, variant, attribute)                                   \
    attribute static void name##_to_##target##variant(const void *from, void *to, int64_t count) {        \
        const source *restrict in = from;                                                                 \
        target *restrict out = to;                                                                        \
        for (int64_t i = 0; i < count; i++) out[i] = (target)(through)in[i];                              \
    }

#define RETURN_IF_FROM(name, kind, source, through, target, variant) \
    if (from_kind == kind && from_size == sizeof(source)) return name##_to_##target##variant;

EACH_SOURCE(DEFINE, float, , )
EACH_SOURCE(DEFINE, double, , )
EACH_SOURCE(DEFINE, int32_t, , )
EACH_SOURCE(DEFINE, int64_t, , )

/* Only AVX-512 converts vectors of int64, NumPy's default integer. MSVC has no way to ask for it. */
#if defined(FI_X86) && defined(__GNUC__)
#define WITH_AVX512
EACH_SOURCE(DEFINE, float, _avx512, __attribute__((target("avx512f,avx512dq,avx512vl,avx512bw"))))

static bool has_avx512(void) {
    static fi_atomic known; /* 0 at first, and then 1 + the answer */
    if (!fi_load(&known)) {
        unsigned words[4], needed = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31; /* F, DQ, BW and VL */
        fi_cpuid(7, 0, words);
        fi_store(&known, 1 + ((words[1] & needed) == needed && (fi_saved_registers() & 0xE6) == 0xE6));
    }
    return fi_load(&known) == 2;
}
#endif

fi_converter fi_find_converter(char from_kind, int from_size, char to_kind, int to_size) {
    if (to_kind == 'f' && to_size == 4) {
#ifdef WITH_AVX512
        if (has_avx512()) {
            EACH_SOURCE(RETURN_IF_FROM, float, _avx512)
        }
#endif
        EACH_SOURCE(RETURN_IF_FROM, float, )
    } else if (to_kind == 'f' && to_size == 8) {
        EACH_SOURCE(RETURN_IF_FROM, double, )
    } else if (to_kind == 'i' && to_size == 4) {
        EACH_SOURCE(RETURN_IF_FROM, int32_t, )
    } else if (to_kind == 'i' && to_size == 8) {
        EACH_SOURCE(RETURN_IF_FROM, int64_t, )
    }
    return NULL;
}
