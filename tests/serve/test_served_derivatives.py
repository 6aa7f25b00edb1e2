from pathlib import Path

import numpy as np
from reference import assert_close
from served import serving

import fastinfer

DIGITS = Path(__file__).parents[2] / "examples" / "digits.keras"


def test_a_gradient_is_served(tmp_path):
    x, v = np.full((2, 64), 5.0), np.eye(10)[:2]
    with serving(tmp_path, DIGITS, "--model_name=m", "--derivative=gradient:hidden") as server:
        reply = server.predict("m", {"inputs": {"pixels": x.tolist(), "digit_gradient": v.tolist()}})[1]
    got = [np.float32(reply["outputs"][name]) for name in ("digit", "hidden_gradient")]
    assert_close(got, fastinfer.load(DIGITS).gradient(wrt="hidden").predict([x, v]))
