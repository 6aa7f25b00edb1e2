/* The native side of a call: what compiled models expect, and the code that drives them. */
#ifndef FASTINFER_H
#define FASTINFER_H

#include <stddef.h>
#include <stdint.h>

/* A kernel does the part of its work from begin / FI_WHOLE to end / FI_WHOLE. */
#define FI_WHOLE 65536
typedef void (*fi_kernel)(const int64_t *arguments, int64_t begin, int64_t end);

/* Generated code reads the first two fields. */
typedef struct fi_context {
    /* Runs a whole kernel on several threads. NULL keeps everything on the calling thread. */
    void (*parallel)(struct fi_context *context, fi_kernel kernel, const int64_t *arguments, int64_t work);
    int64_t *ticks; /* a counter for each launch, in code that was compiled for profiling */
    int threads;
} fi_context;

/* A compiled model's two functions. fastinfer/cpu/entry.py describes them. */
typedef int32_t (*fi_sizes)(const int64_t *symbols, int64_t *found);
typedef int32_t (*fi_run)(const void *weights, void *state, void *scratch, void **inputs, void **outputs,
                          const int64_t *symbols, fi_context *context);

/* convert.c. Types are given as NumPy's kind ('f', 'i', 'u' or 'b') and a size in bytes. */
typedef void (*fi_converter)(const void *from, void *to, int64_t count);
fi_converter fi_find_converter(char from_kind, int from_size, char to_kind, int to_size);

/* pool.c. Calls task(data, i, thread) for each i below count, with thread < threads, and waits for all.
   The caller is thread 0, and does everything itself while another call has the pool. */
#define FI_MAX_THREADS 256
typedef void (*fi_task)(void *data, int64_t index, int thread);
void fi_parallel_for(fi_task task, void *data, int64_t count, int threads);

/* batch.c */
typedef struct {
    char *data;
    int64_t row_bytes;
    fi_converter convert;        /* for an input of another dtype than the model's; else NULL */
    int64_t row_elements;
    int64_t converted_row_bytes;
} fi_operand;

typedef struct {
    fi_run run;
    const void *weights;
    void *state;
    const int64_t *symbols; /* the first is the number of rows */
    fi_operand *operands;   /* the inputs, then the outputs */
    int symbol_count, input_count, output_count;
    int64_t scratch_bytes, block_rows, work; /* as fi_sizes found them */
    int threads;
    int64_t *ticks;
} fi_call;

/* Runs rows first to last - 1, where first is a multiple of block_rows. Returns the model's status. */
int32_t fi_run_rows(const fi_call *call, char *workspace, int64_t first, int64_t last);
/* How much memory that needs. It may have any alignment. */
int64_t fi_workspace_bytes(const fi_call *call);

/* embedded.c. The whole batch on the calling thread. Returns the model's status, or -1 for want of memory. */
int32_t fi_run_embedded(fi_run run, const void *weights, void **inputs, void **outputs, const int64_t *symbols,
                        int64_t scratch_bytes);

#endif
