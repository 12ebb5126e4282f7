// The elementwise ops and the mean, bit for bit.

// Every (4 * VECTOR)th value, as a tree with 16 branches at each node.
static float cascade(const float *x, int64_t steps, int64_t branch) {
  float sum = 0;
  int64_t step = 0;
  for (; step + branch <= steps; step += branch)
    sum += branch == 1 ? x[step * 4 * VECTOR] : cascade(x + step * 4 * VECTOR, branch, branch / 16);
  return step < steps ? cascade(x + step * 4 * VECTOR, steps - step, branch / 16) + sum : sum;
}

static float mean(const float *x, int64_t count) {
  float sums[4 * VECTOR], total = 0;
  for (int i = 0; i < 4 * VECTOR; i++) sums[i] = count < 4 * VECTOR ? 0 : cascade(x + i, count / (4 * VECTOR), 4096);
  int64_t k = count - count % (4 * VECTOR);
  for (; k < count - count % VECTOR; k++) sums[k % VECTOR] += x[k];
  for (; k < count; k++) total += x[k];
  for (int i = 0; i < VECTOR; i++) total += sums[i] + sums[i + VECTOR] + sums[i + 2 * VECTOR] + sums[i + 3 * VECTOR];
  return total / count;
}

static float applied(int code, float a, float b) {
  switch (code) {
    case COPY: return a;
    case ADD: return a + b;
    case SUB: return a - b;
    case MUL: return a * b;
    case DIV: return a / b;
    case NEG: return -a;
    case RELU: return a < 0 ? 0 : a;
    case SQUARE: return a * a;
    case CUBE: return a * a * a;
    case RSQRT: return 1 / sqrtf(a);
  }
  abort();
}

static void check_elementwise(int code, int64_t count) {
  int64_t lanes = 1 + below(2), most = count > 2000 ? 1 : 2;
  instruction op = {.code = code, .size = {1 + below(most), 1 + below(most), 1 + below(most), count}};
  int values = below(code == MEAN ? 2 : 4), dtype = code == MEAN ? FLOAT32 : code == LOOKUP ? 1 + below(2) : below(3);
  op.a = tensor(dtype, op.size, DIMS, lanes, code == MEAN ? 1 : below(3), values);
  op.out = tensor(code >= LOOKUP ? dtype : below(3), op.size, DIMS, lanes, code == MEAN ? 0 : 1 + below(2), ORDINARY);
  if (code >= ADD && code <= DIV) op.b = tensor(below(3), op.size, DIMS, lanes, below(3), values);
  if (code == LOOKUP) {
    op.b = tensor(dtype, (int64_t[]){65536}, 1, 1, 1, ANY_BITS);
    op.b.stride[0] = op.b.lane_stride = 0;
  }
  run(op, lanes, NULL);
  for (int64_t line = 0; line < lanes * op.size[0] * op.size[1] * op.size[2]; line++) {
    int64_t k = line % op.size[2], j = line / op.size[2] % op.size[1], rest = line / op.size[2] / op.size[1];
    int64_t i = rest % op.size[0], lane = rest / op.size[0];
    for (int64_t place = 0; place < (code == MEAN ? 1 : count); place++) {
      const char *a = AT(op.a, lane, i, j, k, place);
      float wanted = code == MEAN     ? mean((const float *)a, count)
                     : code == LOOKUP ? get((char *)op.b.address + 2 * *(const uint16_t *)a, dtype)
                                      : applied(code, get(a, dtype), op.b.address ? VALUE(op.b, lane, i, j, k, place) : 0);
      expect(&op, VALUE(op.out, lane, i, j, k, place), wanted);
    }
  }
  release(&op);
}
