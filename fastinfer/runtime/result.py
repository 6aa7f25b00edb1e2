"""The array that `model(x)` returns."""

from __future__ import annotations

from typing import Any

import numpy as np


class Result(np.ndarray[Any, Any]):
    """An array that also answers `.numpy()`, as Keras's tensors do. So do its elements."""

    def numpy(self) -> Any:
        return np.asarray(self) if self.ndim else np.asarray(self)[()]

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return np.asarray(item).view(Result) if isinstance(item, np.generic) else item

    def __repr__(self) -> str:
        return repr(self.numpy())

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as a plain array, so that stored results need no fastinfer."""
        return np.asarray(self).__reduce_ex__(protocol)
