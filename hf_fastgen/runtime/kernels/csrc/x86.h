// What AVX2 and AVX-512 have in common. torch sums in AVX2's order on both.
#define PARTIAL_SUMS 64
#define TORCH_WIDTH 8

INLINE float from_float16(uint16_t bits) { return _cvtsh_ss(bits); }
INLINE uint16_t to_float16(float value) { return _cvtss_sh(value, 0); }

// Adds up each of four vectors by halves.
INLINE __m128 sum_four(__m256 a, __m256 b, __m256 c, __m256 d) {
  __m256 ac = _mm256_permute2f128_ps(a, c, 0x20) + _mm256_permute2f128_ps(a, c, 0x31);
  __m256 bd = _mm256_permute2f128_ps(b, d, 0x20) + _mm256_permute2f128_ps(b, d, 0x31);
  __m256 pairs = _mm256_shuffle_ps(ac, bd, 0x44) + _mm256_shuffle_ps(ac, bd, 0xee);
  __m128 low = _mm256_castps256_ps128(pairs), high = _mm256_extractf128_ps(pairs, 1);
  return _mm_shuffle_ps(low, high, 0x88) + _mm_shuffle_ps(low, high, 0xdd);
}

#define STORE_SUMS(to, v) _mm_storeu_ps(to, sum_four(to_eight(v[0]), to_eight(v[1]), to_eight(v[2]), to_eight(v[3])))

INLINE float sum_tail(const float *s) { return ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7])); }
