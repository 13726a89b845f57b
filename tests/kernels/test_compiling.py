"""Processes that start together compile each kernel once."""

import os
import subprocess
import sys

import pytest
from filelock import FileLock

from rayresume.kernels import compiling

NUMBA = """
from rayresume.kernels.cpu.native import kernel

@kernel
def double(x):
    return 2 * x

input()
assert double(2) == 4
print(len(double.stats.cache_misses))
"""
TRITON = """
import triton
import triton.language as tl
import rayresume.kernels.cuda.launch

@triton.jit
def store(out):
    tl.store(out, 1)

triton.knobs.compilation.listener = lambda cache_hit, **_: print(int(not cache_hit))
input()
source = triton.compiler.ASTSource(store, {"out": "*i32"})
triton.compiler.compile(source, target=triton.backends.compiler.GPUTarget("cuda", 90, 32))
"""


@pytest.mark.parametrize("script", [NUMBA, TRITON], ids=["numba", "triton"])
def test_one_of_three_processes_compiles(tmp_path, script):
    (tmp_path / "stage.py").write_text(script.replace("input()", "input('ready\\n')"))
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path), "TRITON_INTERPRET": "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    stages = [subprocess.Popen([sys.executable, tmp_path / "stage.py"], env=env, **pipes) for _ in range(3)]
    for stage in stages:
        assert stage.stdout.readline() == "ready\n"
    for stage in stages:
        print(file=stage.stdin, flush=True)
    assert sorted(int(stage.communicate()[0]) for stage in stages) == [0, 0, 1]


def test_a_frozen_compiler_holds_the_others_up_only_for_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "WAIT_SECONDS", 0.05)
    with compiling.first_goes_alone(tmp_path, "kernel"):
        (lock,) = tmp_path.glob("*/*.lock")
        with pytest.raises(TimeoutError):
            FileLock(lock).acquire(timeout=0)
        with compiling.first_goes_alone(tmp_path, "kernel"):
            pass
        assert lock.with_suffix("").exists()
