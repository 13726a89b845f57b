import numpy as np
import pytest
import safetensors.numpy

from rayresume.storage.safetensors_header import SafetensorsHeader, encode_header

TENSORS = {"matrix": np.arange(6, dtype=np.float32).reshape(2, 3), "bytes": np.arange(5, dtype=np.uint8)}


def header_of(file):
    return SafetensorsHeader.read(lambda start, stop: file[start:stop])


def test_it_reads_what_the_library_writes():
    file = safetensors.numpy.save(TENSORS, {"note": "hello"})
    header = header_of(file)
    assert header.metadata == {"note": "hello"}
    assert sorted(header.tensor_names()) == sorted(TENSORS)
    assert header.dtype("matrix") == "F32"
    for name, tensor in TENSORS.items():
        start, stop = header.byte_range(name)
        assert header.shape(name) == tensor.shape
        assert file[start:stop] == tensor.tobytes()


def test_the_library_reads_what_it_writes():
    header = encode_header({"note": "hello"}, {"rows": {"dtype": "U8", "shape": [1, 3], "data_offsets": [0, 3]}})
    assert safetensors.numpy.load(header + b"\1\2\3")["rows"].tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("text", [b"", b"{", b"\xff", b"[]", b"{}", b'{"a": 1}', b'{"a": {"data_offsets": [0]}}'])
def test_damage_raises_one_of_three_errors(text):
    with pytest.raises((ValueError, TypeError, KeyError)):
        header_of(len(text).to_bytes(8, "little") + text).byte_range("a")
