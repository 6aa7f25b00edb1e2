# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
# cython: binding=False, freethreading_compatible=True
"""The path of a call, with no Python frame on it. Whatever is unusual is handed back to Python."""

cimport cython
cimport numpy as np
from cpython.exc cimport PyErr_CheckSignals
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.list cimport PyList_New, PyList_SET_ITEM
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int32_t, int64_t, uint64_t, uintptr_t

import os

import numpy

from fastinfer.runtime.result import Result as _Result

cdef object Result = _Result

np.import_array()

cdef extern from "platform.h" nogil:
    void *alloca "fi_alloca"(size_t)
    void fi_after_fork(void (*)() noexcept nogil)
    int64_t fi_nanoseconds()
    int64_t fi_process_id()

cdef extern from "numpy/arrayobject.h":
    PyTypeObject PyArray_Type
    ctypedef struct Descr "PyArray_Descr"
    object PyArray_NewFromDescr(PyTypeObject *, Descr *, int, np.npy_intp *, void *, void *, int, void *)

cdef extern from "fastinfer.h" nogil:
    enum: FI_MAX_THREADS
    ctypedef int32_t (*fi_sizes)(const int64_t *, int64_t *) noexcept
    ctypedef void *fi_run
    ctypedef void *fi_converter
    ctypedef struct fi_operand:
        char *data
        int64_t row_bytes, row_elements, converted_row_bytes
        fi_converter convert
    ctypedef struct fi_call:
        fi_run run
        const void *weights
        void *state
        const int64_t *symbols
        fi_operand *operands
        int symbol_count, input_count, output_count, threads
        int64_t scratch_bytes, block_rows, work
        int64_t *ticks
    fi_converter fi_find_converter(char, int, char, int)
    int32_t fi_run_rows(const fi_call *, char *, int64_t, int64_t)
    int64_t fi_workspace_bytes(const fi_call *)
    int32_t fi_run_embedded(fi_run, const void *, void **, void **, const int64_t *, int64_t)

cdef extern from "cpu_features.h":
    void fi_cpuid(unsigned, unsigned, unsigned *)
    unsigned fi_saved_registers()

EMBEDDED_ADDRESS = <uintptr_t>&fi_run_embedded

cdef enum:
    STACK_WORKSPACE = 16 << 10
    KEPT_WORKSPACE = 128 << 20  # a larger one is not kept for the next call
    SMALL_COPY = 4 << 20  # a larger array of an awkward layout is left to Python, which copies it in parts
    WORK_WITHOUT_GIL = 1 << 21  # about 20 microseconds; less is not worth the wait to get the GIL back
    SHORT_TABLE = 1024  # rows. Python may have to make the array again, so a long one is left to it
    MAX_LIST_RANK = 8
    MAX_LIST_NUMBERS = 1 << 22  # more may be rows that are one list over and over
    FOUND_SCRATCH = 0  # what `sizes` finds, by position
    FOUND_BLOCK = 1
    FOUND_WORK = 2
    FOUND_SHAPES = 3
cdef int64_t EXACT_IN_DOUBLE = 1LL << 53
cdef int64_t WORK_BETWEEN_SIGNALS = 1LL << 34  # for each thread: about 0.2 seconds
cdef uint64_t process_salt = 0  # sets the unseeded noise of a forked process apart from its relatives'


cdef void change_salt() noexcept nogil:
    """The clock is in it because process ids are used again."""
    global process_salt
    process_salt = (process_salt + <uint64_t>fi_process_id()) * 0xD1342543DE82EF95ULL
    process_salt = (process_salt + <uint64_t>fi_nanoseconds()) * 0xD1342543DE82EF95ULL


fi_after_fork(change_salt)  # unlike Python's hook, it also sees a server that forks in C


def cpuid(unsigned leaf, unsigned subleaf):
    cdef unsigned[4] words
    fi_cpuid(leaf, subleaf, words)
    return words


def saved_registers():
    return fi_saved_registers()


cdef struct Port:
    PyObject *dtype
    char kind
    int itemsize, rank
    const int64_t *shape  # of an input: a size, or -1 - i where it is symbol i


@cython.final
cdef class Executable:
    """Loaded code with its weights. Nothing in it changes during a call, but the state of a stateful model."""

    cdef fi_sizes sizes
    cdef fi_call template
    cdef Port *ports  # the inputs, then the outputs
    cdef int found_count
    cdef uint64_t seed, draws
    cdef uint64_t salt_mask  # 0 with a seed
    cdef list workspaces  # of finished calls
    cdef list keep_alive

    def __init__(self, library, inputs, outputs, int symbol_count, np.ndarray weights, np.ndarray state,
                 int threads, seed, np.ndarray ticks=None):
        """`inputs` and `outputs` are lists of a dtype and a shape. `seed` may be None."""
        cdef np.ndarray table = numpy.zeros((len(inputs) + len(outputs)) * sizeof(Port), numpy.uint8), shape
        cdef np.dtype dtype
        self.ports = <Port *>table.data
        self.keep_alive = [weights, library, state, ticks, table]
        for i, (name, sizes) in enumerate(inputs + outputs):
            dtype, shape = numpy.dtype(name), numpy.array(sizes, numpy.int64)
            self.keep_alive += [dtype, shape]
            self.ports[i] = Port(<PyObject *>dtype, dtype.kind, dtype.itemsize, len(sizes), <int64_t *>shape.data)
        self.found_count = FOUND_SHAPES + sum([len(sizes) for _, sizes in outputs])
        self.sizes = <fi_sizes><uintptr_t>library.address("sizes")
        self.template.run = <fi_run><uintptr_t>library.address("run")
        self.template.weights, self.template.state = weights.data, state.data
        self.template.input_count, self.template.output_count = len(inputs), len(outputs)
        self.template.symbol_count = symbol_count
        self.template.threads = min(threads, FI_MAX_THREADS)
        self.template.ticks = NULL if ticks is None else <int64_t *>ticks.data
        self.draws, self.salt_mask = (int.from_bytes(os.urandom(8)), 2**64 - 1) if seed is None else (seed, 0)
        self.seed, self.workspaces = self.draws, []

    def with_weights(self, np.ndarray weights):
        """The same code with another buffer of weights. Noise that has a seed starts from it again."""
        cdef Executable other = Executable.__new__(Executable)
        other.sizes, other.template, other.ports = self.sizes, self.template, self.ports
        other.found_count, other.seed, other.salt_mask = self.found_count, self.seed, self.salt_mask
        other.draws = <uint64_t>self.draw() if self.salt_mask else self.seed
        other.keep_alive, other.workspaces = [weights, *self.keep_alive[1:]], []
        other.template.weights = weights.data
        return other

    def run(self, list arrays, advance):
        """The outputs, or the only one. None if the arrays do not fit; the status if a test in the model fails.

        `advance` is told of rows as they are done. Without it, long work is declined too.
        """
        return self.run_list(arrays, &PyArray_Type, advance) if len(arrays) == self.template.input_count else None

    cdef object run_list(self, list arrays, PyTypeObject *result_type, advance):
        cdef tuple held = tuple(arrays)  # the list could change while the GIL is released
        cdef PyObject **pointers = <PyObject **>alloca(len(held) * sizeof(PyObject *))
        for i in range(len(held)):
            pointers[i] = <PyObject *>held[i]
        return self.call(pointers, result_type, advance)

    cdef object call(self, PyObject **arrays, PyTypeObject *result_type, advance):
        cdef fi_call call = self.template
        cdef int i, count = call.input_count + call.output_count
        cdef int64_t *symbols = <int64_t *>alloca((call.symbol_count + self.found_count) * sizeof(int64_t))
        cdef int64_t *found = symbols + call.symbol_count
        cdef list copies = None
        call.symbols, call.operands = symbols, <fi_operand *>alloca(count * sizeof(fi_operand))

        symbols[0] = 0
        for i in range(call.input_count):
            x = <object>arrays[i]
            if not is_plain(x):
                x = from_lists(x, &self.ports[i]) if type(x) is list else from_table(x)
                copies = [x, copies]
            if x is None or not read_shape(<np.ndarray>x, &self.ports[i], symbols):
                return None
            if not np.PyArray_ISCARRAY_RO(<np.ndarray>x):
                if not np.PyArray_ISNOTSWAPPED(<np.ndarray>x) or np.PyArray_NBYTES(<np.ndarray>x) > SMALL_COPY:
                    return None
                x = np.PyArray_NewCopy(<np.ndarray>x, np.NPY_CORDER)
                copies = [x, copies]
            if not read_elements(<np.ndarray>x, &self.ports[i], &call.operands[i]):
                return None
        symbols[1] = self.draw()
        if self.sizes(symbols, found):
            return None
        call.scratch_bytes, call.block_rows, call.work = found[FOUND_SCRATCH], found[FOUND_BLOCK], found[FOUND_WORK]
        if call.work > WORK_BETWEEN_SIGNALS and advance is None:
            return None

        found += FOUND_SHAPES
        if call.output_count == 1:
            results = allocate(result_type, &self.ports[call.input_count], found, &call.operands[call.input_count])
        else:
            results = PyList_New(call.output_count)
            for i in range(call.input_count, count):
                result = allocate(result_type, &self.ports[i], found, &call.operands[i])
                Py_INCREF(result)
                PyList_SET_ITEM(results, i - call.input_count, result)
                found += self.ports[i].rank
        cdef int32_t status = self.execute(&call, advance)
        if status:
            return status
        return results

    cdef int32_t execute(self, fi_call *call, advance) except -1:
        cdef char[STACK_WORKSPACE] on_stack
        cdef int64_t rows = call.symbols[0], needed = fi_workspace_bytes(call), first = 0, step = rows
        cdef int32_t status = 0
        if needed <= STACK_WORKSPACE and call.work < WORK_WITHOUT_GIL:
            status = fi_run_rows(call, on_stack, 0, rows)
            if advance is not None:
                advance(rows)
            return status

        cdef np.ndarray workspace
        with cython.critical_section(self):  # these sections cost nothing where there is a GIL
            workspace = self.workspaces.pop() if self.workspaces else None
        if workspace is None or np.PyArray_SIZE(workspace) < needed:
            workspace = numpy.empty(needed, numpy.uint8)
        cdef char *memory = workspace.data
        if call.work > WORK_BETWEEN_SIGNALS:
            step = WORK_BETWEEN_SIGNALS / (call.work / rows * call.block_rows) + 1
            step *= call.block_rows * call.threads
        while first < rows and not status:
            step = min(step, rows - first)
            if call.work < WORK_WITHOUT_GIL:
                status = fi_run_rows(call, memory, first, first + step)
            else:
                with nogil:
                    status = fi_run_rows(call, memory, first, first + step)
                PyErr_CheckSignals()
            first += step
            if advance is not None:
                advance(step)
        if needed <= KEPT_WORKSPACE:
            with cython.critical_section(self):
                self.workspaces.append(workspace)
        return status

    cdef inline int64_t draw(self) noexcept:
        """The model hashes it with each element's position, so it only has to differ widely between calls."""
        cdef uint64_t drawn
        with cython.critical_section(self):
            drawn = self.draws = self.draws * 6364136223846793005ULL + 1442695040888963407ULL
        return (drawn ^ (process_salt & self.salt_mask)) >> 2


cdef inline bint is_plain(x) noexcept:
    """Other subclasses, such as masked arrays, may mean something else than their memory."""
    return np.PyArray_CheckExact(x) or type(x) is Result


cdef inline bint has_dtype_of(x, const Port *port) noexcept:
    """float32 and float64 count as one, since Keras casts them to the model's own."""
    if not is_plain(x) or (<np.ndarray>x).descr.kind != port.kind:
        return False
    cdef int itemsize = np.PyArray_ITEMSIZE(<np.ndarray>x)
    return itemsize == 4 or itemsize == 8 if port.kind == b"f" else itemsize == port.itemsize


cdef object from_table(x):
    """The array of a short pandas table, or None."""
    is_table = type(x).__name__ == "DataFrame" and type(x).__module__.startswith("pandas")
    values = x.values if is_table and len(x) <= SHORT_TABLE else None
    return values if np.PyArray_CheckExact(values) else None


cdef object from_lists(list x, const Port *port):
    """The array of nested lists of Python's numbers, in float64 or int64 as NumPy would make it. Or None."""
    cdef np.npy_intp[MAX_LIST_RANK] shape
    cdef np.npy_intp count = 1
    cdef object first = x
    if port.rank > MAX_LIST_RANK:
        return None
    for axis in range(port.rank):
        if type(first) is not list or not 0 < len(<list>first) <= MAX_LIST_NUMBERS / count:
            return None
        shape[axis] = len(<list>first)
        count, first = count * shape[axis], (<list>first)[0]
    cdef bint as_floats = port.kind == b"f"
    cdef np.ndarray array = np.PyArray_EMPTY(port.rank, shape, np.NPY_DOUBLE if as_floats else np.NPY_INT64, 0)
    return array if read_numbers(x, shape, port.rank, as_floats, array.data) != NULL else None


cdef char *read_numbers(x, const np.npy_intp *shape, int rank, bint as_floats, char *place):
    """Gives the end of what it has written, or NULL."""
    cdef int overflow = 0
    cdef long long whole
    if type(x) is not list or len(<list>x) != shape[0]:
        return NULL
    cdef np.npy_intp left = shape[0]
    for item in <list>x:
        if not left:  # another thread has made the list longer
            return NULL
        left -= 1
        if rank > 1:
            place = read_numbers(item, shape + 1, rank - 1, as_floats, place)
            if place == NULL:
                return NULL
            continue
        if type(item) is float and as_floats:
            (<double *>place)[0] = PyFloat_AS_DOUBLE(item)
        elif type(item) is int:
            whole = PyLong_AsLongLongAndOverflow(item, &overflow)
            if overflow or not -EXACT_IN_DOUBLE <= whole <= EXACT_IN_DOUBLE:
                return NULL
            if as_floats:
                (<double *>place)[0] = whole
            else:
                (<int64_t *>place)[0] = whole
        else:
            return NULL
        place += 8
    return NULL if left else place


cdef inline bint read_shape(np.ndarray x, const Port *port, int64_t *symbols) noexcept:
    """Check the shape, and note the sizes that the model leaves open."""
    cdef np.npy_intp *shape = np.PyArray_DIMS(x)
    if np.PyArray_NDIM(x) != port.rank or (symbols[0] and symbols[0] != shape[0]):
        return False
    for axis in range(port.rank):
        if port.shape[axis] < 0 and shape[axis] > 0:
            symbols[-1 - port.shape[axis]] = shape[axis]
        elif port.shape[axis] != shape[axis]:
            return False
    return True


cdef inline bint read_elements(np.ndarray x, const Port *port, fi_operand *operand) noexcept:
    cdef char kind = x.descr.kind
    cdef int itemsize = np.PyArray_ITEMSIZE(x)
    operand.data, operand.convert = x.data, NULL
    operand.row_elements = row_elements(<int64_t *>np.PyArray_DIMS(x), port.rank)
    operand.row_bytes = operand.row_elements * itemsize
    if kind == port.kind and itemsize == port.itemsize:
        return True
    operand.convert = fi_find_converter(kind, itemsize, port.kind, port.itemsize)
    operand.converted_row_bytes = operand.row_elements * port.itemsize
    return operand.convert != NULL


cdef inline object allocate(PyTypeObject *kind, const Port *port, const int64_t *shape, fi_operand *operand):
    Py_INCREF(<object>port.dtype)  # the new array takes this reference
    result = PyArray_NewFromDescr(kind, <Descr *>port.dtype, port.rank, <np.npy_intp *>shape, NULL, NULL, 0, NULL)
    operand.data, operand.convert = (<np.ndarray>result).data, NULL
    operand.row_bytes = row_elements(shape, port.rank) * port.itemsize
    return result


cdef inline int64_t row_elements(const int64_t *shape, int rank) noexcept:
    cdef int64_t count = 1
    for axis in range(1, rank):
        count *= shape[axis]
    return count


cdef class Predictor:
    """The base of `Model`. It answers plain arrays itself, and passes the rest to `_predict_any`."""

    cdef Executable shortcut  # None if every call needs Python
    cdef list input_keys, output_keys  # None unless the model takes or gives a dict
    cdef bint is_exact  # only for one array of the port's dtype: a subclassed model's code tells others apart

    def _set_shortcut(self, Executable executable, list input_keys, list output_keys, bint is_exact=False):
        with cython.critical_section(self):
            self.is_exact = is_exact
            self.shortcut, self.input_keys, self.output_keys = executable, input_keys, output_keys

    def predict(self, x, batch_size=None, verbose="auto", steps=None, callbacks=None, max_queue_size=None,
                workers=None, use_multiprocessing=None):
        """predict($self, x, batch_size=None, verbose='auto', steps=None, callbacks=None, max_queue_size=None, \
workers=None, use_multiprocessing=None)
--

The model's outputs for the rows of `x`, as new arrays. Takes and returns what Keras's `predict` does."""
        results = self.try_shortcut(x, &PyArray_Type) if steps is None and callbacks is None else None
        return self._predict_any(x, batch_size, verbose, steps, callbacks) if results is None else results

    def predict_on_batch(self, x):
        """predict_on_batch($self, x)
--

Like `predict`, with all of `x` as one batch."""
        results = self.try_shortcut(x, &PyArray_Type)
        return self._predict_batch(x) if results is None else results

    def __call__(self, inputs, training=False, mask=None):
        results = None if training or mask is not None else self.try_shortcut(inputs, <PyTypeObject *>Result)
        return self._call_any(inputs, training, mask) if results is None else results

    cdef inline object try_shortcut(self, x, PyTypeObject *result_type):
        cdef Executable executable
        cdef list input_keys, output_keys
        cdef PyObject *only = <PyObject *>x
        with cython.critical_section(self):
            executable, input_keys, output_keys = self.shortcut, self.input_keys, self.output_keys
        if executable is None or (self.is_exact and not has_dtype_of(x, executable.ports)):
            return None
        cdef int count = executable.template.input_count
        if type(x) is dict and input_keys is not None:
            results = executable.run_list([(<dict>x).get(key) for key in input_keys], result_type, None)
        elif (type(x) is list or type(x) is tuple) and len(x) == count and (count > 1 or is_plain(x[0])):
            results = executable.run_list(list(x), result_type, None)
        else:
            results = executable.call(&only, result_type, None) if count == 1 else None
        if results is None or type(results) is int:
            return None
        if output_keys is None:
            return results
        return dict(zip(output_keys, results if type(results) is list else [results]))
