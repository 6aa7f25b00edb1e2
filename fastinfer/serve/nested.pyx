# cython: language_level=3, boundscheck=False, wraparound=False, auto_pickle=False, binding=False
# cython: freethreading_compatible=True
"""Converts between arrays and JSON's nested lists. NumPy is slower, and takes true or "1" for a number."""

cimport numpy as np
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.math cimport fabs, isfinite, rint
from libc.stdint cimport int64_t

from orjson import JSONDecodeError, dumps, loads

from fastinfer.errors import InputError

np.import_array()

cdef enum:
    MOST_AXES = 32


cpdef np.ndarray to_array(value, np.dtype dtype, str name):
    """Converts nested lists to float32, float64, int64, bool or object. `name` is the input's, for errors."""
    cdef np.npy_intp[MOST_AXES] shape
    cdef int rank = 0
    first = value
    while type(first) is list:
        if rank == MOST_AXES:
            raise InputError(f"input {name!r} is nested more than {rank} deep")
        shape[rank] = len(<list>first)
        first = (<list>first)[0] if shape[rank] else None
        rank += 1
    # Before allocating: the first items alone could promise any size.
    if not has_shape(value, shape, rank):
        raise InputError(f"input {name!r} is ragged: its lists must have equal lengths and depths")
    cdef np.ndarray array = np.PyArray_ZEROS(rank, shape, dtype.num, 0)
    try:
        fill(value, rank, array.data, dtype.num, name)
    except OverflowError:
        raise InputError(f"input {name!r} holds a number that is out of range") from None
    return array


cdef bint has_shape(value, const np.npy_intp *shape, int rank) noexcept:
    if rank == 0:
        return True
    if type(value) is not list or len(<list>value) != shape[0]:
        return False
    if rank > 1:
        for item in <list>value:
            if not has_shape(item, shape + 1, rank - 1):
                return False
    return True


cdef char *fill(value, int rank, char *to, int kind, str name) except NULL:
    """Writes the values of nested lists at `to`, and returns the end of what it wrote."""
    if rank:
        for item in <list>value:
            to = fill(item, rank - 1, to, kind, name)
        return to
    cdef bint is_number = type(value) is float or type(value) is int
    if kind == np.NPY_FLOAT32 and is_number:
        (<float *>to)[0] = <float><double>value
        return to + sizeof(float)
    if kind == np.NPY_FLOAT64 and is_number:
        (<double *>to)[0] = value
        return to + sizeof(double)
    if kind == np.NPY_INT64 and type(value) is int:
        (<int64_t *>to)[0] = value
        return to + sizeof(int64_t)
    if kind == np.NPY_BOOL and type(value) is bool:
        to[0] = value is True
        return to + 1
    if kind == np.NPY_OBJECT and type(value) is not list:
        Py_INCREF(value)
        Py_XDECREF((<PyObject **>to)[0])
        (<PyObject **>to)[0] = <PyObject *>value
        return to + sizeof(PyObject *)
    wanted = {np.NPY_INT64: "integers", np.NPY_BOOL: "booleans", np.NPY_OBJECT: "strings"}.get(kind, "numbers")
    found = {list: "a list", dict: "an object", str: "a string", type(None): "null"}.get(type(value))
    raise InputError(f"input {name!r} must hold {wanted}, but holds {found or str(value).lower()}")


def cuts_of(bytes text, Py_ssize_t start, Py_ssize_t end, Py_ssize_t piece_bytes):
    """Where to cut the list or object that opens at `start`, and how many items it has.

    The cuts are the offsets of its brackets and of some of its commas. Two of them are more than `piece_bytes`
    apart only around a single item. If it does not close before `end`, `start` is the only one.
    """
    cdef list cuts = [start]
    cdef const char *data = text
    cdef Py_ssize_t items = 0, cut = start, before = start, at = start
    with nogil:
        while at < end and (at == start or data[at] == b","):
            before, at = at, end_of_item(data, at + 1, end)
            items += 1
            if at - cut > piece_bytes and before > cut:
                cut = before
                with gil:
                    cuts.append(cut)
    return ([*cuts, at] if at < end else [start]), items


cdef Py_ssize_t end_of_item(const char *data, Py_ssize_t at, Py_ssize_t end) noexcept nogil:
    """The offset of the comma or bracket after the item, or at least `end` if there is none."""
    cdef Py_ssize_t depth = 0
    cdef char c
    while at < end:
        c = data[at]
        if c == b'"':
            at += 1
            while at < end and data[at] != b'"':
                at += 2 if data[at] == b"\\" else 1
        elif c == b"[" or c == b"{":
            depth += 1
        elif c == b"]" or c == b"}":
            depth -= 1
        if depth < 0 or (depth == 0 and c == b","):
            break
        at += 1
    return at


cdef class Shortcut:
    """Answers the usual request to a small float32 model with no Python frame, which halves what it costs."""

    cdef object predict
    cdef np.dtype dtype
    cdef str input_name
    cdef list output_names
    cdef Py_ssize_t most_rows

    def __init__(self, predict, str input_name, list output_names, Py_ssize_t most_rows):
        """`predict` takes the one input, and gives one result or a list, each with a row for each of its own."""
        self.predict, self.input_name, self.output_names = predict, input_name, output_names
        self.dtype, self.most_rows = np.dtype("float32"), most_rows

    def answer(self, bytes body):
        """Returns the body of the reply, or None for anything unusual."""
        try:
            request = loads(body)
        except JSONDecodeError:
            return None
        if type(request) is not dict:
            return None
        rows = (<dict>request).get("instances")
        if len(<dict>request) != 1 + ((<dict>request).get("signature_name") == "serving_default"):
            return None
        if type(rows) is not list or not 0 < len(<list>rows) <= self.most_rows or type(rows[0]) is dict:
            return None
        results = self.predict(to_array(rows, self.dtype, self.input_name))
        try:
            return dumps({"predictions": self.by_rows(results, len(<list>rows))})
        except FloatingPointError:
            return None

    cdef list by_rows(self, results, Py_ssize_t count):
        if type(results) is not list:
            return [row_of(results, i) for i in range(count)]
        cdef list rows = [{} for _ in range(count)]
        for output in range(len(<list>results)):
            for i in range(count):
                (<dict>rows[i])[self.output_names[output]] = row_of((<list>results)[output], i)
        return rows


cdef object row_of(np.ndarray y, Py_ssize_t i):
    return to_lists(y.data + i * y.strides[0], y.shape + 1, y.strides + 1, y.ndim - 1)


cdef object to_lists(const char *data, const np.npy_intp *shape, const np.npy_intp *strides, int rank):
    if rank == 0:
        return shortened((<float *>data)[0])
    return [to_lists(data + i * strides[0], shape + 1, strides + 1, rank - 1) for i in range(shape[0])]


cdef double shortened(float x) except? -1:
    """A double that prints with 6 digits, or else 9, and reads back as `x`."""
    if not isfinite(x):
        raise FloatingPointError  # orjson would write null
    cdef double scale = 1, rounded
    while fabs(x) * scale < 1e5 and scale < 1e19:
        scale *= 10
    rounded = rint(x * scale) / scale
    if <float>rounded != x:
        rounded = rint(x * scale * 1000) / (scale * 1000)
    return rounded if <float>rounded == x else x
