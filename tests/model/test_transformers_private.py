"""`on_own_mesh` needs a process group, so test_parallel.py has it."""

import inspect
import subprocess
import sys

import torch
from transformers import core_model_loading

from rayresume.model.split.architecture import build
from rayresume.model.transformers_private import attention_of, overflows_float16, set_attention
from tests.tiny import tiny_config


def test_the_attention_function_is_swapped_in_every_part_of_a_model():
    model = build(tiny_config("t5"), attn_implementation="sdpa")
    ids = torch.tensor([[5, 6]])
    set_attention(model, "eager")
    assert attention_of(model.config) == attention_of(model.decoder.config) == "eager"
    output = model(input_ids=ids, decoder_input_ids=ids, output_attentions=True)
    assert len(output.decoder_attentions) == 4  # only the eager function returns its weights


def test_t5_overflows_float16_and_bart_does_not():
    with torch.device("meta"):
        assert overflows_float16(build(tiny_config("t5")))
        assert not overflows_float16(build(tiny_config("bart")))


def test_the_models_package_is_the_same_without_a_second_scan():
    show = "import transformers.models as m; print(sorted(m._class_to_module.items()), sorted(m._modules))"
    quick = "from rayresume.model.transformers_light import import_models; import_models(); "
    stock, ours = (subprocess.check_output([sys.executable, "-c", code]) for code in (show, quick + show))
    assert ours == stock and b"LlamaConfig" in ours


def test_transformers_sizes_its_pool_of_readers_when_it_loads():
    source = inspect.getsource(core_model_loading.convert_and_load_state_dict_in_model)
    assert "ThreadPoolExecutor(max_workers=GLOBAL_WORKERS)" in source
