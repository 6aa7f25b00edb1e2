"""The benchmark's models, their batch sizes and their targets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    name: str
    description: str
    # By batch size: the fastest peer's time divided by fastinfer's should reach this, on one core.
    targets: dict[int, float]
    is_odd: bool = False  # sizes that fill no vector or tile, to show that the speed is not tuned to the rest
    network: str | None = None  # if it shares another entry's
    fed_as: str | None = None
    rival: str | None = None  # the engine that the target refers to, instead of the fastest peer


_ENTRIES = (
    Entry("tiny", "Dense 24-24-10, relu, with sigmoid heads of 6 and 2; no biases", {1: 7, 64: 3, 1000: 2}),
    Entry(
        "tiny-int", "tiny on int64 rows of 0 and 1", {1: 30}, network="tiny", fed_as="int64", rival="numpy"
    ),
    Entry("policy", "Dense 32-64-64-8, tanh, softmax", {1: 7, 64: 1.6, 1000: 1.25}),
    Entry("dense", "Dense 128-256-256-256-10, relu", {1: 2, 64: 1.1, 1000: 1.05}),
    Entry("dense-large", "Dense 784-1024-1024-10, relu", {1: 1.3, 64: 1.1, 1000: 1}),
    Entry("cnn", "28x28x1, Conv 32 and 64 (3x3), each pooled, Dense 10", {1: 1.4, 64: 1.4}),
    Entry("lstm", "LSTM(64) on 50 steps of 16", {1: 2, 64: 1.4}),
    Entry("gru", "GRU(128) on 100 steps of 32", {1: 2, 64: 1.5}),
    Entry("encoder", "Two encoder blocks: 64 steps, width 128, 4 heads, gelu 512", {1: 1.2, 64: 1.25}),
    Entry("mobilenet", "MobileNetV2, 224x224", {1: 1.25}),
    Entry("resnet", "ResNet50, 224x224", {1: 1.1}),
    Entry("odd-dense", "Dense 37-75-50-37, relu", {1: 1, 64: 1, 1000: 1}, is_odd=True),
    Entry("odd-cnn", "37x37x3, Conv 37 and 50 (3x3), each pooled, Dense 75", {1: 1, 64: 1}, is_odd=True),
    Entry("odd-lstm", "LSTM(75) on 50 steps of 37", {1: 1, 64: 1}, is_odd=True),
)
CATALOG = {entry.name: entry for entry in _ENTRIES}
