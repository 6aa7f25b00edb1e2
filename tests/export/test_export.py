"""Exported models, called from C on this CPU and on an emulated AArch64."""

import ctypes
import platform
import re
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest
from reference import assert_close, keras_result, normal, randomize

import fastinfer

ARM = ["aarch64-linux-gnu-gcc", "qemu-aarch64"]
needs_arm = pytest.mark.skipif(
    not all(map(shutil.which, ARM)), reason="needs qemu-user and gcc-aarch64-linux-gnu"
)
needs_x86 = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user on x86-64"
)
OLDER_X86 = ["Nehalem", "max"]  # without AVX, and with AVX2
MACHINES = [
    "native",
    pytest.param("cortex-a53", marks=needs_arm),
    pytest.param("Nehalem", marks=needs_x86),
    pytest.param("max", marks=[needs_x86, pytest.mark.slow]),
]

PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include "model.h"

int main(int argc, char **argv) {
    static char scratch[MODEL_SCRATCH_BYTES + 1];
    int rows = atoi(argv[argc - 1]);
    float *x = calloc(rows, MODEL_INPUT0_SIZE * sizeof *x), *y = calloc(rows, MODEL_OUTPUT0_SIZE * sizeof *y);
    if (!fread(x, MODEL_INPUT0_SIZE * sizeof *x, rows, stdin)) return 1;
    if (model_scratch_bytes(rows) > MODEL_SCRATCH_BYTES || model_predict(0, x, y, scratch) != 1) return 2;
    if (model_predict(rows, x, y, scratch + 1)) return 3;
    return !fwrite(y, MODEL_OUTPUT0_SIZE * sizeof *y, rows, stdout);
}
"""
NETWORKS = {
    "dense": lambda L: ((37,), L.Dense(75, "relu"), L.Dense(50, "tanh"), L.Dense(7, "softmax")),
    "cnn": lambda L: (
        (9, 9, 33),
        L.Conv2D(34, 3, activation="relu"),
        L.DepthwiseConv2D(3),
        L.MaxPool2D(),
        L.Flatten(),
    ),
    "lstm": lambda L: ((6, 5), L.LSTM(9), L.Dense(2)),
    "wide": lambda L: ((131,), L.Dense(130, "relu"), L.Dense(133)),
}


@cache
def network(name):
    keras = pytest.importorskip("keras")
    shape, *layers = NETWORKS[name](keras.layers)
    return randomize(keras.Sequential([keras.Input(shape), *layers]))


def from_c(model, cpu, folder, *inputs):
    """Runs the portable export for the architecture on this CPU, or on an emulated one."""
    is_native = cpu == "native" or cpu in OLDER_X86
    model.export(folder, target=None if is_native else "aarch64-linux-gnu")
    (folder / "main.c").write_text(PROGRAM)
    compiler = ["cc"] if is_native else [ARM[0], "-static"]
    flags = ["-std=c99", "-pedantic", "-Wall", "-Werror", "main.c", "libmodel.a", "-lm"]
    subprocess.run([*compiler, *flags], cwd=folder, check=True)
    emulator = [] if cpu == "native" else ["qemu-x86_64" if is_native else ARM[1], "-cpu", cpu]
    command = [*emulator, "./a.out"]
    outputs = [
        subprocess.check_output([*command, str(len(x))], cwd=folder, input=x.tobytes()) for x in inputs
    ]
    return [np.frombuffer(y, "float32").reshape(len(x), -1) for x, y in zip(inputs, outputs, strict=True)]


@pytest.mark.parametrize("cpu", MACHINES)
@pytest.mark.parametrize("name", ["dense", "cnn", "lstm"])
def test_a_c_program_gets_keras_results(name, cpu, tmp_path):
    original = network(name)
    inputs = [normal(rows, *original.input_shape[1:]) for rows in (1, 70)]
    assert_close(
        from_c(fastinfer.from_keras(original), cpu, tmp_path, *inputs),
        [keras_result(original, x) for x in inputs],
    )


@pytest.mark.parametrize("cpu", [*MACHINES, pytest.param("cortex-a76", marks=needs_arm)])
def test_integer_kernels_are_exact_at_their_extremes(cpu, tmp_path):
    """Every row and column reaches 127, so that its scale is 1. Floats hold these sums exactly."""
    rng, model = np.random.default_rng(0), fastinfer.from_keras(network("wide"), precision="int8")
    first, x = rng.integers(-127, 128, (131, 130)), rng.integers(-127, 128, (13, 131))
    first[0], first[:, :2], x[:, 0], x[:2] = 127, [127, -127], -127, [[127], [-127]]
    second = rng.integers(-127, 128, (130, 133))
    second[0], second[:, :2] = 127, [127, -127]
    model.set_weights([first, np.zeros(130), second, np.zeros(133)])
    inputs = [x[:1].astype("float32"), x.astype("float32")]
    for got, given in zip(from_c(model, cpu, tmp_path, *inputs), inputs, strict=True):
        hidden = np.maximum(given @ first, 0).astype("float32")
        level = hidden.max(1, keepdims=True)
        sums = np.rint(hidden * (127 / level)).astype(int) @ second
        assert np.abs(got / (level / 127) - sums).max() < 0.5


@needs_arm
@pytest.mark.parametrize("form", ["bfloat16", "sparse", "numba"])
def test_the_other_kernels_on_aarch64(form, tmp_path):
    options = {"bfloat16": {"precision": "bfloat16"}, "numba": {"backend": "numba"}}.get(form, {})
    model, inputs = fastinfer.from_keras(network("wide"), **options), [normal(1, 131), normal(19, 131)]
    if form == "sparse":
        model.set_weights([w * (normal(*w.shape) > 2.3) for w in model.get_weights()])
    expected = model
    if form == "bfloat16":  # this machine's own kernels may round the inputs too
        expected = fastinfer.from_keras(network("wide"))
        expected.set_weights([w.astype("bfloat16") if w.ndim > 1 else w for w in model.get_weights()])
    assert_close(from_c(model, "cortex-a53", tmp_path, *inputs), [expected.predict(x) for x in inputs])
    assert (b"sparse" in (tmp_path / "model.o").read_bytes()) == (form == "sparse")


def test_the_shared_library_with_state_open_sizes_and_hostile_names(keras2, tmp_path):
    layers = keras2.layers
    ids = keras2.Input((None,), batch_size=1, dtype="int32", name="a")
    y = layers.GRU(3, stateful=True, return_sequences=True, name="b")(layers.Embedding(5, 2, name="c")(ids))
    original = randomize(keras2.Model(ids, y))
    for layer in original.layers:
        layer._name += '*/ #error "??/ é\n'
    original._network_nodes = {f"{layer.name}_ib-0" for layer in original.layers}
    (tmp_path / "model.json").write_text(original.to_json())
    original.save_weights(tmp_path / "model.weights.h5")
    model = fastinfer.load(tmp_path / "model.json", weights=tmp_path / "model.weights.h5")
    written = model.export(tmp_path / "out", name="net")
    assert [path.name for path in written] == ["libnet.a", "libnet.so", "net.h", "net.o"]
    subprocess.run(["cc", "-fsyntax-only", "-Wall", "-Werror", "-xc", written[2]], check=True)
    header = written[2].read_text()
    assert "#error" not in header
    listing = subprocess.check_output(["nm", "--extern-only", written[3]], text=True)
    assert set(re.findall(r"\w+$", listing, re.M)) <= {
        "net_predict",
        "net_scratch_bytes",
        "net_output_shapes",
        "memset",
        "memcpy",
    }

    library, sizes = ctypes.CDLL(str(written[1])), (ctypes.c_int64(1), ctypes.c_int64(4))
    state = np.zeros(int(re.findall(r"define NET_STATE_BYTES (\d+)", header)[0]), "uint8")
    scratch, shape = np.empty(library.net_scratch_bytes(*sizes), "uint8"), np.zeros(3, "int64")
    assert library.net_output_shapes(*sizes, shape.ctypes) == 0
    for x, status in (([1, 2, 3, 4], 0), ([5, 0, 0, 0], 2), ([0, 1, 0, 2], 0)):
        given, y = np.array([x], "int32"), np.empty(shape, "float32")
        assert library.net_predict(*sizes, given.ctypes, y.ctypes, state.ctypes, scratch.ctypes) == status
        if not status:
            assert_close(y, model.predict(given))


def test_without_a_compiler_and_with_wrong_options(tmp_path, monkeypatch):
    model = fastinfer.from_keras(network("lstm"))
    compilers = [{"cc": cc} for cc in ("false", "cc '", tmp_path / "no cc")]
    for options in ({"name": "a-b"}, {"target": "riscv64-linux-gnu"}, {"cpu": "z80"}, *compilers):
        with pytest.raises(fastinfer.FastInferError):
            model.export(tmp_path, **options)
        assert not list(tmp_path.iterdir())
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("fastinfer.export.linking.find_spec", lambda name: None)
    with pytest.warns(UserWarning, match="no C compiler"):
        written = model.export(tmp_path, target=f"{platform.machine()}-linux-gnu")
    assert [path.name for path in written] == ["model.h", "model.o"]
