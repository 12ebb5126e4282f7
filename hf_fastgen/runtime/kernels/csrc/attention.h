// Attention over pools of keys and values, which are read where they lie. A task has some of the queries that share
// one head of one pool, so it reads each key once. A query's result depends on no other query, nor on the threads.

#define MOST_QUERIES 48
#define SCORES_STRIDE (BLOCK + 16)  // rows that are a power of two apart would compete for the same cache lines

typedef struct {
  char *out;
  const char *mask;
  int64_t seen;  // slots
  float top, total;
} query;

typedef struct {
  const instruction *op;
  int64_t count, padded;  // queries, and features in whole panels
  query queries[MOST_QUERIES];
  float *x, *sums, *spare;  // [count][padded], and four times that for the last
  float *scores;            // [count][SCORES_STRIDE]
  float *panel, *plain;     // [padded][PANEL] or [PANEL][padded], and [WIDTH][padded]
} attention_task;

INLINE void prefetch(const char *from, int64_t bytes) {
  for (int64_t line = 0; line < bytes; line += LINE) __builtin_prefetch(from + line);
}

INLINE void add_to(float *restrict to, const float *restrict from, int64_t count) {
  for (int64_t i = 0; i < count; i++) to[i] += from[i];
}

// Widens `count` keys or values into rows of `padded` features.
INLINE void widen(const attention_task *task, float *to, const char *from, int64_t stride, int64_t count, int dtype) {
  int64_t features = task->op->size[3];
  for (int64_t slot = 0; slot < count; slot++, to += task->padded, from += stride) {
    prefetch(from + PANEL * stride, features * size_of(dtype));
    read_typed(to, from, size_of(dtype), features, dtype);
    if (features < task->padded) memset(to + features, 0, (task->padded - features) * sizeof *to);
  }
}

// Lays up to PANEL keys side by side. The panel's other columns keep what they had, and their scores are not read.
INLINE void pack_keys(const attention_task *task, const char *keys, int64_t stride, int64_t count, int dtype) {
  int64_t bytes = task->op->size[3] * size_of(dtype);
  for (int64_t first = 0; first < count; first += WIDTH, keys += WIDTH * stride) {
    float *to = task->panel + first;
    if (dtype == FLOAT16 || bytes % LINE || first + WIDTH > count) {
      WITH_DTYPE(dtype, widen, task, task->plain, keys, stride, MIN(WIDTH, count - first));
      for (int64_t feature = 0; feature < task->op->size[3]; feature += LINE_WORDS)
        transpose(to + feature * PANEL, PANEL, (const char *)(task->plain + feature), task->padded * sizeof(float), 0);
      continue;
    }
    for (int64_t done = 0; done < bytes; done += LINE) {
      for (int key = 0; key < WIDTH; key++) __builtin_prefetch(keys + (PANEL + key) * stride + done);
      transpose(to + done / size_of(dtype) * PANEL, PANEL, keys + done, stride, dtype == BFLOAT16);
    }
  }
}

// With many queries, MKL sums so many of the terms in turn, and then adds that to the result.
INLINE int64_t stretch_of(int64_t terms, int64_t order) {
  return order != IN_STRETCHES || terms <= 192 ? terms : MIN(terms / 2, 192);
}

// The block has `count` keys, and no query sees more than `seen` of them.
static void score_block(attention_task *task, const char *keys, int64_t stride, int64_t seen, int64_t count) {
  const instruction *op = task->op;
  int64_t order = op->order[0], terms = CEIL_DIV(op->size[3], 8) * 8;
  for (int64_t first = 0; first < seen; first += PANEL) {
    WITH_DTYPE(op->a.dtype, pack_keys, task, keys + first * stride, stride, MIN(PANEL, seen - first));
    float *scores = task->scores + first;
    panel_product p = {scores, task->x, task->panel, SCORES_STRIDE, task->padded, PANEL, stretch_of(terms, order)};
    multiply_panel(p, task->count, order, 1);
    p.sums = task->spare, p.sums_stride = PANEL;
    for (int64_t done = p.terms; done < terms; done += p.terms) {
      p.x = task->x + done, p.panel = task->panel + done * PANEL, p.terms = MIN(p.terms, terms - done);
      multiply_panel(p, task->count, order, 1);
      for (int64_t i = 0; i < task->count; i++) add_to(scores + i * SCORES_STRIDE, p.sums + i * PANEL, PANEL);
    }
    int64_t left_over = count % 4, place = count - left_over - first;
    if (order != CHAINS_OF_4_OR_8 || !left_over || place >= PANEL) continue;
    multiply_panel(p, task->count, CHAINS_OF_8, 1);
    for (int64_t i = 0; i < task->count; i++)
      memcpy(scores + i * SCORES_STRIDE + place, p.sums + i * PANEL + place, left_over * sizeof(float));
  }
}

// Turns the scores of the block at slot `first` into weights, and scales the earlier blocks' sums to match.
static void weigh_block(attention_task *task, int64_t first, int64_t seen, int64_t count, int mask_dtype) {
  const instruction *op = task->op;
  int64_t end = CEIL_DIV(seen, WIDTH) * WIDTH, mask_size = mask_dtype == BOOLEAN ? 1 : size_of(mask_dtype);
  for (int64_t i = 0; i < task->count; i++) {
    query *own = task->queries + i;
    float *scores = task->scores + i * SCORES_STRIDE, *sums = task->sums + i * task->padded;
    const char *mask = own->mask ? own->mask + first * mask_size : NULL;
    mask_scores(scores, own->seen < first ? 0 : MIN(own->seen - first, seen), end, op->scale, mask, mask_dtype);
    float top = largest(scores, end, own->top);
    if (top == -INFINITY) {  // all keys so far are hidden
      memset(scores, 0, end * sizeof *scores);
      continue;
    }
    float total = op->order[0] == ANY_ORDER ? weigh_precisely(scores, end, top)
                                            : weigh_as_torch(scores, end, top, count, op->a.dtype);
    float decay = first ? expf(own->top - top) : 0;
    own->top = top, own->total = top != top ? top : fmaf(decay, own->total, total);
    for (int64_t k = 0; first && k < task->padded; k += WIDTH) store(sums + k, load(sums + k, FLOAT32) * decay);
  }
}

// Adds `terms` weighted values to `sums`.
static void add_values(const attention_task *task, float *sums, const float *weights, const char *values, int64_t stride,
                       int64_t terms, int64_t order) {
  const instruction *op = task->op;
  int is_in_place = op->a.dtype == FLOAT32 && op->size[3] == task->padded;
  for (int64_t first = 0; first < terms; first += PANEL) {
    panel_product p = {sums, weights + first, task->panel, task->padded, SCORES_STRIDE, task->padded, MIN(PANEL, terms - first)};
    if (is_in_place) p.panel = (const float *)(values + first * stride), p.panel_stride = stride / sizeof(float);
    else WITH_DTYPE(op->a.dtype, widen, task, task->panel, values + first * stride, stride, p.terms);
    for (int64_t feature = 0; feature < task->padded; feature += PANEL, p.sums += PANEL, p.panel += PANEL)
      multiply_panel(p, task->count, order, 0);
  }
}

// Slot k goes to partial sum k % `chains`. These are added up by halves, and the slots that are left over follow.
static void add_in_chains(attention_task *task, const char *values, int64_t stride, int64_t seen, int64_t chains) {
  int64_t size = task->count * task->padded, length = seen / chains, whole = length * chains;
  for (float *weights = task->scores; weights < task->scores + task->count * SCORES_STRIDE; weights += SCORES_STRIDE) {
    float plain[BLOCK];
    memcpy(plain, weights, whole * sizeof *plain);
    for (int64_t chain = 0; chain < chains; chain++)
      for (int64_t k = 0; k < length; k++) weights[chain * length + k] = plain[k * chains + chain];
  }
  memset(task->spare, 0, chains * size * sizeof(float));
  for (int64_t chain = 0; chain < chains; chain++)
    add_values(task, task->spare + chain * size, task->scores + chain * length, values + chain * stride, chains * stride,
               length, IN_TURN);
  for (int64_t half = chains / 2; half; half /= 2) add_to(task->spare, task->spare + half * size, half * size);
  add_to(task->sums, task->spare, size);
  add_values(task, task->sums, task->scores + whole, values + whole * stride, stride, seen - whole, IN_TURN);
}

static void sum_block(attention_task *task, const char *values, int64_t stride, int64_t seen, int64_t count) {
  int64_t order = task->op->order[1], size = task->count * task->padded, stretch = stretch_of(count, order);
  if (order == CHAINS_OF_2 || order == CHAINS_OF_4) return add_in_chains(task, values, stride, seen, order == CHAINS_OF_2 ? 2 : 4);
  if (order != IN_STRETCHES) return add_values(task, task->sums, task->scores, values, stride, seen, order);
  for (int64_t first = 0; first < seen; first += stretch) {
    memset(task->spare, 0, size * sizeof(float));
    add_values(task, task->spare, task->scores + first, values + first * stride, stride, MIN(stretch, seen - first), IN_TURN);
    add_to(task->sums, task->spare, size);
  }
}

// A pool's queries for one of its heads count through its lines, their tokens, and the heads of the group.
static void load_queries(attention_task *task, const reading *read, int64_t pool, int64_t key_head, int64_t first) {
  const instruction *op = task->op;
  int64_t group = op->size[1] / op->key_heads, tokens = op->size[2];
  memset(task->x, 0, task->count * task->padded * sizeof(float));
  memset(task->sums, 0, task->count * task->padded * sizeof(float));
  const int64_t *rows = read->row_of_line ? read->row_of_line + pool * read->pool_rows : NULL;
  for (int64_t i = 0; i < task->count; i++) {
    int64_t head = key_head * group + (first + i) % group, place = (first + i) / group;
    int64_t token = place % tokens, line = place / tokens;
    int64_t row = read->first_row + (rows ? rows[line] : pool * read->pool_rows + line);
    int is_spare = rows && line && rows[line] == rows[0];
    task->queries[i] = (query){
        .out = is_spare ? NULL : line_of(&op->out, read->lane, row, head, token),
        .mask = read->mask.address ? slot_of(&read->mask, pool, head, place) : NULL,
        .seen = op->is_causal ? MIN(token + 1, read->count) : read->count,
        .top = -INFINITY,
    };
    const char *from = line_of(&op->a, read->lane, row, head, token);
    read_many(task->x + i * task->padded, from, op->a.stride[3], op->size[3], op->a.dtype);
  }
}

static void attend(attention_task *task, const entries *stored, const reading *read, int64_t pool, int64_t key_head) {
  const instruction *op = task->op;
  int64_t most_seen = 0;
  for (int64_t i = 0; i < task->count; i++) most_seen = MAX(most_seen, task->queries[i].seen);
  for (int64_t first = 0; first < most_seen; first += BLOCK) {
    int64_t count = MIN(BLOCK, read->count - first), seen = MIN(count, most_seen - first), slot = read->first + first;
    score_block(task, slot_of(&stored->keys, pool, key_head, slot), stored->keys.stride[2], seen, count);
    const char *values = slot_of(&stored->values, pool, key_head, slot);
    for (int64_t k = 0; k < MIN(PANEL, seen); k++)
      prefetch(values + k * stored->values.stride[2], op->size[3] * size_of(op->a.dtype));
    weigh_block(task, first, seen, count, read->mask_dtype);
    sum_block(task, values, stored->values.stride[2], seen, count);
  }
  for (int64_t i = 0; i < task->count; i++) {
    const query *own = task->queries + i;
    float *sums = task->sums + i * task->padded, share = 1 / (own->total == 0 ? 1 : own->total);
    for (int64_t k = 0; k < task->padded; k += WIDTH) store(sums + k, load(sums + k, FLOAT32) * share);
    if (own->out) write_many(own->out, sums, op->out.stride[3], op->size[3], op->out.dtype);
  }
}

static void attention(void *shared) {
  shared_job *job = shared;
  const instruction *op = job->op;
  attention_task task = {.op = op, .padded = CEIL_DIV(op->size[3], PANEL) * PANEL};
  int64_t by_query = MOST_QUERIES * task.padded, heads = 0;
  if (!(task.x = fastgen_scratch(6 * by_query + MOST_QUERIES * SCORES_STRIDE + (PANEL + WIDTH) * task.padded))) {
    job->has_failed = 1;
    return;
  }
  task.sums = task.x + by_query, task.spare = task.sums + by_query, task.scores = task.spare + 4 * by_query;
  task.panel = task.scores + MOST_QUERIES * SCORES_STRIDE, task.plain = task.panel + PANEL * task.padded;

  for (int64_t i = 0; i < job->parts; i++) heads += job->reads[i].pools * op->key_heads;
  int64_t number = next_task(job), least_shares = CEIL_DIV(job->threads, heads);  // so that no thread is idle
  for (int64_t i = 0, done = 0; i < job->parts; i++) {
    const reading *read = job->reads + i;
    int64_t queries = read->pool_rows * op->size[2] * (op->size[1] / op->key_heads);
    int64_t share = MIN(MOST_QUERIES, CEIL_DIV(queries, least_shares)), shares = CEIL_DIV(queries, share);
    int64_t tasks = read->pools * op->key_heads * shares;
    for (; number < done + tasks; number = next_task(job)) {
      int64_t head = (number - done) / shares, first = (number - done) % shares * share;
      task.count = MIN(share, queries - first);
      load_queries(&task, read, head / op->key_heads, head % op->key_heads, first);
      attend(&task, job->stored + i, read, head / op->key_heads, head % op->key_heads);
    }
    done += tasks;
  }
}
