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
    pthread_mutex_t owner; /* held for the length of a job */
    int workers;
    fi_task task;
    void *data;
    int64_t base;
    /* The job's thread limit, and the end and the start of the range of tasks that nobody has taken. One
       word, so that a worker which was held up cannot take a task by the terms of an earlier job. */
    _Alignas(64) _Atomic uint64_t untaken;
    _Alignas(64) _Atomic int64_t unfinished;
    _Alignas(64) pthread_mutex_t bed;
    pthread_cond_t alarm;
    _Atomic int sleepers;
} pool = {.owner = PTHREAD_MUTEX_INITIALIZER, .bed = PTHREAD_MUTEX_INITIALIZER, .alarm = PTHREAD_COND_INITIALIZER};

static void relax(void) {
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

static bool has_task(uint64_t untaken, int thread) {
    return (untaken & INDEX_MASK) < (untaken >> INDEX_BITS & INDEX_MASK) && thread < (int)(untaken >> 2 * INDEX_BITS);
}

/* The caller takes tasks from the front and workers from the back, so that from layer to layer each
   tends to get the same part, which is in its cache. */
static void work(int thread) {
    uint64_t untaken = atomic_load(&pool.untaken);
    while (has_task(untaken, thread)) {
        uint64_t rest = thread ? untaken - (1 << INDEX_BITS) : untaken + 1;
        if (!atomic_compare_exchange_weak(&pool.untaken, &untaken, rest)) continue;
        pool.task(pool.data, pool.base + ((thread ? rest >> INDEX_BITS : untaken) & INDEX_MASK), thread);
        atomic_fetch_sub(&pool.unfinished, 1);
        untaken = atomic_load(&pool.untaken);
    }
}

static void wait_for_task(int thread) {
    for (int64_t deadline = nanoseconds() + SPIN_NANOSECONDS; nanoseconds() < deadline; relax())
        if (has_task(atomic_load(&pool.untaken), thread)) return;
    pthread_mutex_lock(&pool.bed);
    atomic_fetch_add(&pool.sleepers, 1);
    if (!has_task(atomic_load(&pool.untaken), thread)) pthread_cond_wait(&pool.alarm, &pool.bed);
    atomic_fetch_sub(&pool.sleepers, 1);
    pthread_mutex_unlock(&pool.bed);
}

static void *worker(void *number) {
    fi_flush_denormals();
    for (;;) {
        work((int)(intptr_t)number);
        wait_for_task((int)(intptr_t)number);
    }
    return NULL;
}

/* A forked child has no workers, and its locks may have been copied while held. */
static void forget_workers(void) {
    pthread_mutex_init(&pool.owner, NULL);
    pthread_mutex_init(&pool.bed, NULL);
    pthread_cond_init(&pool.alarm, NULL);
    pool.workers = 0;
    atomic_store(&pool.untaken, 0);
    atomic_store(&pool.sleepers, 0);
}

__attribute__((constructor)) static void prepare_for_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }

static void hire(int workers) {
    sigset_t all, usual; /* workers inherit the mask, which leaves signals to the program's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &usual);
    for (pthread_t thread; pool.workers < workers; pool.workers++) {
        if (pthread_create(&thread, NULL, worker, (void *)(intptr_t)(pool.workers + 1))) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
}

static void run_round(int64_t count, int threads) {
    atomic_store(&pool.unfinished, count);
    atomic_store(&pool.untaken, (uint64_t)threads << 2 * INDEX_BITS | (uint64_t)count << INDEX_BITS);
    if (atomic_load(&pool.sleepers)) {
        pthread_mutex_lock(&pool.bed);
        pthread_cond_broadcast(&pool.alarm);
        pthread_mutex_unlock(&pool.bed);
    }
    work(0);
    for (int64_t turn = 1; atomic_load(&pool.unfinished); turn++) {
        if (turn % 1024) relax();
        else sched_yield(); /* the last task's worker may be waiting for this very core */
    }
}

void fi_share_out(fi_task task, void *data, int64_t count, int threads) {
    if (threads < 2 || count < 2 || pthread_mutex_trylock(&pool.owner)) {
        for (int64_t index = 0; index < count; index++) task(data, index, 0);
        return;
    }
    if (pool.workers < threads - 1) hire(threads - 1);
    pool.task = task;
    pool.data = data;
    for (pool.base = 0; pool.base < count; pool.base += INDEX_MASK)
        run_round(count - pool.base < INDEX_MASK ? count - pool.base : INDEX_MASK, threads);
    pthread_mutex_unlock(&pool.owner);
}
