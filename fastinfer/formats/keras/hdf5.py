"""The one module that touches HDF5, a format that can point at other files and at plug-ins.

Objects are opened one hard link at a time, and a dataset must keep its data in this very file.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5g, h5l, h5o, h5s, h5z
from numpy.typing import NDArray

from fastinfer.errors import ModelFileError
from fastinfer.formats import limits
from fastinfer.formats.diagnosis import DOWNLOAD_AGAIN
from fastinfer.formats.files import File
from fastinfer.formats.keras.hdf5_heaps import HeapCheckingStream
from fastinfer.formats.stored import StoredArray
from fastinfer.util import fork_lock

fork_lock.register_hooks()  # h5py has a hook of its own

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# Any other filter would make the library search the disk for a plug-in and run it.
_BUILT_IN_FILTERS = {h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32, h5z.FILTER_LZF}

Handle = Any  # h5py's low-level identifier of a group or a dataset, several times quicker than its classes


def is_hdf5(head: bytes) -> bool:
    return any(head.startswith(_SIGNATURE, start) for start in (0, 512, 1024, 2048))


class Hdf5:
    def __init__(self, file: File, closer: ExitStack) -> None:
        self.label = file.label
        self._object_count = 0
        self._stream = HeapCheckingStream(file)
        with self._reading():
            self.root: Handle = h5g.open(closer.enter_context(h5py.File(self._stream, "r")).id, b"/")

    def text(self, group: Handle, name: str) -> str | None:
        """A string attribute, or None if there is none."""
        value = self._attribute(group, name)
        return _as_text(value) if isinstance(value, str | bytes) else None

    def names(self, group: Handle, name: str) -> list[str] | None:
        """An attribute that lists names. Keras splits a long one into `name0`, `name1` and so on."""
        whole = self._attribute(group, name)
        pieces = [] if whole is None else [whole]
        while whole is None and (piece := self._attribute(group, f"{name}{len(pieces)}")) is not None:
            pieces.append(piece)
        if not pieces:
            return None
        items = [item for piece in pieces if not isinstance(piece, h5py.Empty) for item in np.ravel(piece)]
        if not all(isinstance(item, str | bytes) for item in items):
            raise self._refusal(f"its attribute {name} is not a list of names")
        return [_as_text(item) for item in items]

    def has(self, group: Handle, name: str) -> bool:
        with self._reading():
            return bool(group.links.exists(_as_bytes(name)))

    def group(self, parent: Handle, path: str) -> Handle:
        found = self._follow(parent, path)
        if not isinstance(found, h5g.GroupID):
            raise self._refusal(f"{path!r} should be a group")
        return found

    def array(self, parent: Handle, path: str) -> StoredArray:
        return self._describe(self._follow(parent, path), path)

    def walk(self, skip: str) -> Iterator[tuple[str, StoredArray | None]]:
        """The path of every dataset, and of every group with None, outside the groups named `skip`."""
        pending, seen = [("", self.root)], {self.root}
        while pending:
            prefix, group = pending.pop()
            with self._reading():
                names = [_as_text(name) for name in group]
            for name in names:
                path = prefix + name.replace("\\", "/")  # Keras on Windows joined paths with backslashes
                if skip in path.split("/"):
                    continue
                limits.enforce("MAX_JSON_DEPTH", path.count("/"), f"The nesting of groups in {self.label}")
                child = self._child(group, name)
                if not isinstance(child, h5g.GroupID):
                    yield path, self._describe(child, path)
                    continue
                with self._reading():
                    if child in seen:
                        raise self._refusal(f"the group {path!r} is linked twice, which may form a loop")
                    seen.add(child)
                pending.append((path + "/", child))
                yield path, None

    def _attribute(self, group: Handle, name: str) -> Any:
        with self._reading():
            return h5py.Group(group).attrs.get(name)

    def _follow(self, parent: Handle, path: str) -> Handle:
        found = self.root if path.startswith("/") else parent
        for name in path.split("/"):
            if name in ("", "."):
                continue
            if not isinstance(found, h5g.GroupID) or not self.has(found, name):
                raise self._refusal(f"it lists {path!r} but does not hold it")
            found = self._child(found, name)
        return found

    def _child(self, group: Handle, name: str) -> Handle:
        self._object_count += 1
        limits.enforce("MAX_HDF5_OBJECTS", self._object_count, "The number of HDF5 objects")
        with self._reading():
            # Given a path, the library would follow all links but the last without asking.
            if "/" in name or group.links.get_info(_as_bytes(name)).type != h5l.TYPE_HARD:
                raise self._refusal(f"{name!r} is a soft or external link, and those are never followed")
            return h5o.open(group, _as_bytes(name))

    def _describe(self, dataset: Handle, name: str) -> StoredArray:
        if not isinstance(dataset, h5d.DatasetID):
            raise self._refusal(f"{name!r} should be a dataset")
        with self._reading():
            # This comes first: merely asking a virtual dataset for its shape can open other files.
            storage = dataset.get_create_plist()
            if storage.get_layout() == h5d.VIRTUAL or storage.get_external_count():
                raise self._refusal(f"{name!r} keeps its data in other files, and those are never read")
            filters = {storage.get_filter(i)[0] for i in range(storage.get_nfilters())}
            if not filters <= _BUILT_IN_FILTERS:
                raise self._refusal(f"{name!r} needs an HDF5 filter plug-in, and those are never loaded")
            shape, dtype = dataset.shape, dataset.dtype
            if shape is None:
                raise self._refusal(f"{name!r} has no shape")
            size = math.prod(shape) * dtype.itemsize
            if filters:  # a chunk is inflated whole, and may be larger than its dataset
                inflated = max(size, math.prod(storage.get_chunk()) * dtype.itemsize)
            elif dataset.get_storage_size() >= size:
                inflated = 0
            else:
                raise self._refusal(f"{name!r} claims the shape {shape}, but its data was never written")
        return StoredArray(name, shape, dtype, partial(self._read, dataset), inflated)

    def _read(self, dataset: Handle) -> NDArray[Any]:
        """The arrays start as zeros, since the library may leave chunks that were never written untouched."""
        with self._reading(), self._stream.unchecked():
            if dataset.dtype.kind == "V":  # bfloat16 is the upper half of a float32
                bits = np.zeros(dataset.shape, "<u2")
                dataset.read(h5s.ALL, h5s.ALL, bits, mtype=dataset.get_type())
                widened = bits.astype(np.uint32)
                widened <<= 16
                return widened.view(np.float32)
            array = np.zeros(dataset.shape, dataset.dtype.newbyteorder("=").str)
            dataset.read(h5s.ALL, h5s.ALL, array)
            return array

    def _refusal(self, problem: str) -> ModelFileError:
        return ModelFileError(f"Cannot load {self.label}: {problem}.")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """h5py reports a damaged file through most of Python's exception classes."""
        try:
            yield
        except (OSError, KeyError, OverflowError, RuntimeError, TypeError, ValueError) as error:
            raise ModelFileError(
                f"Cannot load {self.label}: the HDF5 data is cut off or damaged ({error}). {DOWNLOAD_AGAIN}"
            ) from None


def _as_text(value: str | bytes) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def _as_bytes(name: str) -> bytes:
    return name.encode(errors="surrogateescape")
