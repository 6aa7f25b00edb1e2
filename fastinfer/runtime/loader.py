"""Loads a model's object file without LLVM, which takes longer to import than a small model takes to load.

It knows what LLVM makes of our kernels for x86-64: an ELF file of code and constants, which refer to each
other and to the C library by 32-bit distances. It declines any other file. On Windows too, code that
runs in this process is compiled to ELF, with Windows's calling convention.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
import sys
from typing import Any

from fastinfer.errors import DeviceError
from fastinfer.util.record import Record

_HEADER = struct.Struct("<6s12xH20xQ12xH2x")  # kind of file, machine, the sections' offset and number
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<I2xHQ8x")  # offset of the name, section (0 if undefined), offset in the section
_RELOCATION = struct.Struct("<QIIq")  # offset in the section, kind, symbol, addend

_ELF_64, _X86_64 = b"\x7fELF\x02\x01", 62
_PROGBITS, _SYMTAB, _RELA = 1, 2, 4
_WRITE, _ALLOC = 1, 2
_PC32, _PLT32 = 2, 4
_JUMP = b"\xff\x25\0\0\0\0"  # to the address that follows it, since the C library may lie beyond 2 GB

NOT_EXECUTABLE = (
    "this process may not make memory executable, so it cannot run compiled code. Lift that rule, such as "
    "systemd's MemoryDenyWriteExecute, or export the model as a wheel"
)

if sys.platform == "win32":
    from fastinfer.runtime.windows import ExecutableCopy, c_libraries

    _C_LIBRARIES = c_libraries()
else:
    _C_LIBRARIES = [ctypes.CDLL(None)]

    class ExecutableCopy:
        """Bytes in executable memory at `start`, which is freed with this object."""

        def __init__(self, image: bytes) -> None:
            self._memory = mmap.mmap(-1, len(image), mmap.MAP_PRIVATE)
            self._memory.write(image)
            self.start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
            memory = ctypes.c_void_p(self.start), ctypes.c_size_t(len(image))
            if _C_LIBRARIES[0].mprotect(*memory, mmap.PROT_READ | mmap.PROT_EXEC):
                raise PermissionError


class _Section(Record):
    kind: int
    flags: int
    offset: int
    size: int
    link: int  # of a symbol table: the section with its names
    info: int  # of relocations: the section that they apply to
    alignment: int


class Library:
    """Linked code, which stays loaded as long as this object lives."""

    def __init__(self, image: bytearray, offsets: dict[str, int]) -> None:
        try:
            self._memory, self._offsets = ExecutableCopy(bytes(image)), offsets
        except PermissionError:
            raise DeviceError(NOT_EXECUTABLE) from None

    def address(self, function: str) -> int:
        return self._memory.start + self._offsets[function]


def load_object(file: bytes) -> Library | None:
    """The loaded code, or None if the file needs more than this loader knows."""
    kind, machine, table, count = _HEADER.unpack_from(file)
    if (kind, machine) != (_ELF_64, _X86_64):
        return None
    sections = [_Section(*_SECTION.unpack_from(file, table + i * _SECTION.size)) for i in range(count)]

    def content(section: _Section) -> bytes:
        return file[section.offset : section.offset + section.size]

    image, starts = bytearray(), dict[int, int]()
    for number, section in enumerate(sections):
        if section.kind == _PROGBITS and section.flags & (_WRITE | _ALLOC) == _ALLOC:
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[number] = len(image)
            image += content(section)

    (symbols,) = (section for section in sections if section.kind == _SYMTAB)
    names, by_number, by_name = content(sections[symbols.link]), dict[int, int](), dict[str, int]()
    for number, (first, home, offset) in enumerate(_SYMBOL.iter_unpack(content(symbols))):
        name = names[first : names.index(0, first)].decode()
        if home in starts:
            by_number[number] = by_name[name] = starts[home] + offset
        elif not home and name and (function := _c_function(name)):
            by_number[number] = len(image)
            image += _JUMP + struct.pack("<Q", ctypes.cast(function, ctypes.c_void_p).value)

    for section in (each for each in sections if each.kind == _RELA and each.info in starts):
        for offset, kind, symbol, addend in _RELOCATION.iter_unpack(content(section)):
            if kind not in (_PC32, _PLT32) or symbol not in by_number:
                return None
            place = starts[section.info] + offset
            struct.pack_into("<i", image, place, by_number[symbol] + addend - place)
    return Library(image, by_name)


def _c_function(name: str) -> Any:
    return next((getattr(library, name) for library in _C_LIBRARIES if hasattr(library, name)), None)
