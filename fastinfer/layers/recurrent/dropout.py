"""A cell's `dropout` and `recurrent_dropout`. As a rule, a mask is drawn once and serves all steps."""

from __future__ import annotations

from collections.abc import Callable

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.regularization import drop
from fastinfer.lowering.call import LayerCall

Product = Callable[[Tensor, Tensor], Tensor]


def rate_of(call: LayerCall, key: str) -> float:
    rate: float = call.setting(key, 0) or 0
    return rate if call.training and 0 < rate < 1 else 0


def input_product(
    call: LayerCall, x: Tensor, kernel: Tensor, gates: int, product: Product = ops.matmul
) -> Tensor:
    """`product(x, kernel)` for all steps of a sequence."""
    if not (rate := rate_of(call, "dropout")):
        return product(x, kernel)
    if _suits_cudnn(call):  # on any device, tf.keras then draws one mask for the whole sequence
        return product(drop(call, x, rate, x.shape), kernel)
    shape = [x.shape[0], 1, *x.shape[2:]]
    return _by_gate(lambda: drop(call, x, rate, shape), kernel, _masks(call, gates), product)


def state_product(
    call: LayerCall, h: Tensor, kernel: Tensor, gates: int, product: Product = ops.matmul
) -> Tensor:
    """`product(h, kernel)` within a step. The noise depends on no step, so it is drawn outside the loop."""
    if not (rate := rate_of(call, "recurrent_dropout")) or _drops_the_state_itself(call):
        return product(h, kernel)
    return _by_gate(lambda: drop(call, h, rate, h.shape), kernel, _masks(call, gates), product)


def kept_state(call: LayerCall, h: Tensor) -> Tensor:
    """The state from which a GRU's step starts."""
    rate = rate_of(call, "recurrent_dropout")
    return drop(call, h, rate, h.shape) if rate and _drops_the_state_itself(call) else h


def _drops_the_state_itself(call: LayerCall) -> bool:
    return call.writer.gates_share_dropout and call.layer.class_name.startswith("GRU")


def _by_gate(dropped: Callable[[], Tensor], kernel: Tensor, count: int, product: Product) -> Tensor:
    width = kernel.shape[-1] // count
    parts = (ops.slice_axis(kernel, -1, i * width, (i + 1) * width) for i in range(count))
    return ops.concat([product(dropped(), part) for part in parts], -1)


def _masks(call: LayerCall, gates: int) -> int:
    """How many masks the gates have between them."""
    if gates == 1 or call.layer.class_name.startswith("Conv"):
        return gates
    writer, is_recurrent = call.writer, rate_of(call, "recurrent_dropout")
    is_by_gate = call.setting("implementation", 2) == 1
    if writer.has_keras_1_layouts or (is_recurrent and not is_by_gate and writer.generation == 2):
        raise call.unsupported(
            "with training=True, the dropout of the Keras that saved it is not implemented"
        )
    return gates if (is_by_gate or is_recurrent) and not writer.gates_share_dropout else 1


def _suits_cudnn(call: LayerCall) -> bool:
    config, kind = call.layer.config, call.layer.class_name
    needed = {
        "activation": "tanh",
        "recurrent_activation": "sigmoid",
        "recurrent_dropout": 0,
        "unroll": False,
    }
    needed |= {"use_bias": True, **({"reset_after": True} if kind == "GRU" else {})}
    if not (call.writer.is_tf_keras and kind in ("GRU", "LSTM")):
        return False
    suits = all(config.get(key) == value for key, value in needed.items())
    if suits and not call.writer.surely_runs_on_tensorflow_2:
        raise call.unsupported("with training=True, TensorFlow 1 and 2 drop its inputs in different ways")
    return suits
