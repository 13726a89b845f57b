import json
import pathlib

import psutil
import pytest
import torch
from numpy import s_ as at

from rayresume.errors import ModelError
from rayresume.model.loader.source import open_source
from tests.checkpoints import save, shard_name, truncate, weights


def save_pickled(folder, tensors, **options):
    (save(folder, {}) / "model.safetensors").unlink()
    torch.save(tensors, folder / "pytorch_model.bin", **options)
    return folder


def save_legacy(folder, tensors):
    return save_pickled(folder, tensors, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("write", [save, save_pickled, save_legacy])
def test_indexing_matches_torch(tmp_path, write):
    cube = torch.arange(6 * 40 * 128.0).view(6, 40, 128)
    dtypes = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool)
    dtypes += () if write is save_legacy else (torch.float8_e4m3fn,)
    tensors = {str(dtype): cube.to(dtype) for dtype in dtypes} | {
        "scalar": torch.tensor(3.0),
        "empty": cube[:0].clone(),
    }
    lazies = open_source(write(tmp_path, tensors)).tensors()
    indexes = [..., at[2:5], at[-2:], at[4:2], at[::2], 3, at[:, 8:16], at[1:3, :, 5:9], at[..., 7], at[2:99]]
    for key, tensor in tensors.items():
        lazy = lazies[key]
        assert (lazy.shape, lazy.dtype, lazy.nbytes) == (tensor.shape, tensor.dtype, tensor.nbytes)
        usable_indexes = indexes if tensor.numel() > 1 else [...]
        for index in usable_indexes:
            part = lazy[index]
            assert (part.shape, part.dtype) == (tensor[index].shape, tensor.dtype)
            assert part.double().nan_to_num().equal(tensor[index].double().nan_to_num())
            assert part.untyped_storage().nbytes() == part.nbytes


@pytest.mark.parametrize("write", [save, save_pickled])
def test_a_dropped_tensor_leaves_no_resident_memory(tmp_path, write):
    lazies = open_source(write(tmp_path, {str(key): torch.ones(2**20) for key in range(24)})).tensors()
    before = psutil.Process().memory_info().rss
    held = [lazy[...] for lazy in lazies.values()]
    size = sum(tensor.nbytes for tensor in held)
    assert psutil.Process().memory_info().rss - before < 1.3 * size
    del held
    assert psutil.Process().memory_info().rss - before < 0.3 * size


def test_a_key_that_the_index_promises_in_vain_is_named(tmp_path):
    index = save(tmp_path, weights(), per_shard=2) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"layers.5.weight": shard_name(0)}}))
    with pytest.raises(ModelError, match=f"{shard_name(0)} of .* lacks layers.5.weight"):
        open_source(tmp_path).tensors()["layers.5.weight"][...]


def test_a_shard_truncated_while_loading_is_named(tmp_path):
    lazies = open_source(save(tmp_path, weights())).tensors()
    truncate(tmp_path / "model.safetensors", -1)
    with pytest.raises(ModelError, match=r"model\.safetensors of .* is truncated"):
        lazies["layers.5.weight"][...]


@pytest.mark.parametrize("write", [save_pickled, save_legacy])
def test_a_truncated_bin_is_named(tmp_path, write):
    truncate(write(tmp_path, weights()) / "pytorch_model.bin", -1000)
    with pytest.raises(ModelError, match=r"pytorch_model\.bin of .* is truncated"):
        open_source(tmp_path).tensors()


def test_a_bin_runs_no_code(tmp_path):
    class Toucher:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "touched",)

    with pytest.raises(ModelError, match="could run code"):
        open_source(save_pickled(tmp_path, {"a": Toucher()})).tensors()
    assert not (tmp_path / "touched").exists()


def test_one_changed_value_changes_the_digest_of_a_bin(tmp_path):
    tensors = weights(rows=1024)
    before = open_source(save_pickled(tmp_path, tensors)).digest
    tensors["layers.2.weight"][500, 100] += 1
    assert open_source(save_pickled(tmp_path, tensors)).digest != before
