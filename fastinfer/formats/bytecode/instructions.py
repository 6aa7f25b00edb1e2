"""The instructions of straight-line code, in each version of Python. Any other is refused."""

from __future__ import annotations

from collections.abc import Iterator

from fastinfer.formats.bytecode.marshalled import OtherVersion, Unreadable
from fastinfer.formats.bytecode.windows import SLASH, Restoring

VERSIONS = (5, 6, 8, 11, 12, 13, 14, 15)  # 3.7 reads like 3.6, and 3.9 and 3.10 like 3.8

# name=opcode, and after "+" the words of cache that follow it. Names of operators are those of `ast`.
_UP_TO_12 = """LOAD_CONST=100 LOAD_FAST=124 STORE_FAST=125 BUILD_SLICE=133 BUILD_TUPLE=102 BUILD_LIST=103
    LIST_EXTEND=162 USub=11 Invert=15 NOP=9 EXTENDED_ARG=144 RETURN_VALUE=83 POP_TOP=1
    IMPORT_NAME=108 IMPORT_FROM=109 BUILD_MAP=105 BUILD_CONST_KEY_MAP=156"""
_UP_TO_10 = f"""{_UP_TO_12} LOAD_GLOBAL=116 LOAD_DEREF=136 LOAD_ATTR=106 LOAD_METHOD=160 BINARY_SUBSCR=25
    UNPACK_SEQUENCE=92 COMPARE_OP=107 CALL=131 CALL=161 ROT_TWO=2 Add=23 Add=55 Sub=24 Sub=56 Mult=20 Mult=57
    Div=27 Div=29 FloorDiv=26 FloorDiv=28 Mod=22 Mod=59 Pow=19 Pow=67 MatMult=16 BitAnd=64 BitOr=66
    BitXor=65 ROT_THREE=3"""
_11_AND_12 = f"""{_UP_TO_12} LOAD_DEREF=137 UNPACK_SEQUENCE=92+1 BINARY_OP=122+1 KW_NAMES=172 SWAP=99
    PUSH_NULL=2 RESUME=151 COPY_FREE_VARS=149"""
_LISTS = {
    5: _UP_TO_10,
    6: f"{_UP_TO_10} CALL_KW=141",
    8: f"{_UP_TO_10} CALL_KW=141",
    11: f"""{_11_AND_12} LOAD_GLOBAL=116+5 LOAD_ATTR=106+4 LOAD_METHOD=160+10 BINARY_SUBSCR=25+4
        COMPARE_OP=107+2 PRECALL=166+1 CALL=171+4""",
    12: f"""{_11_AND_12} LOAD_GLOBAL=116+4 LOAD_ATTR=106+9 BINARY_SUBSCR=25+1 BINARY_SLICE=26 COMPARE_OP=107+1
        CALL=171+3""",
    13: """LOAD_CONST=83 LOAD_FAST=85 STORE_FAST=110 LOAD_GLOBAL=91+4 LOAD_DEREF=84 LOAD_ATTR=82+9
        BINARY_SUBSCR=5+1 BUILD_SLICE=50 BINARY_SLICE=4 BUILD_TUPLE=52 BUILD_LIST=47 LIST_EXTEND=81
        UNPACK_SEQUENCE=117+1 USub=42 Invert=41 COMPARE_OP=58+1 BINARY_OP=45+1 CALL=53+3 CALL_KW=57 SWAP=115
        PUSH_NULL=34 RESUME=149 COPY_FREE_VARS=62 NOP=30 EXTENDED_ARG=71 RETURN_VALUE=36
        LOAD_FAST_LOAD_FAST=88 STORE_FAST_LOAD_FAST=111 STORE_FAST_STORE_FAST=112 POP_TOP=32
        IMPORT_NAME=75 IMPORT_FROM=74 BUILD_MAP=48 BUILD_CONST_KEY_MAP=46""",
    14: """LOAD_CONST=82 LOAD_SMALL_INT=94 LOAD_FAST=84 LOAD_FAST=86 STORE_FAST=112 LOAD_GLOBAL=92+4
        LOAD_DEREF=83 LOAD_ATTR=80+9 BUILD_SLICE=49 BINARY_SLICE=1 BUILD_TUPLE=51 BUILD_LIST=46 LIST_EXTEND=79
        UNPACK_SEQUENCE=119+1 USub=41 Invert=40 COMPARE_OP=56+1 BINARY_OP=44+5 CALL=52+3 CALL_KW=55+3 SWAP=117
        PUSH_NULL=33 RESUME=128 COPY_FREE_VARS=60 NOP=27 EXTENDED_ARG=69 RETURN_VALUE=35
        LOAD_FAST_LOAD_FAST=89 LOAD_FAST_LOAD_FAST=87 STORE_FAST_LOAD_FAST=113 STORE_FAST_STORE_FAST=114
        POP_TOP=31 IMPORT_NAME=73 IMPORT_FROM=72 BUILD_MAP=47""",
    15: """LOAD_CONST=81 LOAD_SMALL_INT=93 LOAD_FAST=83 LOAD_FAST=85 STORE_FAST=111 LOAD_GLOBAL=91+4
        LOAD_DEREF=82 LOAD_ATTR=79+9 BUILD_SLICE=47 BINARY_SLICE=1 BUILD_TUPLE=49 BUILD_LIST=44 LIST_EXTEND=78
        UNPACK_SEQUENCE=118+1 USub=39 Invert=38 COMPARE_OP=54+1 BINARY_OP=42+5 CALL=50+3 CALL_KW=53+3 SWAP=116
        PUSH_NULL=31 RESUME=128+1 COPY_FREE_VARS=58 NOP=25 EXTENDED_ARG=67 RETURN_VALUE=33
        LOAD_FAST_LOAD_FAST=88 LOAD_FAST_LOAD_FAST=86 STORE_FAST_LOAD_FAST=112 STORE_FAST_STORE_FAST=113
        POP_TOP=29 IMPORT_NAME=72 IMPORT_FROM=71 BUILD_MAP=45 LOAD_COMMON_CONSTANT=80""",
}
# The slots that calls keep on the stack for `self` are left out of the reading altogether.
_WITHOUT_EFFECT = ("NOP", "PUSH_NULL", "RESUME", "COPY_FREE_VARS", "PRECALL")
_SUBSCRIPT = 26  # as the argument of BINARY_OP
_FIRST_WITH_ARGUMENT = 90  # in Python 3.5
_COMPARISONS_OF_12 = (2, 26, 40, 55, 68, 92)  # 47 is none of them: it is a `>=` from Windows


def _table(listed: str) -> dict[int, tuple[str, int]]:
    entries = (f"{item}+0".replace("=", "+").split("+") for item in listed.split())
    return {int(opcode): (name, int(cache)) for name, opcode, cache, *_ in entries}


_TABLES = {version: _table(listed) for version, listed in _LISTS.items()}


def instructions(code: bytes, version: int, restore: Restoring) -> Iterator[tuple[str, int]]:
    """Each name and argument. Where versions pack flags into an argument, they are taken off."""
    table, position, extension = _TABLES[version], 0, 0
    if version >= 11 and table.get(code[0] if code else -1, ("",))[0] not in ("RESUME", "COPY_FREE_VARS"):
        raise OtherVersion
    while position < len(code):
        if code[position] == 0:  # what is a cache, or half an argument, in another version
            raise OtherVersion
        # Only one of the two bytes that Windows confuses is an opcode of a function, except in 3.14.
        byte = code[position : position + 1]
        [opcode] = byte if version in (13, 15) else restore(byte)
        if opcode == SLASH and version < 13:
            raise OtherVersion
        if opcode not in table:
            raise Unreadable("its function is more than arithmetic, indexing and calls in a straight line")
        name, cache = table[opcode]
        size = 2 if version > 5 else 3 if opcode >= _FIRST_WITH_ARGUMENT else 1
        argument = extension | int.from_bytes(restore(code[position + 1 : position + size]), "little")
        if code[position + size : position + size + 2 * cache] != bytes(2 * cache):
            raise OtherVersion
        position += size + 2 * cache
        extension = (argument & 0xFF) << 8 * (size - 1) if name == "EXTENDED_ARG" else 0
        if name not in (*_WITHOUT_EFFECT, "EXTENDED_ARG"):
            yield from _plain(name, argument, version)


def _plain(name: str, argument: int, version: int) -> list[tuple[str, int]]:
    match name:
        case "LOAD_GLOBAL" if version >= 11:
            return [(name, argument >> 1)]
        case "LOAD_ATTR" | "LOAD_METHOD":
            return [("LOAD_ATTR", argument >> (version >= 12))]
        case "COMPARE_OP" if version == 12 and argument not in _COMPARISONS_OF_12:
            raise OtherVersion
        case "COMPARE_OP":
            return [(name, argument >> (5 if version >= 13 else 4 if version == 12 else 0))]
        case "BINARY_OP" if version >= 14 and argument == _SUBSCRIPT:
            return [("BINARY_SUBSCR", 0)]
        case "IMPORT_NAME" if version >= 15:
            return [(name, argument >> 2)]
        case "ROT_TWO":
            return [("SWAP", 2)]
        case "ROT_THREE":
            return [("SWAP", 3), ("SWAP", 2)]
        case "CALL" if version == 5:
            return [("CALL_WITH_PAIRS", argument)]
        case "LOAD_FAST_LOAD_FAST" | "STORE_FAST_LOAD_FAST" | "STORE_FAST_STORE_FAST":
            first, second, _ = name.split("FAST")
            return [(f"{first}FAST", argument >> 4), (f"{second[1:]}FAST", argument & 15)]
    return [(name, argument)]
