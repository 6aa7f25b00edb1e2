from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

_Ids: TypeAlias = NDArray[np.int64]

@final
class TokenNumberer:
    def __init__(
        self,
        plain: Callable[[NDArray[Any]], _Ids],
        known: Mapping[bytes, int],
        unknown: int | Callable[[bytes], int],
    ) -> None: ...
    def __call__(self, tokens: NDArray[Any]) -> _Ids: ...

@final
class WordNumberer:
    def __init__(
        self,
        plain: Callable[[list[list[bytes]]], tuple[_Ids, _Ids]],
        known: Mapping[bytes, int],
        unknown: int,
        standardize: Callable[[bytes], bytes],
        length: int | None,
    ) -> None: ...
    def __call__(self, samples: list[list[bytes]]) -> tuple[_Ids, _Ids]: ...
