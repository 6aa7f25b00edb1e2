"""A quick, seeded form of run.py, and each input with which that has found a fault."""

import random

import pytest
from targets import TARGETS, Choices, is_accepted

from fastinfer import InputError

CASES = {"config_and_wiring": 60, "weight_binding": 40, "bytecode": 300, "requests": 1500, "tables": 300}
CASES |= {"saved_models": 60, "checkpoints": 100, "tfjs": 100}
# The inputs of the target "tables", each with the message that refuses it.
REFUSED_TABLES = {
    "0ad30ad30a": "no readable Parquet file",
    "8c4a4a4a4a4a4a4a4a4a4a4a": "no readable .npy array",
    "f5cfcfcfcfcfcfcfcfcfcfcfcfcfcfcfcfcfcf": "damaged gzip file",
    "a4d1f3d1ffff": "no readable Parquet file",
    "4000000000293f": "no readable .npz file",
    "25ff013123a2a2d1f3a2d1d1f3a231feff2e": "a row gives it 2 values",
}
ACCEPTED_TABLES = ["1b0000000000062f0c000a"]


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


@pytest.mark.parametrize(("data", "message"), REFUSED_TABLES.items())
def test_findings_that_are_refused(data, message):
    with pytest.raises(InputError, match=message):
        TARGETS["tables"](Choices(bytes.fromhex(data)))


@pytest.mark.parametrize("data", ACCEPTED_TABLES)
def test_findings_that_are_accepted(data):
    assert is_accepted("tables", bytes.fromhex(data))
