"""Loads one stage of a model."""

from dataclasses import replace
from functools import cache

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from rayresume.core.runner import ModelRunner, WorkerConfig
from rayresume.core.weights import merged
from rayresume.errors import UsageError
from rayresume.inputs.tokenizer import Tokenizer, load_tokenizer
from rayresume.kernels import threads
from rayresume.model.loader.source import ModelSource
from rayresume.sample.grammars import Grammars
from rayresume.worker.assembly import assemble
from rayresume.worker.inspection import inspect_model
from rayresume.worker.runner.base import device_errors


def warm_up(source: ModelSource) -> None:
    """Do all of `load` that needs neither weights nor a device."""
    architecture, _ = inspect_model(source)
    get_checkpoint_conversion_mapping(architecture.model_type)  # its first call compiles every model's patterns
    threads.warm_up()


def load(source: ModelSource, worker_config: WorkerConfig) -> ModelRunner:
    architecture, support = inspect_model(source, worker_config.world_size)
    layers = worker_config.layers
    cuts = architecture.cuts if support.splits else [0]
    edges = {*cuts, architecture.size}
    if not layers or not {layers.start, layers.stop} <= edges:
        raise UsageError(f"A stage of {source.name} starts and stops at layers among {sorted(edges)}, not {layers}.")
    with device_errors(worker_config):
        runner = assemble(architecture, source.tensors(), worker_config, support)
    sources = [source, *(adapter.source for adapter in worker_config.adapters.values())]
    runner.info = replace(runner.info, checksums=merged(each.checksums for each in sources))
    runner.grammars = _grammars(source)
    return runner


def _grammars(source: ModelSource) -> Grammars:
    """The tokenizer is loaded with the first grammar. A model that has none is never sent one."""

    @cache
    def tokenizer() -> Tokenizer:
        loaded = load_tokenizer(source)
        assert loaded is not None
        return loaded

    return Grammars(lambda: tokenizer().vocabulary(), lambda text: tokenizer().spell(text))
