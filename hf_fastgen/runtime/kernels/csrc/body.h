// The kernels, over the few primitives that an instruction set's file defines.
#include "numbers.h"
//
#include "columns.h"
#include "elementwise.h"
#include "linear.h"
#include "panel.h"
#include "softmax.h"
#include "transposed.h"
//
#include "attention.h"
#ifdef HAS_PAIRS
#include "pairs.h"
#endif

static void product(void *shared) {
  shared_job *job = shared;
  if (job->op->order[0] == IN_TURN) return linear_in_columns(job);
#ifdef HAS_PAIRS
  if (job->op->order[0] != ANY_ORDER) return linear_in_pairs(job);
#endif
  const operand *weight = &job->op->b;
  int is_linear = weight->stride[1] == size_of(weight->dtype);
  (is_linear ? linear : transposed)(job);
}
