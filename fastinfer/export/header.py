"""The C header. Of the model's file, only sizes and sanitised names reach it."""

from __future__ import annotations

import re

from fastinfer import __version__
from fastinfer.export.interface import Interface
from fastinfer.export.targets import System
from fastinfer.graph import dims
from fastinfer.graph.tensor import Tensor

_C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t"}

_TEMPLATE = """\
/* A Keras model, compiled by fastinfer {version} for {triple}.
   It needs a CPU with: {features}.{choice}

   Link with {linking}. The weights are inside.
   No function allocates memory, and threads may call at once, each with scratch memory of its own. */
#ifndef {NAME}_H
#define {NAME}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{macros}

/* The scratch memory that a call with these sizes needs, or 0 if the model does not take them. */
size_t {name}_scratch_bytes({sizes});

/* Writes the sizes of one output after another: {dimensions} numbers. Returns 0, or 1 as below. */
int {name}_output_shapes({sizes}, int64_t *shapes);

/* Runs the model. Arrays are dense, with the last axis fastest, and must not overlap.

{arguments}

   Returns 0 on success, or
{failures} */
int {name}_predict(
    {parameters});

#ifdef __cplusplus
}}
#endif

#endif
"""
_CHOICE = """
   It has code for {sets}. The first call of any function
   takes the best that the CPU runs, and lays the weights out for it in static memory."""


def header(interface: Interface, system: System, failures: list[str]) -> str:
    prefix, plan = interface.name.upper(), interface.plan
    sizes = [f"int64_t {name}" for name in interface.sizes.values()]
    parameters = [*sizes, *(f"const {_c_type(x)} *{name}" for name, x in interface.inputs.items())]
    parameters += [f"{_c_type(y)} *{name}" for name, y in interface.outputs.items()]
    arrays = interface.inputs | interface.outputs
    notes = {
        name: "".join(f"[{_spelled(size, interface)}]" for size in x.shape) for name, x in arrays.items()
    }

    macros = ["/* The numbers in one row of each array that has a fixed size. */"]
    for kind, ports in (("INPUT", interface.inputs), ("OUTPUT", interface.outputs)):
        for i, x in enumerate(ports.values()):
            if x.shape[:1] == (dims.BATCH,) and not dims.symbols_in(*x.shape[1:]):
                macros.append(f"#define {prefix}_{kind}{i}_SIZE {dims.size(x.shape[1:])}")
    if interface.max_scratch_bytes is not None:
        macros += [
            "/* Enough for any number of rows. */",
            f"#define {prefix}_SCRATCH_BYTES {interface.max_scratch_bytes}",
        ]
    if interface.state_bytes:
        macros.append(f"#define {prefix}_STATE_BYTES {interface.state_bytes}")
        parameters.append("void *state")
        notes["state"] = (
            f"{prefix}_STATE_BYTES, aligned to 8: zero them at first, and keep them between calls"
        )
    if plan.draws_noise:
        parameters.append("uint64_t seed")
        notes["seed"] = "decides the dropout: pass a new random number each time"
    notes["scratch"] = f"{interface.name}_scratch_bytes(...) bytes, of any alignment and content"

    failures = ["the model does not take these sizes", *failures]
    targets = [each.target for each in interface.plans]
    sets = (x.features[-1] if x.has_byte_dot or x.has_bfloat16_dot else x.isa for x in targets)
    code, archive, shared = (
        f(interface.name) for f in (system.object_file, system.archive, system.shared_library)
    )
    linking = {
        "linux": f"{archive} or {code} and -lm, or with {shared}",
        "macos": f"{archive}, {code} or {shared}",
        "windows": f"{code}, or with {archive} for {shared}",
    }
    return _TEMPLATE.format(
        name=interface.name,
        NAME=prefix,
        version=__version__,
        triple=system.name,
        features=", ".join(targets[-1].features),
        choice=_CHOICE.format(sets=", ".join(sets)) * (len(targets) > 1),
        linking=linking[system.kernel],
        macros="\n".join(macros),
        sizes=", ".join(sizes),
        dimensions=sum(y.rank for y in interface.outputs.values()),
        arguments="\n".join(f"   {name:<{max(map(len, notes))}}  {note}" for name, note in notes.items()),
        failures="\n".join(
            f"   {i}  {re.sub('[^A-Za-z0-9 :,.-]', '_', x)[:200]}" for i, x in enumerate(failures, 1)
        ),
        parameters=",\n    ".join([*parameters, "void *scratch"]),
    )


def _c_type(x: Tensor) -> str:
    return _C_TYPES.get(x.dtype, f"{x.dtype}_t")


def _spelled(size: dims.Dim, interface: Interface) -> str:
    return str(size) if isinstance(size, int) else interface.sizes.get(str(size), "?")
