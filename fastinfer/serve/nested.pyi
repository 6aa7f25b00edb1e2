from typing import Any

import numpy as np
from numpy.typing import NDArray

def to_array(value: object, dtype: np.dtype[Any], name: str) -> NDArray[Any]: ...
