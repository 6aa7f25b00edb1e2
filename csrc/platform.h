/* All that csrc/ needs of the system: threads, atomics, aligned memory and floating-point flags.

   The rest of csrc/ is plain C11 without variable-length arrays, which MSVC lacks. Windows has one branch
   for all its compilers, so a build with clang runs the same lines as one with MSVC. */
#ifndef FASTINFER_PLATFORM_H
#define FASTINFER_PLATFORM_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#if defined(__x86_64__) || defined(_M_X64)
#define FI_X86 1
#elif !defined(__aarch64__) || defined(_WIN32)
#error "fastinfer runs on x86-64, and on AArch64 with Linux or macOS"
#endif

#define FI_STACK_BYTES (2 << 20) /* of a worker: musl's default is too small for some kernels */

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <intrin.h>
#include <malloc.h>
#include <windows.h>

#define FI_EXPORT __declspec(dllexport)
#define fi_alloca _alloca

/* Sequentially consistent. On x86 a load needs no fence for that, as long as each store has one. */
typedef volatile LONG64 fi_atomic;
static inline int64_t fi_load(fi_atomic *x) {
    int64_t value = *x;
    _ReadWriteBarrier();
    return value;
}
static inline void fi_store(fi_atomic *x, int64_t value) { InterlockedExchange64(x, value); }
static inline int64_t fi_add(fi_atomic *x, int64_t value) { return InterlockedExchangeAdd64(x, value); }
static inline bool fi_replace(fi_atomic *x, int64_t old, int64_t value) {
    return InterlockedCompareExchange64(x, value, old) == old;
}

typedef SRWLOCK fi_mutex;
typedef CONDITION_VARIABLE fi_condition;
#define FI_MUTEX SRWLOCK_INIT
#define FI_CONDITION CONDITION_VARIABLE_INIT
static inline void fi_lock(fi_mutex *mutex) { AcquireSRWLockExclusive(mutex); }
static inline bool fi_try_lock(fi_mutex *mutex) { return TryAcquireSRWLockExclusive(mutex); }
static inline void fi_unlock(fi_mutex *mutex) { ReleaseSRWLockExclusive(mutex); }
static inline void fi_wait(fi_condition *x, fi_mutex *mutex) { SleepConditionVariableSRW(x, mutex, INFINITE, 0); }
static inline void fi_wake_all(fi_condition *x) { WakeAllConditionVariable(x); }

typedef INIT_ONCE fi_once;
#define FI_ONCE INIT_ONCE_STATIC_INIT
static inline void fi_call_once(fi_once *once, void (*function)(void)) {
    BOOL is_first;
    if (!InitOnceBeginInitialize(once, 0, &is_first, NULL) || !is_first) return;
    function();
    InitOnceComplete(once, 0, NULL);
}

typedef DWORD fi_thread_result;
static inline bool fi_start_thread(fi_thread_result (*function)(void *), void *argument) {
    HANDLE thread = CreateThread(NULL, FI_STACK_BYTES, function, argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return thread && CloseHandle(thread);
}
static inline void fi_yield(void) { SwitchToThread(); }
static inline void fi_after_fork(void (*in_child)(void)) { (void)in_child; }
static inline int64_t fi_process_id(void) { return GetCurrentProcessId(); }

static inline int64_t fi_nanoseconds(void) {
    LARGE_INTEGER ticks, per_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&per_second);
    return (int64_t)((double)ticks.QuadPart * 1e9 / (double)per_second.QuadPart);
}

static inline void *fi_allocate(size_t bytes, size_t alignment) { return _aligned_malloc(bytes, alignment); }
static inline void fi_free(void *memory) { _aligned_free(memory); }

/* A slot holds a block of fi_allocate for each thread, and frees it when the thread ends. */
typedef DWORD fi_slot;
static inline void fi_make_slot(fi_slot *slot) { *slot = FlsAlloc(fi_free); }
static inline void *fi_get_slot(fi_slot slot) { return FlsGetValue(slot); }
static inline void fi_set_slot(fi_slot slot, void *memory) { FlsSetValue(slot, memory); }

#else /* Linux and macOS */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#define FI_EXPORT __attribute__((visibility("default")))
#define fi_alloca __builtin_alloca

typedef _Atomic int64_t fi_atomic;
static inline int64_t fi_load(fi_atomic *x) { return atomic_load(x); }
static inline void fi_store(fi_atomic *x, int64_t value) { atomic_store(x, value); }
static inline int64_t fi_add(fi_atomic *x, int64_t value) { return atomic_fetch_add(x, value); }
static inline bool fi_replace(fi_atomic *x, int64_t old, int64_t value) {
    return atomic_compare_exchange_strong(x, &old, value);
}

typedef pthread_mutex_t fi_mutex;
typedef pthread_cond_t fi_condition;
#define FI_MUTEX PTHREAD_MUTEX_INITIALIZER
#define FI_CONDITION PTHREAD_COND_INITIALIZER
static inline void fi_lock(fi_mutex *mutex) { pthread_mutex_lock(mutex); }
static inline bool fi_try_lock(fi_mutex *mutex) { return !pthread_mutex_trylock(mutex); }
static inline void fi_unlock(fi_mutex *mutex) { pthread_mutex_unlock(mutex); }
static inline void fi_wait(fi_condition *x, fi_mutex *mutex) { pthread_cond_wait(x, mutex); }
static inline void fi_wake_all(fi_condition *x) { pthread_cond_broadcast(x); }

typedef pthread_once_t fi_once;
#define FI_ONCE PTHREAD_ONCE_INIT
static inline void fi_call_once(fi_once *once, void (*function)(void)) { pthread_once(once, function); }

typedef void *fi_thread_result;
static inline bool fi_start_thread(fi_thread_result (*function)(void *), void *argument) {
    pthread_t thread;
    pthread_attr_t settings;
    pthread_attr_init(&settings);
    pthread_attr_setdetachstate(&settings, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&settings, FI_STACK_BYTES);
    sigset_t all, previous; /* the thread inherits the mask, which leaves signals to the program's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = pthread_create(&thread, &settings, function, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&settings);
    return !error;
}
static inline void fi_yield(void) { sched_yield(); }
static inline void fi_after_fork(void (*in_child)(void)) { pthread_atfork(NULL, NULL, in_child); }
static inline int64_t fi_process_id(void) { return getpid(); }

static inline int64_t fi_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static inline void *fi_allocate(size_t bytes, size_t alignment) {
    void *memory;
    return posix_memalign(&memory, alignment, bytes) ? NULL : memory;
}
static inline void fi_free(void *memory) { free(memory); }

typedef pthread_key_t fi_slot;
static inline void fi_make_slot(fi_slot *slot) { pthread_key_create(slot, fi_free); }
static inline void *fi_get_slot(fi_slot slot) { return pthread_getspecific(slot); }
static inline void fi_set_slot(fi_slot slot, void *memory) { pthread_setspecific(slot, memory); }
#endif

#ifdef FI_X86
#include <emmintrin.h>
#define FI_FLUSH_BITS 0x8040 /* flush results, and treat operands as zero */
static inline uint64_t fi_float_mode(void) { return _mm_getcsr(); }
static inline void fi_set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
static inline void fi_pause(void) { _mm_pause(); }
#else
#define FI_FLUSH_BITS (1 << 24)
static inline uint64_t fi_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void fi_set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static inline void fi_pause(void) { __asm__ volatile("yield"); }
#endif

/* Denormal numbers can slow arithmetic a hundredfold, so they count as zero during a call, as they do in
   TensorFlow. Returns the caller's mode, which is put back afterwards. */
static inline uint64_t fi_flush_denormals(void) {
    uint64_t mode = fi_float_mode();
    fi_set_float_mode(mode | FI_FLUSH_BITS);
    return mode;
}

#endif
