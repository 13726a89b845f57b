"""What kill -9 leaves in the temporary folder."""

import os
import signal
import subprocess
import sys

import pytest

HEAD = """
import os
import fsspec
from rayresume.entrypoints.batch.reading.openers import Holder
from rayresume.entrypoints.batch.reading.inputs import Input
from rayresume.entrypoints.batch.writing.outputs import OutputFile
from rayresume.storage.urls import Url

def die(*_):
    os.kill(os.getpid(), 9)

fsspec.filesystem("memory").pipe_file("/in.txt", b"A private prompt")
rows = ({"id": n, "text": "private"} if n < 9999 else die() for n in range(10000))
"""
MOMENTS = {
    "after a download": "Holder.copy = die; Input('memory://in.txt')",
    "while a pipe is copied": "Holder.copy = die; Input('/dev/stdin')",
    "while a remote output is written": "OutputFile('memory://out.jsonl').write(rows)",
    "while standard output is written": "OutputFile('-').write(rows)",
    "during an upload": "Url.upload = die; OutputFile('memory://out.csv').write([{'id': 1}])",
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_kill_leaves_nothing_in_the_temporary_folder(tmp_path, moment):
    command = [sys.executable, "-c", HEAD + MOMENTS[moment]]
    killed = subprocess.run(command, input=b"A private prompt", env=os.environ | {"TMPDIR": str(tmp_path)})
    assert killed.returncode == -signal.SIGKILL
    assert not list(tmp_path.iterdir())
