"""Temporary files that have no name, so that the kernel removes them even when the process is killed."""

from pathlib import Path
from typing import IO


def path_from_start(file: IO[bytes]) -> Path:
    """A path for code that can't take an open file. It is valid in this process, and only while `file` is open."""
    descriptor = file.fileno()
    file.flush()
    file.seek(0)  # On macOS, whoever opens the path shares this position.
    return Path(f"/dev/fd/{descriptor}")
