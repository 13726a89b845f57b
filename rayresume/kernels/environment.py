"""What a worker's environment must hold before it imports torch or Numba."""

import sys
from pathlib import Path

WORKER_ENV: dict[str, str] = {
    # Torch's idle threads would spin for milliseconds, on cores that our kernels or another stage can use.
    "GOMP_SPINCOUNT": "1000",
    "KMP_BLOCKTIME": "0",
}
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL


def skip_gpu_imports() -> None:
    """On a machine with no GPU, keep torch from loading Triton just because it is installed: that takes 70 MB."""
    if not any(Path(device).exists() for device in _GPU_DRIVERS):
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
