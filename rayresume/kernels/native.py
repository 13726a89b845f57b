"""How the CPU kernels are compiled, cached and spread over threads.

A kernel takes plain numbers: tensors are passed by address, which makes a call cost under a microsecond. It runs on
torch's own OpenMP threads, so that a process has one pool of threads and one count of them.
"""

import ctypes
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

I32, BYTES = ir.IntType(32), ir.IntType(8).as_pointer()
_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
# Numba's cache watches only the file that defines a function, and these inline each other.
_SOURCES = hashlib.sha256(b"".join(p.read_bytes() for p in sorted(Path(__file__).parent.glob("*.py")))).hexdigest()


def _link_openmp() -> bool:
    library = ctypes.CDLL(torch._C.__file__)
    if not all(hasattr(library, name) for name in _OPENMP):
        return False
    for name in _OPENMP:
        llvm.add_symbol(name, ctypes.cast(getattr(library, name), ctypes.c_void_p).value)
    return True


def _features() -> set[str]:
    listed = numba.config.CPU_FEATURES
    return set((llvm.get_host_cpu_features().flatten() if listed is None else listed).split(","))


def _obstacle() -> str | None:
    if numba.config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    if not (llvm.get_process_triple().startswith(("aarch64", "arm64")) or {"+avx2", "+fma", "+f16c"} <= _features()):
        return "this CPU has neither AVX2 nor NEON"
    if not _link_openmp():
        return "this build of torch has no OpenMP"
    return None


OBSTACLE = _obstacle()  # why the kernels can't run here, if they can't
WIDE = OBSTACLE is None and "+avx512f" in _features()

# For functions that only kernels call.
inner = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and keep the result on disk where there is room for it."""
    function.__qualname__ += f"_{_SOURCES[:8]}"
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no writable folder
        return numba.njit(**options)(function)


@intrinsic
def parallel(typing: Any, task: Any, threads: Any, job: Any) -> Any:
    """Run `task(thread, threads, job)` on up to `threads` threads, and wait for them. `job` is a tuple of numbers."""
    call = task.get_call_type(typing, (types.int64, types.int64, job), {})

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shared = cgutils.alloca_once_value(builder, args[2])
        entry_type = ir.FunctionType(ir.VoidType(), [BYTES])
        entry = ir.Function(builder.module, entry_type, builder.module.get_unique_name("task"))
        entry.linkage = "internal"
        body = ir.IRBuilder(entry.append_basic_block())
        team = [body.sext(call_named(body, name, I32), ir.IntType(64)) for name in _OPENMP[1:]]
        compiled = task.dispatcher.overloads[call.args]
        context.add_linking_libs([compiled.library])
        loaded = body.load(body.bitcast(entry.args[0], shared.type))
        context.call_internal_no_propagate(body, compiled.fndesc, call, [*team, loaded])
        body.ret_void()
        count = builder.trunc(args[1], I32)
        call_named(builder, "GOMP_parallel", ir.VoidType(), entry, builder.bitcast(shared, BYTES), count, I32(0))
        return context.get_dummy_value()

    return types.void(task, types.int64, job), emit


@inner
def share(count: int, thread: int, threads: int) -> tuple[int, int]:
    """The start and stop of one thread's part of `range(count)`."""
    return count * thread // threads, count * (thread + 1) // threads


def call_named(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)
