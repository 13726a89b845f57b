"""Starting the kernels, and sharing the cores."""

import torch

from rayresume.kernels.selection import backend_for


def set_threads(count: int) -> None:
    """Use this many cores from now on. It is cheap enough to call at each step."""
    if count != torch.get_num_threads():
        torch.set_num_threads(count)


def warm_up() -> None:
    """Load the CPU kernels, or compile them if this machine never has. A machine with a GPU has no use for them."""
    if not torch.cuda.is_available():
        backend_for(torch.device("cpu")).warm_up()
