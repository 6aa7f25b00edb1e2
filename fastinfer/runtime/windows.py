"""The few calls of Windows's API that the standard library does not offer."""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_uint32, c_void_p
from pathlib import Path

assert sys.platform == "win32"

_KERNEL = ctypes.WinDLL("kernel32")
_PAGE_READWRITE, _PAGE_EXECUTE_READ = 0x04, 0x20
_COMMIT_AND_RESERVE, _RELEASE = 0x3000, 0x8000
_THIS_PROCESS, _THIS_TOKEN = c_void_p(-1), c_void_p(-4)
_TOKEN_USER, _FILE_OBJECT, _OWNER_AND_ACL = 1, 1, 0x5
_DENIES = 1  # a kind of entry in an access list
_INHERIT_ONLY = 0x08
_WRITES = 0x500C0006  # to write or append data, to change the list or the owner, and the generic rights
# The system, its administrators, and the two names for whoever owns the file.
_TRUSTED = {"S-1-5-18", "S-1-5-32-544", "S-1-3-0", "S-1-3-4"}


def c_libraries() -> list[ctypes.CDLL]:
    """The C library, and the one with `__chkstk`, which Numba's functions call if their frame is large."""
    return [ctypes.CDLL("ucrtbase"), ctypes.CDLL("ntdll")]


class ExecutableCopy:
    """Bytes in executable memory at `start`, which is freed with this object."""

    def __init__(self, image: bytes) -> None:
        size, _KERNEL.VirtualAlloc.restype = c_size_t(len(image)), c_void_p
        self.start: int = _KERNEL.VirtualAlloc(None, size, _COMMIT_AND_RESERVE, _PAGE_READWRITE)
        if not self.start:
            raise MemoryError
        memory = c_void_p(self.start)
        # Not at exit, when another thread may still be running the code.
        weakref.finalize(self, _KERNEL.VirtualFree, memory, c_size_t(0), _RELEASE).atexit = False
        ctypes.memmove(memory, image, len(image))
        if not _KERNEL.VirtualProtect(memory, size, _PAGE_EXECUTE_READ, byref(c_uint32())):
            raise PermissionError
        _KERNEL.FlushInstructionCache(_THIS_PROCESS, memory, size)


def allowed_cores() -> int | None:
    """The cores of the affinity mask. None if it allows all, which can be more than a mask holds."""
    own, all_cores = c_size_t(), c_size_t()
    _KERNEL.GetProcessAffinityMask(_THIS_PROCESS, byref(own), byref(all_cores))
    return own.value.bit_count() if own.value not in (0, all_cores.value) else None


def is_private(path: Path) -> bool:
    """Whether no one but this user and the administrators may change the file or folder."""
    security, user, used = ctypes.WinDLL("advapi32"), (c_void_p * 32)(), c_uint32()
    owner, entries, descriptor = c_void_p(), c_void_p(), c_void_p()

    def name(account: int | None) -> str | None:
        text = ctypes.c_wchar_p()
        security.ConvertSidToStringSidW(c_void_p(account), byref(text))
        found = text.value
        _KERNEL.LocalFree(text)
        return found

    def writers() -> Iterator[int | None]:
        yield owner.value
        entry, number = ctypes.POINTER(c_uint32)(), 0
        while security.GetAce(entries, number, byref(entry)):
            kind, flags, rights = entry[0] & 0xFF, entry[0] >> 8 & 0xFF, entry[1]
            if kind != _DENIES and rights & _WRITES and not flags & _INHERIT_ONLY:
                yield ctypes.addressof(entry.contents) + 8
            number += 1

    if not security.GetTokenInformation(_THIS_TOKEN, _TOKEN_USER, user, ctypes.sizeof(user), byref(used)):
        return False
    results = byref(owner), None, byref(entries), None, byref(descriptor)
    if security.GetNamedSecurityInfoW(str(path), _FILE_OBJECT, _OWNER_AND_ACL, *results):
        return False
    try:  # without a list, as on FAT, everyone may write
        return bool(entries) and {*map(name, writers())} <= {*_TRUSTED, name(user[0])}
    finally:
        _KERNEL.LocalFree(descriptor)
