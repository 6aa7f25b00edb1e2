"""The tuned kernels, compiled for AArch64 and run under emulation."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from native import Sketch, as_bfloat16, assert_equal_within, planned

from fastinfer.cpu.codegen import object_code
from fastinfer.cpu.target import TARGETS, targets_for
from fastinfer.graph import dims, ops, oracle
from fastinfer.passes import Guards

pytestmark = pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")),
    reason="needs qemu-user and gcc-aarch64-linux-gnu",
)

DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include "fastinfer.h"
__typeof__(*(fi_sizes)0) sizes;
__typeof__(*(fi_run)0) run;

static void *fenced(size_t count) { /* full of NaN, and just before a page that cannot be touched */
    size_t page = 1 << 16, size = (count + page - 1) / page * page;
    char *start = mmap(NULL, size + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return mprotect(start + size, page, PROT_NONE) ? NULL : memset(start + size - count, 0xFF, count);
}

static void *read_bytes(size_t count) {
    void *bytes = fenced(count);
    return fread(bytes, 1, count, stdin) == count ? bytes : NULL;
}

int main(int argc, char **argv) { /* rows, and the bytes of the weights, the input and the output */
    int64_t symbols[2] = {atol(argv[1])}, found[16];
    void *weights = read_bytes(atol(argv[2])), *input = read_bytes(atol(argv[3]));
    void *output = fenced(atol(argv[4]));
    fi_context context = {0};
    if (sizes(symbols, found)) return 1;
    if (run(weights, NULL, fenced(found[0]), &input, &output, symbols, &context)) return 1;
    return !fwrite(output, atol(argv[4]), 1, stdout);
}
"""


def dense_net(s):
    hidden = ops.maximum(ops.matmul(s.input(37), s.weight(37, 75)) + s.weight(75), 0)
    return ops.softmax(ops.matmul(ops.tanh(ops.matmul(hidden, s.weight(75, 50))), s.weight(50, 7)))


def conv_net(s):
    y = ops.conv(s.input(9, 9, 33), s.weight(3, 3, 33, 34), (1, 1), (1, 1), "same")
    y = ops.conv(ops.maximum(y, 0), s.weight(3, 3, 1, 34), (1, 1), (1, 1), groups=34)
    return ops.reshape(ops.pool("max", y, (2, 2), (2, 2), "same"), (dims.BATCH, -1))


def chained_net(s):
    y = ops.maximum(ops.conv(s.input(7, 9, 5), s.weight(1, 1, 5, 24), (1, 1), (1, 1)), 0)
    return ops.standardize(ops.conv(y, s.weight(3, 3, 1, 24), (2, 2), (1, 1), "same", 24), [-1], 1e-3)


def pruned_net(s):
    weights = s.weight(203, 203, value=s.rng.normal(size=(203, 203)) * (s.rng.random((203, 203)) < 0.03))
    y = ops.matmul(s.input(203), weights)
    return ops.gather(y, ops.cast(ops.arange(37, 1), "int32") * 5, 1) + ops.cast(ops.arange(37), "float32")


def assert_agrees(s, plan, instruction, reference, tmp_path):
    (tmp_path / "model.o").write_bytes(object_code(plan))
    (tmp_path / "driver.c").write_text(DRIVER)
    csrc = Path(__file__).parents[2] / "csrc"
    command = ["aarch64-linux-gnu-gcc", "-static", f"-I{csrc}", "driver.c", "model.o", "-lm"]
    subprocess.run(command, cwd=tmp_path, check=True)
    listing = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", "model.o"], cwd=tmp_path, text=True)
    assert f"{instruction}\tv" in listing

    weights = plan.packed_weights(s.weights)
    for rows in (1, 17):
        (x,) = s.random_inputs(n=rows)
        (want,) = reference(x)
        command = ["qemu-aarch64", "./a.out", *map(str, (rows, weights.nbytes, x.nbytes, want.nbytes))]
        got = subprocess.check_output(command, cwd=tmp_path, input=weights.tobytes() + x.tobytes())
        assert_equal_within(np.frombuffer(got, "float32").reshape(want.shape), want, 1e-5)


@pytest.mark.parametrize("network", [dense_net, conv_net, chained_net, pruned_net])
def test_neon_kernels_agree_with_the_oracle(network, tmp_path):
    s = Sketch()
    graph = s.graph(network(s))
    plan = planned(graph, Guards(s.weights), TARGETS["neon"])
    assert_agrees(s, plan, "fmla", lambda x: oracle.run(graph, s.weights, [x]), tmp_path)


def test_the_dot_product_of_bfloat16(tmp_path):
    s = Sketch()
    graph = s.graph(ops.matmul(ops.maximum(s.input(131), 0), s.weight(131, 150)) + s.weight(150))
    target = targets_for(TARGETS["neon"].triple, {"bf16"}, "neoverse-v1")["neon"]
    plan = planned(graph, Guards(s.weights), target, precision="bfloat16")
    rounded = [as_bfloat16(s.weights[0]), s.weights[1]]
    assert_agrees(s, plan, "bfdot", lambda x: oracle.run(graph, rounded, [as_bfloat16(x)]), tmp_path)
