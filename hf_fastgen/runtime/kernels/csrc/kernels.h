// What Python and the instruction sets share. `kernels/program.py` writes these structures.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum dtype { FLOAT32, BFLOAT16, FLOAT16 };
enum code { PRODUCT, COPY, ADD, SUB, MUL, DIV, NEG, RELU, SQUARE, CUBE, RSQRT, LOOKUP, MEAN };
#define DIMS 4

typedef struct {
  int64_t base;          // 0, or which of the run's bases `address` counts from
  int64_t address;       // 0 with no base: there is no such operand
  int64_t lane_stride;   // in bytes, like all strides
  int64_t dtype;
  int64_t stride[DIMS];
} operand;

// A product has the sizes (rows, outputs, features): out[row][output] = a[row] . b[output] + c[output].
typedef struct {
  int64_t code;
  int64_t size[DIMS];
  operand out, a, b, c;
} instruction;

// One product, as the threads see it. They take its tasks in turn.
typedef struct {
  const instruction *op;
  int64_t lanes, threads;
  int64_t next_task, has_failed;
} product_job;

typedef struct {
  void (*product)(void *job);
  void (*elementwise)(const instruction *op, int64_t lanes);
} instruction_set;

// The calling thread's own memory, aligned to a cache line, or NULL. It is valid until the next call.
float *fastgen_scratch(size_t floats);

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
