/* One pool of threads for the process. They start when first needed, spin briefly between jobs, since the
   next layer's comes within microseconds, and then sleep. The caller always works too, so a job finishes
   even if no worker gets a core. */
#include "fastinfer.h"
#include "platform.h"

#define SPIN_NANOSECONDS 200000
#define INDEX_BITS 24 /* a larger job is done in several rounds */
#define INDEX_MASK ((1 << INDEX_BITS) - 1)

typedef struct {
    fi_mutex job_lock; /* held for the length of a job */
    int workers;
    fi_task task;
    void *data;
    int64_t base;
    /* The job's thread limit, and the end and the start of the range of tasks that nobody has taken. One
       word, so that a worker which was held up cannot take a task by the terms of an earlier job. */
    _Alignas(64) fi_atomic unclaimed;
    _Alignas(64) fi_atomic unfinished;
    _Alignas(64) fi_mutex idle_lock;
    fi_condition has_work;
    fi_atomic sleepers;
} thread_pool;

#define EMPTY_POOL {.job_lock = FI_MUTEX, .idle_lock = FI_MUTEX, .has_work = FI_CONDITION}
static thread_pool pool = EMPTY_POOL;

static bool has_task(int64_t unclaimed, int thread) {
    return (unclaimed & INDEX_MASK) < (unclaimed >> INDEX_BITS & INDEX_MASK) && thread < (int)(unclaimed >> 2 * INDEX_BITS);
}

/* The caller takes tasks from the front and workers from the back, so that from layer to layer each
   tends to get the same part, which is in its cache. */
static void run_tasks(int thread) {
    for (int64_t unclaimed; has_task(unclaimed = fi_load(&pool.unclaimed), thread);) {
        int64_t rest = thread ? unclaimed - (1 << INDEX_BITS) : unclaimed + 1;
        if (!fi_replace(&pool.unclaimed, unclaimed, rest)) continue;
        pool.task(pool.data, pool.base + ((thread ? rest >> INDEX_BITS : unclaimed) & INDEX_MASK), thread);
        fi_add(&pool.unfinished, -1);
    }
}

static void wait_for_task(int thread) {
    for (int64_t deadline = fi_nanoseconds() + SPIN_NANOSECONDS; fi_nanoseconds() < deadline; fi_pause())
        if (has_task(fi_load(&pool.unclaimed), thread)) return;
    fi_lock(&pool.idle_lock);
    fi_add(&pool.sleepers, 1);
    if (!has_task(fi_load(&pool.unclaimed), thread)) fi_wait(&pool.has_work, &pool.idle_lock);
    fi_add(&pool.sleepers, -1);
    fi_unlock(&pool.idle_lock);
}

static fi_thread_result worker(void *number) {
    fi_flush_denormals();
    for (;;) {
        run_tasks((int)(intptr_t)number);
        wait_for_task((int)(intptr_t)number);
    }
    return 0;
}

/* A forked child has no workers, and its locks may have been copied while held. */
static void reset_in_child(void) { pool = (thread_pool)EMPTY_POOL; }

static void prepare_for_forks(void) { fi_after_fork(reset_in_child); }

static bool take_pool(void) {
    static fi_once is_prepared = FI_ONCE;
    fi_call_once(&is_prepared, prepare_for_forks);
    return fi_try_lock(&pool.job_lock);
}

static void run_round(int64_t count, int threads) {
    fi_store(&pool.unfinished, count);
    fi_store(&pool.unclaimed, (int64_t)threads << 2 * INDEX_BITS | count << INDEX_BITS);
    if (fi_load(&pool.sleepers)) {
        fi_lock(&pool.idle_lock);
        fi_wake_all(&pool.has_work);
        fi_unlock(&pool.idle_lock);
    }
    run_tasks(0);
    for (int64_t spins = 1; fi_load(&pool.unfinished); spins++) {
        if (spins % 1024) fi_pause();
        else fi_yield(); /* the last task's worker may be waiting for this very core */
    }
}

void fi_parallel_for(fi_task task, void *data, int64_t count, int threads) {
    if (threads < 2 || count < 2 || !take_pool()) {
        for (int64_t index = 0; index < count; index++) task(data, index, 0);
        return;
    }
    while (pool.workers < threads - 1 && fi_start_thread(worker, (void *)(intptr_t)(pool.workers + 1))) pool.workers++;
    pool.task = task;
    pool.data = data;
    for (pool.base = 0; pool.base < count; pool.base += INDEX_MASK)
        run_round(count - pool.base < INDEX_MASK ? count - pool.base : INDEX_MASK, threads);
    fi_unlock(&pool.job_lock);
}
