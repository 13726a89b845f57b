"""Starting the kernels, and sharing the cores."""

import torch

from rayresume.kernels.checks import cpu_obstacle
from rayresume.kernels.environment import uses_triton


def set_threads(count: int) -> None:
    """Use this many cores from now on. Cheap enough to call each step."""
    if count != torch.get_num_threads():
        torch.set_num_threads(count)


def warm_up() -> None:
    """Load the kernels, or compile them if this machine never has."""
    if not torch.cuda.is_available() and not uses_triton("cpu") and not cpu_obstacle():
        from rayresume.kernels.cpu import layer

        layer.warm_up()
