"""Runs a kernel's PTX on the CPU, by translating it to C.

Numba's simulator runs a kernel's Python. This runs what the compilers have made of it, with their types and
their arguments. A block's threads take turns, each up to its next barrier. Unknown instructions are errors.
"""

import ctypes
import os
import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

_PROGRAM = """
#include <fenv.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
typedef int8_t s8; typedef int16_t s16; typedef int32_t s32; typedef int64_t s64;
typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64;
typedef __int128 s128; typedef unsigned __int128 u128;
typedef float f32; typedef double f64; typedef _Float16 f16;
typedef union {
    s8 s8; s16 s16; s32 s32; s64 s64; u8 u8; u16 u16; u32 u32; u64 u64; f16 f16; f32 f32; f64 f64;
} R;
typedef struct { void *resume; R r[REGISTERS]; char local[1024]; } Thread;
static _Alignas(16) char shared[SHARED];
CONSTANTS
static int step(Thread *t, const s64 *arguments, u32 tid, u32 ntid, u32 ctaid, u32 nctaid) {
    R *r = t->r, x;
    if (t->resume) goto *t->resume;
    BODY
    return 0;
}
int run(u32 blocks, u32 threads, const s64 *arguments) {
    Thread *all = malloc(threads * sizeof *all);
    u32 waiting = 0;
    for (u32 block = 0; block < blocks && !waiting; block++) {
        memset(shared, 0xFF, sizeof shared);
        for (u32 i = 0; i < threads; i++) all[i].resume = 0;
        do {
            for (u32 i = waiting = 0; i < threads; i++)
                waiting += step(&all[i], arguments, i, threads, block, blocks);
        } while (waiting == threads);
    }
    free(all);
    return waiting;
}
"""
_ARITHMETIC = {
    "mov": "{0}", "add": "{0} + {1}", "sub": "{0} - {1}", "neg": "-{0}", "and": "{0} & {1}",
    "or": "{0} | {1}", "xor": "{0} ^ {1}", "selp": "{2} ? {0} : {1}",
}  # fmt: skip
_OF_FLOATS = _ARITHMETIC | {
    "mul": "{0} * {1}", "div": "{0} / {1}", "rcp": "1 / {0}", "fma": "fma{f}({0}, {1}, {2})",
    "abs": "fabs({0})", "min": "fmin({0}, {1})", "max": "fmax({0}, {1})", "sqrt": "sqrt({0})",
    "rsqrt": "1 / sqrt({0})", "ex2": "exp2({0})", "lg2": "log2({0})", "copysign": "copysign({1}, {0})",
    "tanh": "tanh({0})",
}  # fmt: skip
_OF_INTEGERS = _ARITHMETIC | {
    "mul": "({wide}){0} * {1} {high}", "mad": "(({wide}){0} * {1} {high}) + {2}", "not": "~{0}",
    "div": "{1} ? {0} / {1} : -1", "rem": "{1} ? {0} % {1} : -1", "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}", "max": "{0} > {1} ? {0} : {1}",
    "shl": "{1} < {bits} ? (u64){0} << {1} : 0", "shr": "({wide}){0} >> ({1} < {bits} ? {1} : {bits})",
    "bfe": "({type})({0} << {bits} - {1} - {2}) >> {bits} - {2}",
    "bfi": "{1} & ~((((u128)1 << {3}) - 1) << {2}) | ({0} & ((u128)1 << {3}) - 1) << {2}",
    "shf": "(((u64){1} << 32 | {0}) << ({2} & 31)) >> 32",
    "clz": "{0} ? __builtin_clzll({0}) + {bits} - 64 : {bits}",
}  # fmt: skip
_COUNTS = {"shl": [1], "shr": [1], "bfe": [1, 2], "bfi": [2, 3], "selp": [2]}  # operands that are always u32
_COMPARISONS = {
    "eq": "{0} == {1}", "ne": "({0} < {1} || {0} > {1})", "lt": "{0} < {1}", "le": "{0} <= {1}",
    "gt": "{0} > {1}", "ge": "{0} >= {1}", "nan": "isunordered({0}, {1})", "num": "!isunordered({0}, {1})",
}  # fmt: skip
_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_ROUNDING = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}


class _Translation:
    def __init__(self, ptx):
        head, _, parameters, body = re.split(
            r"\.entry\s+([\w$]+)\s*\(([^)]*)\)[^{]*", re.sub("//.*", "", ptx)
        )
        body = (
            re.split(r"(?m)^\}\n(?=\s*(?:\.visible |\.func|$))", body + "\n")[0] + "}"
        )  # unused functions follow
        self.parameters = re.findall(r"([\w$]+)\s*(?:,|$)", parameters.strip())
        self.registers = defaultdict(lambda: len(self.registers))
        self.symbols = {f"%{x}.x": x for x in ("tid", "ntid", "ctaid", "nctaid")}
        self.shared, constants = 16, []
        for space, symbol, size, values in re.findall(
            r"\.(shared|local|global|const) \.align \d+ \.b8\s+([\w$]+)\[(\d+)\](?: = (\{.*\}))?", head + body
        ):
            if space == "shared":
                self.symbols[symbol], self.shared = str(self.shared), self.shared + -(-int(size) // 16) * 16
            elif space == "local":
                self.symbols[symbol] = "(u64)t->local"
            else:
                constants.append(f"static _Alignas(16) u8 {symbol}[{size}] = {values or '{0}'};")
                self.symbols[symbol] = f"(u64){symbol}"
        lines = [
            self.statement(x.strip())
            for x in re.split(r";|(?<=:)\n", re.sub(r"(?m)^\s*[{}]|\}\s*$", "", body))
        ]
        self.text = _PROGRAM
        for key, value in [("REGISTERS", len(self.registers)), ("SHARED", self.shared)]:
            self.text = self.text.replace(key, str(value))
        self.text = self.text.replace("CONSTANTS", "\n".join(constants)).replace("BODY", "\n".join(lines))

    def read(self, operand, kind):
        if operand in self.symbols:
            return f"({kind}){self.symbols[operand]}"
        if re.match("0[fd]", operand):
            return f"(R){{.u64 = 0x{operand[2:]}}}.{kind}"
        if re.match(r"-?\d", operand):
            return f"({kind}){operand.rstrip('U')}ULL"
        return f"r[{self.registers[operand]}].{kind}"

    def write(self, operand, kind, value):
        """An integer is extended to the whole register, as a load into a wider one does."""
        return f"r[{self.registers[operand]}].{kind if kind[0] == 'f' else 's64'} = ({kind})({value});"

    def address(self, operand, modes):
        base, _, offset = operand.strip("[]").partition("+")
        if "param" in modes:
            return f"(char *)&arguments[{self.parameters.index(base)}]"
        start = (
            f"shared + {self.read(base, 'u32')}" if "shared" in modes else f"(char *){self.read(base, 'u64')}"
        )
        return f"({start} + {offset or 0})".replace("shared + r", "shared + (s32)r")

    def statement(self, text):
        if not text or text.startswith("."):
            return ""
        if text.endswith(":"):
            return text + ";"
        negated, guard, opcode, rest = re.fullmatch(r"(?s)(?:@(!?)(\S+)\s+)?([\w.]+)\s*(.*)", text).groups()
        name, *modes = opcode.split(".")
        types = [x.replace("b", "u") for x in modes if re.fullmatch(r"[subf]\d+", x)]
        operands = re.findall(r"\{[^}]*\}|[^,\s]+", rest)
        code = self.instruction(name, modes, types or ["u32"], operands)
        if rounding := [_ROUNDING[x] for x in modes if x in _ROUNDING]:
            code = f"fesetround({rounding[0]}); {code} fesetround(FE_TONEAREST);"
        return f"if ({negated}{self.read(guard, 'u32')}) {{ {code} }}" if guard else code

    def instruction(self, name, modes, types, operands):
        kind, (target, *sources) = types[0], operands or [None]
        bits = int(kind[1:])
        match name:
            case "ret":
                return "return 0;"
            case "bra":
                return f"goto {target};"
            case "bar" | "barrier":
                label = f"barrier{self.registers[object()]}"
                return f"t->resume = &&{label}; return 1; {label}:;"
            case "ld":
                place = f"x.u64 = (u64){self.address(sources[0], modes)};"
                return place + "".join(
                    self.write(y, kind, f"(({kind} *)x.u64)[{i}]") for i, y in _each(target)
                )
            case "st":
                place = f"(({kind} *){self.address(target, modes)})"
                return "".join(f"{place}[{i}] = {self.read(y, kind)};" for i, y in _each(sources[0]))
            case "atom" | "red" if "max" in modes:
                place, value = (
                    f"*({kind} *){self.address(operands[-2], modes)}",
                    self.read(operands[-1], kind),
                )
                return f"if ({place} < {value}) {place} = {value};"
            case "cvta":
                shift = "shared" in modes and f"{'-' if 'to' in modes else '+'} (u64)shared"
                return self.write(target, kind, f"{self.read(sources[0], kind)} {shift or ''}")
            case "mov" if target[0] == "{":
                whole, half = self.read(sources[0], kind), bits // len(_each(target))
                return "".join(self.write(y, f"u{half}", f"{whole} >> {i * half}") for i, y in _each(target))
            case "mov" if sources[0][0] == "{":
                half = bits // len(parts := _each(sources[0]))
                return self.write(
                    target, kind, "|".join(f"(u64){self.read(y, f'u{half}')} << {i * half}" for i, y in parts)
                )
            case "setp":
                a, b = (self.read(y, kind) for y in sources)
                test = (
                    _COMPARISONS.get(modes[0])
                    or f"{_COMPARISONS[modes[0].removesuffix('u')]} || isunordered({{0}}, {{1}})"
                )
                return self.write(target, "u32", test.format(a, b))
            case "cvt":
                return self.write(target, kind, _converted(self.read(sources[0], types[1]), types, modes))
            case "not" | "mov" if "pred" in modes:
                return self.write(
                    target, kind, f"{'!' if name == 'not' else '!!'}{self.read(sources[0], kind)}"
                )
        wide, counts = f"{kind[0]}{2 * bits}", _COUNTS.get(name, ())
        result = wide if "wide" in modes else kind
        kinds = ["u32" if i in counts else result if i == 2 else kind for i in range(len(sources))]
        if "cc" in modes or name in ("addc", "madc"):
            return self.with_carry(name, modes, target, [self.read(y, "u32") for y in sources])
        assert not {"sat", "r", "clamp", "NaN"} & set(modes), (name, modes)
        return self.write(
            target,
            result,
            (_OF_FLOATS if kind[0] == "f" else _OF_INTEGERS)[name].format(
                *map(self.read, sources, kinds),
                f="f" * (bits == 32),
                bits=bits,
                type=kind,
                wide=wide,
                high=f">> {bits}" * ("hi" in modes),
            ),
        )

    def with_carry(self, name, modes, target, values):
        first = (
            f"(u64)(u32)((u64){values.pop(0)} * {values.pop(0)} >> {32 * ('hi' in modes)})"
            if "mad" in name
            else "0ULL"
        )
        total = " + ".join([first, *values, *[self.read("carry", "u32")] * name.endswith("c")])
        carry = self.write("carry", "u32", "x.u64 >> 32") * ("cc" in modes)
        return f"x.u64 = {total}; {self.write(target, 'u32', 'x.u64')} {carry}"


def _each(operand):
    return list(enumerate(re.findall(r"[^{},\s]+", operand)))


def _converted(value, types, modes):
    for mode in set(modes) & set(_WHOLE):
        value = f"{_WHOLE[mode]}({value})"
    if types[1][0] != "f":
        return value
    if types[0][0] == "f":
        return f"fmin(fmax({value}, 0), 1)" if "sat" in modes else value
    limit = 2 ** (int(types[0][1:]) - (types[0][0] == "s"))
    return (
        f"isnan({value}) ? 0 : (s128)fminl(fmaxl({value}, {-limit * (types[0][0] == 's')}.L), {limit - 1}.L)"
    )


def native(ptx):
    """The kernel as a function of its blocks, its threads and its arguments."""
    translation = _Translation(ptx)
    with tempfile.TemporaryDirectory() as folder:
        command = [
            os.environ.get("CC", "cc"),
            "-w",
            "-shared",
            "-fPIC",
            "-fwrapv",
            "-ffp-contract=off",
            "-xc",
            "-",
        ]
        subprocess.run(
            [*command, "-lm", "-o", path := Path(folder) / "k.so"],
            input=translation.text.encode(),
            check=True,
        )
        library = ctypes.CDLL(str(path))

    def run(blocks, threads, arguments):
        assert len(arguments) == len(translation.parameters)
        stuck = library.run(blocks, threads, (ctypes.c_int64 * len(arguments))(*arguments))
        assert not stuck, "only some of a block's threads reach a barrier"

    return run
