// Comes before avx512.c, and gives it each AVX-512 intrinsic that it uses as two halves in AVX2.
#include <immintrin.h>

typedef float wide_floats __attribute__((vector_size(64)));
typedef union {
  wide_floats all;
  __m256 half[2];
} wide_halves;

#define HALF(v, i) (((wide_halves){.all = (wide_floats)(v)}).half[i])
#define JOINED(low, high) ((__m512)((wide_halves){.half = {(__m256)(low), (__m256)(high)}}).all)
#define FUSED(a, b, c, i) _mm256_fmadd_ps(HALF(a, i), HALF(b, i), HALF(c, i))
#define SHIFTED(v, count, i) _mm256_slli_epi32((__m256i)HALF(v, i), count)
#define WIDENED(convert, v) JOINED(convert(_mm256_castsi256_si128(v)), convert(_mm256_extracti128_si256(v, 1)))

#undef _mm512_extractf64x4_pd
#undef _mm512_slli_epi32
#define _mm512_set1_ps(value) JOINED(_mm256_set1_ps(value), _mm256_set1_ps(value))
#define _mm512_loadu_ps(from) JOINED(_mm256_loadu_ps(from), _mm256_loadu_ps((const float *)(from) + 8))
#define _mm512_fmadd_ps(a, b, c) JOINED(FUSED(a, b, c, 0), FUSED(a, b, c, 1))
#define _mm512_castps512_ps256(v) HALF(v, 0)
#define _mm512_extractf64x4_pd(v, i) HALF(v, i)
#define _mm512_cvtph_ps(v) WIDENED(_mm256_cvtph_ps, v)
#define _mm512_cvtepu16_epi32(v) WIDENED(_mm256_cvtepu16_epi32, v)
#define _mm512_slli_epi32(v, count) JOINED(SHIFTED(v, count, 0), SHIFTED(v, count, 1))
