// Random tensors, and runs of one instruction on them.
#define MOST_THREADS 4

typedef void parallel_function(void (*work)(void *), void *data, unsigned threads, unsigned flags);
const instruction_set *fastgen_instruction_set(const char *name);
int fastgen_run(const instruction_set *, parallel_function *, int64_t, const instruction *, int64_t, int64_t,
                const int64_t *, const int64_t *);
#ifdef EMULATED_AVX512
extern const instruction_set fastgen_avx512;
const instruction_set fastgen_avx2 = {0};  // which library.c names
#endif

static const instruction_set *set;
static long compared, shared_runs;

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

enum values { ORDINARY, TINY, SOME_SPECIAL, ANY_BITS, WHOLE };

static void put_random(char *to, int dtype, int values) {
  int digits = dtype == FLOAT32 ? 23 : dtype == FLOAT16 ? 10 : 7, most = dtype == FLOAT16 ? 15 : 127;
  uint32_t fraction = below(1 << digits), exponent = most - 6 + below(9);
  if (values == TINY) exponent = below(2);
  if (values == ANY_BITS) exponent = below(2 * most + 2);
  if (values == SOME_SPECIAL && !below(200)) exponent = below(2) * (2 * most + 1), fraction *= below(2);
  if (values == WHOLE) exponent = most + 2, fraction = below(4) << (digits - 2);  // from 4 to 7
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

static void (*shared_work)(void *);
static void *work_on(void *job) { return shared_work(job), NULL; }

// Stands for OpenMP.
static void parallel(void (*work)(void *), void *job, unsigned threads, unsigned flags) {
  pthread_t others[MOST_THREADS];
  shared_work = work;
  for (unsigned i = 1; i < threads; i++)
    if (pthread_create(others + i, NULL, work_on, job)) exit(2);
  work(job);
  for (unsigned i = 1; i < threads; i++) pthread_join(others[i], NULL);
  shared_runs++;
}

static void run(instruction op, int64_t lanes, const int64_t *parts) {
  int64_t bases[] = {op.out.address, op.a.address - 8};
  if (below(2)) op.out.base = 1, op.out.address = 0, op.a.base = 2, op.a.address = 8;
  if (!fastgen_run(set, parallel, 1 + below(MOST_THREADS), &op, 1, lanes, bases, parts)) exit(2);
}

static void release(const instruction *op) {
  free((void *)op->out.address), free((void *)op->a.address), free((void *)op->b.address), free((void *)op->c.address);
}
