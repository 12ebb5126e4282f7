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
#define WIDE(name) _mm256_##name

typedef __m256 vector;
#include "x86.h"

INLINE __m256 to_eight(vector v) { return v; }

INLINE vector load(const void *from, int dtype) {
  if (dtype == FLOAT32) return _mm256_loadu_ps(from);
  __m128i halves = _mm_loadu_si128(from);
  return dtype == FLOAT16 ? _mm256_cvtph_ps(halves) : (vector)_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
}

INLINE vector load_quads(const char *from, int64_t stride) {
  return _mm256_insertf128_ps(_mm256_castps128_ps256(quad_at(from)), quad_at(from + stride), 1);
}

#include "body.h"

const instruction_set fastgen_avx2 = {product, attention, elementwise};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
