"""The library of an exported wheel. csrc/export/wheel.c is the other side."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from fastinfer.runtime.cores import usable_cores

_PYTHON_API = """Py_IncRef Py_DecRef PyList_New PyList_SetItem PyList_Size PyList_GetItem PyFloat_AsDouble
    PyLong_AsLongLongAndOverflow PyLong_FromLongLong PyErr_NoMemory PyErr_CheckSignals PyEval_SaveThread
    PyEval_RestoreThread PyCapsule_GetPointer PyCFunction_NewEx"""
_PROBLEMS = {
    1: "this CPU lacks instructions that the model was exported for: export it again without --cpu",
    2: f"the model does not know the arrays of NumPy {np.__version__} in this Python: export it again",
}

Ports = Sequence[tuple[str, Sequence[int]]]  # as `runtime.cpu_engine.native_ports` gives them


class Library:
    def __init__(
        self, path: str, inputs: Ports, outputs: Ports, symbols: int, threads: int | None, seed: int | None
    ) -> None:
        self._library = library = ctypes.PyDLL(path)
        ports = [(np.dtype(name), np.array(shape, np.int64)) for name, shape in (*inputs, *outputs)]
        table = np.array([(id(dtype), len(shape), shape.ctypes.data) for dtype, shape in ports], np.uint64)
        # The library points into these, and is never unloaded.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((ports, table)))
        words = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value for name in _PYTHON_API.split()]
        words += map(id, (None, list, float, int, np.dtype("float64"), np.dtype("int64")))
        words += [id(np._core._multiarray_umath._ARRAY_API), object.__basicsize__]  # type: ignore[attr-defined]
        words += [symbols, len(inputs), len(outputs), seed is not None]
        words += [int.from_bytes(os.urandom(8)) if seed is None else seed, table.ctypes.data]
        if problem := library.fi_start(np.array(words, np.uint64).ctypes, ctypes.py_object(np.empty(3))):
            raise ImportError(_PROBLEMS[problem])
        library.fi_function.restype = ctypes.py_object
        self.attempt, self._run = (library.fi_function(ctypes.py_object(x)) for x in (None, True))
        self.set_threads(threads)

    def set_threads(self, threads: int | None) -> None:
        self.threads = min(threads or usable_cores(), 1024)
        self._library.fi_set_threads(self.threads)

    def set_state(self, buffer: Any) -> None:
        self._library.fi_set_state(ctypes.c_void_p(buffer.ctypes.data))

    def run(self, arrays: list[Any], advance: object) -> Any:
        """As `Executable.run`. A wheel shows no progress."""
        return self._run(*arrays)

    def shortcut(self, input_keys: list[str] | None, output_keys: list[str] | None) -> Callable[[Any], Any]:
        """A function that answers arrays and lists of numbers, also in a list or dict. Or gives None."""
        if input_keys is None:
            return lambda x: None
        attempt, pick, is_single = self.attempt, itemgetter(*input_keys), len(input_keys) == 1

        def answer(x: Any) -> Any:
            if type(x) is dict:
                try:
                    x = pick(x)
                except KeyError:
                    return None
                y = attempt(x) if is_single else attempt(*x)
            elif (type(x) is list or type(x) is tuple) and x and (not is_single or type(x[0]) is np.ndarray):
                y = attempt(*x)
            else:
                y = attempt(x)
            if output_keys is None or y is None:
                return y
            return dict(zip(output_keys, y)) if type(y) is list else {output_keys[0]: y}  # noqa: B905  # quicker

        return answer
