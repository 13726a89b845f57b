"""Storing an open file that has no name."""

import os
import tempfile
import tracemalloc

import pytest

from rayresume.storage.store import open_store


@pytest.mark.parametrize("backend", ["local", "memory", "s3"])
def test_a_file_is_stored_whole_wherever_its_position_is(backend, tmp_path, request):
    if backend == "s3":
        minio = request.getfixturevalue("minio")
        store = open_store(minio.url(), minio.storage_options)
    else:
        store = open_store(tmp_path if backend == "local" else f"memory://{tmp_path.name}")
    for data in (b"", b"small", os.urandom(1 << 20) * 48):
        with tempfile.SpooledTemporaryFile(1 << 20) as file:
            file.write(data)
            tracemalloc.start()
            try:
                store.put_file("files/one", file)
                peak = tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
        assert store.get("files/one") == data
    assert store.list() == {"files/one": 48 << 20}
    assert backend == "memory" or peak < 40 << 20
