// What Python and the instruction sets share. `kernels/program.py` writes these structures.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum dtype { FLOAT32, BFLOAT16, FLOAT16, BOOLEAN };  // only a mask can be boolean
enum code { PRODUCT, COPY, ADD, SUB, MUL, DIV, NEG, RELU, SQUARE, CUBE, RSQRT, LOOKUP, MEAN, ATTEND };
// How the terms of a sum are added up. `panel.h`, `attention.h` and `pairs.h` have the details.
enum order {
  ANY_ORDER,  // the kernel's own
  IN_TURN,
  IN_STRETCHES,  // in turn within each, and then the stretches' sums
  CHAINS_OF_2,
  CHAINS_OF_4,
  CHAINS_OF_8,
  CHAINS_OF_4_OR_8,  // 8 for the keys of a block that fill no group of four
  HALVES_OF_4,
  HALVES_OF_8,
  NEIGHBOURS_OF_4,
  PAIRS_IN_LANES,
  PAIRS_IN_TURN,
};
#define DIMS 4

typedef struct {
  int64_t base;          // 0, or which of the run's bases `address` counts from
  int64_t address;       // 0 with no base: there is no such operand
  int64_t lane_stride;   // in bytes, like all strides
  int64_t dtype;
  int64_t stride[DIMS];
} operand;

// A product has the sizes (rows, outputs, features): out[row][output] = a[row] . b[output] + c[output].
// Attention has (rows, heads, tokens, features). `a` has the queries, and `b` and `c` any new keys and values.
typedef struct {
  int64_t code;
  int64_t size[DIMS];
  operand out, a, b, c;
  int64_t order[2];  // a product's, and the features in one of its blocks. Or that of the scores, and of the values
  int64_t key_heads, is_causal;
  double scale;
} instruction;

// Keys or values [pools, heads, slots, features], or a mask [pools, heads, queries, slots]. The last have no gaps.
typedef struct {
  int64_t address, stride[3];
} slots;

// How some rows of one lane use a layer's pools. They are laid out as lines [pools, pool_rows].
typedef struct {
  int64_t lane, first_row, rows;
  int64_t pools, pool_rows;
  const int64_t *row_of_line;  // NULL if the lines are the rows. A spare line repeats the first of its pool
  int64_t first, count;        // the slots that are read in each pool
  const int64_t *written;      // [rows, tokens], counted through all pools. NULL if row i writes to pool i,
  int64_t first_written;       // from this slot on
  slots mask;                  // which is added to the scores, if it has an address
  int64_t mask_dtype;
} reading;

typedef struct {
  slots keys, values;
} entries;

// A product or an attention, as the threads see it. They take its tasks in turn.
typedef struct {
  const instruction *op;
  int64_t lanes, threads;
  int64_t parts;  // of an attention. Each has its own entries, and its own reading of them
  const entries *stored;
  const reading *reads;
  int64_t next_task, has_failed;
} shared_job;

typedef struct {
  void (*product)(void *job);
  void (*attention)(void *job);
  void (*elementwise)(const instruction *op, int64_t lanes);
} instruction_set;

// The calling thread's own memory, aligned to a cache line, or NULL. It is valid until the next call.
float *fastgen_scratch(size_t floats);

#define LINE 64  // bytes
#define LINE_WORDS (LINE / 4)
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

INLINE int64_t size_of(int dtype) { return dtype == FLOAT32 ? 4 : 2; }

INLINE char *line_of(const operand *tensor, int64_t lane, int64_t i, int64_t j, int64_t k) {
  const int64_t *stride = tensor->stride;
  return (char *)(tensor->address + lane * tensor->lane_stride + i * stride[0] + j * stride[1] + k * stride[2]);
}

INLINE char *slot_of(const slots *stored, int64_t pool, int64_t head, int64_t slot) {
  return (char *)stored->address + pool * stored->stride[0] + head * stored->stride[1] + slot * stored->stride[2];
}
