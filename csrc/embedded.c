/* Runs a model for a caller that is compiled code itself: on its thread, with no Python and no allocation
   once that thread has the scratch memory. */
#include "fastinfer.h"
#include "platform.h"

#define ALIGNMENT 64
#define STACK_SCRATCH (16 << 10)

static fi_slot scratch_slot; /* its block starts with its own size */
static fi_once slot_is_made = FI_ONCE;

static void make_slot(void) { fi_make_slot(&scratch_slot); }

static char *thread_scratch(int64_t bytes) {
    fi_call_once(&slot_is_made, make_slot);
    int64_t *block = fi_get_slot(scratch_slot);
    if (!block || *block < bytes) {
        fi_free(block);
        block = fi_allocate(bytes + ALIGNMENT, ALIGNMENT);
        if (block) *block = bytes;
        fi_set_slot(scratch_slot, block);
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
