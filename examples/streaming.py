"""Feed a sequence model one sample at a time, as a sensor would."""

from pathlib import Path

import numpy as np

import fastinfer

model = fastinfer.load(Path(__file__).parent / "sensor.keras")  # a causal convolution, a GRU and a Dense
signal = np.sin(np.arange(50) / 6).reshape(1, 50, 1)

stream = model.stream()
for sample in signal[0]:
    latest = stream.step(sample[None])

print(f"step by step {latest[0, 0]:.4f}, all at once {model.predict(signal)[0, -1, 0]:.4f}")
