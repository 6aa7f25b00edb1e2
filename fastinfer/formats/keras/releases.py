"""Works out which Keras wrote a file."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fastinfer.formats.writer import Writer

_VERSION = re.compile(r"([1-9])\.(\d{1,4})(?:\.(\d{1,4}))?")
_KERAS_1_KEYS = {"input_dtype", "nb_filter", "border_mode", "W_regularizer", "inner_activation"}

_KERAS_3_MINORS = range(17)
# For some classes, the minor version of Keras 3 that began to save each key.
_NEW_KEYS = {
    "InputLayer": {"ragged": 9, "optional": 13},
    "MultiHeadAttention": {"use_gate": 14, "sliding_window": 15},
    "GlorotUniform": {"input_axes": 15},
    "HeNormal": {"input_axes": 15},
}


def identify_writer(document: Any, version: Any, weights_version: str | None, backend: Any) -> Writer:
    """The writer of the config `document`, from the versions that the files record or else its spelling."""
    backend = backend if isinstance(backend, str) else None
    if recorded := _from_version(version, backend):
        return recorded
    guess = _from_spelling(document, backend)
    # The weights may have been saved years after the JSON, so they only refine the guess.
    of_weights = _from_version(weights_version, backend)
    return of_weights if of_weights and of_weights.generation == guess.generation else guess


def with_keras_1_backend(writer: Writer, weight_names: list[str]) -> Writer:
    """Keras 1 did not record its backend, but TensorFlow adds ":0" to the names that Keras gave weights."""
    if writer.generation == 1 and writer.backend is None:
        for ending, backend in ((":0", "tensorflow"), ("_W", "theano")):
            if any(name.endswith(ending) for name in weight_names):
                return replace(writer, backend=backend)
    return writer


def _from_version(text: Any, backend: str | None) -> Writer | None:
    found = _VERSION.match(text) if isinstance(text, str) else None
    if found is None:
        return None
    version = (int(found[1]), int(found[2]), int(found[3] or 0))
    # tf.keras marked its versions with "-tf" for as long as multi-backend Keras existed, up to 2.3.
    return Writer(version, backend, standalone=version < (2, 4, 0) and "-tf" not in text)


def _from_spelling(document: Any, backend: str | None) -> Writer:
    """The latest release that could have written the config, with the others as its rivals."""
    entries = list(dicts_in(document))
    keys = {key for entry in entries for key in entry}
    has_policy = any(entry.get("class_name") in ("DTypePolicy", "FloatDTypePolicy") for entry in entries)
    if has_policy or keys & {"batch_shape", "keras_history"}:
        minors = set(_KERAS_3_MINORS)
        for first, is_reached in _keras_3_marks(entries, has_policy):
            minors = {minor for minor in minors if (minor >= first) == is_reached}
        # Marks contradict each other in a config that was edited by hand.
        possible = [Writer((3, minor, 0), backend) for minor in sorted(minors or _KERAS_3_MINORS)]
    elif keys & _KERAS_1_KEYS:
        possible = [Writer((1, 2, 2), backend, standalone=True)]
    elif "module" in keys:
        possible = [Writer((2, 15, 0), backend)]
    elif keys & {"ragged", "groups", "time_major"}:
        minors = {2, 4, 7, 10, 15} - ({2} if "groups" in keys else set())
        possible = [Writer((2, minor, 4 * (minor == 2)), backend) for minor in sorted(minors)]
    else:
        possible = [
            Writer((2, 2, 4), backend),
            *(Writer(x, backend, standalone=True) for x in ((2, 3, 1), (2, 2, 4))),
        ]
    return replace(possible[-1], rivals=tuple(possible[:-1]))


def _keras_3_marks(entries: list[dict[str, Any]], has_policy: bool) -> Iterator[tuple[int, bool]]:
    """Minor versions, each with whether the config shows that it was reached or that it was not."""
    for entry in entries:
        name, config = entry.get("class_name"), entry.get("config")
        if not (isinstance(name, str) and isinstance(config, dict)):
            continue
        if name in _NEW_KEYS:
            yield from ((minor, key in config) for key, minor in _NEW_KEYS[name].items())
        if name in ("Orthogonal", "OrthogonalInitializer"):
            yield 7, name == "Orthogonal"
        if {"trainable", "dtype"} <= config.keys():
            yield 4, has_policy
        match name, config, entry.get("inbound_nodes"):
            case "Sequential", {"layers": [{"class_name": "InputLayer"}, _, *_]}, _ if "module" in entry:
                yield 16, "build_input_shape" not in config
            case _, {"input_layers": [str(), *_]}, _:
                yield 11, True
            case "Dropout" | "LSTM" | "GRU" | "SimpleRNN", _, [{"kwargs": dict(given)}, *_]:
                if "training" not in given:  # earlier releases write this argument's default too
                    yield 16, True


def dicts_in(value: Any) -> Iterator[dict[str, Any]]:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
            pending.extend(value.values())
        elif isinstance(value, list):
            pending.extend(value)
