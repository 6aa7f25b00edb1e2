/* One pool of threads for the process. They start when first needed, spin briefly between jobs, since the
   next layer's comes within microseconds, and then sleep. The caller always works too, so a job finishes
   even if no worker gets a core. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

#include "denormals.h"
#include "fastinfer.h"

#define SPIN_NANOSECONDS 200000
#define INDEX_BITS 24 /* a larger job is done in several rounds */
#define INDEX_MASK ((1 << INDEX_BITS) - 1)

static struct {
    pthread_mutex_t job_lock; /* held for the length of a job */
    int workers;
    fi_task task;
    void *data;
    int64_t base;
    /* The job's thread limit, and the end and the start of the range of tasks that nobody has taken. One
       word, so that a worker which was held up cannot take a task by the terms of an earlier job. */
    _Alignas(64) _Atomic uint64_t unclaimed;
    _Alignas(64) _Atomic int64_t unfinished;
    _Alignas(64) pthread_mutex_t idle_lock;
    pthread_cond_t has_work;
    _Atomic int sleepers;
} pool = {
    .job_lock = PTHREAD_MUTEX_INITIALIZER,
    .idle_lock = PTHREAD_MUTEX_INITIALIZER,
    .has_work = PTHREAD_COND_INITIALIZER,
};

static void cpu_relax(void) {
#if defined(__x86_64__)
    _mm_pause();
#else
    __asm__ volatile("yield");
#endif
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static bool has_task(uint64_t unclaimed, int thread) {
    return (unclaimed & INDEX_MASK) < (unclaimed >> INDEX_BITS & INDEX_MASK) && thread < (int)(unclaimed >> 2 * INDEX_BITS);
}

/* The caller takes tasks from the front and workers from the back, so that from layer to layer each
   tends to get the same part, which is in its cache. */
static void run_tasks(int thread) {
    uint64_t unclaimed = atomic_load(&pool.unclaimed);
    while (has_task(unclaimed, thread)) {
        uint64_t rest = thread ? unclaimed - (1 << INDEX_BITS) : unclaimed + 1;
        if (!atomic_compare_exchange_weak(&pool.unclaimed, &unclaimed, rest)) continue;
        pool.task(pool.data, pool.base + ((thread ? rest >> INDEX_BITS : unclaimed) & INDEX_MASK), thread);
        atomic_fetch_sub(&pool.unfinished, 1);
        unclaimed = atomic_load(&pool.unclaimed);
    }
}

static void wait_for_task(int thread) {
    for (int64_t deadline = nanoseconds() + SPIN_NANOSECONDS; nanoseconds() < deadline; cpu_relax())
        if (has_task(atomic_load(&pool.unclaimed), thread)) return;
    pthread_mutex_lock(&pool.idle_lock);
    atomic_fetch_add(&pool.sleepers, 1);
    if (!has_task(atomic_load(&pool.unclaimed), thread)) pthread_cond_wait(&pool.has_work, &pool.idle_lock);
    atomic_fetch_sub(&pool.sleepers, 1);
    pthread_mutex_unlock(&pool.idle_lock);
}

static void *worker(void *number) {
    fi_flush_denormals();
    for (;;) {
        run_tasks((int)(intptr_t)number);
        wait_for_task((int)(intptr_t)number);
    }
    return NULL;
}

/* A forked child has no workers, and its locks may have been copied while held. */
static void reset_in_child(void) {
    pthread_mutex_init(&pool.job_lock, NULL);
    pthread_mutex_init(&pool.idle_lock, NULL);
    pthread_cond_init(&pool.has_work, NULL);
    pool.workers = 0;
    atomic_store(&pool.unclaimed, 0);
    atomic_store(&pool.sleepers, 0);
}

__attribute__((constructor)) static void prepare_for_forks(void) { pthread_atfork(NULL, NULL, reset_in_child); }

static void start_workers(int workers) {
    sigset_t all, previous; /* workers inherit the mask, which leaves signals to the program's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    for (pthread_t thread; pool.workers < workers; pool.workers++) {
        if (pthread_create(&thread, NULL, worker, (void *)(intptr_t)(pool.workers + 1))) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static void run_round(int64_t count, int threads) {
    atomic_store(&pool.unfinished, count);
    atomic_store(&pool.unclaimed, (uint64_t)threads << 2 * INDEX_BITS | (uint64_t)count << INDEX_BITS);
    if (atomic_load(&pool.sleepers)) {
        pthread_mutex_lock(&pool.idle_lock);
        pthread_cond_broadcast(&pool.has_work);
        pthread_mutex_unlock(&pool.idle_lock);
    }
    run_tasks(0);
    for (int64_t spins = 1; atomic_load(&pool.unfinished); spins++) {
        if (spins % 1024) cpu_relax();
        else sched_yield(); /* the last task's worker may be waiting for this very core */
    }
}

void fi_parallel_for(fi_task task, void *data, int64_t count, int threads) {
    if (threads < 2 || count < 2 || pthread_mutex_trylock(&pool.job_lock)) {
        for (int64_t index = 0; index < count; index++) task(data, index, 0);
        return;
    }
    if (pool.workers < threads - 1) start_workers(threads - 1);
    pool.task = task;
    pool.data = data;
    for (pool.base = 0; pool.base < count; pool.base += INDEX_MASK)
        run_round(count - pool.base < INDEX_MASK ? count - pool.base : INDEX_MASK, threads);
    pthread_mutex_unlock(&pool.job_lock);
}
