"""A bar on stderr that follows each pass through the layers."""

from collections.abc import Iterator
from typing import Any

from torch import nn


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules."""
    if isinstance(module, nn.ModuleList | nn.Sequential):
        yield from module.children()
    else:
        for child in module.children():
            yield from layers_of(child)


class LayerProgressBar:
    """Counts a model's layers. A model with no list of modules counts its children, or else itself."""

    def __init__(self, model: nn.Module) -> None:
        from rich import console, progress

        layers = list(layers_of(model)) or list(model.children()) or [model]
        self._layers = set(map(id, layers))
        self._done: set[int] = set()
        self._skipped: set[int] = set()
        self._passes = 0
        self._bar = progress.Progress(
            "{task.description}",
            progress.BarColumn(),
            "{task.completed}/{task.total} layers, {task.fields[skipped]} skipped",
            progress.TimeElapsedColumn(),
            console=console.Console(stderr=True),
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("waiting", total=len(self._layers), skipped=0)

    def __enter__(self) -> "LayerProgressBar":
        self._bar.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._bar.stop()

    def begin_pass(self) -> None:
        self._passes += 1
        self._done = set()
        self._skipped = set()
        self._bar.reset(self._task, description=f"pass {self._passes}", skipped=0)

    def finished(self, module: nn.Module, skipped: bool) -> None:
        """Count a call that has ended. A skipped call stands for all the layers inside it."""
        covered = module.modules() if skipped else [module]
        layers = self._layers.intersection(map(id, covered))
        if not layers:
            return
        self._done |= layers
        if skipped:
            self._skipped |= layers
        self._bar.update(self._task, completed=len(self._done), skipped=len(self._skipped))
