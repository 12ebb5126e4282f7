// The softmax of one query, block by block, under the largest score so far.

#define BLOCK 512  // keys, as in torch
#define LOG2_E 1.44269502f

INLINE vector zero_below(float least, vector x, vector result) { return (vector)(~(x < least) & (integers)result); }

// For x <= 0, to within two units in the last place.
INLINE vector precise_exp(vector x) {
  vector doublings = floor_of(multiply_add(x, splat(LOG2_E), splat(0.5f)));
  vector rest = multiply_add(doublings, splat(-0.693359375f), x);  // ln 2 in two parts, of which the first is short
  rest = multiply_add(doublings, splat(2.12194440e-4f), rest);
  vector series = splat(1.0f / 5040);
  const float inverse_factorials[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  UNROLLED for (int i = 0; i < 7; i++) series = multiply_add(series, rest, splat(inverse_factorials[i]));
  return zero_below(-80, x, series * (vector)truncated((doublings + 127) * 0x1p23f));
}

// What torch takes in half precision on x86: a cubic in the fraction of x / ln 2, written into a float's bits.
INLINE vector quick_exp(vector x) {
  const float cubic[] = {-0.079204240219773236f, -0.22433836478672356f, 0.30354260500649682f, 1.0703434948458272e-4f};
  vector power = x * LOG2_E, fraction = power - floor_of(power), excess = splat(cubic[0]);
  UNROLLED for (int i = 1; i < 4; i++) excess = multiply_add(fraction, excess, splat(cubic[i]));
  vector bits = multiply_add(power - excess, splat(0x1p23f), splat(127 * 0x1p23f));
  return zero_below(-87.3365479f, x, (vector)truncated(bits));
}

INLINE float sum_by_halves(vector v) {
  UNROLLED for (int half = WIDTH / 2; half; half /= 2)
    UNROLLED for (int i = 0; i < half; i++) v[i] += v[i + half];
  return v[0];
}

// Scales the first `seen` scores and adds the mask, if there is one. Those after them, up to `end`, are hidden.
static void mask_scores(float *scores, int64_t seen, int64_t end, float scale, const char *mask, int dtype) {
  float added[BLOCK];
  if (!mask) {
    for (int64_t k = 0; k < seen; k += WIDTH) store(scores + k, load(scores + k, FLOAT32) * scale);
  } else {
    if (dtype != BOOLEAN) read_many(added, mask, size_of(dtype), seen, dtype);
    else for (int64_t k = 0; k < seen; k++) added[k] = mask[k] ? 0 : -INFINITY;
    for (int64_t k = 0; k < seen; k++) scores[k] = fmaf(scores[k], scale, added[k]);
  }
  for (int64_t k = seen; k < end; k++) scores[k] = -INFINITY;
}

// NaN if any of them is.
static float largest(const float *scores, int64_t end, float top) {
  vector tops = splat(top);
  integers has_nan = {0};
  for (int64_t k = 0; k < end; k += WIDTH) {
    vector some = load(scores + k, FLOAT32);
    tops = larger(tops, some), has_nan |= some != some;
  }
  int32_t any_nan = top != top;
  for (int i = 0; i < WIDTH; i++) top = tops[i] > top ? tops[i] : top, any_nan |= has_nan[i];
  return any_nan ? NAN : top;
}

// These two turn scores into weights, and return their sum.
static float weigh_precisely(float *scores, int64_t end, float top) {
  vector sum = {0};
  for (int64_t k = 0; k < end; k += WIDTH) {
    vector weights = precise_exp(load(scores + k, FLOAT32) - top);
    sum += weights, store(scores + k, weights);
  }
  return sum_by_halves(sum);
}

// The block has `count` keys. torch takes those that fill no vector one by one, and rounds the weights after the sum.
static float weigh_as_torch(float *scores, int64_t end, float top, int64_t count, int dtype) {
  vector sum = {0}, other = {0};  // which take the vectors in turn
  int64_t k = 0;
  for (; k < MIN(end, count / WIDTH * WIDTH); k += WIDTH) {
    vector weights = quick_exp(load(scores + k, FLOAT32) - top), added = sum + weights;
    sum = other, other = added, store(scores + k, weights);
  }
  float total = sum_by_halves(sum + other);
  for (; k < MIN(end, count); k++) total += scores[k] = expf(scores[k] - top);
  uint16_t halves[BLOCK];
  write_many((char *)halves, scores, sizeof *halves, k, dtype);
  read_many(scores, (const char *)halves, sizeof *halves, k, dtype);
  return total;
}
