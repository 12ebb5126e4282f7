// The products, bit for bit.
#ifdef __aarch64__
enum { SUMS = 32, VECTOR = 4 };
#else
enum { SUMS = 64, VECTOR = 8 };
#endif

static float added_up(float *sums, int count) {
  for (; count > 1; count /= 2)
    for (int i = 0; i < count / 2; i++)
      sums[i] = count <= 4 && VECTOR == 4 ? sums[2 * i] + sums[2 * i + 1] : sums[i] + sums[i + count / 2];
  return sums[0];
}

static float linear_dot(const float *x, const float *w, int64_t count) {
  float sums[SUMS] = {0}, tail[VECTOR] = {0};
  int64_t k = 0;
  for (; k < count - count % SUMS; k++) sums[k % SUMS] = fmaf(x[k], w[k], sums[k % SUMS]);
  for (; k < count - count % (2 * VECTOR); k++) tail[k % VECTOR] = fmaf(x[k], w[k], tail[k % VECTOR]);
  float sum = added_up(sums, SUMS);
  if (count % SUMS) sum += added_up(tail, VECTOR);
  for (; k < count; k++) sum = fmaf(x[k], w[k], sum);
  return sum;
}

static float transposed_dot(const float *x, const float *w, int64_t count) {
  float sums[4] = {0};
  for (int64_t k = 0; k < count; k++) {
    float *sum = sums + (k < count - count % 4 ? k % 4 : 0);
    *sum = fmaf(x[k], w[k], *sum);
  }
  return sums[0] + sums[1] + sums[2] + sums[3];
}

static void check_product(int64_t rows, int64_t outputs, int64_t features, int64_t lanes, int dtype, int is_transposed) {
  int values = below(3);
  instruction op = {.code = PRODUCT, .size = {rows, outputs, features}};
  // A result in float32 shows the order of summation in half precision too.
  op.out = tensor(below(2) ? dtype : FLOAT32, (int64_t[]){rows, outputs}, 2, lanes, 1 + below(2), ORDINARY);
  op.a = tensor(dtype, (int64_t[]){rows, features}, 2, lanes, below(8) ? 1 + below(2) : 0, values);
  int64_t shape[] = {is_transposed ? features : outputs, is_transposed ? outputs : features};
  op.b = tensor(dtype, shape, 2, 1, 1, values == TINY ? ORDINARY : values);
  if (is_transposed) op.b.stride[1] = op.b.stride[0], op.b.stride[0] = bytes_of(dtype);
  if (below(2)) op.c = tensor(dtype, &outputs, 1, 1, below(3), values);
  run(op, lanes, NULL);

  float *x = malloc(features * sizeof *x), *w = malloc(outputs * features * sizeof *w);
  for (int64_t i = 0; i < outputs * features; i++) w[i] = VALUE(op.b, 0, i / features, i % features);
  for (int64_t lane = 0; lane < lanes; lane++)
    for (int64_t row = 0; row < rows; row++) {
      for (int64_t k = 0; k < features; k++) x[k] = VALUE(op.a, lane, row, k);
      for (int64_t output = 0; output < outputs; output++) {
        float sum = (op.b.stride[1] == bytes_of(dtype) ? linear_dot : transposed_dot)(x, w + output * features, features);
        expect(&op, VALUE(op.out, lane, row, output), op.c.address ? sum + VALUE(op.c, 0, output) : sum);
      }
    }
  free(x), free(w), release(&op);
}

// Sums of small whole numbers are exact in any order. Python checks the orders themselves, against torch's.
static void check_in_order(int order, int64_t rows, int64_t outputs, int64_t features, int64_t lanes) {
  int dtype = order == IN_TURN ? FLOAT32 : BFLOAT16;
  instruction op = {.code = PRODUCT, .size = {rows, outputs, features}};
  op.order[0] = order, op.order[1] = 512 << below(2);
  op.out = tensor(below(2) ? dtype : FLOAT32, (int64_t[]){rows, outputs}, 2, lanes, 1 + below(2), ORDINARY);
  op.a = tensor(dtype, (int64_t[]){rows, features}, 2, lanes, 1, WHOLE);
  op.b = tensor(dtype, (int64_t[]){outputs, features}, 2, 1, 1, WHOLE);
  if (below(2)) op.c = tensor(dtype, &outputs, 1, 1, 1, WHOLE);
  run(op, lanes, NULL);
  for (int64_t line = 0; line < lanes * rows; line++)
    for (int64_t output = 0; output < outputs; output++) {
      int64_t lane = line / rows, row = line % rows;
      float sum = op.c.address ? VALUE(op.c, 0, output) : 0;
      for (int64_t k = 0; k < features; k++) sum += VALUE(op.a, lane, row, k) * VALUE(op.b, 0, output, k);
      expect(&op, VALUE(op.out, lane, row, output), sum);
    }
  release(&op);
}
