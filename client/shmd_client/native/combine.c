#include "combine.h"

#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>

#define NAME(x) avx512_##x
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
#define WIDTH 64
#define WIDEN(x) _mm512_cvtph_ps((__m256i)(x))
#define NARROW(x) (NAME(half)) _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)
#include "combine_kernels.h"

#define NAME(x) avx2_##x
#define TARGET __attribute__((target("avx2,f16c")))
#define WIDTH 32
#define WIDEN(x) _mm256_cvtph_ps((__m128i)(x))
#define NARROW(x) (NAME(half)) _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)
#include "combine_kernels.h"
#endif

#if defined(__aarch64__)
#include <arm_neon.h>

#define BASELINE "neon"
#define WIDEN(x) vcvt_f32_f16((float16x4_t)(x))
#define NARROW(x) (NAME(half)) vcvt_f16_f32(x)
#else
typedef uint16_t halves __attribute__((vector_size(8)));
typedef uint32_t words __attribute__((vector_size(16)));
typedef float floats __attribute__((vector_size(16)));

static inline words choose(words mask, words a, words b)
{
    return (mask & a) | (~mask & b);
}

static inline floats widen_f16(halves x)
{
    words bits = __builtin_convertvector(x, words), size = bits & 0x7fff;
    words subnormal = (words)(__builtin_convertvector(size, floats) * 0x1p-24f);
    words normal = (size << 13) + (112u << 23), special = size << 13 | 0x7f800000;
    words finite = choose((words)(size < 0x400), subnormal, normal);
    return (floats)((bits & 0x8000) << 16 | choose((words)(size < 0x7c00), finite, special));
}

static inline halves narrow_f16(floats x)
{
    words bits = (words)x, size = bits & 0x7fffffff;
    /* Floats just above a half are 2^-24 apart, as subnormal halves are, so this add rounds. */
    words subnormal = (words)((floats)size + 0.5f) - (126u << 23);
    words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    words special = ((words)(size > 0x7f800000) & 0x200) | 0x7c00;
    words finite = choose((words)(size < 113u << 23), subnormal, normal);
    words half = (bits >> 16 & 0x8000) | choose((words)(size < 143u << 23), finite, special);
    return __builtin_convertvector(half, halves);
}

#define BASELINE "portable"
#define WIDEN widen_f16
#define NARROW narrow_f16
#endif

#define NAME(x) baseline_##x
#define TARGET
#define WIDTH 16
#include "combine_kernels.h"

const struct shmd_kernels *shmd_instruction_sets(void)
{
    static const struct shmd_kernels sets[] = {
#if defined(__x86_64__)
        {"avx512", avx512_kernels},
        {"avx2", avx2_kernels},
#endif
        {BASELINE, baseline_kernels},
        {NULL, NULL},
    };
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("avx2")) /* every processor that has it has F16C */
        return sets + 2;
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
        !__builtin_cpu_supports("avx512vl"))
        return sets + 1;
#endif
    return sets;
}
