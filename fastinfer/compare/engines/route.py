"""The interface of an engine's adapter.

A route is one way to run a case: a converted file and an API to call it through. An adapter offers every
route that is the fastest for some model. The worker tries them all and keeps the fastest correct one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from fastinfer.compare.case import Case
from fastinfer.compare.convert import Conversion

# Takes an array (a list, for several inputs) and returns arrays that the next call will not overwrite.
Predict = Callable[[Any], Any]
Routes = dict[str, Callable[[], Predict]]  # by description


@dataclass(frozen=True)
class Engine:
    name: str
    title: str
    routes: Callable[[Case, int], Routes]  # given the thread count
    packages: tuple[str, ...] = ()  # that it cannot do without
    conversions: tuple[Conversion, ...] = ()
    takes_dicts: bool = False  # it gets its inputs as Keras does, and not as a flat list
    is_fast: bool = False  # built for speed, and so worth a long wait for its compiler
    is_exact: bool = True  # it computes in float32

    @property
    def is_peer(self) -> bool:
        return not self.name.startswith("fastinfer")

    def missing_packages(self) -> list[str]:
        return [package for package in self.packages if find_spec(package) is None]
