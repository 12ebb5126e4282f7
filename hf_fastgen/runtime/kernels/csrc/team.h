// Keeps OpenMP's threads at hand for a whole program. OpenMP would put them to sleep between two instructions whenever
// the process has more threads than cores. One thread leads, and waits only for those that have joined in a piece of
// work, so a thread that has lost its core holds up nobody.
#include <sched.h>

#define SPINS 4096  // after which a waiting thread offers its core to others

typedef struct {
  void (*work)(void *);
  void *job;
  int64_t turn;  // odd while the work is open, and -1 once there is no more
  int64_t helpers;
} team;

#define READ(word) __atomic_load_n(&(word), __ATOMIC_SEQ_CST)
#define INCREASE(word, by) __atomic_fetch_add(&(word), by, __ATOMIC_SEQ_CST)

static void idle(int64_t spins) {
  if (spins > SPINS) sched_yield();
#ifdef __x86_64__
  else __builtin_ia32_pause();
#endif
}

// Each thread that calls `work` takes tasks of the job until none is left.
static void work_together(team *all, void (*work)(void *), void *job, int wants_help) {
  if (!wants_help) return work(job);
  all->work = work, all->job = job;
  INCREASE(all->turn, 1);
  work(job);
  INCREASE(all->turn, 1);
  for (int64_t spins = 0; READ(all->helpers); spins++) idle(spins);
}

static void dismiss(team *all) { __atomic_store_n(&all->turn, -1, __ATOMIC_SEQ_CST); }

static void help(team *all) {
  for (int64_t turn, done = 0, spins = 0; (turn = READ(all->turn)) >= 0; idle(spins++)) {
    if (turn % 2 == 0 || turn == done) continue;
    INCREASE(all->helpers, 1);
    if (READ(all->turn) == turn) all->work(all->job);  // or the leader may have gone on without this thread
    INCREASE(all->helpers, -1);
    done = turn, spins = 0;
  }
}
