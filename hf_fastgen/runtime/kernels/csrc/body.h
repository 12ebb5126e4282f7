// The kernels, over the few primitives that an instruction set's file defines.
#include "numbers.h"
//
#include "elementwise.h"
#include "linear.h"
#include "transposed.h"

static void product(void *shared) {
  product_job *job = shared;
  const operand *weight = &job->op->b;
  int is_linear = weight->stride[1] == size_of(weight->dtype);
  (is_linear ? linear : transposed)(job);
}
