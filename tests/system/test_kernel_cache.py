"""Invalidation and repair of the on-disk cache of compiled kernels."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import numba

import ctxrec

OUTER_MODULE = """
from ctxrec.kernels.jit import kernel
from ctxrec.inner import read_constant

@kernel
def get_value():
    return read_constant()
"""
INNER_MODULE = """
from ctxrec.constants import VALUE
from ctxrec.kernels.jit import inline_kernel

@inline_kernel
def read_constant():
    return VALUE
"""
SCRIPT = "from ctxrec.outer import get_value; print(get_value(), len(get_value.stats.cache_hits))"


def test_kernel_is_recompiled_when_transitive_import_changes(tmp_path):
    library = tmp_path / "ctxrec"
    shutil.copytree(Path(ctxrec.__file__).parent, library, ignore=shutil.ignore_patterns("__pyc*"))
    (library / "outer.py").write_text(OUTER_MODULE)
    (library / "inner.py").write_text(INNER_MODULE)

    def get_result_and_cache_hits(value):
        (library / "constants.py").write_text(f"VALUE = {value}")
        command = [sys.executable, "-B", "-c", SCRIPT]
        return subprocess.check_output(command, cwd=tmp_path, text=True).split()

    assert get_result_and_cache_hits(1) == ["1", "0"]
    assert get_result_and_cache_hits(1) == ["1", "1"]
    assert get_result_and_cache_hits(2) == ["2", "0"]


def test_corrupt_cache_file_is_recompiled_and_replaced(tmp_path, monkeypatch):
    def run_kernel():
        """Returns the result and the number of cache hits, as for a new process."""
        add_one = importlib.reload(importlib.import_module("cached_example")).add_one
        return add_one(1), len(add_one.stats.cache_hits)

    def flip_middle_byte(content):
        index = len(content) // 2
        return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]

    source = "from ctxrec.kernels.jit import kernel\n@kernel\ndef add_one(x): return x + 1"
    (tmp_path / "cached_example.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    assert run_kernel() == (2, 0)
    for suffix in ("nbi", "nbc"):
        [path] = tmp_path.glob(f"cache/*/*.{suffix}")
        for corrupt in (flip_middle_byte, lambda content: content[:40], lambda content: b""):
            path.write_bytes(corrupt(path.read_bytes()))
            assert [run_kernel(), run_kernel()] == [(2, 0), (2, 1)]
