"""What this machine's devices can do, found by running a small random model as a stage would."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import LlamaConfig

from rayresume.core.options import Options
from rayresume.core.prompt import PromptLayout
from rayresume.core.runner import SequenceInfo, Span, WorkerConfig
from rayresume.kernels.checks import describe_failure
from rayresume.model.fusion.layers import FusedForward
from rayresume.model.split.architecture import build, quiet, trace_architecture
from rayresume.model.verify.chain import Chain, span_of
from rayresume.model.verify.comparison import stock_logits
from rayresume.model.verify.support import table
from rayresume.model.verify.tiny import randomize
from rayresume.worker.assembly import assemble
from rayresume.worker.runner.invariance import same_bits

SIZES = {"hidden_size": 256, "intermediate_size": 320, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"num_hidden_layers": 1, "vocab_size": 256}
TOKENS = [(7 * at + 3) % 256 for at in range(40)]
TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}  # of the largest logit


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str  # what is used, and why


class DeviceReport(NamedTuple):
    device: str
    name: str
    checks: list[Check]


def examine() -> list[DeviceReport]:
    """The first GPU of each kind, or with none the CPU."""
    gpus = {torch.cuda.get_device_name(index): f"cuda:{index}" for index in reversed(range(torch.cuda.device_count()))}
    reports = []
    for name, device in (gpus or {"CPU": "cpu"}).items():
        reports.append(DeviceReport(device, name, []))
        try:
            reports[-1].checks.extend(_checks(torch.device(device)))
        except Exception as error:  # a broken driver or device is a finding
            reports[-1].checks.append(Check("stage", False, f"a small model failed to run: {describe_failure(error)}"))
    return reports


def _checks(device: torch.device) -> Iterator[Check]:
    architecture = trace_architecture(LlamaConfig(dtype="bfloat16", **SIZES))
    with quiet():
        model = build(LlamaConfig(**SIZES), attn_implementation="eager")
    randomize(model)
    expected = stock_logits(model, TOKENS)
    worker_config = WorkerConfig(range(1), str(device), max_model_len=512, max_sequences=4, max_batch_tokens=64)
    runner = assemble(architecture, model.state_dict(), worker_config, table()["llama", False])
    stages = Chain([runner])
    kernels = runner.loaded.kernels

    for name, obstacle in kernels.checks(runner.loaded.dtype):
        detail = f"plain torch, because {obstacle}" if obstacle else f"{kernels.compiler}, checked against torch"
        yield Check(name, not obstacle, detail)
    fused = isinstance(runner.parts[0].modules[0].forward, FusedForward)
    yield Check("fusion", fused, "a Llama layer is fused" if fused else "a Llama layer runs its own code")

    whole = stages.logits([span_of(0, TOKENS, 0, len(TOKENS))])
    error = float((whole.cpu() - expected).abs().max() / expected.abs().max())
    dtype = runner.info.dtype
    yield Check("logits", error <= TOLERANCE[dtype], f"within {error:.0e} of transformers', in {dtype}")

    mixed = stages.logits([span_of(1, TOKENS, 0, 9), span_of(0, TOKENS, 39, 40)])
    exact = runner.info.exact and same_bits(mixed, torch.cat([whole[:9], whole[39:]]))
    detail = "a row has the same bits in any batch" if exact else "a fault may change a near-tie"
    yield Check("batch invariance", exact, detail)

    if kernels.has_graphs:
        agree = same_bits if exact else partial(torch.allclose, atol=0.25)
        yield _graphs(stages, whole[-1], agree, device)


def _graphs(stages: Chain, logits: torch.Tensor, agree: Callable[[Any, Any], bool], device: torch.device) -> Check:
    """Run a decode step, and compare the logits that come back with its token with those of a prefill."""
    (runner,) = stages
    context = SequenceInfo(Options(output_logits=True), PromptLayout(1))
    (answer,) = stages.run([Span(0, context, TOKENS, 39, 40, samples=1)])
    if not runner.has_graphs:
        return Check("graphs", False, " ".join(runner.info.notes))
    if not agree(torch.frombuffer(bytearray(answer.scores[0].logits), dtype=torch.float32), logits.float().cpu()):
        return Check("graphs", False, "a replayed step differs from an eager one")
    detail = "a step is one CUDA graph" if device.type == "cuda" else "interpreted, so never captured"
    return Check("graphs", True, detail)
