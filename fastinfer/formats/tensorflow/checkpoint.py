"""A TensorFlow checkpoint: `PREFIX.index` says where in the shards, `PREFIX.data-*`, each tensor lies."""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastinfer.errors import ModelFileError, UnsupportedError
from fastinfer.formats import limits
from fastinfer.formats.diagnosis import DOWNLOAD_AGAIN
from fastinfer.formats.files import File, open_inside
from fastinfer.formats.stored import StoredArray
from fastinfer.formats.tensorflow.messages import damaged, parse, refuse_stand_in
from fastinfer.formats.tensorflow.sorted_table import Cursor, checksum, read_table
from fastinfer.formats.tensorflow.tensors import checked_shape, dtype_name, stored_dtype, widened

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


@dataclass(eq=False, repr=False)
class Trackable:
    """One object of the program that saved: a model, a layer, a list, a variable. They may form loops."""

    id: int
    children: dict[str, Trackable] = field(default_factory=dict)  # by the attribute that held each
    keys: dict[str, str] = field(default_factory=dict)  # the checkpoint keys of its own tensors, by role

    @property
    def variable_key(self) -> str | None:
        return self.keys.get("VARIABLE_VALUE")

    def find(self, *names: str) -> Trackable | None:
        """The object that the chain of attributes `names` leads to."""
        found: Trackable | None = self
        for name in names:
            found = found.children.get(name) if found else None
        return found


def link_objects(nodes: Any, label: str) -> list[Trackable]:
    """An object for each of `nodes`, with its children. The first is the root."""
    limits.enforce("MAX_GRAPH_OBJECTS", len(nodes), f"The number of objects in {label}")
    objects = [Trackable(position) for position in range(len(nodes))]
    for parent, node in zip(objects, nodes, strict=True):
        for child in node.children:
            if not 0 <= child.node_id < len(objects):
                raise damaged(label, f"the object {child.local_name!r} is missing")
            parent.children[child.local_name] = objects[child.node_id]
    return objects


class Checkpoint:
    """Opening reads the index and checks that the shards are whole. The tensors wait in those."""

    def __init__(self, folder: Path, prefix: str, closer: ExitStack) -> None:
        """`prefix` is relative to `folder`, outside of which nothing is opened."""
        index = open_inside(folder, f"{prefix}.index", closer)
        self.label = index.label
        table = read_table(index)
        header = parse("BundleHeader", table.pop(b"", b""), self.label)
        if header.endianness:
            raise UnsupportedError(f"{self.label} was written on a big-endian machine.")
        self._entries = {
            key.decode(errors="surrogateescape"): parse("BundleEntry", value, self.label)
            for key, value in table.items()
        }
        self._shards = [
            open_inside(folder, f"{prefix}.data-{number:05}-of-{header.num_shards:05}", closer)
            for number in range(header.num_shards)
        ]
        self._arrays: dict[str, StoredArray] = {}
        self._check_shards()

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def names(self) -> list[str]:
        return [key for key in self._entries if not key.startswith("\0")]

    def parts(self, key: str) -> list[str]:
        """The keys of the slices in which a tensor is stored, in order; or else its own."""
        return sorted((_slice_key(key, x) for x in self._entries[key].slices), key=_raw) or [key]

    def array(self, key: str) -> StoredArray:
        """The tensor of that key, and the same object every time. Strings are read as `bytes` objects."""
        if key not in self._arrays:
            self._arrays[key] = self._new_array(key)
        return self._arrays[key]

    @cached_property
    def objects(self) -> list[Trackable]:
        """The object graph, root first. It is empty if the variables go by name, as in TensorFlow 1."""
        if _OBJECT_GRAPH not in self:
            return []
        stored = self.array(_OBJECT_GRAPH)
        if stored.shape or stored.dtype != object:
            raise damaged(self.label, "its object graph is not a string")
        nodes = parse("TrackableGraph", stored.read().item(), self.label).nodes
        objects = link_objects(nodes, self.label)
        for owner, node in zip(objects, nodes, strict=True):
            owner.keys = {tensor.name: tensor.checkpoint_key for tensor in node.attributes}
        return objects

    def _check_shards(self) -> None:
        ends = [0] * len(self._shards)
        for key, entry in self._entries.items():
            if not 0 <= entry.shard_id < len(ends) or entry.offset < 0 or entry.size < 0:
                raise damaged(self.label, f"{key!r} lies in no shard")
            ends[entry.shard_id] = max(ends[entry.shard_id], entry.offset + entry.size)
        for shard, end in zip(self._shards, ends, strict=True):
            if shard.size < end:
                raise self._mismatch(shard, f"it has {shard.size:,} bytes instead of {end:,}")

    def _mismatch(self, shard: File, problem: str) -> ModelFileError:
        refuse_stand_in(shard.label, shard.read(0, 256))
        return ModelFileError(
            f"Cannot load {shard.label}: {problem}. It is cut off or damaged, or was not saved together with "
            f"{self.label}. {DOWNLOAD_AGAIN}"
        )

    def _new_array(self, key: str) -> StoredArray:
        if key not in self:
            raise ModelFileError(
                f"{self.label} has no tensor {key!r}. Check that it was saved from this model."
            )
        entry = self._entries[key]
        dtype = stored_dtype(dtype_name(entry.dtype), self.label)
        shape = checked_shape([dim.size for dim in entry.shape.dim], self.label)
        if entry.slices:
            return self._sliced_array(key, shape, dtype)
        count, is_text = math.prod(shape), dtype.kind == "O"
        if entry.size < count if is_text else entry.size != count * dtype.itemsize:
            raise damaged(self.label, f"{key!r} has {entry.size:,} bytes for the shape {shape}")
        limits.enforce(
            "MAX_TEXT_BYTES" if is_text else "MAX_WEIGHT_BYTES", entry.size, f"The size of {key!r}"
        )
        read = partial(self._read_strings, key, shape) if is_text else partial(self._read, key, shape, dtype)
        return StoredArray(key, shape, dtype, read)

    def _sliced_array(self, key: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> StoredArray:
        """A partitioner or a sharding policy has cut the tensor into boxes, each with an entry of its own."""
        boxes: list[tuple[tuple[slice, ...], StoredArray]] = []
        for each in self._entries[key].slices:
            box = tuple(slice(x.start, x.start + x.length if x.length else None) for x in each.extent)
            name = _slice_key(key, each)
            if name not in self or self._entries[name].slices:
                raise damaged(self.label, f"a slice of {key!r} is missing")
            sizes = tuple(len(range(size)[span]) for size, span in zip(shape, box, strict=False))
            if len(box) != len(shape) or ((part := self.array(name)).shape, part.dtype) != (sizes, dtype):
                raise damaged(self.label, f"a slice of {key!r} does not fit")
            boxes.append((box, part))
        incomplete = damaged(self.label, f"the slices of {key!r} do not make a whole")
        if sum(math.prod(part.shape) for _, part in boxes) != math.prod(shape):
            raise incomplete

        def read() -> NDArray[Any]:
            whole, is_filled = widened(np.empty(shape, dtype)), np.zeros(shape, bool)
            for box, part in boxes:
                whole[box], is_filled[box] = part.read(), True
            if not is_filled.all():
                raise incomplete
            return whole

        return StoredArray(key, shape, dtype, read)

    def _read(self, key: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        entry = self._entries[key]
        data = np.empty(entry.size, np.uint8)
        stream: Any = self._shards[entry.shard_id].stream
        stream.seek(entry.offset)
        stream.readinto(data)
        self._verify(key, data)
        return widened(data.view(dtype)).reshape(shape)

    def _read_strings(self, key: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """The lengths as varints, their checksum, and then the strings."""
        entry = self._entries[key]
        shard = self._shards[entry.shard_id]
        cursor = Cursor(shard.read(entry.offset, entry.size), shard.label)
        lengths = [min(cursor.varint(), 0xFFFFFFFF) for _ in range(math.prod(shape))]
        lengths_checksum = cursor.take(4)
        strings = [cursor.take(length) for length in lengths]
        # This checksum takes the lengths as uint32, and covers their own checksum too.
        self._verify(key, np.array(lengths, "<u4").tobytes(), lengths_checksum, b"".join(strings))
        return np.array(strings, object).reshape(shape)

    def _verify(self, key: str, *parts: Any) -> None:
        entry = self._entries[key]
        if checksum(*parts) != entry.crc32c:
            raise self._mismatch(self._shards[entry.shard_id], f"{key!r} does not match its checksum")


def _raw(key: str) -> bytes:
    return key.encode(errors="surrogateescape")


def _slice_key(key: str, box: Any) -> str:
    """A zero, the tensor's key, the rank, and each start and length, in a code that sorts as they do."""
    code = b"\0" + _raw(key) + b"\0\1\1" + bytes([len(box.extent) % 256])
    for number in (n for x in box.extent for n in (x.start, x.length if x.WhichOneof("kind") else -1)):
        size = max(number, ~number).bit_length() // 7 + 1  # in bytes, each of which flips one leading bit
        code += ((number % 256**size) ^ ((2**size - 1) << 7 * size)).to_bytes(size)
    return code.decode(errors="surrogateescape")
