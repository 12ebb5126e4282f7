#ifdef __aarch64__
#include <arm_neon.h>
#include <math.h>
#include <string.h>

#include "kernels.h"

#define WIDTH 4
#define TILE_ROWS 6
#define PARTIAL_SUMS 32
#define TORCH_WIDTH 4

typedef float32x4_t vector;

INLINE vector splat(float value) { return vdupq_n_f32(value); }
INLINE vector multiply_add(vector a, vector b, vector sum) { return vfmaq_f32(sum, a, b); }

INLINE vector load(const void *from, int dtype) {
  if (dtype == FLOAT32) return vld1q_f32(from);
  uint16x4_t halves = vld1_u16(from);
  return dtype == FLOAT16 ? vcvt_f32_f16(vreinterpret_f16_u16(halves)) : vreinterpretq_f32_u32(vshll_n_u16(halves, 16));
}

INLINE float from_float16(uint16_t bits) { return vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(bits)))[0]; }
INLINE uint16_t to_float16(float value) { return vreinterpret_u16_f16(vcvt_f16_f32(splat(value)))[0]; }

// torch adds up a vector by neighbours here, and not by halves.
#define STORE_SUMS(to, v) vst1q_f32(to, vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3])))

INLINE float sum_tail(const float *s) { return (s[0] + s[1]) + (s[2] + s[3]); }

#include "body.h"

const instruction_set fastgen_neon = {product, elementwise};
#endif
