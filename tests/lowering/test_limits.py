import numpy as np
import pytest
from reference import assert_close

import fastinfer
from bench.limits import PAST_A_LIMIT, chain, dense_chain, layer
from fastinfer.formats import limits


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_by_its_name(limit):
    with pytest.raises(fastinfer.ModelFileError, match=f"raise fastinfer.formats.limits.{limit}"):
        fastinfer.load(PAST_A_LIMIT[limit]())


def test_a_limit_can_be_moved(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ACTIVATION_BYTES", 31)
    with pytest.raises(fastinfer.ModelFileError, match="MAX_ACTIVATION_BYTES"):
        fastinfer.load(dense_chain(1))
    monkeypatch.setattr(limits, "MAX_ACTIVATION_BYTES", 32)
    assert fastinfer.load(dense_chain(1)).output_shape == (None, 8)


def test_a_chain_of_a_thousand_layers():
    want = x = np.ones((1, 8), "float32")
    for _ in range(1000):
        want = np.tanh(want @ np.full((8, 8), 0.1, "float32") + np.float32(0.1))
    assert_close(fastinfer.load(dense_chain(1000)).predict(x), want)


def test_sizes_whose_product_overflows_are_refused():
    def to_the_fourth(x):
        square = x[:, :, None] - x[:, None]
        return fastinfer.ops.sum(square[..., None, None] * square[:, None, None], axis=(1, 2, 3, 4))

    model = fastinfer.load(chain([layer("Mine")], (None,)), custom_objects={"Mine": to_the_fourth})
    assert model.predict(np.ones((1, 3))) == 0
    with pytest.raises(fastinfer.InputError, match="do not fit"):
        model.predict(np.ones((1, 1 << 16)))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [((1 << 25) + 3, 64), (1, (1 << 31) + 37)], ids=["rows", "one row"])
def test_more_than_two_billion_elements(shape):
    def ends(x):
        small = fastinfer.ops.cast(x, "uint8")
        return fastinfer.ops.stack([small[:, -1], fastinfer.ops.max(small ^ 1, axis=1)], 1)

    x = np.zeros(shape, "float32")
    x[-1, -1] = 6
    y = fastinfer.load(chain([layer("Mine")], (None,)), custom_objects={"Mine": ends}).predict(x)
    assert y[-1].tolist() == [6, 7] and (y[:-1] == [0, 1]).all()
