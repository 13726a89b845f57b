"""Temporary files that have no name, so that the kernel removes them however the process ends."""

from pathlib import Path
from typing import IO


def path_of(file: IO[bytes]) -> Path:
    """A path at which this process can open a `tempfile.TemporaryFile` again, for calls that take only paths."""
    file.flush()
    file.seek(0)  # on macOS, what is opened at this path shares the file's position
    return Path(f"/dev/fd/{file.fileno()}")
