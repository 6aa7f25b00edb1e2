"""The shortcut of an engine that the native one cannot call: for shapes that it has run before."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fastinfer.runtime.engine import Engine


class Shortcut:
    def __init__(self, engine: Engine, input_keys: list[str], output_keys: list[str] | None) -> None:
        self._run, self._input_keys, self._output_keys = engine.run_again, input_keys, output_keys

    def __call__(self, x: Any, batch_size: Any = None) -> Any:
        """The results as Keras returns them, or None if the call needs more than this."""
        items: Sequence[Any]
        if type(x) is dict:
            items = [x.get(key) for key in self._input_keys]
        else:
            items = x if type(x) is list or type(x) is tuple else [x]
        if len(items) != len(self._input_keys) or (results := self._run(items, batch_size)) is None:
            return None
        if self._output_keys is not None:
            return dict(zip(self._output_keys, results, strict=True))
        return results[0] if len(results) == 1 else results
