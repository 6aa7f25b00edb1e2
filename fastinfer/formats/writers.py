"""Works out which Keras wrote a file."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fastinfer.formats.architecture import Writer

_VERSION = re.compile(r"([1-9])\.(\d{1,4})(?:\.(\d{1,4}))?")
_KERAS_1_KEYS = {"input_dtype", "nb_filter", "border_mode", "W_regularizer", "inner_activation"}


def identify_writer(document: Any, version: Any, weights_version: str | None, backend: Any) -> Writer:
    """The writer of the config `document`, from the versions that the files record or else by guessing."""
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
    """A late release of the period whose keys the config uses."""
    keys: set[str] = set()
    has_policy = False
    for entry in _dicts(document):
        keys.update(entry)
        has_policy |= entry.get("class_name") in ("DTypePolicy", "FloatDTypePolicy")
    if has_policy:
        return Writer((3, 15, 0), backend)
    if keys & {"batch_shape", "keras_history"}:
        return Writer((3, 3, 3), backend)
    if keys & _KERAS_1_KEYS:
        return Writer((1, 2, 2), backend, standalone=True)
    if keys & {"module", "ragged", "groups", "time_major"}:
        return Writer((2, 15, 0), backend)
    return Writer((2, 2, 4), backend, standalone=True)


def _dicts(value: Any) -> Iterator[dict[str, Any]]:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
            pending.extend(value.values())
        elif isinstance(value, list):
            pending.extend(value)
