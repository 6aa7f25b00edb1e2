"""A quick, seeded form of run.py, and each input with which that has found a fault."""

import random

import pytest
from targets import TARGETS, is_accepted

CASES = {"config_and_wiring": 60, "weight_binding": 40, "bytecode": 300, "requests": 1500, "tables": 300}
FINDINGS = {
    "tables": [
        "0ad30ad30a",
        "8c4a4a4a4a4a4a4a4a4a4a4a",
        "1b0000000000062f0c000a",
        "f5cfcfcfcfcfcfcfcfcfcfcfcfcfcfcfcfcfcf",
        "a4d1f3d1ffff",
        "4000000000293f",
        "25ff013123a2a2d1f3a2d1d1f3a231feff2e",
    ],
}


@pytest.mark.parametrize("target", TARGETS)
def test_random_damage_gives_a_result_or_a_clear_error(target):
    rng, outcomes = random.Random(0), set()
    for _ in range(CASES[target]):
        data = rng.randbytes(48)
        try:
            outcomes.add(is_accepted(target, data))
        except Exception as error:
            error.add_note(f"input {data.hex()}")
            raise
    assert outcomes == {True, False}


@pytest.mark.parametrize(("target", "data"), [(name, x) for name, found in FINDINGS.items() for x in found])
def test_what_was_found(target, data):
    assert is_accepted(target, bytes.fromhex(data)) in (True, False)
