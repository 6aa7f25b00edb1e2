"""A signature as a model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fastinfer.errors import InputError, UnsupportedError
from fastinfer.formats.model_file import ModelFile
from fastinfer.formats.tensorflow.program import Program, TensorSpec, Variable
from fastinfer.formats.tensorflow.saved_code import SavedCode, Writes, stub, whole_model
from fastinfer.formats.traces import Whole
from fastinfer.util.nest import flatten

_LIKELY_RANKS = (2, 4, 3, 1, 5)


def by_signature(
    name: str, program: Program, writes: Writes, order: Sequence[Variable] = ()
) -> Iterator[ModelFile]:
    """One model; or, if an input's rank is unknown, one for each rank to try.

    The specs of `program` have the names that callers use. `order` is that of the weights.
    """
    specs: list[TensorSpec] = flatten(program.inputs)
    if not specs:
        raise UnsupportedError(f"The signature {name!r} has no input.")
    code = SavedCode(writes)
    code.adopt(program, order)
    whole = Whole([y.name for y in flatten(program.outputs)], [x.shape for x in specs])
    for rank in _LIKELY_RANKS if any(x.shape is None for x in specs) else [0]:
        shapes = whole.batched([(None,) * rank if x.shape is None else x.shape for x in specs])
        yield whole_model(stub(name, "Signature"), program, code, whole, shapes)


def by_keys(program: Program, outputs: Sequence[str] | None) -> Program:
    """Names each spec of a signature after its key, and keeps only `outputs`, as a list, if there are any."""
    inputs, results = (
        {key: replace(spec, name=key) for key, spec in side.items()}
        for side in (program.inputs, program.outputs)
    )
    program = replace(program, inputs=inputs, outputs=results)
    if outputs is None:
        return program
    if unknown := [name for name in outputs if name not in results]:
        raise InputError(f"outputs: the signature has no output {unknown[0]!r}, but {list(results)}")
    return with_outputs(program, [results[name] for name in outputs])


def with_outputs(program: Program, outputs: Any) -> Program:
    """The program with some of its outputs, which are told by their names, in another structure."""
    edges = dict(zip((y.name for y in flatten(program.outputs)), program.function.results, strict=True))
    results = tuple(edges[y.name] for y in flatten(outputs))
    return replace(program, function=program.function._replace(results=results), outputs=outputs)


def with_inputs(program: Program, inputs: Any) -> Program:
    """Likewise with all its inputs."""
    old, parameters = flatten(program.inputs), program.function.parameters
    names = dict(zip((x.name for x in old), parameters, strict=False))
    parameters = (*(names[x.name] for x in flatten(inputs)), *parameters[len(old) :])
    return replace(program, function=program.function._replace(parameters=parameters), inputs=inputs)
