"""A signature, or a traced call, as a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fastinfer.errors import InputError, UnsupportedError
from fastinfer.formats.model_file import ModelFile
from fastinfer.formats.tensorflow.program import Program, TensorSpec, Variable
from fastinfer.formats.tensorflow.saved_code import SavedCode, Writes, stub, whole_model
from fastinfer.formats.traces import TENSOR, Whole
from fastinfer.util.nest import flatten, map_structure

Reading = Callable[[], ModelFile]  # one way to run a model. If it is refused, the next is tried

_LIKELY_RANKS = (2, 4, 3, 1, 5)


def by_signature(
    name: str, program: Program, writes: Writes, order: Sequence[Variable] = ()
) -> list[Reading]:
    """One reading; or, if an input's rank is unknown, one for each rank to try.

    The specs of `program` have the names that callers use. `order` is that of the weights.
    """
    declared = [spec.shape for spec in flatten(program.inputs)]
    if not declared:
        raise UnsupportedError(f"The signature {name!r} has no input.")
    code = SavedCode(writes)
    code.adopt(program, order)
    whole = Whole([y.name for y in flatten(program.outputs)], declared)
    ranks = _LIKELY_RANKS if None in declared else [0]
    guesses = [whole.batched([(None,) * rank if x is None else x for x in declared]) for rank in ranks]
    return [partial(whole_model, stub(name, "Signature"), program, code, whole, each) for each in guesses]


def by_keys(program: Program) -> Program:
    """Names each spec of a signature after its key."""
    inputs, outputs = (
        {key: replace(spec, name=key) for key, spec in side.items()}
        for side in (program.inputs, program.outputs)
    )
    return replace(program, inputs=inputs, outputs=outputs)


def only_call(traces: Sequence[Program]) -> Program:
    """A function, with a name for each tensor. Its inputs are those of its arguments that hold tensors."""
    settings = [
        [TENSOR if isinstance(x, TensorSpec) else x or None for x in flatten(y.inputs)] for y in traces
    ]
    if not traces or any(each != settings[0] for each in settings):
        raise UnsupportedError(
            "The model was saved with no function for a call outside training, or with several that differ "
            "in their other arguments. Save it with a signature."
        )
    (args, kwargs), outputs = traces[0].inputs, traces[0].outputs
    given = [x for x in (*args, *kwargs.values()) if any(isinstance(y, TensorSpec) for y in flatten(x))]
    if not given or not all(isinstance(x, TensorSpec) for x in flatten([given, outputs])):
        raise UnsupportedError("The model's call takes or gives more than tensors. Save it with a signature.")
    input_names = numbered([x.name or "input" for x in flatten(given)])
    output_names = [f"output_{i}" for i in range(1, len(flatten(outputs)) + 1)]
    if isinstance(outputs, dict) and len(outputs) == len(output_names):
        output_names = sorted(outputs)
    inputs = given[0] if len(given) == 1 else given
    return replace(traces[0], inputs=_named(inputs, input_names), outputs=_named(outputs, output_names))


def _named(specs: Any, names: Sequence[str]) -> Any:
    remaining = iter(names)
    return map_structure(lambda spec: replace(spec, name=next(remaining)), specs)


def numbered(names: Sequence[str]) -> list[str]:
    """Tells equal names apart as Keras does: "dense", "dense_1"."""
    found: dict[str, None] = {}
    counts = Counter[str]()
    for name in names:
        proposal = name
        while proposal in found:
            counts[name] += 1
            proposal = f"{name}_{counts[name]}"
        found[proposal] = None
    return list(found)


def only_outputs(program: Program, names: Sequence[str] | None) -> Program:
    """The program with a list of the outputs of those names."""
    if names is None:
        return program
    specs = {spec.name: spec for spec in flatten(program.outputs)}
    if unknown := [name for name in names if name not in specs]:
        raise InputError(f"outputs: the signature has no output {unknown[0]!r}, but {list(specs)}")
    return with_outputs(program, [specs[name] for name in names])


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
