/* Drives a compiled model over a batch: converts inputs block by block, and brings in threads.

   Many rows are shared out in whole blocks, and few rows kernel by kernel. Either way each element is
   computed by the same instructions as on one thread, so the bits do not depend on the thread count. */
#include <string.h>

#include "fastinfer.h"
#include "platform.h"

#define ALIGNMENT 64
#define WORK_PER_PART (1 << 19) /* in multiply-adds: about five microseconds */
#define PARTS_PER_THREAD 8      /* so that a slow thread holds the others up only briefly */

typedef struct {
    fi_kernel kernel;
    const int64_t *arguments;
    int64_t parts;
} kernel_job;

typedef struct {
    const fi_call *call;
    char *workspace;
    int64_t first, last;
    int kernel_threads;
    fi_atomic status;
} rows_job;

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t aligned(int64_t bytes) { return (bytes + ALIGNMENT - 1) & -ALIGNMENT; }

static void run_part(void *data, int64_t part, int thread) {
    const kernel_job *job = data;
    (void)thread;
    job->kernel(job->arguments, part * FI_WHOLE / job->parts, (part + 1) * FI_WHOLE / job->parts);
}

static void run_kernel_in_parallel(fi_context *context, fi_kernel kernel, const int64_t *arguments, int64_t work) {
    int64_t parts = smaller(work / WORK_PER_PART, context->threads * PARTS_PER_THREAD);
    kernel_job job = {kernel, arguments, parts > context->threads ? parts - parts % context->threads : parts};
    fi_parallel_for(run_part, &job, job.parts, (int)smaller(context->threads, parts));
}

/* How many threads take blocks of rows. If one, the kernels may use the rest. */
static int row_threads(const fi_call *call) {
    if (call->threads < 2 || call->work < 4 * WORK_PER_PART) return 1;
    int64_t blocks = call->symbols[0] / call->block_rows;
    if (blocks >= call->threads) return (int)smaller(call->threads, call->work / (2 * WORK_PER_PART));
    int kernels_are_large = call->work / (blocks ? blocks : 1) > (int64_t)call->threads * 64 * WORK_PER_PART;
    return blocks < 2 || kernels_are_large ? 1 : (int)blocks;
}

static int64_t converted_bytes(const fi_call *call, const fi_operand *input) {
    return input->convert ? aligned(smaller(call->block_rows, call->symbols[0]) * input->converted_row_bytes) : 0;
}

static int64_t bytes_per_thread(const fi_call *call) {
    int64_t bytes = aligned(call->scratch_bytes);
    for (int i = 0; i < call->input_count; i++) bytes += converted_bytes(call, &call->operands[i]);
    return bytes;
}

int64_t fi_workspace_bytes(const fi_call *call) { return bytes_per_thread(call) * row_threads(call) + ALIGNMENT; }

static void run_block(void *data, int64_t block, int thread) {
    rows_job *job = data;
    const fi_call *call = job->call;
    int64_t first = job->first + block * call->block_rows, rows = smaller(call->block_rows, job->last - first);
    char *scratch = job->workspace + (thread ? thread * bytes_per_thread(call) : 0);
    char *converted = scratch + aligned(call->scratch_bytes);

    void **pointers = fi_alloca((call->input_count + call->output_count) * sizeof *pointers);
    for (int i = 0; i < call->input_count + call->output_count; i++) {
        const fi_operand *operand = &call->operands[i];
        pointers[i] = operand->data + first * operand->row_bytes;
        if (operand->convert) {
            operand->convert(pointers[i], converted, rows * operand->row_elements);
            pointers[i] = converted;
            converted += converted_bytes(call, operand);
        }
    }
    const int64_t *symbols = call->symbols;
    if (rows != symbols[0]) {
        int64_t *own_symbols = fi_alloca(call->symbol_count * sizeof *symbols);
        symbols = memcpy(own_symbols, symbols, call->symbol_count * sizeof *symbols);
        own_symbols[0] = rows;
    }
    fi_context context = {job->kernel_threads > 1 ? run_kernel_in_parallel : NULL, call->ticks, job->kernel_threads};
    int32_t status = call->run(call->weights, call->state, scratch, pointers, pointers + call->input_count, symbols,
                               &context);
    if (status) fi_store(&job->status, status);
}

int32_t fi_run_rows(const fi_call *call, char *workspace, int64_t first, int64_t last) {
    int threads = row_threads(call);
    rows_job job = {call, (char *)aligned((intptr_t)workspace), first, last, threads > 1 ? 1 : call->threads, 0};
    uint64_t mode = fi_flush_denormals();
    if (last - first <= call->block_rows) run_block(&job, 0, 0);
    else fi_parallel_for(run_block, &job, (last - first + call->block_rows - 1) / call->block_rows, threads);
    fi_set_float_mode(mode);
    return (int32_t)fi_load(&job.status);
}
