"""A base class for dataclasses that are quick to define.

`@dataclass(frozen=True)` compiles six methods for each class, and a start with a full cache would spend a
third of its time on that. Records share one set of methods instead.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import MISSING, Field, FrozenInstanceError, dataclass, field, fields
from operator import attrgetter
from typing import Any, ClassVar, Self, dataclass_transform


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Record:
    """A dataclass, declared by inheriting. It is frozen and compares by value, unless its class says not.

        class Loop(Record, eq=False): ...

    It has no `__post_init__`.
    """

    _fields: ClassVar[dict[str, Field[Any]]]
    _key: ClassVar[Callable[[Any], object]]

    def __init_subclass__(cls, eq: bool = True, frozen: bool = True) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # `dataclass` is slow to make one up
        dataclass(cls, init=False, repr=False, eq=False)
        cls._fields = {each.name: each for each in fields(cls)}  # type: ignore[arg-type]
        cls._key = attrgetter("__class__", *(name for name, each in cls._fields.items() if each.compare))
        if not eq:
            cls.__eq__, cls.__hash__ = object.__eq__, object.__hash__  # type: ignore[method-assign]
        if not frozen:
            cls.__setattr__ = object.__setattr__  # type: ignore[assignment,method-assign]

    def __init__(self, *values: Any, **named: Any) -> None:
        state = self.__dict__
        state.update(zip(self._fields, values, strict=False))
        if len(values) != len(self._fields) or named:
            for name, each in list(self._fields.items())[len(values) :]:
                state[name] = named.pop(name) if name in named else _default(each)
            if named or len(values) > len(self._fields):
                raise TypeError(f"{type(self).__name__} takes each of {list(self._fields)} once, and no more")

    def having(self, **changes: Any) -> Self:
        """A quick `dataclasses.replace`, for a record that caches no property."""
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__, **changes)
        return other

    def __eq__(self, other: object) -> bool:
        kind = type(self)
        return kind._key(self) == kind._key(other) if type(other) is kind else NotImplemented

    def __hash__(self) -> int:
        return hash(type(self)._key(self))

    def __repr__(self) -> str:
        shown = (f"{name}={getattr(self, name)!r}" for name, each in self._fields.items() if each.repr)
        return f"{type(self).__qualname__}({', '.join(shown)})"

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")


def _default(each: Field[Any]) -> Any:
    if each.default_factory is not MISSING:
        return each.default_factory()
    if each.default is MISSING:
        raise TypeError(f"the field {each.name!r} needs a value")
    return each.default
