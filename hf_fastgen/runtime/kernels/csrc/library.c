// The entry points. Python loads them with ctypes, which releases the GIL. Nothing here links against torch.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "team.h"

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

// Takes its parts from the start of `*parts`, and moves that on.
static shared_job attention_job(const instruction *op, const int64_t **parts) {
  shared_job job = {op, .parts = **parts, .stored = (const entries *)(*parts + 1)};
  job.reads = (const reading *)(job.stored + job.parts);
  *parts = (const int64_t *)(job.reads + job.parts);
  return job;
}

// Puts new keys and values into their slots, in all lanes before any attends: a draft's lanes read each other's.
static void write_cache(const shared_job *job) {
  const instruction *op = job->op;
  for (int64_t i = 0; i < job->parts && op->b.address; i++) {
    write_slots(&job->stored[i].keys, &op->b, op, job->reads + i);
    write_slots(&job->stored[i].values, &op->c, op, job->reads + i);
  }
}

static int64_t multiplications(const shared_job *job) {
  const int64_t *size = job->op->size;
  if (job->op->code == PRODUCT) return job->lanes * size[0] * size[1] * size[2];
  int64_t scores = 0;
  for (int64_t i = 0; i < job->parts; i++) scores += job->reads[i].rows * size[1] * size[2] * job->reads[i].count;
  return 2 * scores * size[3];
}

typedef struct {
  const instruction_set *set;
  const instruction *program;
  int64_t count, lanes, threads;
  const int64_t *bases, *parts;
  int64_t has_leader, has_failed;
  team team;
} program_run;

static instruction placed(const program_run *run, int64_t place) {
  instruction op = run->program[place];
  operand *operands[] = {&op.out, &op.a, &op.b, &op.c};
  for (int i = 0; i < 4; i++)
    if (operands[i]->base) operands[i]->address += run->bases[operands[i]->base - 1];
  return op;
}

static int is_elementwise(const instruction *op) { return op->code != PRODUCT && op->code != ATTEND; }

// Elementwise instructions that follow each other. A task takes some lanes through all of them.
typedef struct {
  const program_run *run;
  int64_t first, end, task_lanes, next_lane;
} elementwise_job;

static void elementwise_tasks(void *shared) {
  elementwise_job *job = shared;
  const program_run *run = job->run;
  for (int64_t lane; (lane = __atomic_fetch_add(&job->next_lane, job->task_lanes, __ATOMIC_RELAXED)) < run->lanes;)
    for (int64_t place = job->first; place < job->end; place++) {
      instruction op = placed(run, place);
      operand *operands[] = {&op.out, &op.a, &op.b, &op.c};
      for (int i = 0; i < 4; i++) operands[i]->address += lane * operands[i]->lane_stride;
      run->set->elementwise(&op, MIN(job->task_lanes, run->lanes - lane));
    }
}

static void lead(program_run *run) {
  for (int64_t place = 0; place < run->count && !run->has_failed;) {
    if (is_elementwise(run->program + place)) {
      elementwise_job job = {run, place, .task_lanes = CEIL_DIV(run->lanes, run->threads)};
      while (place < run->count && is_elementwise(run->program + place)) job.end = ++place;
      work_together(&run->team, elementwise_tasks, &job, job.task_lanes < run->lanes);
      continue;
    }
    instruction op = placed(run, place++);
    shared_job job = op.code == ATTEND ? attention_job(&op, &run->parts) : (shared_job){&op, run->lanes};
    write_cache(&job);
    job.threads = multiplications(&job) >= LEAST_SHARED_WORK ? run->threads : 1;
    work_together(&run->team, op.code == ATTEND ? run->set->attention : run->set->product, &job, job.threads > 1);
    run->has_failed = job.has_failed;
  }
  dismiss(&run->team);
}

static void lead_or_help(void *shared) {
  program_run *run = shared;
  if (__atomic_exchange_n(&run->has_leader, 1, __ATOMIC_RELAXED)) help(&run->team);
  else lead(run);
}

// Whether a second thread would have started before the first is done.
static int is_worth_threads(const program_run *run) {
  const int64_t *parts = run->parts;
  for (const instruction *op = run->program; op < run->program + run->count && run->threads > 1; op++) {
    if (is_elementwise(op)) continue;
    shared_job job = op->code == ATTEND ? attention_job(op, &parts) : (shared_job){op, run->lanes};
    if (multiplications(&job) >= LEAST_SHARED_WORK) return 1;
  }
  return 0;
}

// Runs `count` instructions on `lanes` copies of their buffers. Returns 0 if memory ran out.
// For each attention in turn, `parts` has a number, and then so many `entries` and so many `reading`s.
EXPORT int fastgen_run(const instruction_set *set, parallel_function *parallel, int64_t threads,
                       const instruction *program, int64_t count, int64_t lanes, const int64_t *bases,
                       const int64_t *parts) {
  program_run run = {set, program, count, lanes, threads, bases, parts};
  if (is_worth_threads(&run)) parallel(lead_or_help, &run, threads, 0);
  else run.threads = 1, lead(&run);
  return !run.has_failed;
}
