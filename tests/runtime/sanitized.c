/* Drives all of csrc/ with a stand-in for a compiled model, from several threads at once. */
#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "fastinfer.h"

enum { WIDTH = 37, BLOCK = 12, CALLERS = 3 };

static void double_some(const int64_t *arguments, int64_t begin, int64_t end) {
    const float *from = (const float *)arguments[0];
    float *to = (float *)arguments[1];
    for (int64_t i = arguments[2] * begin / FI_WHOLE; i < arguments[2] * end / FI_WHOLE; i++) to[i] = 2 * from[i];
}

/* Doubles its input by way of the scratch memory. Fails if the first number of a block is 99. */
static int32_t model(const void *weights, void *state, void *scratch, void **inputs, void **outputs,
                     const int64_t *symbols, fi_context *context) {
    (void)weights, (void)state;
    assert((uintptr_t)scratch % 64 == 0);
    int64_t count = symbols[0] * WIDTH, arguments[] = {(int64_t)inputs[0], (int64_t)scratch, count};
    if (context->parallel) context->parallel(context, double_some, arguments, 1 << 24);
    else double_some(arguments, 0, FI_WHOLE);
    memcpy(outputs[0], scratch, count * sizeof(float));
    return *(float *)inputs[0] == 99;
}

static void call_with(int64_t rows, int threads) {
    int64_t count = rows * WIDTH, symbols[] = {rows, 0};
    int16_t *x = malloc(count * sizeof *x);
    float *y = malloc(count * sizeof *y), *z = malloc(count * sizeof *z);
    for (int64_t i = 0; i < count; i++) x[i] = i % 97;
    fi_operand operands[] = {
        {(char *)x, WIDTH * sizeof *x, fi_find_converter('i', 2, 'f', 4), WIDTH, WIDTH * sizeof *y},
        {(char *)y, WIDTH * sizeof *y, NULL, 0, 0},
    };
    int64_t scratch_bytes = (rows < BLOCK ? rows : BLOCK) * WIDTH * sizeof *y;
    fi_call call = {model, NULL, NULL, symbols, operands, 2, 1, 1, scratch_bytes, BLOCK, rows << 20, threads, NULL};
    char *workspace = malloc(fi_workspace_bytes(&call) + 1);
    assert(fi_run_rows(&call, workspace + 1, 0, rows) == 0);
    assert(fi_run_embedded(model, NULL, (void **)&y, (void **)&z, symbols, count * sizeof *y) == 0);
    for (int64_t i = 0; i < count; i++) assert(z[i] == 4 * x[i]);
    x[(rows - 1) / BLOCK * BLOCK * WIDTH] = 99;
    assert(fi_run_rows(&call, workspace + 1, 0, rows) == 1);
    free(x), free(y), free(z), free(workspace);
}

static void *caller(void *unused) {
    for (int round = 0; round < 60; round++) call_with(1 + round * round % 311, 1 + round % 4);
    return unused;
}

static void convert_every_type(void) {
    for (const char *from = "f4f8i8i4i2i1u2u1b1"; *from; from += 2) {
        for (const char *to = "f4f8i4i8"; *to; to += 2) {
            char *source = calloc(WIDTH, from[1] - '0'), *target = malloc(WIDTH * (to[1] - '0'));
            fi_find_converter(from[0], from[1] - '0', to[0], to[1] - '0')(source, target, WIDTH);
            assert(target[WIDTH * (to[1] - '0') - 1] == 0);
            free(source), free(target);
        }
    }
}

int main(void) {
    pthread_t callers[CALLERS];
    convert_every_type();
    for (int i = 0; i < CALLERS; i++) pthread_create(&callers[i], NULL, caller, NULL);
    for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
    caller(NULL);
    return 0;
}
