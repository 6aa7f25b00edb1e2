from typing import Any

import numpy as np
from numpy.typing import NDArray

def to_array(value: object, dtype: np.dtype[Any], name: str) -> NDArray[Any]: ...

class Shortcut:
    def __init__(self, predict: Any, input_name: str, output_names: list[str], most_rows: int) -> None: ...
    def answer(self, body: bytes) -> bytes | None: ...
