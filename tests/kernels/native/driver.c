// Checks one instruction set, bit for bit, against plain loops. scripts/check_kernels.sh builds and runs it.
// Each tensor is a heap block of exactly its size, so that AddressSanitizer sees any access past it.
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#ifdef __aarch64__
enum { SUMS = 32, VECTOR = 4 };
#else
enum { SUMS = 64, VECTOR = 8 };
#endif
#define MOST_THREADS 4

typedef void parallel_function(void (*work)(void *), void *data, unsigned threads, unsigned flags);
const instruction_set *fastgen_instruction_set(const char *name);
int fastgen_run(const instruction_set *, parallel_function *, int64_t, const instruction *, int64_t, int64_t,
                const int64_t *);
#ifdef EMULATED_AVX512
extern const instruction_set fastgen_avx512;
const instruction_set fastgen_avx2 = {0};  // which library.c names
#endif

static const instruction_set *set;
static long compared, shared_products;

static int64_t below(int64_t end) {
  static uint64_t state = 1;
  state = state * 6364136223846793005u + 1442695040888963407u;
  return (state >> 33) % end;
}

static uint32_t bits_of(float value) {
  uint32_t bits;
  return memcpy(&bits, &value, 4), bits;
}

static int64_t bytes_of(int dtype) { return dtype == FLOAT32 ? 4 : 2; }

// By arithmetic, which shares nothing with the kernels' shifts and instructions.
static float rounded(float value, int dtype) {
  if (dtype == FLOAT32 || !isfinite(value) || value == 0) return value;
  int digits = dtype == FLOAT16 ? 10 : 7, most = dtype == FLOAT16 ? 15 : 127, exponent = ilogbf(value);
  double unit = ldexp(1, (exponent < 1 - most ? 1 - most : exponent) - digits), result = rint(value / unit) * unit;
  return fabs(result) >= ldexp(2, most) ? copysignf(INFINITY, value) : result;
}

static float get(const char *from, int dtype) {
  if (dtype == FLOAT32) return *(const float *)from;
  int digits = dtype == FLOAT16 ? 10 : 7, most = dtype == FLOAT16 ? 15 : 127, bits = *(const uint16_t *)from;
  int exponent = (bits & 0x7fff) >> digits, fraction = bits & ((1 << digits) - 1);
  float value = exponent == 2 * most + 1 ? (fraction ? NAN : INFINITY)
                : exponent               ? ldexpf(fraction + (1 << digits), exponent - most - digits)
                                         : ldexpf(fraction, 1 - most - digits);
  return bits >> 15 ? -value : value;
}

enum values { ORDINARY, TINY, SOME_SPECIAL, ANY_BITS };

static void put_random(char *to, int dtype, int values) {
  int digits = dtype == FLOAT32 ? 23 : dtype == FLOAT16 ? 10 : 7, most = dtype == FLOAT16 ? 15 : 127;
  uint32_t fraction = below(1 << digits), exponent = most - 6 + below(9);
  if (values == TINY) exponent = below(2);
  if (values == ANY_BITS) exponent = below(2 * most + 2);
  if (values == SOME_SPECIAL && !below(200)) exponent = below(2) * (2 * most + 1), fraction *= below(2);
  uint32_t bits = (uint32_t)below(2) << (8 * bytes_of(dtype) - 1) | exponent << digits | fraction;
  memcpy(to, &bits, bytes_of(dtype));
}

// Random values, with `step` between neighbours along the last of `dims` dimensions, and gaps along the others.
static operand tensor(int dtype, const int64_t *size, int dims, int64_t lanes, int64_t step, int values) {
  operand made = {.dtype = dtype};
  int64_t one = bytes_of(dtype), span = one;
  for (int dim = dims - 1; dim >= 0; dim--) {
    made.stride[dim] = dim == dims - 1 ? step * one : span + below(3) * one;
    span += (size[dim] - 1) * made.stride[dim];
  }
  char *data = malloc(span * lanes);
  for (int64_t place = 0; place < span * lanes; place += one) put_random(data + place, dtype, values);
  made.address = (int64_t)data, made.lane_stride = span;
  return made;
}

static char *at(const operand *of, int64_t lane, const int64_t index[DIMS]) {
  int64_t address = of->address + lane * of->lane_stride;
  for (int dim = 0; dim < DIMS; dim++) address += index[dim] * of->stride[dim];
  return (char *)address;
}
#define AT(of, lane, ...) at(&(of), lane, (int64_t[DIMS]){__VA_ARGS__})
#define VALUE(of, lane, ...) get(AT(of, lane, __VA_ARGS__), (of).dtype)

static void expect(const instruction *op, float found, float exact) {
  float wanted = rounded(exact, op->out.dtype);
  compared++;
  if (bits_of(found) == bits_of(wanted) || (isnan(found) && isnan(wanted))) return;
  printf("code %d, type %d, sizes %d %d %d %d: %a instead of %a\n", (int)op->code, (int)op->out.dtype,
         (int)op->size[0], (int)op->size[1], (int)op->size[2], (int)op->size[3], found, wanted);
  exit(1);
}

static void *work_on(void *job) { return set->product(job), NULL; }

// Stands for OpenMP.
static void parallel(void (*work)(void *), void *job, unsigned threads, unsigned flags) {
  pthread_t others[MOST_THREADS];
  for (unsigned i = 1; i < threads; i++)
    if (pthread_create(others + i, NULL, work_on, job)) exit(2);
  work(job);
  for (unsigned i = 1; i < threads; i++) pthread_join(others[i], NULL);
  shared_products++;
}

static void run(instruction op, int64_t lanes) {
  int64_t bases[] = {op.out.address, op.a.address - 8};
  if (below(2)) op.out.base = 1, op.out.address = 0, op.a.base = 2, op.a.address = 8;
  if (!fastgen_run(set, parallel, 1 + below(MOST_THREADS), &op, 1, lanes, bases)) exit(2);
}

static void release(const instruction *op) {
  free((void *)op->out.address), free((void *)op->a.address), free((void *)op->b.address), free((void *)op->c.address);
}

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
  run(op, lanes);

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
  run(op, lanes);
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

int main(int count, char **arguments) {
  if (count != 2) return puts("Name an instruction set."), 2;
#ifdef EMULATED_AVX512
  set = &fastgen_avx512;
#else
  set = fastgen_instruction_set(arguments[1]);
#endif
  if (!set) return printf("This CPU has no %s.\n", arguments[1]), 2;
  // Past each size at which the kernels begin another block, strip or task.
  const int64_t large[][3] = {{200, 9, 70}, {26, 6, 2200}, {50, 600, 9}, {1, 13000, 5}, {2, 140, 577}};
  for (int dtype = FLOAT32; dtype <= FLOAT16; dtype++)
    for (int is_transposed = 0; is_transposed < 2; is_transposed++) {
      for (int i = 0; i < 5; i++) check_product(large[i][0], large[i][1], large[i][2], 1, dtype, is_transposed);
      for (int i = 0; i < 42; i++)
        check_product(1 + i % 14, 1 + below(140), 1 + below(280), below(4) ? 1 : 2, dtype, is_transposed);
    }
  for (int code = COPY; code <= MEAN; code++)
    for (int i = 0; i < 40; i++) check_elementwise(code, 1 + below(i % 4 ? 70 : 1200));
  for (int i = 0; i < 8; i++) check_elementwise(MEAN, i % 2 ? 9000 + below(9000) : 140000 + below(140000));
  printf("%s: %ld values agree. %ld products ran on several threads.\n", arguments[1], compared, shared_products);
  return !shared_products;
}
