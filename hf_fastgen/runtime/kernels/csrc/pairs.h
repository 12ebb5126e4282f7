// The product in bfloat16 with the instruction that multiplies pairs of features, in the two orders in which oneDNN
// uses it. The features fill whole cache lines, and there are at least PAIR_STRIP outputs.

#define PAIR_STRIP (2 * WIDTH)  // outputs whose sums are finished together
#define TURN_ROWS 8

typedef struct {
  float *sums;  // [rows][PAIR_STRIP]
  const float *x;  // [lines][rows][LINE_WORDS], with a pair in each word
  const char *weight, *fetched;  // the weights that come next are fetched meanwhile
  int64_t x_stride, stride, lines, fetch_step;
} pair_tile;

// Pair k goes to partial sum k % WIDTH. These are added by halves down to four, and then by neighbours.
INLINE void pairs_in_lanes(const pair_tile *tile, int rows) {
  vector sums[TILE_ROWS][TILE_OUTPUTS] = {0};
  for (int64_t line = 0; line < tile->lines; line++) {
    vector x[TILE_ROWS];
    UNROLLED for (int row = 0; row < rows; row++) x[row] = load(tile->x + line * tile->x_stride + row * WIDTH, FLOAT32);
    UNROLLED for (int output = 0; output < TILE_OUTPUTS; output++) {
      __builtin_prefetch(tile->fetched + (line * TILE_OUTPUTS + output) * tile->fetch_step);
      vector weight = load(tile->weight + output * tile->stride + line * LINE, FLOAT32);
      UNROLLED for (int row = 0; row < rows; row++) sums[row][output] = add_pairs(weight, x[row], sums[row][output]);
    }
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    const vector *v = sums[row];
    __m256 ac = halves_of(to_eight(v[0]), to_eight(v[2])), bd = halves_of(to_eight(v[1]), to_eight(v[3]));
    __m256 twos = _mm256_hadd_ps(ac, bd);
    _mm_storeu_ps(tile->sums + row * PAIR_STRIP, _mm_hadd_ps(_mm256_castps256_ps128(twos), _mm256_extractf128_ps(twos, 1)));
  }
}

// One pair after the other, in blocks of so many lines. Then the blocks' sums, one after the other.
INLINE void pairs_in_turn(const pair_tile *tile, int64_t block_lines, int rows) {
  const char *fetched = tile->fetched;
  for (int64_t first = 0; first < tile->lines; first += block_lines) {
    vector sums[TURN_ROWS][2] = {0};
    for (int64_t line = first; line < MIN(first + block_lines, tile->lines); line++) {
      _Alignas(LINE) float columns[LINE_WORDS][PAIR_STRIP];
      for (int i = 0; i < 2; i++)
        transpose(columns[0] + i * WIDTH, PAIR_STRIP, tile->weight + i * WIDTH * tile->stride + line * LINE, tile->stride, 0);
      const float *x = tile->x + line * tile->x_stride;
      for (int pair = 0; pair < LINE_WORDS; pair++)
        UNROLLED for (int i = 0; i < 2; i++, fetched += tile->fetch_step) {
          __builtin_prefetch(fetched, 0, 2);
          vector weight = load(columns[pair] + i * WIDTH, FLOAT32);
          UNROLLED for (int row = 0; row < rows; row++)
            sums[row][i] = add_pairs(weight, splat(x[row * WIDTH + pair]), sums[row][i]);
        }
    }
    UNROLLED for (int row = 0; row < rows; row++)
      UNROLLED for (int i = 0; i < 2; i++) {
        float *to = tile->sums + row * PAIR_STRIP + i * WIDTH;
        if (first) sums[row][i] += load(to, FLOAT32);
        store(to, sums[row][i]);
      }
  }
}

static void pair_strip(const instruction *op, pair_tile strip, int64_t rows) {
  int in_lanes = op->order[0] == PAIRS_IN_LANES;
  int64_t outputs = in_lanes ? TILE_OUTPUTS : PAIR_STRIP, tiles = CEIL_DIV(rows, in_lanes ? TILE_ROWS : TURN_ROWS);
  int64_t tile_rows = CEIL_DIV(rows, tiles), ahead = MAX(outputs * strip.stride, PREFETCH_BYTES);
  strip.fetch_step = CEIL_DIV(LINE, tiles);
  for (int64_t done = 0; done < PAIR_STRIP; done += outputs, strip.sums += outputs, strip.weight += outputs * strip.stride) {
    pair_tile tile = strip;
    tile.fetched = strip.weight + ahead;
    for (int64_t row = 0; row < rows; row += tile_rows) {
      UNROLLED for (int constant = 1; constant <= TURN_ROWS; constant++)
        if (MIN(tile_rows, rows - row) == constant) {
          if (!in_lanes) pairs_in_turn(&tile, op->order[1] * size_of(BFLOAT16) / LINE, constant);
          else if (constant <= TILE_ROWS) pairs_in_lanes(&tile, constant);
        }
      tile.sums += tile_rows * PAIR_STRIP, tile.x += tile_rows * LINE_WORDS;
      tile.fetched += tile.fetch_step * outputs * tile.lines;
    }
  }
}

static void linear_in_pairs(shared_job *job) {
  const instruction *op = job->op;
  int64_t rows = op->size[0] * job->lanes, outputs = op->size[1], lines = op->size[2] * size_of(BFLOAT16) / LINE;
  float *x = fastgen_scratch(rows * (lines * LINE_WORDS + PAIR_STRIP));
  if (!x) {
    job->has_failed = 1;
    return;
  }
  pair_tile strip = {x + rows * lines * LINE_WORDS, x, .x_stride = rows * LINE_WORDS, op->b.stride[0], lines};
  for (int64_t row = 0; row < rows; row++) {
    const char *from = row_of(&op->a, op, row);
    for (int64_t line = 0; line < lines; line++) memcpy(x + (line * rows + row) * LINE_WORDS, from + line * LINE, LINE);
  }
  int64_t task_outputs = CEIL_DIV(outputs, (outputs < 4096 ? 1 : 8) * job->threads * PAIR_STRIP) * PAIR_STRIP;
  for (int64_t start; (start = next_task(job) * task_outputs) < outputs;)
    for (int64_t first = start; first < MIN(start + task_outputs, outputs); first += PAIR_STRIP) {
      int64_t overlap = MAX(first + PAIR_STRIP - outputs, 0);  // the last strip begins early, to end with the weight
      strip.weight = (const char *)op->b.address + (first - overlap) * strip.stride;
      pair_strip(op, strip, rows);
      for (int64_t row = 0; row < rows; row++)
        finish(op, row, first, PAIR_STRIP - overlap, strip.sums + row * PAIR_STRIP + overlap);
    }
}
