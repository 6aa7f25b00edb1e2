import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")

import pytest


@pytest.fixture(params=["keras", "tf_keras"])
def keras(request):
    """Each generation of real Keras in turn."""
    return pytest.importorskip(request.param)


@pytest.fixture
def keras3():
    return pytest.importorskip("keras")


@pytest.fixture
def keras2():
    return pytest.importorskip("tf_keras")
