"""The benchmark's models and their batch sizes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    name: str
    description: str
    batches: tuple[int, ...]
    is_odd: bool = False  # sizes that fill no vector or tile, to show that the speed is not tuned to the rest
    network: str | None = None  # if it shares another entry's
    fed_as: str | None = None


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
    Entry("odd-dense", "Dense 37-75-50-37, relu", (1, 64, 1000), is_odd=True),
    Entry("odd-cnn", "37x37x3, Conv 37 and 50 (3x3), each pooled, Dense 75", (1, 64), is_odd=True),
    Entry("odd-lstm", "LSTM(75) on 50 steps of 37", (1, 64), is_odd=True),
)
CATALOG = {entry.name: entry for entry in _ENTRIES}
