"""The table of operations as a whole, and what real Keras on TensorFlow cannot serve as a reference for."""

import inspect
import math
from types import SimpleNamespace

import numpy as np
import pytest
from operation_models import Inputs
from reference import assert_close, normal, predictor, save

from fastinfer.errors import FastInferError, InputError, UnsupportedError
from fastinfer.formats import Layer, Writer
from fastinfer.graph import ops
from fastinfer.graph.oracle import Oracle
from fastinfer.layers.operations import spellings, table
from fastinfer.lowering.call import LayerCall


def apply(name, *operands, **keywords):
    walker = SimpleNamespace(saved=SimpleNamespace(writer=Writer((3, 16, 0))))
    call = LayerCall(walker, Layer("node", name, {}))
    return table.find(name).apply(call, operands, keywords)


def computed(name, x, *operands):
    return next(Oracle().values([apply(name, ops.constant(x, x.dtype.name), *operands)]))


def test_every_node_of_keras_ops_is_implemented_or_refused_with_a_reason(keras3):
    from keras.src.ops import core, einops, image, linalg, math, nn, numpy

    nodes = {
        name
        for module in (core, einops, image, linalg, math, nn, numpy)
        for name, found in inspect.getmembers(module, inspect.isclass)
        if issubclass(found, keras3.Operation)
        and found.__module__ == module.__name__
        and not found.__subclasses__()
    }
    assert len(nodes) > 250
    assert [name for name in nodes if not table.is_listed(name)] == []


def test_rules_for_complex_numbers_go_by_the_first_names_of_operations():
    assert [name for name in table.ON_COMPLEX if table.find(name).name != name] == []


@pytest.mark.parametrize(
    "path",
    ["keras.backend.sum", "experimental.numpy.sum", "sparse.add", "strings.split", "image.ssim_multiscale"],
)
def test_a_function_of_another_module_is_not_taken_for_its_namesake(path):
    assert table.find(spellings.function_name(path)) is None


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"stable_sum": False}, "argument 'stable_sum' of sum"),
        ({"axis": "last"}, "sum is not implemented for these"),
    ],
)
def test_arguments_that_an_operation_does_not_know_are_refused(keywords, message):
    with pytest.raises(UnsupportedError, match=message):
        apply("sum", [1.0, 2.0], **keywords)


@pytest.mark.parametrize(
    ("name", "operands"),
    [
        ("tf.eye", [10**5]),
        ("range", [10**9]),
        ("linspace", [0.0, 1.0, 10**9]),
        ("rfft", [[1.0] * 200, 1_000_003]),  # a prime, so the transform cannot be split
        ("resize", [np.ones((1, 1, 1, 1), "float32"), (10**9, 1)]),
        ("scatter", [[[0]], [1.0], [10**9]]),
    ],
)
def test_tables_that_settings_ask_for_are_limited(name, operands):
    with pytest.raises(FastInferError, match="MAX_TABLE_ELEMENTS"):
        apply(name, *operands)


PICKS = np.array([[2, -1], [0, 1]])
KEYS = [
    (PICKS,),
    (slice(1, None), PICKS, PICKS[0]),
    (PICKS, slice(None), PICKS[0]),
    (1, slice(None), PICKS),
    (..., PICKS, None),
    (None, 0, PICKS[0], ..., slice(None, None, 2)),
    (slice(None), np.array([True, False, True, True])),
]


@pytest.mark.parametrize("key", KEYS)
def test_indexing_with_arrays_is_numpys(key):
    """Keras has it only on its other backends."""
    x = normal(3, 4, 5, 6)
    assert_close(computed("getitem", x, key), x[key], tolerance=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-11)])
def test_special_functions_keep_their_digits_in_the_tails(dtype, tolerance):
    def exact(function, x):
        return np.array([function(each) for each in x.tolist()])

    x = np.linspace(-4.05, 9, 77, dtype=dtype)
    np.testing.assert_allclose(computed("erfc", x), exact(math.erfc, x), rtol=tolerance)
    np.testing.assert_allclose(computed("lgamma", x * 7), exact(math.lgamma, x * 7), rtol=tolerance)
    tails = np.geomspace(1e-30, 1.9, 50, dtype=dtype)
    np.testing.assert_allclose(exact(math.erfc, computed("erfcinv", tails)), tails, rtol=tolerance)
    ends = computed("erfinv", np.array([-1, 0, 1, 2], dtype))
    np.testing.assert_array_equal(ends, [-np.inf, 0, np.inf, np.nan])


def test_the_bits_of_every_kind_of_float():
    x = np.array([0, -0.0, 1e-45, 1e-39, 2**-126, 1, 2 - 2**-23, -(2**40), 3.4e38, np.inf, np.nan], "float32")
    np.testing.assert_array_equal(computed("bitcast", x, "int32"), x.view("int32"))


def test_a_singular_matrix_is_an_input_error(keras3, tmp_path):
    inputs = Inputs(keras3)
    model = inputs.model(keras3.ops.inv(inputs.square[:, :2, :2]))
    with pytest.raises(InputError, match="not invertible"):
        predictor(save(model, tmp_path, "keras"))(np.ones((2, 3, 3), "float32"))
