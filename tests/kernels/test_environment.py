import importlib
import sys

import pytest

from rayresume.kernels import environment


@pytest.mark.parametrize("gpu", [False, True])
def test_triton_is_hidden_only_where_there_is_no_gpu(monkeypatch, tmp_path, gpu):
    monkeypatch.setattr(environment, "_GPU_DRIVERS", [tmp_path if gpu else tmp_path / "absent"])
    monkeypatch.setitem(sys.modules, "triton", None)  # so that whatever was there comes back afterwards
    del sys.modules["triton"]
    environment.skip_gpu_imports()
    assert ("triton" in sys.modules) != gpu
    if not gpu:
        with pytest.raises(ImportError):
            importlib.import_module("triton")
