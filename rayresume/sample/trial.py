"""Tries to compile a grammar in a separate process, where it can do no harm.

llguidance overflows its stack on a long chain of references, and takes minutes over some patterns. A grammar that has
passed here can be compiled anywhere. The process lives until a grammar kills it, or until its parent ends.
"""

import contextlib
import signal
import subprocess
import sys
import threading

SECONDS = 2  # of CPU time, for one grammar
# The program reads one grammar from each line, and prints an empty line once it has compiled it. Its thread has a
# quarter of the usual stack, so a grammar that passes is safe on any other thread.
PROGRAM = """
import resource, signal, sys, threading
from llguidance import LLMatcher
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
threading.stack_size(2 << 20)
for line in sys.stdin:
    seconds, _, grammar = line.partition(" ")
    signal.setitimer(signal.ITIMER_PROF, float(seconds))
    compiling = threading.Thread(target=LLMatcher.validate_grammar, args=[grammar])
    compiling.start()
    compiling.join()
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(flush=True)
"""


class TrialProcess:
    """Starts the process when it is needed, and gives it one grammar at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def problem(self, grammar: str) -> str | None:
        """Why the grammar is not safe to compile, or None if it is. `grammar` is JSON, on one line."""
        with self._lock:
            code = self._exit_code(grammar)
        if code is None:
            return None
        if code == -signal.SIGPROF:
            return f"compiling it takes more than the limit of {SECONDS} s of CPU time"
        if code in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
            return "its references are nested too deeply to compile"
        # This is the machine's fault, and must not become the request's answer.
        raise subprocess.CalledProcessError(code, "the process that tries grammars")

    def _exit_code(self, grammar: str) -> int | None:
        """Try the grammar. Returns the process's exit code if it has died, and None if it has survived."""
        process = self._process
        self._process = None  # an interrupted trial must not leave its answer for the next
        if process is None or process.poll() is not None:
            process = subprocess.Popen(
                [sys.executable, "-c", PROGRAM],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(f"{SECONDS} {grammar}\n".encode())
            process.stdin.flush()
        if process.stdout.readline():
            self._process = process
            return None
        process.communicate()
        return process.returncode


trials = TrialProcess()
