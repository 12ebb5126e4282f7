#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "kernels.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx2,fma,f16c")
#endif

#define WIDTH 16
#define TILE_ROWS 6
#include "x86.h"

typedef __m512 vector;

INLINE vector splat(float value) { return _mm512_set1_ps(value); }
INLINE vector multiply_add(vector a, vector b, vector sum) { return _mm512_fmadd_ps(a, b, sum); }
INLINE __m256 to_eight(vector v) { return _mm512_castps512_ps256(v) + (__m256)_mm512_extractf64x4_pd((__m512d)v, 1); }

INLINE vector load(const void *from, int dtype) {
  if (dtype == FLOAT32) return _mm512_loadu_ps(from);
  __m256i halves = _mm256_loadu_si256(from);
  return dtype == FLOAT16 ? _mm512_cvtph_ps(halves) : (vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16);
}

#include "body.h"

const instruction_set fastgen_avx512 = {product, elementwise};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
