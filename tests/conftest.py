import os
import random

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# TensorFlow uses oneDNN by default only on some CPUs, and without it has no channels-first Conv2DTranspose.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("FASTINFER_DEBUG", "verify")  # each graph, after each pass

import pytest


def pytest_runtest_setup():
    random.seed(0)  # both generations of Keras draw their initializers' seeds from it


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    os.environ["FASTINFER_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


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
