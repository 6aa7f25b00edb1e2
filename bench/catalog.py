"""The benchmark's models and their batch sizes."""

from dataclasses import dataclass
from pathlib import Path

GROUPS = ("main", "odd", "wide", "traced")
_SUFFIXES = (".keras", ".h5", ".hdf5")


@dataclass(frozen=True)
class Entry:
    name: str
    description: str
    batches: tuple[int, ...]
    group: str = "main"
    network: str | None = None  # if it shares another entry's
    fed_as: str | None = None
    file: Path | None = None  # if it is not built from code


_ENTRIES = (
    Entry("tiny", "Dense 24-24-10, relu, with sigmoid heads of 6 and 2; no biases", (1, 64, 1000)),
    Entry("tiny-int", "tiny on int64 rows of 0 and 1", (1,), network="tiny", fed_as="int64"),
    Entry("policy", "Dense 32-64-64-8, tanh, softmax", (1, 64, 1000)),
    Entry("dense", "Dense 128-256-256-256-10, relu", (1, 64, 1000)),
    Entry("dense-large", "Dense 784-1024-1024-10, relu", (1, 64, 1000)),
    Entry("cnn", "28x28x1, Conv 32 and 64 (3x3), each pooled, Dense 10", (1, 64)),
    Entry("lstm", "LSTM(64) on 50 steps of 16", (1, 64)),
    Entry("gru", "GRU(128) on 100 steps of 32", (1, 64)),
    Entry("encoder", "Two encoder blocks: 64 steps, width 128, 4 heads, gelu 512", (1, 64)),
    Entry("mobilenet", "MobileNetV2, 224x224", (1,)),
    Entry("resnet", "ResNet50, 224x224", (1,)),
    Entry("odd-dense", "Dense 37-75-50-37, relu", (1, 64, 1000), "odd"),
    Entry("odd-cnn", "37x37x3, Conv 37 and 50 (3x3), each pooled, Dense 75", (1, 64), "odd"),
    Entry("odd-lstm", "LSTM(75) on 50 steps of 37", (1, 64), "odd"),
    Entry("unet", "U-Net of 16 to 128 channels, 128x128", (1,), "wide"),
    Entry("xception", "Xception, 299x299", (1,), "wide"),
    Entry("efficientnet", "EfficientNetB0, 224x224", (1,), "wide"),
    Entry("densenet", "DenseNet121, 224x224", (1,), "wide"),
    Entry("convnext", "ConvNeXtTiny, 224x224", (1,), "wide"),
    Entry("vit", "ViT-Ti/16: 12 blocks, 196 patches, width 192, 3 heads", (1,), "wide"),
    Entry("bert", "A small BERT: 4 blocks, 128 tokens, width 256, 4 heads", (1,), "wide"),
    Entry("long-attention", "Attention over 2,048 steps: width 128, 4 heads", (1,), "wide"),
    Entry("tcn", "Six residual blocks of dilated causal Conv1D(64), 256 steps", (1, 32), "wide"),
    Entry("text-cnn", "Conv1D(100) of widths 3, 4 and 5 on 200 embedded words", (1, 32), "wide"),
    Entry("cnn-3d", "32x32x32x1, Conv3D 16, 32 and 64, each pooled", (1,), "wide"),
    Entry("bilstm", "Two Bidirectional LSTM(64) on 100 embedded words", (1, 32), "wide"),
    Entry("recommender", "Neural collaborative filtering: four embeddings, Dense 128-64-32", (1, 32), "wide"),
    Entry("own-encoder", "encoder, with each block as one custom layer of small operations", (1,), "traced"),
    Entry("own-tabular", "Three custom gated residual layers of width 64", (1,), "traced"),
    Entry(
        "own-cnn", "64x64x3, Conv 32, 64 and 128, each with a custom squeeze and excitation", (1,), "traced"
    ),
    Entry("own-cell", "A custom minimal gated cell of 64 units, on 50 steps of 16", (1,), "traced"),
)
CATALOG = {entry.name: entry for entry in _ENTRIES}


def entries_in(folder: Path) -> list[Entry]:
    """The Keras files at any depth of a folder."""
    files = sorted(x for x in folder.rglob("*") if x.suffix.lower() in _SUFFIXES)
    names = [x.relative_to(folder).with_suffix("").as_posix().removesuffix("/model") for x in files]
    return [Entry(name, "", (1, 32), "files", file=x) for name, x in zip(names, files, strict=True)]
