import copy
import pickle
from dataclasses import FrozenInstanceError, field, replace

import pytest

from fastinfer.util.record import Record


class Point(Record):
    x: int
    y: int = 0
    tags: tuple = field(default_factory=tuple, repr=False)


class Pixel(Point):
    pass


class Cursor(Record, eq=False, frozen=False):
    x: int


def test_it_behaves_as_a_frozen_dataclass():
    point = Point(1, tags=("a",))
    assert repr(point) == "Point(x=1, y=0)"
    assert {point, Point(y=0, x=1, tags=("a",)), copy.copy(point), pickle.loads(pickle.dumps(point))} == {
        point
    }
    assert replace(point, y=2, tags=()) == Point(1, 2) != Pixel(1, 2)
    with pytest.raises(FrozenInstanceError):
        point.x = 2


@pytest.mark.parametrize("values, named", [((), {}), ((1, 2, (), 4), {}), ((1,), {"x": 1}), ((1,), {"z": 1})])
def test_wrong_arguments(values, named):
    with pytest.raises(TypeError):
        Point(*values, **named)


def test_identity_and_change():
    cursor = Cursor(1)
    assert cursor != Cursor(1)
    cursor.x = 2
    assert cursor.x == 2
