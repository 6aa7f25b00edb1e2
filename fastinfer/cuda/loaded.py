"""A plan whose kernels are on a GPU."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from fastinfer.cuda.device import Device, KernelCall, open_device
from fastinfer.cuda.plan import Plan
from fastinfer.cuda.source import KernelSource
from fastinfer.cuda.steps import Sizes, Stage
from fastinfer.cuda.tuning import Tuning
from fastinfer.graph.dims import Dim
from fastinfer.runtime.compiled import evaluate
from fastinfer.util.record import Record

Key = tuple[str, int]  # a buffer's space and index
Addresses = Mapping[Key, int]


class LoadedStage(Record):
    function: Any
    blocks: Dim
    threads: int
    buffers: list[Key]
    sizes: list[Dim]  # those that its kernel takes as arguments

    def call(self, addresses: Addresses, sizes: Sizes) -> KernelCall:
        arguments = [addresses[key] for key in self.buffers] + [evaluate(x, sizes) for x in self.sizes]
        return KernelCall(self.function, evaluate(self.blocks, sizes), self.threads, arguments)


def load_kernels(
    device: Device, kernels: dict[KernelSource, list[Stage]], tuning: Tuning
) -> dict[Stage, LoadedStage]:
    loaded = {}
    for source, stages in kernels.items():
        function = device.load(source)
        for stage in stages:
            buffers: list[Key] = [(x.space, x.index) for x in stage.buffers]
            sizes = [stage.gaps[i] for i in source.arguments]
            loaded[stage] = LoadedStage(function, stage.blocks, tuning.threads, buffers, sizes)
    return loaded


class LoadedPlan:
    """All of a plan's kernels are loaded at once, so that no later size has to wait for the compiler."""

    def __init__(self, plan: Plan, number: int) -> None:
        self.plan, self.device = plan, open_device(number)
        with self.device.current():
            self._stages = load_kernels(self.device, plan.kernels, plan.tuning)
        self.buffers = {key for stage in self._stages.values() for key in stage.buffers}

    def calls(self, addresses: Addresses, sizes: Sizes) -> Iterator[tuple[Stage, KernelCall]]:
        for stage, own_sizes in self.plan.launches(sizes):
            if (call := self._stages[stage].call(addresses, own_sizes)).blocks > 0:
                yield stage, call
