/* The call path of an exported wheel: what runtime/native.pyx is to fastinfer.

   It is a plain library and no extension module. Python hands it the functions of its C API, and tells it
   how long an object's header is. So it compiles without Python's headers, and one build serves every
   version, with a GIL or without. export/in_wheel/native.py is the other side. */
#include <string.h>

#include "../fastinfer.h"
#include "../platform.h"

#define STACK_WORKSPACE (16 << 10)
#define KEPT_WORKSPACE (128 << 20)       /* a larger one is not kept for the next call */
#define SMALL_COPY (4 << 20)             /* a larger array of an awkward layout is left to Python */
#define MAX_LIST_NUMBERS (1 << 22)       /* more may be rows that are one list over and over */
#define WORK_WITHOUT_GIL (1 << 21)       /* about 20 microseconds */
#define WORK_BETWEEN_SIGNALS (1LL << 34) /* for each thread: about 0.2 seconds */

enum { FOUND_SCRATCH, FOUND_BLOCK, FOUND_WORK, FOUND_SHAPES };
enum { ARRAY_TYPE = 2, NEW_COPY = 85, NEW_FROM_DESCR = 94 }; /* places in NumPy's table */
enum { DENSE_AND_ALIGNED = 0x101, METH_FASTCALL = 0x80 };

/* The generated code. export/portable.py describes it. */
int32_t ready(void);
int32_t sizes(const int64_t *symbols, int64_t *found);
int32_t run(const void *, void *, void *, void **, void **, const int64_t *, fi_context *);

typedef struct object object;

/* What follows the header in NumPy's arrays and dtypes. It is part of NumPy 2's stable ABI. */
typedef struct {
    char *data;
    int rank;
    int64_t *shape, *strides;
    object *base, *dtype;
    int flags;
} array_fields;

typedef struct {
    object *scalar_type;
    char kind, code, byte_order, unused;
    int number;
    uint64_t flags;
    int64_t size;
} dtype_fields;

typedef struct {
    object *dtype;
    int64_t rank;
    const int64_t *shape; /* of an input: a size, or -1 - i where it is symbol i */
} port;

typedef struct {
    const char *name;
    object *(*function)(object *self, object *const *arguments, int64_t count);
    int flags;
    const char *doc;
} method;

/* Python fills this with words, in this order. */
static struct {
    void (*Py_IncRef)(object *), (*Py_DecRef)(object *);
    object *(*PyList_New)(int64_t);
    int (*PyList_SetItem)(object *, int64_t, object *);
    int64_t (*PyList_Size)(object *);
    object *(*PyList_GetItem)(object *, int64_t);
    double (*PyFloat_AsDouble)(object *);
    int64_t (*PyLong_AsLongLongAndOverflow)(object *, int *);
    object *(*PyLong_FromLongLong)(int64_t), *(*PyErr_NoMemory)(void);
    int (*PyErr_CheckSignals)(void);
    void *(*PyEval_SaveThread)(void), (*PyEval_RestoreThread)(void *);
    void **(*PyCapsule_GetPointer)(object *, const char *);
    object *(*PyCFunction_NewEx)(method *, object *, object *);
    object *none, *list, *real, *integer, *float64, *int64, *numpy_capsule;
    int64_t header_bytes, symbol_count, input_count, output_count, is_seeded, seed;
    const port *ports; /* the inputs, then the outputs */
} given;

static void **numpy;
static int64_t found_count = FOUND_SHAPES;
static fi_atomic threads, state, draws, kept_workspace;
static uint64_t process_salt; /* sets the unseeded noise of a forked process apart from its relatives' */

static array_fields *array_of(object *x) { return (array_fields *)((char *)x + given.header_bytes); }
static dtype_fields *dtype_of(object *x) { return (dtype_fields *)((char *)x + given.header_bytes); }
static object *type_of(object *x) { return ((object **)array_of(x))[-1]; }

static object *none(void) {
    given.Py_IncRef(given.none);
    return given.none;
}

static void change_salt(void) {
    process_salt = (process_salt + fi_process_id()) * 0xD1342543DE82EF95ULL;
    process_salt = (process_salt + fi_nanoseconds()) * 0xD1342543DE82EF95ULL;
}

static int64_t draw(void) {
    uint64_t last, next;
    do next = (last = fi_load(&draws)) * 6364136223846793005ULL + 1442695040888963407ULL;
    while (!fi_replace(&draws, last, next));
    return (next ^ process_salt) >> 2;
}

static int64_t row_elements(const int64_t *shape, int64_t rank) {
    int64_t count = 1;
    for (int64_t axis = 1; axis < rank; axis++) count *= shape[axis];
    return count;
}

/* Checks the shape, and notes the sizes that the model leaves open. */
static bool read_shape(const array_fields *x, const port *wanted, int64_t *symbols) {
    if (x->rank != wanted->rank || (symbols[0] && symbols[0] != x->shape[0])) return false;
    for (int axis = 0; axis < x->rank; axis++) {
        if (wanted->shape[axis] < 0 && x->shape[axis] > 0) symbols[-1 - wanted->shape[axis]] = x->shape[axis];
        else if (wanted->shape[axis] != x->shape[axis]) return false;
    }
    return true;
}

static object *new_array(object *dtype, int64_t rank, const int64_t *shape) {
    typedef object *constructor(object *, object *, int, const int64_t *, void *, void *, int, void *);
    given.Py_IncRef(dtype); /* the new array takes this reference */
    return ((constructor *)numpy[NEW_FROM_DESCR])(numpy[ARRAY_TYPE], dtype, (int)rank, shape, NULL, NULL, 0, NULL);
}

/* Returns the end of what it has written, or NULL if `x` is not just nested lists of Python's numbers. */
static int64_t *read_numbers(object *x, const int64_t *shape, int64_t rank, bool as_floats, int64_t *place) {
    if (rank) {
        if (type_of(x) != given.list) return NULL;
        for (int64_t i = 0; place && i < shape[0] && given.PyList_Size(x) == shape[0]; i++)
            place = read_numbers(given.PyList_GetItem(x, i), shape + 1, rank - 1, as_floats, place);
        return given.PyList_Size(x) == shape[0] ? place : NULL;
    }
    int overflow = 0;
    bool is_real = as_floats && type_of(x) == given.real;
    if (!is_real && type_of(x) != given.integer) return NULL;
    int64_t whole = is_real ? 0 : given.PyLong_AsLongLongAndOverflow(x, &overflow);
    if (overflow || whole > 1LL << 53 || whole < -(1LL << 53)) return NULL; /* a double would round it */
    if (as_floats) *(double *)place = is_real ? given.PyFloat_AsDouble(x) : (double)whole;
    else *place = whole;
    return place + 1;
}

/* Makes the array that NumPy would, in float64 or int64. Returns as `read_input` does. */
static int read_lists(object *x, const port *wanted, object **array) {
    int64_t *shape = fi_alloca(wanted->rank * sizeof *shape), count = 1;
    object *first = x;
    for (int64_t axis = 0; axis < wanted->rank; axis++, first = given.PyList_GetItem(first, 0)) {
        shape[axis] = type_of(first) == given.list ? given.PyList_Size(first) : 0;
        if (!shape[axis] || shape[axis] > MAX_LIST_NUMBERS / count) return 0;
        count *= shape[axis];
    }
    bool as_floats = dtype_of(wanted->dtype)->kind == 'f';
    if (!(*array = new_array(as_floats ? given.float64 : given.int64, wanted->rank, shape))) return -1;
    return read_numbers(x, shape, wanted->rank, as_floats, (int64_t *)array_of(*array)->data) != NULL;
}

/* Returns 1, or 0 if `x` is one for Python, or -1 on an error. `copy` gets a dense copy if one is needed. */
static int read_input(object *x, const port *wanted, int64_t *symbols, fi_operand *operand, object **copy) {
    if (type_of(x) == given.list) {
        int fits = read_lists(x, wanted, copy);
        if (fits < 1) return fits;
        x = *copy;
    }
    if (type_of(x) != numpy[ARRAY_TYPE] || !read_shape(array_of(x), wanted, symbols)) return 0;
    const dtype_fields *from = dtype_of(array_of(x)->dtype), *to = dtype_of(wanted->dtype);
    bool is_same = from->kind == to->kind && from->size == to->size;
    operand->convert = is_same ? NULL : fi_find_converter(from->kind, (int)from->size, to->kind, (int)to->size);
    if (from->byte_order == '>' || !(is_same || operand->convert)) return 0;
    operand->row_elements = row_elements(array_of(x)->shape, wanted->rank);
    operand->row_bytes = operand->row_elements * from->size;
    operand->converted_row_bytes = operand->row_elements * to->size;
    if ((array_of(x)->flags & DENSE_AND_ALIGNED) != DENSE_AND_ALIGNED) {
        if (operand->row_bytes * array_of(x)->shape[0] > SMALL_COPY) return 0;
        if (!(x = *copy = ((object *(*)(object *, int))numpy[NEW_COPY])(x, 0))) return -1;
    }
    operand->data = array_of(x)->data;
    return 1;
}

static object *new_output(const port *declared, const int64_t *shape, fi_operand *operand) {
    object *y = new_array(declared->dtype, declared->rank, shape);
    int64_t row_bytes = row_elements(shape, declared->rank) * dtype_of(declared->dtype)->size;
    if (y) *operand = (fi_operand){.data = array_of(y)->data, .row_bytes = row_bytes};
    return y;
}

/* The only output, or a list of them. */
static object *new_outputs(const int64_t *shapes, fi_operand *operands) {
    const port *ports = given.ports + given.input_count;
    if (given.output_count == 1) return new_output(ports, shapes, operands);
    object *list = given.PyList_New(given.output_count);
    for (int64_t i = 0; list && i < given.output_count; shapes += ports[i++].rank) {
        object *y = new_output(&ports[i], shapes, &operands[i]);
        if (!y) return given.Py_DecRef(list), NULL;
        given.PyList_SetItem(list, i, y);
    }
    return list;
}

/* A workspace starts with its own size. Each is used by one call at a time. */
static int64_t *swap_kept(int64_t *workspace) {
    int64_t kept;
    do kept = fi_load(&kept_workspace);
    while (!fi_replace(&kept_workspace, kept, (intptr_t)workspace));
    return (int64_t *)(intptr_t)kept;
}

/* Returns the model's status, or -1 on an error of Python's. */
static int32_t execute(const fi_call *call) {
    int64_t rows = call->symbols[0], needed = fi_workspace_bytes(call), step = rows;
    if (needed <= STACK_WORKSPACE && call->work < WORK_WITHOUT_GIL) {
        char on_stack[STACK_WORKSPACE];
        return fi_run_rows(call, on_stack, 0, rows);
    }
    int64_t *workspace = swap_kept(NULL);
    if (!workspace || *workspace < needed) {
        free(workspace);
        if (!(workspace = malloc(sizeof *workspace + needed))) return given.PyErr_NoMemory(), -1;
        *workspace = needed;
    }
    if (call->work > WORK_BETWEEN_SIGNALS)
        step = (WORK_BETWEEN_SIGNALS / (call->work / rows * call->block_rows) + 1) * call->block_rows * call->threads;
    int32_t status = 0;
    for (int64_t first = 0; first < rows && !status; first += step) {
        void *thread = call->work < WORK_WITHOUT_GIL ? NULL : given.PyEval_SaveThread();
        status = fi_run_rows(call, (char *)(workspace + 1), first, first + step < rows ? first + step : rows);
        if (thread) given.PyEval_RestoreThread(thread);
        if (thread && given.PyErr_CheckSignals()) status = -1;
    }
    free(needed <= KEPT_WORKSPACE ? swap_kept(workspace) : workspace);
    return status;
}

static object *run_on(fi_operand *operands, int64_t *symbols, bool tells_status) {
    int64_t *found = symbols + given.symbol_count;
    symbols[1] = draw();
    if (sizes(symbols, found)) return none();
    object *results = new_outputs(found + FOUND_SHAPES, operands + given.input_count);
    if (!results) return NULL;
    fi_call call = {run, NULL, (void *)(intptr_t)fi_load(&state), symbols, operands,
                    (int)given.symbol_count, (int)given.input_count, (int)given.output_count,
                    found[FOUND_SCRATCH], found[FOUND_BLOCK], found[FOUND_WORK], (int)fi_load(&threads), NULL};
    int32_t status = execute(&call);
    if (!status) return results;
    given.Py_DecRef(results);
    return status < 0 ? NULL : tells_status ? given.PyLong_FromLongLong(status) : none();
}

/* The outputs, or None if the arrays do not fit. If a test in the model fails: its status where `self` is
   true, and None otherwise. */
static object *predict(object *self, object *const *arrays, int64_t count) {
    if (count != given.input_count) return none();
    int64_t *symbols = fi_alloca((given.symbol_count + found_count) * sizeof *symbols), taken;
    fi_operand *operands = fi_alloca((count + given.output_count) * sizeof *operands);
    object **copies = fi_alloca(count * sizeof *copies);
    int fits = 1;
    symbols[0] = 0;
    for (taken = 0; taken < count && fits > 0; taken++) {
        copies[taken] = NULL;
        fits = read_input(arrays[taken], &given.ports[taken], symbols, &operands[taken], &copies[taken]);
    }
    object *results = fits > 0 ? run_on(operands, symbols, self != given.none) : fits ? NULL : none();
    while (taken--)
        if (copies[taken]) given.Py_DecRef(copies[taken]);
    return results;
}

/* Returns 0; or 1 if the CPU cannot run the model; or 2 if `probe`, an array of three float64, shows that this
   Python or NumPy lays its objects out in another way. */
FI_EXPORT int fi_start(const void *words, object *probe) {
    memcpy(&given, words, sizeof given);
    numpy = given.PyCapsule_GetPointer(given.numpy_capsule, NULL);
    const array_fields *x = array_of(probe);
    if (type_of(probe) != numpy[ARRAY_TYPE] || x->rank != 1 || x->shape[0] != 3) return 2;
    if (dtype_of(x->dtype)->kind != 'f' || dtype_of(x->dtype)->size != 8) return 2;
    for (int64_t i = 0; i < given.output_count; i++) found_count += given.ports[given.input_count + i].rank;
    fi_store(&draws, given.seed);
    if (!given.is_seeded) fi_after_fork(change_salt);
    return ready() < 0;
}

FI_EXPORT object *fi_function(object *self) {
    static method definition = {"predict", predict, METH_FASTCALL, NULL};
    return given.PyCFunction_NewEx(&definition, self, NULL);
}

FI_EXPORT void fi_set_threads(int count) { fi_store(&threads, count < FI_MAX_THREADS ? count : FI_MAX_THREADS); }
FI_EXPORT void fi_set_state(void *buffer) { fi_store(&state, (intptr_t)buffer); }
