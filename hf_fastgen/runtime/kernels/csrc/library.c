// The entry points. Python loads them with ctypes, which releases the GIL. Nothing here links against torch.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#define EXPORT __attribute__((visibility("default")))
#define LEAST_SHARED_WORK (1 << 15)  // multiplications; fewer are done before a second thread has started

extern const instruction_set fastgen_avx2, fastgen_avx512, fastgen_neon;

// OpenMP's `GOMP_parallel`, from the copy that torch has loaded, so the work runs on torch's own threads.
typedef void parallel_function(void (*work)(void *), void *data, unsigned threads, unsigned flags);

// The instruction set of that name, if this CPU has it.
EXPORT const instruction_set *fastgen_instruction_set(const char *name) {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return NULL;
  if (!strcmp(name, "AVX2")) return &fastgen_avx2;
  if (!strcmp(name, "AVX-512") && __builtin_cpu_supports("avx512f")) return &fastgen_avx512;
#elif defined(__aarch64__)
  if (!strcmp(name, "NEON")) return &fastgen_neon;
#endif
  return NULL;
}

static pthread_key_t scratch_key;
static pthread_once_t has_key = PTHREAD_ONCE_INIT;
static void make_key(void) { pthread_key_create(&scratch_key, free); }

float *fastgen_scratch(size_t floats) {
  pthread_once(&has_key, make_key);
  size_t *block = pthread_getspecific(scratch_key);  // its first cache line holds its size
  if (!block || *block < floats) {
    free(block);
    if (posix_memalign((void **)&block, 64, 64 + floats * sizeof(float))) block = NULL;
    else *block = floats;
    pthread_setspecific(scratch_key, block);
  }
  return block ? (float *)((char *)block + 64) : NULL;
}

// Runs `count` instructions on `lanes` copies of their buffers. Returns 0 if memory ran out.
EXPORT int fastgen_run(const instruction_set *set, parallel_function *parallel, int64_t threads,
                       const instruction *program, int64_t count, int64_t lanes, const int64_t *bases) {
  for (int64_t place = 0; place < count; place++) {
    instruction op = program[place];
    operand *operands[] = {&op.out, &op.a, &op.b, &op.c};
    for (int i = 0; i < 4; i++)
      if (operands[i]->base) operands[i]->address += bases[operands[i]->base - 1];
    if (op.code != PRODUCT) {
      set->elementwise(&op, lanes);
      continue;
    }
    int is_shared = threads > 1 && op.size[0] * lanes * op.size[1] * op.size[2] >= LEAST_SHARED_WORK;
    product_job job = {&op, lanes, is_shared ? threads : 1, 0, 0};
    if (is_shared) parallel(set->product, &job, threads, 0);
    else set->product(&job);
    if (job.has_failed) return 0;
  }
  return 1;
}
