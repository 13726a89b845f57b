"""What a worker's environment must hold before it imports torch or Numba."""

WORKER_ENV: dict[str, str] = {
    # Idle threads spin through the gap between two kernels, and sleep through the gap between two steps.
    "GOMP_SPINCOUNT": "10000",
}
