// What AVX2 and AVX-512 have in common. torch sums in AVX2's order on both.
#define PARTIAL_SUMS 64
#define TORCH_WIDTH 8

typedef int32_t integers __attribute__((vector_size(sizeof(vector))));

INLINE vector splat(float value) { return WIDE(set1_ps)(value); }
INLINE vector multiply_add(vector a, vector b, vector sum) { return WIDE(fmadd_ps)(a, b, sum); }
INLINE vector larger(vector a, vector b) { return WIDE(max_ps)(a, b); }
INLINE vector floor_of(vector v) { return WIDE(floor_ps)(v); }
INLINE integers truncated(vector v) { return (integers)WIDE(cvttps_epi32)(v); }

// A quad is four neighbouring words.
INLINE __m128 quad_at(const char *from) { return _mm_loadu_ps((const float *)from); }

// Transposes the four vectors' first quads, their second quads, and so on.
INLINE void transpose_quads(vector *v) {
  vector low = WIDE(unpacklo_ps)(v[0], v[1]), next_low = WIDE(unpacklo_ps)(v[2], v[3]);
  vector high = WIDE(unpackhi_ps)(v[0], v[1]), next_high = WIDE(unpackhi_ps)(v[2], v[3]);
  v[0] = WIDE(shuffle_ps)(low, next_low, 0x44), v[1] = WIDE(shuffle_ps)(low, next_low, 0xee);
  v[2] = WIDE(shuffle_ps)(high, next_high, 0x44), v[3] = WIDE(shuffle_ps)(high, next_high, 0xee);
}

INLINE float from_float16(uint16_t bits) { return _cvtsh_ss(bits); }
INLINE uint16_t to_float16(float value) { return _cvtss_sh(value, 0); }

// The sum of the halves of `a`, beside that of `b`.
INLINE __m256 halves_of(__m256 a, __m256 b) {
  return _mm256_permute2f128_ps(a, b, 0x20) + _mm256_permute2f128_ps(a, b, 0x31);
}

// Adds up each of four vectors by halves.
INLINE __m128 sum_four(__m256 a, __m256 b, __m256 c, __m256 d) {
  __m256 ac = halves_of(a, c), bd = halves_of(b, d);
  __m256 pairs = _mm256_shuffle_ps(ac, bd, 0x44) + _mm256_shuffle_ps(ac, bd, 0xee);
  __m128 low = _mm256_castps256_ps128(pairs), high = _mm256_extractf128_ps(pairs, 1);
  return _mm_shuffle_ps(low, high, 0x88) + _mm_shuffle_ps(low, high, 0xdd);
}

#define STORE_SUMS(to, v) _mm_storeu_ps(to, sum_four(to_eight(v[0]), to_eight(v[1]), to_eight(v[2]), to_eight(v[3])))

INLINE float sum_tail(const float *s) { return ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7])); }
