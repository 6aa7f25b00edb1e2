"""From a plan to loaded code and packed weights."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastinfer import debug
from fastinfer.cpu import work
from fastinfer.cpu.cache import cached
from fastinfer.cpu.entry import Callee, emit_run, emit_sizes
from fastinfer.cpu.native import Library, build_object
from fastinfer.cpu.plan import Plan, Precision
from fastinfer.cpu.target import Target
from fastinfer.cpu.tuned import EMITTERS
from fastinfer.cpu.tuned.frame import Frame
from fastinfer.cpu.vector import Module
from fastinfer.graph import dims
from fastinfer.graph.graph import Graph
from fastinfer.graph.memory import aligned_zeros
from fastinfer.graph.oracle import Array, Oracle
from fastinfer.graph.primitives import UserKernel
from fastinfer.graph.program import Kernel
from fastinfer.graph.rewrites import Guards

# A fork waits for it, or LLVM's and Numba's own locks would stay held in the child.
_COMPILING = threading.RLock()
os.register_at_fork(
    before=_COMPILING.acquire, after_in_parent=_COMPILING.release, after_in_child=_COMPILING.release
)


@dataclass(frozen=True)
class Build:
    """A graph, planned for one CPU."""

    plan: Plan
    target: Target
    tuned: bool  # or else only plain Numba kernels

    @staticmethod
    def of(
        graph: Graph, guards: Guards, target: Target, tuned: bool = True, precision: Precision | None = None
    ) -> Build:
        return Build(Plan.of(graph, guards, target, tuned, precision or Precision()), target, tuned)

    def object_code(self, timed: bool = False) -> bytes:
        module, libraries = self.modules(timed)
        return build_object(str(module), libraries, self.target)

    def modules(self, timed: bool = False) -> tuple[Module, list[str]]:
        """The model's own, and those of the plain kernels that it calls."""
        module = Module(self.target)
        libraries: dict[str, str] = {}
        callees: dict[Kernel, Callee] = {}
        for kernel in dict.fromkeys(launch.kernel for launch in self.plan.launches()):
            emitter = EMITTERS.get(type(kernel.op.core)) if self.tuned else None
            if emitter is None:
                from fastinfer.cpu import plain  # importing Numba takes longer than most models take to load

                name, libraries[name] = plain.compile_kernel(kernel)
                module.declare(name, "void", ["ptr", "i64", "i64"])
                callees[kernel] = Callee(name, plain.geometry(kernel))
            else:
                name = f"{kernel.name}.{len(callees)}"
                code = module.function(name, ["int64*", "int64", "int64"], private=True)
                emitter(Frame.of(code, kernel, work.may_be_shared(kernel)), kernel.op.core)
                callees[kernel] = Callee(name, [dims.symbol(each) for each in kernel.symbols])
        emit_sizes(module, self.plan)
        emit_run(module, self.plan, callees, timed)
        debug.dump("ir", "as emitted", module)
        return module, list(libraries.values())

    def load(self, timed: bool = False) -> Library:
        # No key could tell whether a user's function, or anything that it calls, has changed.
        has_user_code = any(isinstance(x.kernel.op.core, UserKernel) for x in self.plan.launches())
        with _COMPILING:
            if has_user_code or debug.wants("ir") or debug.wants("asm"):
                return Library(self.object_code(timed), self.target)
            description = repr((self.target, self.tuned, timed)) + self.plan.describe()
            return Library(cached(description, lambda: self.object_code(timed)), self.target)

    def packed_weights(self, weights: Sequence[Array]) -> Array:
        """Replay the recipe: the bytes of the "weights" space, for these weights of the file."""
        constants, offsets = self.plan.constants, self.plan.offsets("weights")
        packed = aligned_zeros(offsets[-1] + self.plan.prefetch_margin)
        packed[offsets[-1] :] = 0  # prefetching from a page that was never touched is very slow
        # The largest first: their temporary copies then come while most of `packed` is not yet resident.
        order = sorted(range(len(constants)), key=lambda i: offsets[i] - offsets[i + 1])
        for i, value in zip(order, Oracle(weights).values([constants[i] for i in order]), strict=True):
            np.ndarray(value.shape, value.dtype, packed, offsets[i])[...] = value
        return packed
