#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "kernels.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define WIDTH 8
#define TILE_ROWS 3
#include "x86.h"

typedef __m256 vector;

INLINE vector splat(float value) { return _mm256_set1_ps(value); }
INLINE vector multiply_add(vector a, vector b, vector sum) { return _mm256_fmadd_ps(a, b, sum); }
INLINE __m256 to_eight(vector v) { return v; }

INLINE vector load(const void *from, int dtype) {
  if (dtype == FLOAT32) return _mm256_loadu_ps(from);
  __m128i halves = _mm_loadu_si128(from);
  return dtype == FLOAT16 ? _mm256_cvtph_ps(halves) : (vector)_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
}

#include "body.h"

const instruction_set fastgen_avx2 = {product, elementwise};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
