"""Uploads, downloads and a batch's files pass through the server in pieces."""

import contextlib
import gzip
import hashlib
import json
import tracemalloc
from unittest import mock

import pytest

from rayresume.serve.batches import batches
from tests.serve.local import Local
from tests.serve.test_batches import ended, rows, submit

MIB = 1 << 20
FORM = {"Content-Type": "multipart/form-data; boundary=edge"}
HEAD = (
    b'--edge\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
    b'--edge\r\nContent-Disposition: form-data; name="file"; filename="large"\r\n\r\n'
)
TAIL = b"\r\n--edge--\r\n"
PIECE = bytes(range(256)) * (MIB // 256)


@pytest.fixture(scope="module")
def server(llama, tmp_path_factory):
    with Local(llama, run_dir=str(tmp_path_factory.mktemp("large")), max_file_bytes=32 * MIB) as local:
        yield local


@contextlib.contextmanager
def memory_below(most):
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < most


def upload(count, compressed):
    """With no Content-Length, unless it is compressed."""
    pieces = [HEAD, *[PIECE] * count, TAIL]
    if compressed:
        return gzip.compress(b"".join(pieces), 1), FORM | {"Content-Encoding": "gzip"}
    return iter(pieces), FORM


@pytest.mark.parametrize("compressed", [False, True])
def test_a_file_goes_up_and_down_in_little_memory(server, compressed):
    body, headers = upload(32, compressed)
    with memory_below(12 * MIB):
        file = server.ask("/v1/files", body, headers).json
        with contextlib.closing(server.send(f"/v1/files/{file['id']}/content")) as connection:
            received = hashlib.file_digest(connection.getresponse(), "sha256")
    assert file["bytes"] == 32 * MIB
    assert received.digest() == hashlib.sha256(PIECE * 32).digest()


@pytest.mark.parametrize("compressed", [False, True])
def test_an_upload_that_is_too_large_or_cut_off_leaves_no_file(server, compressed):
    before = server.ask("/v1/files").json
    assert server.ask("/v1/files", *upload(33, compressed)).status == 413
    assert server.ask("/v1/files", HEAD + PIECE, FORM).status == 400
    assert server.ask("/v1/files").json == before


def test_a_batch_s_input_and_output_take_little_memory(server):
    ended(server, submit(server, rows(1)))  # It does the imports.
    content = b"".join(json.dumps(row).encode() + b" " * (MIB // 8) + b"\n" for row in rows(250))
    file = server.ask("/v1/files", iter([HEAD, content, TAIL]), FORM).json
    large_answers = ({"error": None, "response": "a" * (MIB // 8)} for _ in range(250))
    with mock.patch.object(batches, "answers", return_value=(large_answers, None)), memory_below(16 * MIB):
        created = server.openai.batches.create(
            input_file_id=file["id"], endpoint="/v1/completions", completion_window="24h"
        )
        batch = ended(server, created)
    assert server.openai.files.retrieve(batch.output_file_id).bytes > 31 * MIB
