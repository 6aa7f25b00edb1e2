"""The compile cache saves time when it is sound, and costs nothing else when it is not."""

import ctypes
import subprocess
import sys
from pathlib import Path

import llvmlite
import numba
import numpy as np
import pytest
from native import Sketch

from fastinfer.cpu import cache, codegen
from fastinfer.cpu.target import runnable_targets
from fastinfer.graph import ops


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTINFER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    builds, compile_it = [], codegen.object_code
    monkeypatch.setattr(
        codegen, "object_code", lambda plan, timed: builds.append(plan) or compile_it(plan, timed)
    )
    return builds


def check_model(backend="auto", weight=1.0, bound=0.0):
    s = Sketch()
    y = ops.maximum(ops.matmul(s.input(2), s.weight(2, 1, value=weight)), bound)
    (got,) = s.compile(backend, y).run([np.array([[1, 2], [-1, -2]], "float32")])
    assert got.ravel().tolist() == [3 * weight, bound]


def test_other_weights_share_code_but_other_graphs_and_options_do_not(folder, compilations):
    check_model()
    check_model(weight=2.0)
    assert len(compilations) == 1
    check_model(bound=0.5)
    check_model("numba")
    for isa in runnable_targets():
        check_model(isa)
    assert len(compilations) == 2 + len(runnable_targets())


def test_a_new_version_of_the_compiler_compiles_again(folder, compilations, monkeypatch):
    check_model()
    monkeypatch.setattr(cache, "_code_version", lambda: b"next")
    check_model()
    assert len(compilations) == 2


def test_the_key_covers_all_source_that_makes_code():
    program = "import sys, fastinfer.cpu.emit, fastinfer.cpu.plain, fastinfer.cpu.codegen\n"
    program += (
        "print(*(x.__file__ for name, x in sys.modules.items() if name.startswith('fastinfer.')), sep='\\n')"
    )
    used = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    missing = {x.name for x in {*map(Path, used)} - {*map(Path, cache._source_files())} if x.suffix == ".py"}
    assert missing == {"errors.py"}


def test_the_key_covers_the_versions_of_numba_and_llvmlite(tmp_path, monkeypatch):
    for package, file in zip((numba, llvmlite), cache._version_files(), strict=True):
        assert package.__version__ in Path(file).read_text()
    version, keys = tmp_path / "_version.py", set()
    monkeypatch.setattr(cache, "_version_files", lambda: [version])
    for text in ("0.63", "0.64"):
        version.write_text(text)
        keys.add(cache._code_version.__wrapped__())
    assert len(keys) == 2


def test_the_key_covers_numbas_settings(folder, monkeypatch):
    cache.cached("a", lambda: b"old")
    monkeypatch.setenv("NUMBA_LOOP_VECTORIZE", "0")
    assert cache.cached("a", lambda: b"new") == b"new"


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:200] + b"?" + data[201:]]
)
def test_a_damaged_entry_is_replaced(folder, compilations, damage):
    check_model()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    check_model()
    check_model()
    assert len(compilations) == 2


def test_it_is_private_and_is_not_used_if_others_can_write_to_it(folder, compilations):
    check_model()
    if sys.platform == "win32":  # without an access list, everyone may write
        assert not ctypes.windll.advapi32.SetNamedSecurityInfoW(str(folder), 1, 4, None, None, None, None)
    else:
        assert [path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())] == [0, 0]
        folder.chmod(0o777)
    check_model()
    assert len(compilations) == 2


def test_a_folder_that_cannot_be_made_or_written_is_no_error(folder, monkeypatch):
    folder.write_text("a file is in the way")
    check_model()
    folder.unlink()

    def refuse(*_):
        raise OSError("read-only file system")

    monkeypatch.setattr(cache.Path, "replace", refuse)
    check_model()
    assert not list(folder.iterdir())


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 2500)
    for age, name in enumerate("ab"):
        before = set(folder.glob("*"))
        cache.cached(name, lambda: bytes(1000))
        cache.os.utime(*set(folder.glob("*")) - before, (age, age))
    cache.cached("a", lambda: b"unused")
    cache.cached("c", lambda: bytes(1000))
    assert [cache.cached(name, lambda: b"new")[:3] for name in "acb"] == [bytes(3), bytes(3), b"new"]
