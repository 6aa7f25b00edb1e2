"""The harness that times engines. No test here depends on how fast anything is."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from reference import assert_close, keras_result, randomize, save

from fastinfer.compare import convert, worker
from fastinfer.compare.case import OPEN_AXIS_SIZE, Case, Declined
from fastinfer.compare.compare import Comparison, Result, fastest_peer
from fastinfer.compare.engines import ENGINES, Engine
from fastinfer.compare.keras_models import load_keras, load_tf_keras
from fastinfer.compare.process import WorkerProcess, environment, usable_cores
from fastinfer.compare.spellings import load_respelled
from fastinfer.compare.table import results_table
from fastinfer.compare.timing import Samples, Stopwatch


def case_of(model, folder, batch=3):
    return Case.of(save(randomize(model), folder, "keras"), batch, folder)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """A dense model with two heads, and Keras's results for it."""
    keras = pytest.importorskip("keras")
    inputs = keras.Input((5,))
    hidden = keras.layers.Dense(6, "tanh")(keras.layers.Dense(7, "relu")(inputs))
    heads = [
        keras.layers.Dense(4, "softmax")(hidden),
        keras.layers.Dense(2, "sigmoid", use_bias=False)(hidden),
    ]
    case = case_of(keras.Model(inputs, heads), tmp_path_factory.mktemp("case"))
    convert.REFERENCE.run(case)
    return case


def prepare_routes(monkeypatch, case, routes):
    monkeypatch.setitem(ENGINES, "fake", Engine("fake", "Fake", lambda case, threads: routes))
    return worker.Worker().prepare("fake", case, 1)


def test_inputs_differ_from_call_to_call_but_not_from_engine_to_engine(case):
    pool = np.array(case.pool())
    assert len(np.unique(pool, axis=0)) == len(pool) > 100
    np.testing.assert_array_equal(pool, case.pool())
    assert all(x.ctypes.data % 64 == 0 for (x,) in case.pool())
    assert len(Case.of(case.model, 100_000).pool()) == 1


def test_inputs_fit_open_axes_embeddings_and_dicts(keras3, tmp_path):
    inputs = {
        "words": keras3.Input((None,), name="words"),
        "age": keras3.Input((1,), dtype="int32", name="age"),
    }
    outputs = [keras3.layers.Embedding(9, 2)(x) for x in inputs.values()]
    case = case_of(keras3.Model(inputs, outputs), tmp_path)
    fed = case.structured(case.pool()[0])
    assert (fed["age"].dtype, fed["words"].shape) == ("int32", (3, OPEN_AXIS_SIZE))
    assert set(fed["words"].flat) == set(range(9))


@pytest.mark.parametrize(
    "name", ["numpy", "keras-predict", "keras-on-batch", "keras-call", "tf-function", "xla"]
)
@pytest.mark.parametrize("fed_as", [None, "int64"])
def test_adapters_give_the_results_of_keras(case, name, fed_as):
    fed = replace(case, fed_as=fed_as)
    convert.REFERENCE.run(fed)
    assert worker.Worker().prepare(name, fed, 1).error < 1e-5


def test_wrong_routes_are_not_timed(monkeypatch, case):
    right = ENGINES["numpy"].routes(case, 1)["dot"]()
    buffers = right(case.pool()[0][0])

    def reusing_its_buffers(x):
        for buffer, y in zip(buffers, right(x), strict=True):
            buffer[...] = y
        return buffers

    wrong = {
        "imprecise": lambda: lambda x: [y * 1.002 for y in right(x)],
        "not a number": lambda: lambda x: [y * np.nan for y in right(x)],
        "one head": lambda: lambda x: right(x)[0],
        "not owned": lambda: reusing_its_buffers,
    }
    assert prepare_routes(monkeypatch, case, wrong | {"right": lambda: right}).route == "right"
    for name, route in wrong.items():
        with pytest.raises(Declined, match="Keras's"):
            prepare_routes(monkeypatch, case, {name: route})


def test_equal_infinities_and_nans_are_no_error():
    expected = np.array([np.inf, np.nan, -4])
    assert worker.relative_error([np.array([np.inf, np.nan, -3])], [expected]) == 0.25


def test_the_stopwatch_goes_round_its_arguments():
    seen = []
    samples = Stopwatch(seen.append, [0, 1, 2]).turn(0.001)
    assert seen == [count % 3 for count in range(len(seen))]
    assert samples.grouped and samples.single


def test_p99_is_of_single_calls_and_needs_enough_of_them():
    samples = Samples([1, 2, 9], list(range(101)))
    assert (samples.median, samples.p99) == (2, 99)
    assert Samples([1], [1] * 99).p99 is None


def test_a_comparison_times_what_it_can_and_reports_the_rest(monkeypatch, case):
    monkeypatch.setitem(ENGINES, "litert", replace(ENGINES["litert"], packages=("no_such_package",)))
    with Comparison() as comparison:
        results = comparison.run(case, [("fastinfer", 1), ("numpy", 1), ("litert", 1)], rounds=2)
    ours, numpy, absent = results
    assert all(result.median > 0 and result.error < 1e-5 for result in (ours, numpy))
    assert absent == Result("litert", 1, problem="not installed: no_such_package")
    assert fastest_peer(results) is numpy
    assert "LiteRT: not installed" in results_table(results)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_worker_is_pinned_stopped_when_idle_and_ended_when_over_its_time(case):
    cores = usable_cores()
    process = WorkerProcess(threads=1)
    try:
        process.ask("prepare", "numpy", case, 1, cpu_seconds=60)
        pid = process._process.pid
        assert (os.sched_getaffinity(pid), usable_cores()) == ({cores[-1]}, cores)
        assert os.waitid(os.P_PID, pid, os.WSTOPPED).si_code == os.CLD_STOPPED
        with pytest.raises(Declined, match="skipped"):
            process.ask("turn", 30, cpu_seconds=0.05)
        assert not Path(f"/proc/{pid}").exists()
    finally:
        process.close()


def test_workers_get_one_thread_count_and_no_blas_override(monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")
    variables = environment(threads=2)
    assert "OPENBLAS_CORETYPE" not in variables
    assert {value for name, value in variables.items() if name.startswith(("OMP_NUM", "TF_NUM"))} == {"2"}


def test_keras_is_never_given_a_file_with_code(keras3, tmp_path):
    model = keras3.Sequential([keras3.Input((1,)), keras3.layers.Lambda(lambda x: x + 1)])
    with pytest.raises(Declined, match="Lambda"):
        load_keras(Case.of(save(model, tmp_path, "keras"), 1))


def sequence_model(keras):
    inputs = keras.Input((4, 6))
    x = keras.layers.LayerNormalization()(keras.layers.MultiHeadAttention(2, 3)(inputs, inputs))
    x = keras.layers.GRU(5, return_sequences=True)(keras.layers.Dense(6, "gelu")(x))
    return keras.Model(inputs, keras.layers.LSTM(3)(x))


@pytest.mark.parametrize("load", [load_tf_keras, load_respelled, convert.load_unrolled])
def test_the_forms_made_for_converters_are_the_same_model(keras3, keras2, tmp_path, load):
    model = sequence_model(keras3)
    case = case_of(model, tmp_path)
    (x,) = case.pool()[0]
    assert_close(keras_result(load(case), x), keras_result(model, x))


def test_a_group_for_each_channel_is_respelled_as_a_depthwise_convolution(keras3, tmp_path):
    layer = keras3.layers.Conv2D(4, 3, padding="same", groups=4)
    model = randomize(keras3.Sequential([keras3.Input((5, 6, 4)), layer]))
    case = case_of(model, tmp_path)
    (x,) = case.pool()[0]
    function = convert.traced(case, load_respelled(case))
    assert_close(function(x)[0].numpy(), keras_result(model, x))
    assert "DepthwiseConv2dNative" in {
        x.type for x in function.get_concrete_function().graph.get_operations()
    }


def test_a_peers_error_is_reported_without_the_folders_of_this_machine():
    error = ValueError("cannot load /home/ada/.cache/model.onnx\nof 1/2 the size")
    assert worker.describe(error) == "ValueError: cannot load model.onnx of 1/2 the size"


@pytest.mark.slow
def test_every_installed_engine_gives_the_results_of_keras(keras3, case, tmp_path):
    installed = [
        name for name, engine in ENGINES.items() if engine.is_exact and not engine.missing_packages()
    ]
    general = [name for name in installed if name not in ("numpy", "pytorch")]
    first, second = keras3.Input((3,), name="b"), keras3.Input((2,), name="a")
    joined = keras3.layers.Concatenate()([first, second])
    two_inputs = keras3.Model({"b": first, "a": second}, [keras3.layers.Dense(n)(joined) for n in (3, 1, 2)])
    (tmp_path / "other").mkdir()
    cases = {
        case: installed,
        case_of(sequence_model(keras3), tmp_path): general,
        case_of(two_inputs, tmp_path / "other"): general,
    }
    with Comparison() as comparison:
        for each, names in cases.items():
            results = comparison.run(each, [(name, 1) for name in names], rounds=1)
            assert [result for result in results if result.error is None] == []
