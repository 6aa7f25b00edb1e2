from collections.abc import Callable
from typing import Any, final

from numpy.typing import NDArray

from fastinfer.runtime.compiled import Code

EMBEDDED_ADDRESS: int

def cpuid(leaf: int, subleaf: int) -> list[int]: ...
def saved_registers() -> int: ...

@final
class Executable:
    def __init__(
        self,
        library: Code,
        inputs: list[tuple[str, list[int]]],
        outputs: list[tuple[str, list[int]]],
        symbol_count: int,
        weights: NDArray[Any],
        state: NDArray[Any],
        threads: int,
        seed: int | None,
        ticks: NDArray[Any] | None = None,
    ) -> None: ...
    def with_weights(self, weights: NDArray[Any]) -> Executable: ...
    def run(
        self, arrays: list[NDArray[Any]], advance: Callable[[int], object] | None
    ) -> NDArray[Any] | list[NDArray[Any]] | int | None: ...

class Predictor:
    def _set_shortcut(
        self,
        executable: Executable | None,
        input_keys: list[str] | None,
        output_keys: list[str] | None,
        is_exact: bool = False,
    ) -> None: ...
    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Any = None,
        max_queue_size: int | None = None,
        workers: int | None = None,
        use_multiprocessing: bool | None = None,
    ) -> Any: ...
    def predict_on_batch(self, x: Any) -> Any: ...
    def __call__(self, inputs: Any, training: bool | None = False, mask: Any = None) -> Any: ...
