"""Dense and plain convolutional networks in PyTorch, with the Keras model's weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastinfer.compare.case import Case, Declined
from fastinfer.compare.engines.route import Predict, Routes
from fastinfer.compare.engines.steps import Step, read_steps

_CLASSES = ("Dense", "Conv2D", "MaxPooling2D", "Flatten")
_ACTIVATIONS = ("linear", "relu", "tanh", "sigmoid", "softmax")


def routes(case: Case, threads: int) -> Routes:
    if case.fed_as:
        return {}  # the worker adds routes that cast first
    return {
        "eager": partial(_build, case, threads, packed=False, traced=False),
        "TorchScript": partial(_build, case, threads, packed=False, traced=True),
        "eager, weights packed for oneDNN": partial(_build, case, threads, packed=True, traced=False),
    }


def _build(case: Case, threads: int, packed: bool, traced: bool) -> Predict:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    steps, outputs = read_steps(case, _CLASSES, _ACTIVATIONS)
    layers = [(_layer(step, case.batch, packed), step.reads[0]) for step in steps]

    def forward(x: Any) -> Any:
        values = [x]
        for layer, source in layers:
            values.append(layer(values[source]))
        return [values[index] for index in outputs]

    from_numpy = torch.from_numpy
    run = torch.jit.trace(forward, from_numpy(case.pool()[0][0]), strict=False) if traced else forward
    return lambda x: [y.numpy() for y in run(from_numpy(x))]


def _layer(step: Step, batch: int, packed: bool) -> Callable[[Any], Any]:
    """Builds one layer. Images stay channels-last, PyTorch's faster layout: `permute` copies nothing."""
    import torch

    functional, config = torch.nn.functional, step.config
    if step.class_name == "Flatten":
        return lambda x: x.reshape(batch, -1)
    if config.get("data_format") == "channels_first":
        raise Declined("the adapter takes channels last")
    if step.class_name == "MaxPooling2D":
        pool = partial(functional.max_pool2d, kernel_size=config["pool_size"], stride=config["strides"])
        return lambda x: pool(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    activate = {
        "linear": lambda x: x,
        "relu": torch.relu_,
        "tanh": torch.tanh_,
        "sigmoid": torch.sigmoid_,
        "softmax": partial(torch.softmax, dim=-1),
    }[config["activation"]]
    kernel = torch.from_numpy(step.weights["kernel"])
    bias = torch.from_numpy(step.weights["bias"]) if "bias" in step.weights else None
    if step.class_name == "Conv2D":
        kernel = kernel.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        settings = (config["strides"], config["padding"], config["dilation_rate"], config.get("groups", 1))
        return lambda x: activate(
            functional.conv2d(x.permute(0, 3, 1, 2), kernel, bias, *settings).permute(0, 2, 3, 1)
        )
    kernel = kernel.T.contiguous()
    if packed:
        kernel = torch.ops.mkldnn._reorder_linear_weight(kernel, batch)
        return lambda x: activate(torch.ops.mkldnn._linear_pointwise(x, kernel, bias, "none", [], ""))
    return lambda x: activate(functional.linear(x, kernel, bias))
