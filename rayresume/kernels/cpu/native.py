"""How the CPU kernels are compiled and cached, and how one of them calls another.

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
from numba.core.compiler_lock import global_compiler_lock
from numba.core.types.containers import Tuple
from numba.extending import intrinsic

from rayresume.kernels.compiling import first_goes_alone

I32 = ir.IntType(32)
I64 = ir.IntType(64)
BYTES = ir.IntType(8).as_pointer()

# Numba's cache watches only the file that defines a kernel, but other files' code is compiled into it. So each kernel
# has a hash of all those files in its name.
_FOLDER = Path(__file__).parent
_FILES = [*sorted(_FOLDER.glob("*.py")), _FOLDER.with_name("tiles.py"), _FOLDER.with_name("sharing.py")]
_SOURCES = hashlib.sha256(b"".join(file.read_bytes() for file in _FILES)).hexdigest()


def _features() -> set[str]:
    """The instruction sets that Numba compiles for, such as "+avx2"."""
    listed = numba.config.CPU_FEATURES
    if listed is None:
        listed = llvm.get_host_cpu_features().flatten()
    return set(listed.split(","))


def _obstacle() -> str | None:
    if numba.config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    is_arm = llvm.get_process_triple().startswith(("aarch64", "arm64"))
    if is_arm or {"+avx2", "+fma", "+f16c"} <= _features():
        return None
    return "this CPU has neither AVX2 nor NEON"


OBSTACLE = _obstacle()  # why the kernels can't run here, or None if they can
WIDE = OBSTACLE is None and "+avx512f" in _features()  # One register holds 16 floats.
VNNI = WIDE and "+avx512vnni" in _features()  # One instruction multiplies bytes and adds up the products.
BF16 = WIDE and "+avx512bf16" in _features()  # One instruction does the same for bfloat16.

# The decorator for functions that only kernels call.
inner = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
# The same for a short one in a hot loop, where a call would cost too much.
inlined = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)


def kernel(function: Callable[..., Any]) -> Any:
    """The decorator for functions that Python calls. The compiled code is kept on disk, if a folder is writable."""
    function.__qualname__ += f"_{_SOURCES[:8]}"
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        dispatcher = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No folder is writable.
        return numba.njit(**options)(function)
    if not numba.config.DISABLE_JIT:
        _compile_in_turn(dispatcher)
    return dispatcher


def _compile_in_turn(dispatcher: Any) -> None:
    compile_or_load = dispatcher.compile

    def in_turn(signature: Any) -> Any:
        name = f"{dispatcher.__module__}.{dispatcher.__qualname__}{signature}"
        # Numba's own lock comes first, or two threads could each hold what the other waits for.
        with global_compiler_lock, first_goes_alone(dispatcher.stats.cache_path, name):
            return compile_or_load(signature)

    dispatcher.compile = in_turn


def entry_of(compiled: Any, signature: tuple[Any, ...]) -> int:
    """The address of a kernel's machine code, for `caller`. The kernel must return nothing."""
    compiled.compile(signature)
    result = compiled.overloads[signature]
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


def caller(signature: tuple[Any, ...]) -> Any:
    """Make `call(entry, arguments)`, by which one kernel runs another without having it compiled into itself."""

    def emit(context: Any, b: Any, _: Any, args: Any) -> Any:
        entry, arguments = args
        function_type = context.call_conv.get_function_type(types.none, signature)
        function = b.inttoptr(entry, function_type.as_pointer())
        context.call_conv.call_function(b, function, types.none, signature, cgutils.unpack_tuple(b, arguments))
        return context.get_dummy_value()

    return intrinsic(lambda typing, entry, arguments: (types.none(types.int64, Tuple(signature)), emit))


def call_named(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    """Write a call to the LLVM function of this name, whose result has the type `returns`."""
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def offset(builder: Any, base: Any, *terms: tuple[Any, Any]) -> Any:
    """Write `base + stride * index + ...` for each (stride, index). Either may be a Python integer or an LLVM value."""
    for term in terms:
        stride, index = (I64(factor) if isinstance(factor, int) else factor for factor in term)
        base = builder.add(base, builder.mul(stride, index))
    return base


def prefetch(builder: Any, address: Any) -> None:
    """Write a hint to fetch the cache line at `address`. A bad address does no harm."""
    for_reading = I32(0)
    into_l2 = I32(2)
    as_data = I32(1)
    pointer = builder.inttoptr(address, BYTES)
    call_named(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_l2, as_data)
