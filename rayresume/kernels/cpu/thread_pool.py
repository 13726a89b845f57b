# mypy: allow-untyped-defs
"""The threads that help with a kernel.

A kernel runs a task on several threads with `parallel(bind(task, job), parts, threads)`. That calls
`task(part, parts, job)` once for each part, and returns when all are done.

The caller, and any helper thread that is awake, claim the parts one by one. Nobody waits for a helper that has claimed
nothing, so stages that share cores lose only the help. (OpenMP waits for every thread after every kernel, which makes
a step ten times slower beside one busy process.) Between two kernels a helper spins, and gives way to anything else
that can run. Between two steps it sleeps.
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

# The threads share an array of 64-bit words, and these are its indices. Threads spin on LEFT and DONE, so each of
# those has a cache line to itself.
LEFT = 0  # the number of parts that nobody has claimed
DONE = 16  # the number of parts that are finished
BUSY = 32  # 1 while a caller is using the helpers
TASK = 33  # the address of the task's function
JOB = 34  # the address of its arguments
PARTS = 35  # the number of parts in all
WANTED = 36  # the number of helpers that should be awake
AWAKE = 37  # the number of helpers that are awake, or have been told to wake
HELPERS = 38  # the number of helpers that exist
ALARM = 39  # the writing end of the pipe that helpers sleep on; each byte wakes one

IDLE_SPINS = 1000  # An idle helper gives way this many times before it sleeps, which takes under a millisecond.
_TASK = ir.FunctionType(ir.VoidType(), [I64, I64, BYTES])

_calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", ctypes.CDLL(None)))
# The words are never freed, because helpers outlive the interpreter. Cached code finds them by this symbol's name.
_words = (ctypes.c_int64 * 64).from_address(_calloc(64, 8))
llvm.add_symbol("rayresume_team", ctypes.addressof(_words))

_yield = types.ExternalFunction("sched_yield", types.int32())
_read = types.ExternalFunction("read", types.intp(types.int32, types.intp, types.intp))
_write = types.ExternalFunction("write", types.intp(types.int32, types.intp, types.intp))


def _word(b, index):
    """Write the pointer to one of the shared words."""
    shared = b.module.globals.get("rayresume_team") or ir.GlobalVariable(b.module, I64, "rayresume_team")
    return b.gep(shared, [index])


@intrinsic
def _get(typing, index):
    def emit(context, b, signature, args):
        return b.load_atomic(_word(b, args[0]), "acquire", 8)

    return types.int64(types.int64), emit


def _atomic(operation):
    """Make `function(index, value)`, which changes a shared word atomically and returns its old value."""

    def emit(context, b, signature, args):
        index, value = args
        return b.atomic_rmw(operation, _word(b, index), value, "acq_rel")

    return intrinsic(lambda typing, index, value: (types.int64(types.int64, types.int64), emit))


_add = _atomic("add")
_swap = _atomic("xchg")


@intrinsic
def _run(typing, task, part, parts, job):
    """Run one part. `task` and `job` are the addresses that `bind` returned."""

    def emit(context, b, signature, args):
        task, part, parts, job = args
        b.call(b.inttoptr(task, _TASK.as_pointer()), [part, parts, b.inttoptr(job, BYTES)])
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), emit


@intrinsic
def bind(typing, task, job):
    """Two addresses: of a C function that calls `task(part, parts, job)`, and of a copy of `job`.

    The copy is on the stack of the function that calls `bind`, so the addresses must not leave that function.
    """
    call = task.get_call_type(typing, (types.int64, types.int64, job), {})

    def emit(context, b, signature, args):
        job_copy = cgutils.alloca_once_value(b, args[1])
        compiled = task.dispatcher.overloads[call.args]
        context.add_linking_libs([compiled.library])

        entry = ir.Function(b.module, _TASK, f"{compiled.fndesc.mangled_name}.entry")
        entry.linkage = "internal"
        part, parts, job_pointer = entry.args
        body = ir.IRBuilder(entry.append_basic_block())
        loaded_job = body.load(body.bitcast(job_pointer, job_copy.type))
        context.call_internal_no_propagate(body, compiled.fndesc, call, [part, parts, loaded_job])
        body.ret_void()

        return context.make_tuple(b, signature.return_type, [b.ptrtoint(entry, I64), b.ptrtoint(job_copy, I64)])

    return types.UniTuple(types.int64, 2)(task, job), emit


@inner
def _claim():
    """Run one part, and return whether there was one left. The job can't change while a part of it is unfinished."""
    left = _add(LEFT, -1) if _get(LEFT) > 0 else 0
    if left > 0:
        _run(_get(TASK), _get(PARTS) - left, _get(PARTS), _get(JOB))
        _add(DONE, 1)
    return left > 0


@inner
def parallel(bound, parts, threads):
    """Run the `parts` of what `bind` returned, on up to `threads` threads."""
    task, job = bound
    # The swap takes the helpers. If another caller has them already, this one works alone.
    if threads == 1 or parts == 1 or _swap(BUSY, 1):
        for part in range(parts):
            _run(task, part, parts, job)
        return

    # Publish the job. LEFT comes last, because it lets the helpers start.
    wanted = min(threads - 1, _get(HELPERS))
    for word, value in ((TASK, task), (JOB, job), (PARTS, parts), (WANTED, wanted), (DONE, 0), (LEFT, parts)):
        _swap(word, value)
    asleep = wanted - _get(AWAKE)
    if asleep > 0:
        _add(AWAKE, asleep)
        for _ in range(asleep):
            _write(_get(ALARM), job, 1)  # Any byte will do, so this sends the job's first.

    while _claim():
        pass

    # Wait for the parts that helpers have claimed.
    spins = 0
    while _get(DONE) < parts:
        spins += 1
        if spins > 100_000:  # The helper may be waiting for this very core.
            _yield()
    _swap(BUSY, 0)


@kernel
def _help(alarm, byte):
    """A helper's whole life. It sleeps in a read of the pipe `alarm`, into the buffer `byte`."""
    while True:
        while _read(alarm, byte, 1) != 1:  # A signal can interrupt the read.
            pass
        idle = 0
        while idle < IDLE_SPINS and _get(AWAKE) <= _get(WANTED):
            if _claim():
                idle = 0
            else:
                idle += 1
                _yield()
        _add(AWAKE, -1)


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def start_helpers() -> None:
    """Start a helper for each core but one. Until this is called, every kernel runs on its caller's thread alone."""
    cores = _usable_cores()
    _help.compile((types.int64, types.int64))
    reading_end, writing_end = os.pipe()
    _words[ALARM] = writing_end
    for _ in range(cores - 1):
        byte = _calloc(1, 1)
        threading.Thread(target=_help, args=(reading_end, byte), name="rayresume-kernels", daemon=True).start()
    _words[HELPERS] = cores - 1


@inner
def share(count, part, parts):
    """The start and the stop of one part, when `range(count)` is divided evenly into `parts`."""
    return count * part // parts, count * (part + 1) // parts
