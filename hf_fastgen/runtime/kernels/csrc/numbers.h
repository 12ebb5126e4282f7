// Reading and writing the three types. All arithmetic is in float32.

typedef uint32_t word_vector __attribute__((vector_size(sizeof(vector))));

// Calls `function` with the type as a constant, so that it is compiled once for each.
#define WITH_DTYPE(dtype, function, ...)                       \
  ((dtype) == FLOAT32    ? function(__VA_ARGS__, FLOAT32)      \
   : (dtype) == BFLOAT16 ? function(__VA_ARGS__, BFLOAT16)     \
                         : function(__VA_ARGS__, FLOAT16))

INLINE void store(float *to, vector v) { memcpy(to, &v, sizeof v); }

INLINE float read_one(const char *from, int dtype) {
  if (dtype == FLOAT32) return *(const float *)from;
  if (dtype == FLOAT16) return from_float16(*(const uint16_t *)from);
  union { uint32_t bits; float value; } wide = {(uint32_t) * (const uint16_t *)from << 16};
  return wide.value;
}

INLINE void write_one(char *to, float value, int dtype) {
  union { float value; uint32_t bits; } wide = {value};
  uint32_t to_nearest_even = (wide.bits + 0x7fff + ((wide.bits >> 16) & 1)) >> 16;
  if (dtype == FLOAT32) *(float *)to = value;
  else if (dtype == FLOAT16) *(uint16_t *)to = to_float16(value);
  else *(uint16_t *)to = value != value ? 0x7fc0 : to_nearest_even;
}

INLINE void read_typed(float *restrict to, const char *from, int64_t stride, int64_t count, int dtype) {
  int64_t i = 0;
  if (stride == size_of(dtype))
    for (; i + WIDTH <= count; i += WIDTH) store(to + i, load(from + i * size_of(dtype), dtype));
  if (stride == 0)
    for (float value = read_one(from, dtype); i < count; i++) to[i] = value;
  for (; i < count; i++) to[i] = read_one(from + i * stride, dtype);
}

INLINE void write_typed(char *to, const float *restrict from, int64_t stride, int64_t count, int dtype) {
  if (stride == size_of(dtype))  // a constant stride lets the compiler use vectors
    for (int64_t i = 0; i < count; i++) write_one(to + i * size_of(dtype), from[i], dtype);
  else
    for (int64_t i = 0; i < count; i++) write_one(to + i * stride, from[i], dtype);
}

static void read_many(float *to, const char *from, int64_t stride, int64_t count, int dtype) {
  WITH_DTYPE(dtype, read_typed, to, from, stride, count);
}

static void write_many(char *to, const float *from, int64_t stride, int64_t count, int dtype) {
  WITH_DTYPE(dtype, write_typed, to, from, stride, count);
}

// Reads one cache line from each of WIDTH rows, and stores a vector for each of its words. With `widens`, a word holds
// two values in bfloat16, and gives two vectors.
INLINE void transpose(float *to, int64_t to_stride, const char *from, int64_t stride, int widens) {
  vector words[LINE_WORDS];
  UNROLLED for (int row = 0; row < 4; row++)  // only a few lines at a time, since all may fall into one set of the cache
    UNROLLED for (int i = 0; i < LINE_WORDS; i += 4) words[i + row] = load_quads(from + row * stride + 4 * i, 4 * stride);
  UNROLLED for (int i = 0; i < LINE_WORDS; i++) {
    if (i % 4 == 0) transpose_quads(words + i);
    if (widens) {
      store(to + 2 * i * to_stride, (vector)((word_vector)words[i] << 16));
      store(to + (2 * i + 1) * to_stride, (vector)((word_vector)words[i] & 0xffff0000));
    } else {
      store(to + i * to_stride, words[i]);
    }
  }
}

// A product counts its rows through all lanes.
INLINE char *row_of(const operand *matrix, const instruction *op, int64_t row) {
  return (char *)matrix->address + row / op->size[0] * matrix->lane_stride + row % op->size[0] * matrix->stride[0];
}

// Adds the bias to some sums of one row, and rounds them, once.
static void finish(const instruction *op, int64_t row, int64_t first, int64_t count, float *sums) {
  const operand *bias = &op->c, *out = &op->out;
  for (int64_t done = 0; bias->address && done < count; done += 64) {
    float some[64];
    int64_t part = MIN(64, count - done);
    read_many(some, (const char *)bias->address + (first + done) * bias->stride[0], bias->stride[0], part, bias->dtype);
    for (int64_t i = 0; i < part; i++) sums[done + i] += some[i];
  }
  write_many(row_of(out, op, row) + first * out->stride[1], sums, out->stride[1], count, out->dtype);
}

INLINE int64_t next_task(shared_job *job) { return __atomic_fetch_add(&job->next_task, 1, __ATOMIC_RELAXED); }
