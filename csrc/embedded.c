/* Runs a model for a caller that is compiled code itself: on its thread, with no Python and no allocation
   once that thread has the scratch memory. */
#include <pthread.h>
#include <stdlib.h>

#include "denormals.h"
#include "fastinfer.h"

#define ALIGNMENT 64
#define STACK_SCRATCH (16 << 10)

static pthread_key_t scratch_key; /* its block starts with its own size, and is freed when the thread ends */
static pthread_once_t key_is_made = PTHREAD_ONCE_INIT;

static void make_key(void) { pthread_key_create(&scratch_key, free); }

static char *thread_scratch(int64_t bytes) {
    pthread_once(&key_is_made, make_key);
    void *block = pthread_getspecific(scratch_key);
    if (!block || *(int64_t *)block < bytes) {
        free(block);
        if (posix_memalign(&block, ALIGNMENT, bytes + ALIGNMENT)) block = NULL;
        else *(int64_t *)block = bytes;
        pthread_setspecific(scratch_key, block);
    }
    return block ? (char *)block + ALIGNMENT : NULL;
}

int32_t fi_run_embedded(fi_run run, const void *weights, void **inputs, void **outputs, const int64_t *symbols,
                        int64_t scratch_bytes) {
    _Alignas(ALIGNMENT) char on_stack[STACK_SCRATCH];
    char *scratch = scratch_bytes <= STACK_SCRATCH ? on_stack : thread_scratch(scratch_bytes);
    if (!scratch) return -1;
    fi_context context = {NULL, NULL, 1};
    uint64_t mode = fi_flush_denormals();
    int32_t status = run(weights, NULL, scratch, inputs, outputs, symbols, &context);
    fi_set_float_mode(mode);
    return status;
}
