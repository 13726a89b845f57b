"""What a worker's environment must hold before it imports torch or Numba."""

import os
import sys
from pathlib import Path

WORKER_ENV: dict[str, str] = {
    # Torch's idle threads would spin for milliseconds, on cores that our kernels or another stage can use.
    "GOMP_SPINCOUNT": "1000",
    "KMP_BLOCKTIME": "0",
    # Joining Q, K and V frees parts of the segment that all weights were loaded into. Only this gives them back.
    "PYTORCH_ALLOC_CONF": "expandable_segments:True",
}
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL


def uses_triton(device_type: str) -> bool:
    """Under Triton's interpreter, a CPU takes the GPU's path. That is how it is tested with no card."""
    return device_type == "cuda" or (device_type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1")


def device_index(gpu: str) -> int:
    """CUDA's number for a GPU that Ray names by index or UUID. A spare may have started CUDA before it knew its GPU,
    and after that, changing CUDA_VISIBLE_DEVICES has no effect."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",").index(gpu) if visible else int(gpu)


def skip_gpu_imports() -> None:
    """On a machine with no GPU, keep torch from loading Triton just because it is installed: that takes 70 MB."""
    if not uses_triton("cpu") and not any(Path(device).exists() for device in _GPU_DRIVERS):
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
