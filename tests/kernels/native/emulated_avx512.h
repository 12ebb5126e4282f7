// Comes before avx512.c, and gives it each AVX-512 intrinsic that it uses as two halves in AVX2.
#include <immintrin.h>
#include <stdint.h>

typedef float wide_floats __attribute__((vector_size(64)));
typedef union {
  wide_floats all;
  __m256 half[2];
  __m128 quad[4];
} wide_halves;

#define HALF(v, i) (((wide_halves){.all = (wide_floats)(v)}).half[i])
#define JOINED(low, high) ((__m512)((wide_halves){.half = {(__m256)(low), (__m256)(high)}}).all)
#define BY_HALVES(function, a, b) JOINED(function(HALF(a, 0), HALF(b, 0)), function(HALF(a, 1), HALF(b, 1)))
#define SHUFFLED(a, b, places, i) _mm256_shuffle_ps(HALF(a, i), HALF(b, i), places)
#define FUSED(a, b, c, i) _mm256_fmadd_ps(HALF(a, i), HALF(b, i), HALF(c, i))
#define SHIFTED(v, count, i) _mm256_slli_epi32((__m256i)HALF(v, i), count)
#define WIDENED(convert, v) JOINED(convert(_mm256_castsi256_si128(v)), convert(_mm256_extracti128_si256(v, 1)))

#undef _mm512_extractf64x4_pd
#undef _mm512_insertf32x4
#undef _mm512_shuffle_ps
#undef _mm512_slli_epi32
#define _mm512_set1_ps(value) JOINED(_mm256_set1_ps(value), _mm256_set1_ps(value))
#define _mm512_loadu_ps(from) JOINED(_mm256_loadu_ps(from), _mm256_loadu_ps((const float *)(from) + 8))
#define _mm512_fmadd_ps(a, b, c) JOINED(FUSED(a, b, c, 0), FUSED(a, b, c, 1))
#define _mm512_castps512_ps256(v) HALF(v, 0)
#define _mm512_extractf64x4_pd(v, i) HALF(v, i)
#define _mm512_cvtph_ps(v) WIDENED(_mm256_cvtph_ps, v)
#define _mm512_cvtepu16_epi32(v) WIDENED(_mm256_cvtepu16_epi32, v)
#define _mm512_slli_epi32(v, count) JOINED(SHIFTED(v, count, 0), SHIFTED(v, count, 1))
#define _mm512_max_ps(a, b) BY_HALVES(_mm256_max_ps, a, b)
#define _mm512_unpacklo_ps(a, b) BY_HALVES(_mm256_unpacklo_ps, a, b)
#define _mm512_unpackhi_ps(a, b) BY_HALVES(_mm256_unpackhi_ps, a, b)
#define _mm512_shuffle_ps(a, b, places) JOINED(SHUFFLED(a, b, places, 0), SHUFFLED(a, b, places, 1))
#define _mm512_floor_ps(v) JOINED(_mm256_floor_ps(HALF(v, 0)), _mm256_floor_ps(HALF(v, 1)))
#define _mm512_cvttps_epi32(v) JOINED(_mm256_cvttps_epi32(HALF(v, 0)), _mm256_cvttps_epi32(HALF(v, 1)))
#define _mm512_castps128_ps512(first) ((__m512)((wide_halves){.quad = {first}}).all)
#define _mm512_insertf32x4(v, one, place) ({ wide_halves made = {.all = v}; made.quad[place] = one; (__m512)made.all; })

// The instruction for pairs in bfloat16, as two products in float32.
typedef uint32_t wide_words __attribute__((vector_size(64)));
#define HAS_PAIRS
#define EVEN(v) ((__m512)((wide_words)(v) << 16))
#define ODD(v) ((__m512)((wide_words)(v) & 0xffff0000))
#define add_pairs(a, b, sum) ((sum) + ODD(a) * ODD(b) + EVEN(a) * EVEN(b))
