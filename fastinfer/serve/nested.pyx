# cython: language_level=3, boundscheck=False, wraparound=False, auto_pickle=False, binding=False
"""Arrays from parsed JSON. NumPy's own conversion is ten times slower, and takes true or "1" for a number."""

cimport numpy as np
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.stdint cimport int64_t

from fastinfer.errors import InputError

np.import_array()

cdef enum:
    MOST_AXES = 32


def to_array(value, np.dtype dtype, str name):
    """`dtype` is float32, float64, int64, bool or object. `name` is the input's, for errors."""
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
    """Returns the end of what it wrote."""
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
