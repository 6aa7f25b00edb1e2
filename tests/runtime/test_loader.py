"""The two jobs that the runtime does without LLVM give LLVM's answers."""

import ctypes

import llvmlite.binding as llvm
import pytest

from fastinfer.cpu.llvm import build_object
from fastinfer.cpu.target import TARGETS, host_target, runnable_targets, targets_for
from fastinfer.runtime.loader import load_object

on_x86 = pytest.mark.skipif(host_target().isa == "neon", reason="the loader declines other code")


def compiled(body, rest="", target=None):
    target = target or host_target()
    source = f'target triple = "{target.triple}"\ndefine double @f(double %x) {{\n{body}\nret double %y\n}}\n'
    return build_object(source + rest, [], target)


def test_the_features_of_this_cpu():
    features = {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}
    expected = targets_for(llvm.get_process_triple(), features, llvm.get_host_cpu_name())
    assert [x.features for x in runnable_targets().values()] == [x.features for x in expected.values()]


@on_x86
def test_constants_and_the_c_library():
    body = "%c = call double @cbrt(double %x)\n%y = fmul double %c, 1.25"
    library = load_object(compiled(body, "declare double @cbrt(double)"))
    assert ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(library.address("f"))(8) == 2.5


@pytest.mark.parametrize(
    "body, rest",
    [
        ("%y = call double @not_in_the_c_library(double %x)", "declare double @not_in_the_c_library(double)"),
        ("%y = load volatile double, ptr @writable", "@writable = internal global double 1.0"),
        ("%y = load double, ptr @timezone", "@timezone = external global double"),
    ],
)
def test_it_declines_what_it_cannot_link(body, rest):
    assert load_object(compiled(body, rest)) is None


def test_it_declines_code_for_arm():
    assert load_object(compiled("%y = fadd double %x, %x", target=TARGETS["neon"])) is None
