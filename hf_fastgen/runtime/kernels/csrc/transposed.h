// The product with a weight [features][outputs], as `Conv1D` keeps it, in torch's order for that layout:
// feature k goes to partial sum k % 4, the features left over go to the first, and the four are added in turn.

#define CHAINS 4
#define SWEPT 64          // features that are read side by side
#define TILE_VECTORS 4
#define MOST_ROWS 48
#define MOST_SUMS (48 * 1024)

// Adds every fourth of `count` features to one partial sum of some rows and outputs.
INLINE void chain_tile(float *sums, int64_t sums_stride, const float *x, int64_t x_stride, const char *weight,
                       int64_t stride, int64_t count, int rows, int dtype) {
  vector own[TILE_ROWS][TILE_VECTORS];
  UNROLLED for (int row = 0; row < rows; row++)
    UNROLLED for (int i = 0; i < TILE_VECTORS; i++) own[row][i] = load(sums + row * sums_stride + i * WIDTH, FLOAT32);
  for (int64_t k = 0; k < count; k += CHAINS) {
    const char *line = weight + k * stride;
    UNROLLED for (int offset = 0; offset < TILE_VECTORS * WIDTH * size_of(dtype); offset += 64)
      __builtin_prefetch(line + 256 + offset);
    vector inputs[TILE_ROWS];
    UNROLLED for (int row = 0; row < rows; row++) inputs[row] = splat(x[row * x_stride + k]);
    UNROLLED for (int i = 0; i < TILE_VECTORS; i++) {
      vector part = load(line + i * WIDTH * size_of(dtype), dtype);
      UNROLLED for (int row = 0; row < rows; row++) own[row][i] = multiply_add(part, inputs[row], own[row][i]);
    }
  }
  UNROLLED for (int row = 0; row < rows; row++)
    UNROLLED for (int i = 0; i < TILE_VECTORS; i++) store(sums + row * sums_stride + i * WIDTH, own[row][i]);
}

// `sums` is [CHAINS][rows][count], and `x` is [rows][features].
INLINE void chains(const instruction *op, float *sums, const float *x, int64_t rows, int64_t first, int64_t count,
                   int dtype) {
  int64_t features = op->size[2], whole = features / CHAINS * CHAINS, stride = op->b.stride[1];
  int64_t tiled = count / (TILE_VECTORS * WIDTH) * TILE_VECTORS * WIDTH, panel = rows > TILE_ROWS ? 2 * SWEPT : SWEPT / 2;
  const char *weight = (const char *)op->b.address + first * size_of(dtype);
  memset(sums, 0, CHAINS * rows * count * sizeof(float));
  for (int64_t start = 0; start < whole; start += panel)
    for (int64_t k = start; k < start + CHAINS; k++)
      for (int64_t output = 0; output < tiled; output += TILE_VECTORS * WIDTH)
        for (int64_t row = 0; row < rows; row += TILE_ROWS)
          UNROLLED for (int constant = 1; constant <= TILE_ROWS; constant++)
            if (MIN(TILE_ROWS, rows - row) == constant)
              chain_tile(sums + (k % CHAINS * rows + row) * count + output, count, x + row * features + k, features,
                         weight + k * stride + output * size_of(dtype), stride, MIN(panel, whole - start), constant, dtype);
  // What the tiles have left: the last outputs, and the last features.
  for (int64_t k = tiled < count ? 0 : whole; k < features; k++)
    for (int64_t row = 0; row < rows; row++) {
      float *own = sums + ((k < whole ? k % CHAINS : 0) * rows + row) * count;
      for (int64_t output = k < whole ? tiled : 0; output < count; output++)
        own[output] = fmaf(x[row * features + k], read_one(weight + k * stride + output * size_of(dtype), dtype), own[output]);
    }
}

static void transposed(shared_job *job) {
  const instruction *op = job->op;
  int64_t all_rows = op->size[0] * job->lanes, outputs = op->size[1], features = op->size[2];
  int64_t block_rows = MIN(all_rows, MOST_ROWS), most_outputs = MOST_SUMS / CHAINS / block_rows;
  // Few tasks, since memory delivers long stretches best.
  int64_t wanted = CEIL_DIV(CEIL_DIV(outputs, most_outputs), job->threads) * job->threads;
  int64_t task_outputs = CEIL_DIV(outputs, wanted * 64) * 64, block_tasks = CEIL_DIV(outputs, task_outputs);
  float *sums = fastgen_scratch(block_rows * (CHAINS * task_outputs + features));
  if (!sums) {
    job->has_failed = 1;
    return;
  }
  float *x = sums + block_rows * CHAINS * task_outputs;

  for (int64_t task, packed = -1; (task = next_task(job)) < CEIL_DIV(all_rows, block_rows) * block_tasks;) {
    int64_t first_row = task / block_tasks * block_rows, rows = MIN(block_rows, all_rows - first_row);
    int64_t first = task % block_tasks * task_outputs, count = MIN(task_outputs, outputs - first);
    for (int64_t row = 0; packed != first_row && row < rows; row++)
      read_many(x + row * features, row_of(&op->a, op, first_row + row), op->a.stride[1], features, op->a.dtype);
    packed = first_row;
    WITH_DTYPE(op->b.dtype, chains, op, sums, x, rows, first, count);
    for (int chain = 1; chain < CHAINS; chain++)
      for (int64_t i = 0; i < rows * count; i++) sums[i] += sums[chain * rows * count + i];
    for (int64_t row = 0; row < rows; row++) finish(op, first_row + row, first, count, sums + row * count);
  }
}
