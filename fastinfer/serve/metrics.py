"""Prometheus metrics, under TensorFlow Serving's names.

prometheus-client's own histograms cost more than a small model does, so it only writes the page. Each worker
counts in plain lists, and leaves a copy in a folder that all share.
"""

from __future__ import annotations

import json
import uuid
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

import numpy as np
from prometheus_client import generate_latest
from prometheus_client.core import HistogramMetricFamily, Metric

from fastinfer.graph.oracle import Array

_BOUNDS = [10 * 1.8**i for i in range(33)]  # microseconds
_APIS = {"GRPC": "Predict", "REST": "predict"}  # as the method or the route spells it


class Metrics:
    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / f"{uuid.uuid4()}.json"
        # By model, entry point and status: a count for each bucket, one for the rest, and the total time.
        self._counts: dict[tuple[str, str, str], list[float]] = defaultdict(lambda: [0] * (len(_BOUNDS) + 2))

    def record(self, model: str, entry_point: str, status: str, start: float) -> None:
        """Counts a finished request. `model` must be a served name: no client's text becomes a label."""
        microseconds = (perf_counter() - start) * 1e6
        counts = self._counts[model, entry_point, status]
        counts[bisect_left(_BOUNDS, microseconds)] += 1
        counts[-1] += microseconds

    def share(self) -> None:
        draft = self._file.with_suffix(".draft")
        draft.write_text(json.dumps(list(self._counts.items())))
        draft.replace(self._file)

    def page(self) -> bytes:
        self.share()
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        requests: dict[tuple[str, str], float] = defaultdict(float)
        latencies: dict[tuple[str, str], Array] = defaultdict(lambda: np.zeros(len(_BOUNDS) + 2))
        for file in self._folder.glob("*.json"):  # also of workers that have died, or counts would fall
            for (model, entry_point, status), counts in json.loads(file.read_text()):
                requests[model, status] += sum(counts[:-1])
                if status == "OK":
                    latencies[model, entry_point] += counts
        # As a counter, it would get "_total" after its name.
        count = Metric(":tensorflow:serving:request_count", "Requests to predict.", "unknown")
        for (model, status), total in sorted(requests.items()):
            count.add_sample(count.name, {"model_name": model, "status": status}, total)
        yield count
        latency = HistogramMetricFamily(
            ":tensorflow:serving:request_latency",
            "Microseconds of the requests that succeeded.",
            labels=["model_name", "API", "entrypoint"],
        )
        bounds = [*(f"{bound:g}" for bound in _BOUNDS), "+Inf"]
        for (model, entry_point), counts in sorted(latencies.items()):
            buckets = list(zip(bounds, counts[:-1].cumsum(), strict=True))
            latency.add_metric([model, _APIS[entry_point], entry_point], buckets, counts[-1])
        yield latency
