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
    else memset(block, 0, 64 + floats * sizeof(float)), *block = floats;
    pthread_setspecific(scratch_key, block);
  }
  return block ? (float *)((char *)block + 64) : NULL;
}

static void write_slots(const slots *stored, const operand *added, const instruction *op, const reading *read) {
  int64_t tokens = op->size[2], bytes = op->size[3] * size_of(added->dtype);
  for (int64_t row = 0; row < read->rows; row++)
    for (int64_t head = 0; head < op->key_heads; head++)
      for (int64_t token = 0; token < tokens; token++) {
        char *to = read->written ? slot_of(stored, 0, head, read->written[row * tokens + token])
                                 : slot_of(stored, row, head, read->first_written + token);
        memcpy(to, line_of(added, read->lane, read->first_row + row, head, token), bytes);
      }
}

// Puts new keys and values into their slots, in all lanes before any attends: a draft's lanes read each other's.
// Returns the multiplications that the attention will take.
static int64_t begin_attention(const shared_job *job) {
  const instruction *op = job->op;
  int64_t scores = 0;
  for (int64_t i = 0; i < job->parts; i++) {
    const reading *read = job->reads + i;
    if (op->b.address) write_slots(&job->stored[i].keys, &op->b, op, read);
    if (op->c.address) write_slots(&job->stored[i].values, &op->c, op, read);
    scores += read->rows * op->size[1] * op->size[2] * read->count;
  }
  return 2 * scores * op->size[3];
}

// Runs `count` instructions on `lanes` copies of their buffers. Returns 0 if memory ran out.
// For each attention in turn, `parts` has a number, and then so many `entries` and so many `reading`s.
EXPORT int fastgen_run(const instruction_set *set, parallel_function *parallel, int64_t threads,
                       const instruction *program, int64_t count, int64_t lanes, const int64_t *bases,
                       const int64_t *parts) {
  for (int64_t place = 0; place < count; place++) {
    instruction op = program[place];
    operand *operands[] = {&op.out, &op.a, &op.b, &op.c};
    for (int i = 0; i < 4; i++)
      if (operands[i]->base) operands[i]->address += bases[operands[i]->base - 1];
    if (op.code != PRODUCT && op.code != ATTEND) {
      set->elementwise(&op, lanes);
      continue;
    }
    shared_job job = {&op, lanes};
    int64_t work = op.size[0] * lanes * op.size[1] * op.size[2];
    if (op.code == ATTEND) {
      job.parts = parts[0], job.stored = (const entries *)(parts + 1);
      job.reads = (const reading *)(job.stored + job.parts);
      parts = (const int64_t *)(job.reads + job.parts);
      work = begin_attention(&job);
    }
    void (*kernel)(void *) = op.code == ATTEND ? set->attention : set->product;
    job.threads = work >= LEAST_SHARED_WORK ? threads : 1;
    if (job.threads > 1) parallel(kernel, &job, threads, 0);
    else kernel(&job);
    if (job.has_failed) return 0;
  }
  return 1;
}
