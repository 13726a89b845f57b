# mypy: allow-untyped-defs
"""The threads that help with a kernel.

A kernel is cut into parts, which its caller and any helper that is awake claim one by one. Nobody waits for a helper
that has claimed nothing, so stages that share cores lose only the help. (OpenMP waits for every thread after every
kernel, which made a step ten times slower beside one busy process.) A helper spins through the gap between two
kernels, giving way to anything else that can run, and sleeps through the gap between two steps.
"""

import ctypes
import os
import threading
from functools import cache

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from rayresume.kernels.cpu.native import BYTES, I64, inner, kernel

# The shared words. Those that are spun on have a cache line to themselves.
LEFT, DONE, BUSY, TASK, JOB, PARTS, WANTED, AWAKE, HELPERS, ALARM = 0, 16, *range(32, 40)
IDLE_SPINS = 1000  # times that an idle helper gives way before it sleeps: under a millisecond
_TASK = ir.FunctionType(ir.VoidType(), [I64, I64, BYTES])

_calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", ctypes.CDLL(None)))
_words = (ctypes.c_int64 * 64).from_address(_calloc(64, 8))  # never freed: helpers outlive the interpreter
llvm.add_symbol("rayresume_team", ctypes.addressof(_words))  # by name, so that cached code can find them

_yield = types.ExternalFunction("sched_yield", types.int32())
_read, _write = (
    types.ExternalFunction(name, types.intp(types.int32, types.intp, types.intp)) for name in ("read", "write")
)


def _word(b, index):
    shared = b.module.globals.get("rayresume_team") or ir.GlobalVariable(b.module, I64, "rayresume_team")
    return b.gep(shared, [index])


@intrinsic
def _get(typing, index):
    return types.int64(types.int64), lambda context, b, signature, args: b.load_atomic(_word(b, args[0]), "acquire", 8)


def _atomic(operation):
    def emit(context, b, signature, args):
        return b.atomic_rmw(operation, _word(b, args[0]), args[1], "acq_rel")

    return intrinsic(lambda typing, index, value: (types.int64(types.int64, types.int64), emit))


_add, _swap = _atomic("add"), _atomic("xchg")  # both return the old value


@intrinsic
def _run(typing, task, part, parts, job):
    def emit(context, b, signature, args):
        b.call(b.inttoptr(args[0], _TASK.as_pointer()), [args[1], args[2], b.inttoptr(args[3], BYTES)])
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), emit


@intrinsic
def bind(typing, task, job):
    """The addresses of a C function that calls `task(part, parts, job)`, and of `job` on the caller's stack."""
    call = task.get_call_type(typing, (types.int64, types.int64, job), {})

    def emit(context, b, signature, args):
        shared = cgutils.alloca_once_value(b, args[1])
        compiled = task.dispatcher.overloads[call.args]
        context.add_linking_libs([compiled.library])
        entry = ir.Function(b.module, _TASK, f"{compiled.fndesc.mangled_name}.entry")
        entry.linkage = "internal"
        body = ir.IRBuilder(entry.append_basic_block())
        loaded = body.load(body.bitcast(entry.args[2], shared.type))
        context.call_internal_no_propagate(body, compiled.fndesc, call, [*entry.args[:2], loaded])
        body.ret_void()
        return context.make_tuple(b, signature.return_type, [b.ptrtoint(entry, I64), b.ptrtoint(shared, I64)])

    return types.UniTuple(types.int64, 2)(task, job), emit


@inner
def _claim():
    """Run a part, if one is left. The job can't change while a part of it is unfinished."""
    left = _add(LEFT, -1) if _get(LEFT) > 0 else 0
    if left > 0:
        _run(_get(TASK), _get(PARTS) - left, _get(PARTS), _get(JOB))
        _add(DONE, 1)
    return left > 0


@inner
def parallel(bound, parts, threads):
    """Run the `parts` of what `bind` returned, on up to `threads` threads."""
    task, job = bound
    if threads == 1 or parts == 1 or _swap(BUSY, 1):
        for part in range(parts):
            _run(task, part, parts, job)
        return
    wanted = min(threads - 1, _get(HELPERS))
    for word, value in ((TASK, task), (JOB, job), (PARTS, parts), (WANTED, wanted), (DONE, 0), (LEFT, parts)):
        _swap(word, value)
    asleep = wanted - _get(AWAKE)
    if asleep > 0:
        _add(AWAKE, asleep)
        for _ in range(asleep):
            _write(_get(ALARM), job, 1)  # any byte will do
    while _claim():
        pass
    spins = 0
    while _get(DONE) < parts:
        spins += 1
        if spins > 100_000:  # the helper may need this very core
            _yield()
    _swap(BUSY, 0)


@kernel
def _help(alarm, byte):
    while True:
        while _read(alarm, byte, 1) != 1:  # interrupted by a signal
            pass
        idle = 0
        while idle < IDLE_SPINS and _get(AWAKE) <= _get(WANTED):
            if _claim():
                idle = 0
            else:
                idle += 1
                _yield()
        _add(AWAKE, -1)


@cache
def start_helpers() -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    _help.compile((types.int64, types.int64))
    alarm, _words[ALARM] = os.pipe()
    for _ in range(cores - 1):
        threading.Thread(target=_help, args=(alarm, _calloc(1, 1)), name="rayresume-kernels", daemon=True).start()
    _words[HELPERS] = cores - 1


@inner
def share(count, part, parts):
    """The start and stop of one part of `range(count)`."""
    return count * part // parts, count * (part + 1) // parts
