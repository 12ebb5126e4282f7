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
#define WIDE(name) _mm512_##name

typedef __m512 vector;
#include "x86.h"

INLINE __m256 to_eight(vector v) { return _mm512_castps512_ps256(v) + (__m256)_mm512_extractf64x4_pd((__m512d)v, 1); }

INLINE vector load(const void *from, int dtype) {
  if (dtype == FLOAT32) return _mm512_loadu_ps(from);
  __m256i halves = _mm256_loadu_si256(from);
  return dtype == FLOAT16 ? _mm512_cvtph_ps(halves) : (vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16);
}

INLINE vector load_quads(const char *from, int64_t stride) {
  vector v = _mm512_insertf32x4(_mm512_castps128_ps512(quad_at(from)), quad_at(from + stride), 1);
  return _mm512_insertf32x4(_mm512_insertf32x4(v, quad_at(from + 2 * stride), 2), quad_at(from + 3 * stride), 3);
}

// Each word holds two values in bfloat16. Python asks for this only on a CPU that has the instruction.
#ifndef HAS_PAIRS
#define HAS_PAIRS
INLINE vector add_pairs(vector a, vector b, vector sum) {
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#endif

#include "body.h"

const instruction_set fastgen_avx512 = {product, attention, elementwise};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
