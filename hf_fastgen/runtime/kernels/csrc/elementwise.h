// Small ops, each rounded as torch rounds it: widened to float32, one operation, and back.

#define PIECE 512
#define EACH(expression)                                     \
  for (int64_t i = 0; i < count; i++) a[i] = (expression);   \
  break

static void apply(int64_t code, float *restrict a, const float *restrict b, int64_t count) {
  switch (code) {
    case ADD: EACH(a[i] + b[i]);
    case SUB: EACH(a[i] - b[i]);
    case MUL: EACH(a[i] * b[i]);
    case DIV: EACH(a[i] / b[i]);
    case NEG: EACH(-a[i]);
    case RELU: EACH(a[i] < 0 ? 0 : a[i]);
    case SQUARE: EACH(a[i] * a[i]);
    case CUBE: EACH(a[i] * a[i] * a[i]);
    case RSQRT: EACH(1 / sqrtf(a[i]));
  }
}

#define SUMMED (4 * TORCH_WIDTH)
#define LEVELS 4

// torch sums four vectors side by side. After each 16 steps it carries the sums up a level, like an odometer.
static float sum_of(const float *x, int64_t count) {
  float levels[LEVELS][SUMMED] = {0}, *sums = levels[0], total = 0;
  int64_t steps = count / SUMMED, k = steps * SUMMED;
  for (int64_t step = 1; step <= steps; step++) {
    for (int i = 0; i < SUMMED; i++) sums[i] += x[(step - 1) * SUMMED + i];
    for (int64_t level = 1, period = 16; level < LEVELS && step % period == 0; level++, period *= 16)
      for (int i = 0; i < SUMMED; i++) levels[level][i] += levels[level - 1][i], levels[level - 1][i] = 0;
  }
  for (int level = 1; level < LEVELS; level++)
    for (int i = 0; i < SUMMED; i++) sums[i] += levels[level][i];
  for (; k + TORCH_WIDTH <= count; k += TORCH_WIDTH)
    for (int i = 0; i < TORCH_WIDTH; i++) sums[i] += x[k + i];
  for (int i = TORCH_WIDTH; i < SUMMED; i++) sums[i % TORCH_WIDTH] += sums[i];
  for (; k < count; k++) total += x[k];
  for (int i = 0; i < TORCH_WIDTH; i++) total += sums[i];
  return total;
}

// Along the last dimension.
static void line(const instruction *op, char *out, const char *a, const char *b) {
  int64_t count = op->size[DIMS - 1];
  int64_t out_stride = op->out.stride[DIMS - 1], a_stride = op->a.stride[DIMS - 1], b_stride = op->b.stride[DIMS - 1];
  if (op->code == MEAN) {
    *(float *)out = sum_of((const float *)a, count) / count;
  } else if (op->code == LOOKUP) {  // `b` has torch's own result for each of the 65,536 values
    for (int64_t i = 0; i < count; i++)
      *(uint16_t *)(out + i * out_stride) = ((const uint16_t *)b)[*(const uint16_t *)(a + i * a_stride)];
  } else {
    float left[PIECE], right[PIECE];
    for (int64_t done = 0; done < count; done += PIECE) {
      int64_t part = MIN(PIECE, count - done);
      read_many(left, a + done * a_stride, a_stride, part, op->a.dtype);
      if (op->b.address) read_many(right, b + done * b_stride, b_stride, part, op->b.dtype);
      apply(op->code, left, right, part);
      write_many(out + done * out_stride, left, out_stride, part, op->out.dtype);
    }
  }
}

static void elementwise(const instruction *op, int64_t lanes) {
  for (int64_t lane = 0; lane < lanes; lane++)
    for (int64_t i = 0; i < op->size[0]; i++)
      for (int64_t j = 0; j < op->size[1]; j++)
        for (int64_t k = 0; k < op->size[2]; k++)
          line(op, line_of(&op->out, lane, i, j, k), line_of(&op->a, lane, i, j, k), line_of(&op->b, lane, i, j, k));
}
