// Checks one instruction set against plain loops. scripts/check_kernels.sh builds and runs it.
// Each tensor is a heap block of exactly its size, so that AddressSanitizer sees any access past it.
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

//
#include "tensors.h"
//
#include "attention_cases.h"
#include "product_cases.h"
//
#include "elementwise_cases.h"

static int has_pairs(const char *name) {
#if defined(EMULATED_AVX512)
  return 1;
#elif defined(__x86_64__)
  return !strcmp(name, "AVX-512") && __builtin_cpu_supports("avx512bf16");
#else
  return 0;
#endif
}

int main(int count, char **arguments) {
  if (count != 2) return puts("Name an instruction set."), 2;
#ifdef EMULATED_AVX512
  set = &fastgen_avx512;
#else
  set = fastgen_instruction_set(arguments[1]);
#endif
  if (!set) return printf("This CPU has no %s.\n", arguments[1]), 2;
  // Past each size at which the kernels begin another block, strip or task.
  const int64_t large[][3] = {{200, 9, 70}, {26, 6, 2200}, {50, 600, 9}, {1, 13000, 5}, {2, 140, 577}};
  for (int dtype = FLOAT32; dtype <= FLOAT16; dtype++)
    for (int is_transposed = 0; is_transposed < 2; is_transposed++) {
      for (int i = 0; i < 5; i++) check_product(large[i][0], large[i][1], large[i][2], 1, dtype, is_transposed);
      for (int i = 0; i < 42; i++)
        check_product(1 + i % 14, 1 + below(140), 1 + below(280), below(4) ? 1 : 2, dtype, is_transposed);
    }
  const int orders[] = {IN_TURN, PAIRS_IN_LANES, PAIRS_IN_TURN};
  for (int order = 0; order < (has_pairs(arguments[1]) ? 3 : 1); order++)
    for (int i = 0; i < 36; i++) {
      int64_t rows = 1 + (i < 24 ? i : below(130)), features = 32 * (1 + below(i % 8 == 1 ? 40 : 4));
      check_in_order(orders[order], rows, 48 + below(i ? 100 : 4200), features, 1 + below(2));
    }
  for (int i = 0; i < 300; i++) check_attention(i % 3, i / 3 % 10, i % 7 ? 1 + below(80) : 490 + below(600));
  for (int code = COPY; code <= MEAN; code++)
    for (int i = 0; i < 40; i++) check_elementwise(code, 1 + below(i % 4 ? 70 : 1200));
  for (int i = 0; i < 8; i++) check_elementwise(MEAN, i % 2 ? 9000 + below(9000) : 140000 + below(140000));
  printf("%s: %ld values agree. %ld instructions ran on several threads.\n", arguments[1], compared, shared_runs);
  return !shared_runs;
}
