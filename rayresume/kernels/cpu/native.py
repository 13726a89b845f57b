"""How the CPU kernels are compiled and cached.

A kernel takes plain numbers: tensors are passed by address, which makes a call cost under a microsecond.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import Tuple
from numba.extending import intrinsic

I32, I64, BYTES = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
# Numba's cache watches only the file that defines a function, and these files' code is compiled into other kernels.
_SHARED = ("native.py", "thread_pool.py", "simd.py", "product.py", "quantized_product.py", "rows.py", "attention.py")
_SOURCES = hashlib.sha256(b"".join(Path(__file__).with_name(name).read_bytes() for name in _SHARED)).hexdigest()


def _features() -> set[str]:
    listed = numba.config.CPU_FEATURES
    return set((llvm.get_host_cpu_features().flatten() if listed is None else listed).split(","))


def _obstacle() -> str | None:
    if numba.config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    if not (llvm.get_process_triple().startswith(("aarch64", "arm64")) or {"+avx2", "+fma", "+f16c"} <= _features()):
        return "this CPU has neither AVX2 nor NEON"
    return None


OBSTACLE = _obstacle()  # why the kernels can't run here, if they can't
WIDE = OBSTACLE is None and "+avx512f" in _features()
VNNI = WIDE and "+avx512vnni" in _features()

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


def entry_of(compiled: Any, signature: tuple[Any, ...]) -> int:
    """The address of a kernel that returns nothing, for `caller`."""
    compiled.compile(signature)
    result = compiled.overloads[signature]
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


def caller(signature: tuple[Any, ...]) -> Any:
    """`call(entry, arguments)`, by which one kernel runs another without having it compiled into itself."""

    def emit(context: Any, b: Any, _: Any, args: Any) -> Any:
        function = b.inttoptr(args[0], context.call_conv.get_function_type(types.none, signature).as_pointer())
        context.call_conv.call_function(b, function, types.none, signature, cgutils.unpack_tuple(b, args[1]))
        return context.get_dummy_value()

    return intrinsic(lambda typing, entry, arguments: (types.none(types.int64, Tuple(signature)), emit))


def call_named(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)
