"""Short ways to an engine, for the models that the native shortcut cannot serve."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastinfer.runtime.engine import Engine
from fastinfer.runtime.native import Executable

_FLOATS = {np.dtype("float32"), np.dtype("float64")}  # Keras casts them to the model's own


class Shortcut:
    """For shapes that the engine has run before."""

    def __init__(self, engine: Engine, input_keys: list[str], output_keys: list[str] | None) -> None:
        self._run: Callable[[Sequence[Any], Any], list[Any] | None] = engine.run_again
        self._input_keys, self._output_keys = input_keys, output_keys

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


class ExactShortcut(Shortcut):
    """Only for arrays of the ports' own dtypes. The code of a subclassed model would tell others apart."""

    def __init__(
        self,
        engine: Engine,
        executable: Executable | None,
        input_keys: list[str],
        output_keys: list[str] | None,
    ) -> None:
        super().__init__(engine, input_keys, output_keys)
        dtypes = [_FLOATS if "float" in x.dtype else {np.dtype(x.dtype)} for x in engine.signature.inputs]

        def run(items: Sequence[Any], batch_size: Any) -> list[Any] | None:
            for x, taken in zip(items, dtypes, strict=True):
                if getattr(x, "dtype", None) not in taken:
                    return None
            if executable is None:
                return engine.run_again(items, batch_size)
            results = executable.run(list(items), None)
            return [results] if type(results) is np.ndarray else results if type(results) is list else None

        self._run = run

    def __call__(self, x: Any, batch_size: Any = None) -> Any:
        has_other_keys = type(x) is dict and len(x) != len(self._input_keys)
        return None if has_other_keys else super().__call__(x, batch_size)
