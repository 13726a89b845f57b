"""Has one process on a node compile each kernel, while the others wait and then find it in the compiler's cache."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import xxhash
from filelock import FileLock

WAIT_SECONDS = 60  # After this long, the process that is compiling may be frozen, so a waiting one compiles too.


@contextmanager
def first_goes_alone(cache_folder: str, kernel: str) -> Iterator[None]:
    """Put it around a call that compiles `kernel` into `cache_folder`, or loads it if it is there already.

    Once one such call has succeeded, no other waits. None waits if the folder can't be written, either.
    """
    done = Path(cache_folder, "turns", xxhash.xxh3_64_hexdigest(kernel.encode()))
    with ExitStack() as turn:
        with suppress(OSError):  # A lock's timeout is one too.
            if not done.exists():
                turn.enter_context(FileLock(f"{done}.lock", timeout=WAIT_SECONDS))
            if done.exists():
                turn.close()
        yield
        with suppress(OSError):
            done.touch()
