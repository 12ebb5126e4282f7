// Attention against a softmax in double precision. Python checks its orders against torch's bits.

#define MOST_LANES 2
#define MOST_ROWS 6
#define MOST_TOKENS 20

static const int64_t ORDERS[10][2] = {
    {CHAINS_OF_4, HALVES_OF_4}, {CHAINS_OF_4_OR_8, IN_TURN}, {HALVES_OF_4, HALVES_OF_8},
    {CHAINS_OF_4, NEIGHBOURS_OF_4}, {CHAINS_OF_4, CHAINS_OF_4}, {CHAINS_OF_4, CHAINS_OF_2},
    {IN_STRETCHES, IN_STRETCHES},  // and the others are ANY_ORDER
};

// All pools of one head follow each other, as in the cache.
static slots pools_of(int dtype, int64_t pools, int64_t heads, int64_t size, int64_t features) {
  operand made = tensor(dtype, (int64_t[]){heads, pools * size, features}, 3, 1, 1, ORDINARY);
  return (slots){made.address, {size * made.stride[1], made.stride[0], made.stride[1]}};
}

// A boolean one hides about a third of the slots, and now and then all of a query's.
static slots mask_of(int dtype, int64_t pools, int64_t heads, int64_t queries, int64_t count) {
  if (dtype != BOOLEAN) {
    operand made = tensor(dtype, (int64_t[]){pools, heads, queries, count}, 4, 1, 1, ORDINARY);
    return (slots){made.address, {made.stride[0], made.stride[1], made.stride[2]}};
  }
  char *sees = malloc(pools * queries * count);
  for (int64_t query = 0; query < pools * queries; query++)
    for (int64_t slot = 0, first = below(4) ? 0 : below(2 * count); slot < count; slot++)
      sees[query * count + slot] = slot >= first && below(3);
  return (slots){(int64_t)sees, {queries * count, 0, count}};
}

// `place` counts the queries of the pool's lines.
static void check_query(const instruction *op, const entries *stored, const reading *read, int64_t pool, int64_t place,
                        int64_t row, int64_t head) {
  int64_t token = place % op->size[2], features = op->size[3], key_head = head / (op->size[1] / op->key_heads);
  int dtype = op->a.dtype;
  double total = 0, *sums = calloc(features, sizeof *sums);
  for (int64_t slot = 0; slot < (op->is_causal ? MIN(token + 1, read->count) : read->count); slot++) {
    const char *key = slot_of(&stored->keys, pool, key_head, read->first + slot);
    const char *value = slot_of(&stored->values, pool, key_head, read->first + slot);
    double score = 0;
    for (int64_t k = 0; k < features; k++)
      score += op->scale * VALUE(op->a, read->lane, row, head, token, k) * get(key + k * bytes_of(dtype), dtype);
    if (read->mask.address) {
      const char *mask = slot_of(&read->mask, pool, head, place);
      if (read->mask_dtype != BOOLEAN) score += get(mask + slot * bytes_of(read->mask_dtype), read->mask_dtype);
      else if (!mask[slot]) continue;
    }
    total += exp(score);
    for (int64_t k = 0; k < features; k++) sums[k] += exp(score) * get(value + k * bytes_of(dtype), dtype);
  }
  // The values are below 8, and torch's orders round the weights to half precision.
  double most_error = op->order[0] == ANY_ORDER ? 1e-4 : dtype == BFLOAT16 ? 0.04 : 0.008;
  for (int64_t k = 0; k < features; k++) {
    float found = VALUE(op->out, read->lane, row, head, token, k), wanted = total ? sums[k] / total : 0;
    expect(op, fabsf(found - wanted) <= most_error ? wanted : found, wanted);
  }
  free(sums);
}

static void check_written(const instruction *op, const operand *added, const slots *stored, const reading *read) {
  for (int64_t i = 0; i < read->rows * op->size[2] * op->key_heads; i++) {
    int64_t head = i % op->key_heads, token = i / op->key_heads % op->size[2], row = i / op->key_heads / op->size[2];
    const char *slot = read->written ? slot_of(stored, 0, head, read->written[row * op->size[2] + token])
                                     : slot_of(stored, row, head, read->first_written + token);
    for (int64_t k = 0; k < op->size[3]; k++)
      expect(op, get(slot + k * bytes_of(added->dtype), added->dtype), VALUE(*added, read->lane, row, head, token, k));
  }
}

static void check_attention(int dtype, int order, int64_t count) {
  const int64_t widths[] = {1, 8, 20, 32, 64, 64, 72, 128, 200, 256};
  int64_t is_small = count < 100, features = widths[below(is_small ? 10 : 6)], key_heads = 1 + below(2);
  int64_t heads = key_heads * (1 + below(3)), tokens = below(2) ? 1 : 1 + below(is_small ? MOST_TOKENS : 3);
  int64_t lanes = 1 + below(MOST_LANES), pools = 1 + below(2), pool_rows = 1 + below(MOST_ROWS / 2);
  int has_spare_line = pool_rows > 1 && below(2), writes = below(3);
  int64_t lines = pools * pool_rows, rows = lines - has_spare_line, size = count + pool_rows * tokens;

  instruction op = {.code = ATTEND, .size = {rows, heads, tokens, features}, .key_heads = key_heads};
  op.is_causal = !below(4), op.scale = 0.5 / sqrt(features);
  if (dtype != FLOAT32) memcpy(op.order, ORDERS[order], sizeof op.order);
  op.out = tensor(FLOAT32, op.size, DIMS, lanes, 1 + below(2), ORDINARY);
  op.a = tensor(dtype, op.size, DIMS, lanes, 1 + below(2), ORDINARY);
  int64_t added[] = {rows, key_heads, tokens, features}, row_of_line[MOST_ROWS], written[MOST_ROWS * MOST_TOKENS];
  if (writes) op.b = tensor(dtype, added, DIMS, lanes, 1, ORDINARY), op.c = tensor(dtype, added, DIMS, lanes, 1, ORDINARY);
  for (int64_t line = 0; line < lines; line++) {
    row_of_line[line] = !has_spare_line ? line : line < rows ? rows - 1 - line : row_of_line[lines - pool_rows];
    for (int64_t token = 0; line < rows && token < tokens; token++)
      written[row_of_line[line] * tokens + token] = line / pool_rows * size + count + line % pool_rows * tokens + token;
  }

  int64_t *parts = malloc(sizeof *parts + lanes * (sizeof(entries) + sizeof(reading)));
  entries *stored = (entries *)(parts + 1);
  reading *reads = (reading *)(stored + (parts[0] = lanes));
  for (int64_t lane = 0; lane < lanes; lane++) {
    stored[lane].keys = pools_of(dtype, pools, key_heads, size, features);
    stored[lane].values = pools_of(dtype, pools, key_heads, size, features);
    reads[lane] = (reading){lane, 0, rows, pools, pool_rows, has_spare_line ? row_of_line : NULL, size - count, count};
    reads[lane].written = pool_rows > 1 || below(2) ? written : NULL, reads[lane].first_written = count;
    reads[lane].mask_dtype = below(2) ? BOOLEAN : below(3);
    if (below(2)) reads[lane].mask = mask_of(reads[lane].mask_dtype, pools, heads, pool_rows * tokens, count);
  }
  run(op, lanes, parts);

  for (int64_t lane = 0; lane < lanes; lane++) {
    const reading *read = reads + lane;
    if (writes) check_written(&op, &op.b, &stored[lane].keys, read), check_written(&op, &op.c, &stored[lane].values, read);
    for (int64_t i = 0; i < rows * tokens * heads; i++) {
      int64_t query = i / heads, line = query / tokens;
      check_query(&op, stored + lane, read, line / pool_rows, query % (pool_rows * tokens), row_of_line[line], i % heads);
    }
    free((void *)stored[lane].keys.address), free((void *)stored[lane].values.address), free((void *)read->mask.address);
  }
  free(parts), release(&op);
}
