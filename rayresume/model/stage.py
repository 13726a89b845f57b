"""Loads one stage of a model."""

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from rayresume.core.compute import Compute, Placement
from rayresume.errors import UsageError
from rayresume.kernels import threads
from rayresume.model.assembly import assemble
from rayresume.model.executor import device_errors
from rayresume.model.shape import examine
from rayresume.model.source import Source


def warm_up(source: Source) -> None:
    """Do all of `load` that needs neither weights nor a device."""
    anatomy, _ = examine(source)
    get_checkpoint_conversion_mapping(anatomy.model_type)  # its first call compiles every model's patterns
    threads.warm_up()


def load(source: Source, placement: Placement) -> Compute:
    anatomy, support = examine(source, placement.world_size)
    layers, edges = placement.layers, {*(anatomy.cuts if support.splits else [0]), anatomy.size}
    if not layers or not {layers.start, layers.stop} <= edges:
        raise UsageError(f"A stage of {source.name} starts and stops at layers among {sorted(edges)}, not {layers}.")
    with device_errors(placement):
        return assemble(anatomy, source.tensors(), placement, support)
