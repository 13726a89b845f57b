"""What a GPU's 8-bit arithmetic and an FP8 KV cache cost a model: `python -m benchmarks.losses`.

It is simulated. Stock transformers runs in float32, with its weights, its inputs and its cache rounded as the kernels
round them. The text is that of `benchmarks.peers`.
"""

import argparse
import copy
from functools import partial

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, DynamicCache

from benchmarks.peers import loss
from rayresume.kernels.quantized import FP8_LARGEST, ON_LOAD
from rayresume.kernels.quantized_tensor import QuantizedTensor


def as_fp8(x: Tensor) -> Tensor:
    return x.clamp(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn).float()


class Fp8Cache(DynamicCache):
    def update(self, keys: Tensor, values: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        return super().update(as_fp8(keys), as_fp8(values), *args, **kwargs)


def round_inputs(quantization: str, module: nn.Module, args: tuple[Tensor]) -> Tensor:
    (x,) = args
    is_fp8 = quantization == "fp8"
    scales = x.abs().amax(-1, keepdim=True) / (FP8_LARGEST if is_fp8 else 127)
    if not is_fp8:
        return (x / scales).round() * scales
    scales = scales.log2().ceil().exp2()
    return as_fp8(x / scales) * scales


def quantized(model: nn.Module, quantization: str, rounds_inputs: bool) -> nn.Module:
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.weight.data = QuantizedTensor.of(module.weight, ON_LOAD[quantization]).dequantized()
            if rounds_inputs:
                module.register_forward_pre_hook(partial(round_inputs, quantization))
    return model


@torch.inference_mode()
def logprobs(model: nn.Module, ids: Tensor, has_fp8_cache: bool = False) -> Tensor:
    cache = Fp8Cache() if has_fp8_cache else DynamicCache()
    logits = model(ids, cache=cache, logits_to_keep=loss.WINDOW - loss.FIRST + 1).logits
    return logits[:, :-1].log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", use_kernels=False)
    ids = torch.tensor(loss.windows(name))
    expected = logprobs(model, ids)

    def report(label: str, got: Tensor) -> None:
        rise = (expected - got).gather(2, ids[:, loss.FIRST :, None]).mean()
        divergence = (expected.exp() * (expected - got)).sum(2).mean()
        print(f"| {label} | {rise:.3f} | {divergence:.3f} |", flush=True)

    print("| Rounded to 8 bits | Loss | KL divergence |\n|---|---|---|")
    report("The KV cache, FP8", logprobs(model, ids, has_fp8_cache=True))
    for quantization in ("int8", "fp8"):
        report(f"Weights, {quantization}", logprobs(quantized(model, quantization, rounds_inputs=False), ids))
        rounding = quantized(model, quantization, rounds_inputs=True)
        report(f"Weights and inputs, {quantization}", logprobs(rounding, ids))
        report("The same, and the KV cache", logprobs(rounding, ids, has_fp8_cache=True))


if __name__ == "__main__":
    main()
