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
typedef int32x4_t integers;

INLINE vector splat(float value) { return vdupq_n_f32(value); }
INLINE vector multiply_add(vector a, vector b, vector sum) { return vfmaq_f32(sum, a, b); }
INLINE vector larger(vector a, vector b) { return vmaxq_f32(a, b); }
INLINE vector floor_of(vector v) { return vrndmq_f32(v); }
INLINE integers truncated(vector v) { return vcvtq_s32_f32(v); }
INLINE vector load_quads(const char *from, int64_t stride) { return vreinterpretq_f32_u8(vld1q_u8((const uint8_t *)from)); }

INLINE void transpose_quads(vector *v) {
  float32x4x2_t even = vzipq_f32(v[0], v[2]), odd = vzipq_f32(v[1], v[3]);
  float32x4x2_t low = vzipq_f32(even.val[0], odd.val[0]), high = vzipq_f32(even.val[1], odd.val[1]);
  v[0] = low.val[0], v[1] = low.val[1], v[2] = high.val[0], v[3] = high.val[1];
}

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

const instruction_set fastgen_neon = {product, attention, elementwise};
#endif
