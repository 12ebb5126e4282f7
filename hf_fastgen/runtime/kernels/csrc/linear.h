// The product with a weight [outputs][features], in the order in which torch sums one row in half precision:
// feature k goes to partial sum k % PARTIAL_SUMS, these are added up by halves, and the features left over follow.
// So a row's result never depends on the other rows, on the tiles or on the threads.

#define GROUPS (PARTIAL_SUMS / WIDTH)  // vectors of partial sums. A tile works on one at a time
#define TILE_OUTPUTS 4
#define STRIP 64                   // outputs whose sums are finished together
#define BLOCK_FLOATS (48 * 1024)   // of the rows that are packed together, which stay in the second-level cache
#define PREFETCH_BYTES 4096

// Lays one of `rows` rows out as a tile reads it: [GROUPS][steps][rows][WIDTH].
INLINE void pack(float *to, const char *from, int64_t steps, int64_t rows, int dtype) {
  for (int64_t step = 0; step < steps; step++) UNROLLED for (int group = 0; group < GROUPS; group++) {
    const char *part = from + (step * PARTIAL_SUMS + group * WIDTH) * size_of(dtype);
    store(to + (group * steps + step) * rows * WIDTH, load(part, dtype));
  }
}

INLINE void sum_groups(float *to, vector partial[GROUPS][TILE_OUTPUTS]) {
  vector sums[TILE_OUTPUTS];
  UNROLLED for (int output = 0; output < TILE_OUTPUTS; output++) {
    vector own[GROUPS];
    UNROLLED for (int group = 0; group < GROUPS; group++) own[group] = partial[group][output];
    UNROLLED for (int half = GROUPS / 2; half; half /= 2)
      UNROLLED for (int group = 0; group < half; group++) own[group] += own[group + half];
    sums[output] = own[0];
  }
  STORE_SUMS(to, sums);
}

// On a few rows memory is the limit, so this reads the weight as it lies. Several rows take half of the groups at a time.
INLINE void few_rows(float *sums, const float *x, const char *const *weights, int64_t steps, int rows, int dtype) {
  const int some = rows == 1 ? GROUPS : GROUPS / 2;
  vector partial[TILE_ROWS][GROUPS][TILE_OUTPUTS];
  for (int output = 0; output < TILE_OUTPUTS; output++)
    for (int first = 0; first < GROUPS; first += some) {
      vector own[TILE_ROWS][GROUPS] = {0};
      for (int64_t step = 0; step < steps; step++) {
        const char *part = weights[output] + (step * PARTIAL_SUMS + first * WIDTH) * size_of(dtype);
        UNROLLED for (int line = 0; line < some * WIDTH * size_of(dtype); line += 64)
          __builtin_prefetch(part + PREFETCH_BYTES + line);
        UNROLLED for (int group = 0; group < some; group++) {
          vector weight = load(part + group * WIDTH * size_of(dtype), dtype);
          const float *inputs = x + ((first + group) * steps + step) * rows * WIDTH;
          UNROLLED for (int row = 0; row < rows; row++)
            own[row][group] = multiply_add(weight, load(inputs + row * WIDTH, FLOAT32), own[row][group]);
        }
      }
      UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int group = 0; group < some; group++) partial[row][first + group][output] = own[row][group];
    }
  UNROLLED for (int row = 0; row < rows; row++) sum_groups(sums + row * STRIP, partial[row]);
}

// Packed rows times packed weights. Meanwhile it fetches `fetch_step` bytes of the next weights in each step.
INLINE void tile(float *sums, const float *x, const float *w, int64_t steps, const char *fetched, int64_t fetch_step,
                 int rows) {
  vector partial[TILE_ROWS][GROUPS][TILE_OUTPUTS];
  for (int group = 0; group < GROUPS; group++) {
    vector own[TILE_ROWS][TILE_OUTPUTS] = {0};
    for (int64_t step = 0; step < steps; step++) {
      __builtin_prefetch(fetched);
      if (fetch_step > LINE) __builtin_prefetch(fetched + LINE);
      vector inputs[TILE_ROWS];
      UNROLLED for (int row = 0; row < rows; row++) inputs[row] = load(x + row * WIDTH, FLOAT32);
      UNROLLED for (int output = 0; output < TILE_OUTPUTS; output++) {
        vector weight = load(w + output * WIDTH, FLOAT32);
        UNROLLED for (int row = 0; row < rows; row++)
          own[row][output] = multiply_add(weight, inputs[row], own[row][output]);
      }
      x += rows * WIDTH, w += TILE_OUTPUTS * WIDTH, fetched += fetch_step;
    }
    UNROLLED for (int row = 0; row < rows; row++)
      UNROLLED for (int output = 0; output < TILE_OUTPUTS; output++) partial[row][group][output] = own[row][output];
  }
  UNROLLED for (int row = 0; row < rows; row++) sum_groups(sums + row * STRIP, partial[row]);
}

// The features after the last whole step: pairs of torch's vectors, and then one by one.
INLINE float with_tail(float sum, const float *x, const char *weight, int64_t count, int dtype) {
  float partial[TORCH_WIDTH] = {0};
  int64_t k = 0;
  for (; k < count / (2 * TORCH_WIDTH) * 2 * TORCH_WIDTH; k += TORCH_WIDTH)
    for (int i = 0; i < TORCH_WIDTH; i++)
      partial[i] = fmaf(x[k + i], read_one(weight + (k + i) * size_of(dtype), dtype), partial[i]);
  sum += sum_tail(partial);
  for (; k < count; k++) sum = fmaf(x[k], read_one(weight + k * size_of(dtype), dtype), sum);
  return sum;
}

typedef struct {
  int64_t first, rows, steps, tail;
  float *x, *tails, *weights, *sums;  // packed rows, their last features, packed weights, and [rows][STRIP]
} row_block;

static void pack_rows(const instruction *op, const row_block *block) {
  int64_t whole = block->steps * PARTIAL_SUMS;
  for (int64_t row = 0; row < block->rows; row++) {
    int64_t first = row / TILE_ROWS * TILE_ROWS;
    float *plain = block->weights;  // which is free for now
    read_many(plain, row_of(&op->a, op, block->first + row), op->a.stride[1], op->size[2], op->a.dtype);
    float *to = block->x + first * whole + (row - first) * WIDTH;
    pack(to, (const char *)plain, block->steps, MIN(TILE_ROWS, block->rows - first), FLOAT32);
    memcpy(block->tails + row * block->tail, plain + whole, block->tail * sizeof(float));
  }
}

INLINE void many_rows(const row_block *block, float *sums, const char *const *weights, int64_t stride, int dtype) {
  int64_t steps = block->steps, whole = steps * PARTIAL_SUMS, tiles = CEIL_DIV(block->rows, TILE_ROWS);
  for (int output = 0; output < TILE_OUTPUTS; output++)
    pack(block->weights + output * WIDTH, weights[output], steps, TILE_OUTPUTS, dtype);
  int64_t fetch_step = CEIL_DIV(TILE_OUTPUTS * WIDTH * size_of(dtype), tiles);
  const char *fetched = weights[0] + TILE_OUTPUTS * stride;
  for (int64_t row = 0; row < block->rows; row += TILE_ROWS, fetched += fetch_step * GROUPS * steps) {
    int64_t rows = MIN(TILE_ROWS, block->rows - row);
    UNROLLED for (int constant = 1; constant <= TILE_ROWS; constant++)
      if (rows == constant)
        tile(sums + row * STRIP, block->x + row * whole, block->weights, steps, fetched, fetch_step, constant);
  }
}

INLINE void strip(const instruction *op, const row_block *block, int64_t first, int64_t count, int dtype) {
  int64_t stride = op->b.stride[0], whole_bytes = block->steps * PARTIAL_SUMS * size_of(dtype);
  for (int64_t done = 0; done < count; done += TILE_OUTPUTS) {
    const char *weights[TILE_OUTPUTS];  // past the end, the last output again
    for (int i = 0; i < TILE_OUTPUTS; i++)
      weights[i] = (const char *)op->b.address + (first + MIN(done + i, count - 1)) * stride;
    UNROLLED for (int constant = 1; constant <= TILE_ROWS; constant++)
      if (block->rows == constant) few_rows(block->sums + done, block->x, weights, block->steps, constant, dtype);
    if (block->rows > TILE_ROWS) many_rows(block, block->sums + done, weights, stride, dtype);
    for (int64_t row = 0; block->tail && row < block->rows; row++)
      for (int i = 0; i < TILE_OUTPUTS; i++) {
        float *sum = block->sums + row * STRIP + done + i;
        *sum = with_tail(*sum, block->tails + row * block->tail, weights[i] + whole_bytes, block->tail, dtype);
      }
  }
  for (int64_t row = 0; row < block->rows; row++) finish(op, block->first + row, first, count, block->sums + row * STRIP);
}

static void linear(shared_job *job) {
  const instruction *op = job->op;
  int64_t rows = op->size[0] * job->lanes, outputs = op->size[1], features = op->size[2];
  int64_t most_rows = BLOCK_FLOATS / features < 24 ? 24 : MIN(BLOCK_FLOATS / features, 192);
  int64_t blocks = CEIL_DIV(rows, most_rows), block_rows = CEIL_DIV(CEIL_DIV(rows, blocks), TILE_ROWS) * TILE_ROWS;
  // Several tasks for each thread, so that a slow one does not hold the others up. Memory delivers long stretches best.
  int64_t wanted = CEIL_DIV((rows <= 2 * TILE_ROWS ? 2 : 8) * job->threads, blocks);
  int64_t task_outputs = CEIL_DIV(outputs, wanted * 16) * 16, block_tasks = CEIL_DIV(outputs, task_outputs);

  row_block block = {.first = -1, .steps = features / PARTIAL_SUMS, .tail = features % PARTIAL_SUMS};
  int64_t whole = features - block.tail, weight_floats = TILE_OUTPUTS * (whole + PARTIAL_SUMS);
  if (!(block.x = fastgen_scratch(block_rows * (features + STRIP) + weight_floats))) {
    job->has_failed = 1;
    return;
  }
  block.weights = block.x + block_rows * whole;
  block.sums = block.weights + weight_floats;
  block.tails = block.sums + block_rows * STRIP;

  for (int64_t task; (task = next_task(job)) < CEIL_DIV(rows, block_rows) * block_tasks;) {
    if (block.first != task / block_tasks * block_rows) {
      block.first = task / block_tasks * block_rows;
      block.rows = MIN(block_rows, rows - block.first);
      pack_rows(op, &block);
    }
    int64_t start = task % block_tasks * task_outputs, end = MIN(start + task_outputs, outputs);
    for (int64_t first = start; first < end; first += STRIP)
      WITH_DTYPE(op->b.dtype, strip, op, &block, first, MIN(STRIP, end - first));
  }
}
