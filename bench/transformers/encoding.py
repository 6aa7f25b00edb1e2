"""DistilBERT against the other engines, in float32 and in int8."""

import pickle
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import fastinfer
from bench import store
from bench.transformers import models, peers
from bench.transformers.sentences import reviews
from bench.turns import side_by_side
from fastinfer.compare import convert
from fastinfer.compare.case import Case
from fastinfer.compare.compare import Comparison
from fastinfer.compare.engines import ENGINES
from fastinfer.compare.process import environment
from fastinfer.compare.spellings import RESPELLED_CLASSES
from fastinfer.compare.worker import TOLERANCE, relative_error
from fastinfer.loading.spec import ModelSpec

_SENTENCES = 400
_OPENING = {
    "fastinfer, from a SavedModel": "import fastinfer; fastinfer.load('{folder}/exported', threads=1)",
    "fastinfer, from a pickle": "import pickle; pickle.load(open('{folder}/model.pickle', 'rb'))",
    "ONNX Runtime": "import onnxruntime; onnxruntime.InferenceSession('{folder}/fused.onnx')",
}
_PEAK = "print(next(x for x in open('/proc/self/status') if 'VmHWM' in x).split()[1])"


def prepared() -> Path:
    folder = store.root() / "distilbert"
    if not (folder / "model.pickle").exists():
        folder.mkdir(parents=True, exist_ok=True)
        model = models.distilbert()
        model.save(folder / "model.keras")
        model.export(folder / "exported", verbose=False)
        peers.write_fused_onnx(models.distilbert_weights(), folder / "fused.onnx")
        peers.write_int8_onnx(folder / "fused.onnx", folder / "int8.onnx")
        (folder / "model.pickle").write_bytes(pickle.dumps(fastinfer.from_keras(model)))
    return folder


def converted(folder: Path, tokens: int) -> Case:
    """With LiteRT's files for this length, which OpenVINO reads too."""
    spec = ModelSpec(folder / "model.keras", custom_objects=(models.__file__,))
    case = replace(
        Case.of_loaded(spec, spec.load(), 1), folder=folder / str(tokens), shapes=((1, tokens),) * 2
    )
    case = replace(case, classes=RESPELLED_CLASSES)  # they are within KerasHub's own layers
    case.folder.mkdir(exist_ok=True)
    with Comparison() as comparison:
        comparison.convert(case, ["litert"])
    if not convert.LITERT_INT8[0].path(case).exists():
        convert.LITERT_INT8[0].run(case)
    return case


def _routes(engine: str, case: Case) -> Iterator[peers.Predict]:
    for build in ENGINES[engine].routes(case, 1).values():
        try:
            predict = build()
        except Exception:  # a file that was not made, or that this engine cannot read
            continue
        yield partial(lambda f, x: np.reshape(f([x[key] for key in sorted(x)]), (1, 2)), predict)


def speed(folder: Path) -> Iterator[list[str]]:
    model = models.distilbert()
    ours = {x: fastinfer.from_keras(model, threads=1, precision=x) for x in ("float32", "int8", "bfloat16")}
    for tokens in (16, 128):
        case, ids = (
            converted(folder, tokens),
            np.random.default_rng(0).integers(1000, 9000, (1, tokens), "int32"),
        )
        x = {"token_ids": ids, "padding_mask": np.ones_like(ids)}
        rivals = {
            "float32": {
                "ONNX Runtime": [peers.onnx_runtime(folder / "fused.onnx")],
                "OpenVINO": _routes("openvino", case),
                "LiteRT": _routes("litert", case),
                "PyTorch": [peers.pytorch(models.distilbert_weights(), tokens)],
            },
            "int8": {
                "ONNX Runtime": [peers.onnx_runtime(folder / "int8.onnx")],
                "LiteRT": _routes("litert-int8", case),
            },
            "bfloat16": {},
        }
        expected = [np.asarray(model(x))]
        for precision, engines in rivals.items():
            calls = [("fastinfer", ours[precision].predict)] + [
                (name, f) for name in engines for f in engines[name]
            ]
            if precision == "float32":
                assert all(relative_error([f(x)], expected) < TOLERANCE for _, f in calls)
            times: dict[str, float] = {}
            for (name, _), seconds in zip(
                calls, side_by_side(*(partial(f, x) for _, f in calls)), strict=True
            ):
                times[name] = min(seconds, times.get(name, seconds))
            own = times.pop("fastinfer")
            cells = [f"{times[name] * 1e3:.1f}" if name in times else "-" for name in rivals["float32"]]
            ratio = f"{min(times.values()) / own:.2f}" if times else "-"
            yield [precision, str(tokens), f"{own * 1e3:.1f}", *cells, ratio]


def agreement(folder: Path) -> Iterator[list[str]]:
    tokenize = models.hub.DistilBertTokenizer.from_preset(f"hf://{models.DISTILBERT}")
    ends = tokenize.cls_token_id, tokenize.sep_token_id
    rows = [np.array([[ends[0], *tokenize(text), ends[1]]], "int32") for text in reviews(_SENTENCES)]

    def logits(predict: peers.Predict) -> Any:
        return np.concatenate([predict({"token_ids": x, "padding_mask": np.ones_like(x)}) for x in rows])

    load = partial(fastinfer.from_keras, models.distilbert())
    exact = logits(load().predict)
    for name, predict in {
        "fastinfer, int8": load(precision="int8").predict,
        "fastinfer, bfloat16": load(precision="bfloat16").predict,
        "ONNX Runtime, int8": peers.onnx_runtime(folder / "int8.onnx"),
    }.items():
        found = logits(predict)
        yield [name, f"{np.mean(found.argmax(1) == exact.argmax(1)):.1%}", f"{abs(found - exact).mean():.3f}"]


def opening(folder: Path) -> Iterator[list[str]]:
    """In a new process, with a full cache."""
    peaks: dict[str, int] = {}

    def run(name: str) -> None:
        code = f"{_OPENING[name].format(folder=folder.as_posix())}; {_PEAK}"
        peaks[name] = int(subprocess.check_output([sys.executable, "-c", code], env=environment(1)))

    for name, seconds in zip(_OPENING, side_by_side(*(partial(run, x) for x in _OPENING)), strict=True):
        yield [name, f"{seconds:.2f}", f"{peaks[name] * 1024 / 1e6:,.0f}"]
