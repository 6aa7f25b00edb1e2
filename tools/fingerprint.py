"""Prints a hash of the machine code of varied models, for each instruction set and set of options.

A change that only moves or renames code must leave the output as it is:

    python tools/fingerprint.py > before.txt
    python tools/fingerprint.py | diff before.txt -

Each model is exported, which generates code for any CPU on any machine. The hash leaves out symbol names.
"""

import hashlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import llvmlite.binding as llvm
import numpy as np

import fastinfer

ROOT = Path(__file__).parents[1]
CPUS = {
    "sse": ("x86_64-linux-gnu", "x86-64"),
    "avx2": ("x86_64-linux-gnu", "haswell"),
    "avx512": ("x86_64-linux-gnu", "znver4"),
    "neon": ("aarch64-linux-gnu", "neoverse-n1"),
}


def models() -> Iterator[tuple[str, fastinfer.Model]]:
    """Models that, between them, go through every pass and every tuned kernel."""
    layers = keras.layers
    for path in sorted([*ROOT.glob("tests/**/*.keras"), ROOT / "examples/digits.keras"]):
        yield f"{path.parent.name}/{path.stem}", fastinfer.load(path)
    yield "digits numba", fastinfer.load(ROOT / "examples/digits.keras", backend="numba")

    wide = chain((512,), layers.Dense(640, "relu"), layers.Dense(256, "relu"), layers.Dense(10, "softmax"))
    image = chain(
        (24, 24, 32),
        layers.Conv2D(64, 3, padding="same", activation="relu"),
        layers.Conv2D(96, 1, activation="relu6"),
        layers.DepthwiseConv2D(3, padding="same"),
        layers.BatchNormalization(),
        layers.Conv2D(64, 1, activation="relu"),
        layers.Conv2D(64, 5, strides=2),
        layers.GlobalAveragePooling2D(),
    )
    x = keras.Input((40, 64))
    y = layers.MultiHeadAttention(2, 32)(x, layers.LayerNormalization(axis=1)(x), use_causal_mask=True)
    decoder = with_weights(keras.Model(x, layers.Dense(3)(y)))
    for name, model in (("wide", wide), ("image", image), ("decoder", decoder)):
        for precision in ("float32", "float64", "int8", "bfloat16"):
            yield f"{name} {precision}", fastinfer.from_keras(model, precision=precision)
    yield (
        "sequence",
        fastinfer.from_keras(chain((64, 48), layers.Conv1D(48, 3, padding="causal", dilation_rate=2))),
    )
    yield "volume", fastinfer.from_keras(chain((6, 10, 10, 24), layers.Conv3D(24, 3)))
    wide.set_weights([w * (abs(w) > 0.9 * abs(w).max()) for w in wide.get_weights()])
    yield "wide pruned", fastinfer.from_keras(wide)
    encoding = layers.CategoryEncoding(5000, "multi_hot")
    yield "encoding", fastinfer.from_keras(chain((7,), encoding, layers.Dense(16)))


def chain(shape: tuple[int, ...], *layers: Any) -> Any:
    return with_weights(keras.Sequential([keras.Input(shape), *layers]))


def with_weights(model: Any) -> Any:
    rng = np.random.default_rng(0)
    model.set_weights([rng.uniform(0.1 if w.ndim == 1 else -1, 1, w.shape) for w in model.get_weights()])
    return model


def fingerprint(model: fastinfer.Model, target: str, cpu: str) -> str:
    """A hash of the code and the packed weights."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.export(folder, target=target, cpu=cpu)
        except fastinfer.UnsupportedError:  # such as a model that reads text
            return "-" * 12
        sections = llvm.ObjectFileRef.from_data(Path(folder, "model.o").read_bytes()).sections()
        kept = [x.data() or b"" for x in sections if (x.name() or b"").startswith((b".text", b".rodata"))]
    return hashlib.sha256(b"".join(kept)).hexdigest()[:12]


if __name__ == "__main__":
    chosen = sys.argv[1:] or CPUS
    for label, each in models():
        print(f"{label:20}", *(f"{isa} {fingerprint(each, *CPUS[isa])}" for isa in chosen), flush=True)
