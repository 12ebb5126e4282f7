// The product of a dozen rows or more in float32. The rows lie side by side in vectors, and each weight is read where
// it lies and spread over a vector. So no weight is copied, and no vector has to be added up. The features fill whole
// cache lines, and there are at least COLUMN_STRIP outputs.

#define COLUMN_VECTORS (TILE_ROWS == 6 ? 4 : 2)  // times 6 outputs, they fill the registers
#define COLUMN_ROWS (COLUMN_VECTORS * WIDTH)
#define COLUMN_OUTPUTS 6
#define COLUMN_STRIP 48      // outputs whose sums are finished together
#define COLUMN_FEATURES 512  // whose inputs stay in the second-level cache
#define COLUMN_TERMS 64      // of one partial sum. A longer one would round worse than torch's product

// Adds to `sums` [COLUMN_OUTPUTS][COLUMN_ROWS]. `x` is [features][vectors][WIDTH].
INLINE void column_tile(float *sums, const float *x, const char *weight, int64_t stride, int64_t features, int vectors) {
  vector own[COLUMN_OUTPUTS][COLUMN_VECTORS] = {0};
  for (int64_t line = 0; line < features / LINE_WORDS; line++) {
    UNROLLED for (int output = 0; output < COLUMN_OUTPUTS; output++)
      __builtin_prefetch(weight + (2 * COLUMN_OUTPUTS + output) * stride, 0, 2);
    _Pragma("GCC unroll 4") for (int k = 0; k < LINE_WORDS; k++, weight += sizeof(float), x += vectors * WIDTH) {
      vector inputs[COLUMN_VECTORS];
      UNROLLED for (int i = 0; i < vectors; i++) inputs[i] = load(x + i * WIDTH, FLOAT32);
      UNROLLED for (int output = 0; output < COLUMN_OUTPUTS; output++) {
        vector spread = splat(*(const float *)(weight + output * stride));
        UNROLLED for (int i = 0; i < vectors; i++) own[output][i] = multiply_add(inputs[i], spread, own[output][i]);
      }
    }
  }
  UNROLLED for (int output = 0; output < COLUMN_OUTPUTS; output++)
    UNROLLED for (int i = 0; i < vectors; i++) {
      float *to = sums + output * COLUMN_ROWS + i * WIDTH;
      store(to, load(to, FLOAT32) + own[output][i]);
    }
}

INLINE void column_tiles(float *sums, const float *x, const char *weight, int64_t stride, int64_t features, int vectors) {
  for (int64_t k = 0; k < features; k += COLUMN_TERMS)
    column_tile(sums, x + k * vectors * WIDTH, weight + k * sizeof(float), stride, MIN(COLUMN_TERMS, features - k), vectors);
}

// Lays some rows side by side. The last of them fills the rest of its vector.
static void pack_columns(const instruction *op, float *x, int64_t first, int64_t rows) {
  int64_t padded = CEIL_DIV(rows, WIDTH) * WIDTH;
  for (int64_t done = 0; done < rows; done += WIDTH) {
    const char *from[WIDTH];
    for (int i = 0; i < WIDTH; i++) from[i] = row_of(&op->a, op, first + MIN(done + i, rows - 1));
    for (int64_t k = 0; k < op->size[2]; k += LINE_WORDS) {
      _Alignas(LINE) char lines[WIDTH][LINE];
      for (int i = 0; i < WIDTH; i++) memcpy(lines[i], from[i] + k * sizeof(float), LINE);
      transpose(x + k * padded + done, padded, lines[0], LINE, 0);
    }
  }
}

// Some rows, packed as `x`, times the outputs of one strip. The first `overlap` of those are done already.
static void column_strip(const instruction *op, const float *x, int64_t first_row, int64_t rows, int64_t first, int64_t overlap) {
  _Alignas(LINE) float sums[COLUMN_STRIP][COLUMN_ROWS] = {0}, by_row[COLUMN_ROWS + LINE_WORDS][COLUMN_STRIP];
  int64_t vectors = CEIL_DIV(rows, WIDTH), stride = op->b.stride[0], features = op->size[2];
  for (int64_t k = 0; k < features; k += COLUMN_FEATURES)
    for (int output = 0; output < COLUMN_STRIP; output += COLUMN_OUTPUTS) {
      const char *weight = (const char *)op->b.address + (first + output) * stride + k * sizeof(float);
      UNROLLED for (int constant = 1; constant <= COLUMN_VECTORS; constant++)
        if (vectors == constant)
          column_tiles(sums[output], x + k * vectors * WIDTH, weight, stride, MIN(COLUMN_FEATURES, features - k), constant);
    }
  for (int64_t row = 0; row < rows; row += LINE_WORDS)
    for (int output = 0; output < COLUMN_STRIP; output += WIDTH)
      transpose(by_row[row] + output, COLUMN_STRIP, (const char *)(sums[output] + row), sizeof *sums, 0);
  for (int64_t row = 0; row < rows; row++)
    finish(op, first_row + row, first + overlap, COLUMN_STRIP - overlap, by_row[row] + overlap);
}

static void linear_in_columns(shared_job *job) {
  const instruction *op = job->op;
  int64_t rows = op->size[0] * job->lanes, outputs = op->size[1], features = op->size[2], padded = CEIL_DIV(rows, WIDTH) * WIDTH;
  int64_t block_rows = CEIL_DIV(padded / WIDTH, CEIL_DIV(rows, COLUMN_ROWS)) * WIDTH;
  float *x = fastgen_scratch(padded * features);
  if (!x) {
    job->has_failed = 1;
    return;
  }
  for (int64_t row = 0; row < rows; row += block_rows) pack_columns(op, x + row * features, row, MIN(block_rows, rows - row));
  int64_t task_outputs = CEIL_DIV(outputs, 8 * job->threads * COLUMN_STRIP) * COLUMN_STRIP;
  for (int64_t start; (start = next_task(job) * task_outputs) < outputs;)
    for (int64_t first = start; first < MIN(start + task_outputs, outputs); first += COLUMN_STRIP) {
      int64_t overlap = MAX(first + COLUMN_STRIP - outputs, 0);  // the last strip begins early, to end with the weight
      for (int64_t row = 0; row < rows; row += block_rows)
        column_strip(op, x + row * features, row, MIN(block_rows, rows - row), first - overlap, overlap);
    }
}
