"""The examples of derivatives do what they say."""

import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.slow
def test_the_optimiser_finds_a_nearby_nine():
    names = runpy.run_path(str(EXAMPLES / "optimise.py"))
    assert names["found"].success and (names["before"], names["after"]) == (7, 9)
    assert names["leads"](names["found"].x).min() == pytest.approx(0, abs=1e-3)  # no further than it takes


def test_grad_cam_is_hottest_at_the_digit(tmp_path, monkeypatch):
    image = pytest.importorskip("PIL.Image")
    monkeypatch.chdir(tmp_path)
    assert runpy.run_path(str(EXAMPLES / "grad_cam.py"))["digit"] == 7
    red, green, _ = np.moveaxis(np.asarray(image.open("grad_cam.png"), int), -1, 0)
    row, column = np.unravel_index((red - green).argmax(), red.shape)
    assert 30 <= row < 110 and 130 <= column < 210
