"""Exports one stage as a `torch.export` program, and checks it against the stage itself."""

import threading
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from rayresume.core.runner import WorkerConfig
from rayresume.errors import ModelError, RayResumeError
from rayresume.model.loader.source import ModelSource
from rayresume.model.split.architecture import Architecture, quiet
from rayresume.model.split.shape import shape_of
from rayresume.model.verify.chain import span_of
from rayresume.model.verify.support import Method, Support
from rayresume.worker.assembly import load_stage
from rayresume.worker.export.exportable import ExportableStage
from rayresume.worker.inspection import inspect_model
from rayresume.worker.runner.cache import CacheRunner

TRACED_BATCH = 2
TRACED_LENGTH = 3
TRACED_PAST = 5
# Batch sizes, and where their sequences are cut into calls. Tracing assumes sizes above 1, so 0 and 1 are here.
TRIED = {3: (0, 6, 7, 18), 1: (0, 1, 2, 4)}
TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}  # of the error's norm, to the output's

_tracing = threading.Lock()  # torch patches its own classes while it traces


class _Trial(NamedTuple):
    cuts: tuple[int, ...]
    input_ids: Tensor
    hidden: Tensor | None
    expected: Tensor


def export_stage(source: ModelSource, layers: range, dtype: str) -> ExportedProgram:
    """Loads `layers` here, on the CPU, with none of our kernels."""
    architecture, support = inspect_model(source)
    reason = _why_not(architecture, support)
    if reason:
        raise ModelError(f"{source.name} can't be exported, because {reason}.")
    with _tracing, quiet(), torch.no_grad():
        loaded = load_stage(architecture, source.tensors(), WorkerConfig(layers, dtype=dtype), fused=False)
        try:
            runner = CacheRunner(loaded, Method.CHUNKED)
            trials = [_trial(runner, batch, cuts) for batch, cuts in TRIED.items()]
            stage = ExportableStage(runner)
            program = _trace(stage, *_inputs(runner, TRACED_BATCH, TRACED_LENGTH))
            module = program.module()
            errors = torch.stack([_error(module, stage, trial) for trial in trials])
        except (RayResumeError, MemoryError):
            raise
        except Exception as error:  # from the model's own code or the tracer, so of any kind
            raise ModelError(
                f"{source.name} can't be exported, because torch.export can't follow the code of "
                f"{architecture.model_type!r} for all sizes: {error!r:.300}"
            ) from error
    if not errors.max() <= TOLERANCES[loaded.dtype]:  # so that NaN fails too
        raise ModelError(
            f"{source.name} can't be exported, because the program differs from the stage by {errors.max():.2%} "
            "at sizes that were not traced."
        )
    return program


def _why_not(architecture: Architecture, support: Support) -> str | None:
    if architecture.encoder:
        return "it is an encoder-decoder"
    if architecture.quantization:
        return "its weights are quantized"
    if architecture.prefix_type is not None:
        return "its prompt attends to itself both ways, and a program is causal"
    shape = shape_of(architecture, support.splits, support.paged, {})
    if shape.recurrent or support.general is not Method.CHUNKED:
        return "it keeps recurrent state, or another cache than keys and values"
    if any(shape.rope_lengths):
        return "its rotary frequencies depend on the prompt's length, which a program is not told"
    return None


def _inputs(runner: CacheRunner, batch: int, length: int) -> tuple[Tensor, Tensor | None]:
    generator = torch.Generator().manual_seed(batch)
    vocabulary = runner.model.get_input_embeddings().weight.shape[0]
    input_ids = torch.randint(vocabulary, (batch, length), generator=generator)
    hidden = torch.randn(batch, length, runner.width, generator=generator, dtype=runner.loaded.dtype)
    return input_ids, None if runner.first else hidden


def _trial(runner: CacheRunner, batch: int, cuts: tuple[int, ...]) -> _Trial:
    """The runner takes each sequence alone and whole, so it shares neither batching nor a cache with the program."""
    input_ids, hidden = _inputs(runner, batch, cuts[-1])
    spans = [span_of(key, tokens, 0, len(tokens)) for key, tokens in enumerate(input_ids.tolist())]
    expected = runner.step(spans, None if hidden is None else hidden.flatten(0, 1).clone())
    return _Trial(cuts, input_ids, hidden, expected.unflatten(0, input_ids.shape).float())


def _trace(stage: ExportableStage, input_ids: Tensor, hidden: Tensor | None) -> ExportedProgram:
    cache = stage.zero_cache(len(input_ids), TRACED_PAST)
    batch = Dim("batch")
    length = Dim.DYNAMIC  # not a named size, as a model may bound it by its own length
    past = Dim.DYNAMIC
    rows = {0: batch, 1: length}
    sizes = (rows, None if hidden is None else rows, tuple({0: batch, 2: past} for _ in cache))
    return torch.export.export(stage, (input_ids, hidden, cache), dynamic_shapes=sizes, strict=False)


def _error(module: torch.nn.Module, stage: ExportableStage, trial: _Trial) -> Tensor:
    """The largest relative error of the trial's calls."""
    cache = stage.zero_cache(len(trial.input_ids), 0)
    errors = []
    for start, stop in pairwise(trial.cuts):
        hidden = None if trial.hidden is None else trial.hidden[:, start:stop]
        output, cache = module(trial.input_ids[:, start:stop], hidden, cache)
        expected = trial.expected[:, start:stop]
        errors.append((output.float() - expected).norm() / expected.norm())
    return torch.stack(errors).max()
