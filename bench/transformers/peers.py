"""DistilBERT for the peers that have operators of their own for a transformer's parts."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

_LAYERS, _HEADS, _EPSILON = 6, 12, 1e-12
_PROJECTIONS = ("q_lin", "k_lin", "v_lin")

Predict = Callable[[dict[str, Any]], Any]


def write_fused_onnx(weights: dict[str, Any], path: Path) -> None:
    """The graph that ONNX Runtime's optimiser of transformers aims at, with every fusion made."""
    import onnx
    from onnx import helper, numpy_helper

    nodes: list[Any] = []
    arrays: list[Any] = []

    def node(op: str, *operands: Any, outputs: int = 1, **settings: Any) -> Any:
        names = []
        for x in operands:
            if not isinstance(x, str):
                arrays.append(numpy_helper.from_array(np.asarray(x), x := f"array{len(arrays)}"))
            names.append(x)
        results = [f"node{len(nodes)}_{i}" for i in range(outputs)]
        nodes.append(helper.make_node(op, names, results, **settings))
        return results[0] if outputs == 1 else results

    def fused(op: str, *operands: Any, **settings: Any) -> Any:
        return node(op, *operands, domain="com.microsoft", **settings)

    def both(name: str) -> tuple[Any, Any]:
        return weights[f"{name}.weight"].T, weights[f"{name}.bias"]

    def residual(x: str, y: str, dense: str, norm: str) -> Any:
        matrix, bias = both(dense)
        return fused(
            "SkipLayerNormalization", node("MatMul", y, matrix), x, *both(norm), bias, epsilon=_EPSILON
        )

    words, places = (weights[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position"))
    embedding = ("token_ids", "", words, places, "", *both("embeddings.LayerNorm"), "padding_mask")
    x, mask = fused("EmbedLayerNormalization", *embedding, outputs=2, epsilon=_EPSILON)
    for layer in (f"transformer.layer.{i}" for i in range(_LAYERS)):
        parts = zip(*(both(f"{layer}.attention.{name}") for name in _PROJECTIONS), strict=True)
        mixed = fused("Attention", x, *(np.concatenate(each, -1) for each in parts), mask, num_heads=_HEADS)
        x = residual(x, mixed, f"{layer}.attention.out_lin", f"{layer}.sa_layer_norm")
        matrix, bias = both(f"{layer}.ffn.lin1")
        wide = fused("BiasGelu", node("MatMul", x, matrix), bias)
        x = residual(x, wide, f"{layer}.ffn.lin2", f"{layer}.output_layer_norm")
    pooled = node("Relu", node("Gemm", node("Gather", x, 0, axis=1), *both("pre_classifier")))
    logits = node("Gemm", pooled, *both("classifier"))
    inputs = [
        helper.make_tensor_value_info(x, onnx.TensorProto.INT32, ["n", "t"])
        for x in ("token_ids", "padding_mask")
    ]
    outputs = [helper.make_tensor_value_info(logits, onnx.TensorProto.FLOAT, ["n", 2])]
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "distilbert", inputs, outputs, arrays)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)


def write_int8_onnx(source: Path, path: Path) -> None:
    import onnx
    from onnxruntime import quantization

    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(
        source, path, ["MatMul", "Attention"], per_channel=True, extra_options=options
    )


def onnx_runtime(path: Path) -> Predict:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    return lambda x: session.run(None, x)[0]


def pytorch(arrays: dict[str, Any], tokens: int) -> Predict:
    """With its fused attention, and the weights packed for oneDNN."""
    import torch
    from torch.nn import functional

    torch.set_num_threads(1)
    weights = {name: torch.from_numpy(x) for name, x in arrays.items()}
    matrices = (name for name, x in weights.items() if x.ndim == 2 and "embeddings" not in name)
    packed = {name: torch.ops.mkldnn._reorder_linear_weight(weights[name], tokens) for name in matrices}

    def dense(x: Any, name: str, then: str = "none") -> Any:
        algorithm = "none" if then == "gelu" else ""
        return torch.ops.mkldnn._linear_pointwise(
            x, packed[f"{name}.weight"], weights[f"{name}.bias"], then, [], algorithm
        )

    def normalized(x: Any, name: str) -> Any:
        return functional.layer_norm(
            x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"], _EPSILON
        )

    def predict(given: dict[str, Any]) -> Any:
        ids, mask = torch.from_numpy(given["token_ids"]), torch.from_numpy(given["padding_mask"] != 0)
        x = (
            weights["embeddings.word_embeddings.weight"][ids]
            + weights["embeddings.position_embeddings.weight"][:tokens]
        )
        x = normalized(x, "embeddings.LayerNorm")
        for layer in (f"transformer.layer.{i}" for i in range(_LAYERS)):
            q, k, v = (
                dense(x, f"{layer}.attention.{n}").unflatten(-1, (_HEADS, -1)).transpose(1, 2)
                for n in _PROJECTIONS
            )
            mixed = (
                functional.scaled_dot_product_attention(q, k, v, mask[:, None, None])
                .transpose(1, 2)
                .flatten(2)
            )
            x = normalized(x + dense(mixed, f"{layer}.attention.out_lin"), f"{layer}.sa_layer_norm")
            wide = dense(x, f"{layer}.ffn.lin1", "gelu")
            x = normalized(x + dense(wide, f"{layer}.ffn.lin2"), f"{layer}.output_layer_norm")
        return dense(dense(x[:, 0], "pre_classifier", "relu"), "classifier").numpy()

    return predict
