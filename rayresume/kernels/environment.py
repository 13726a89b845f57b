"""What a worker's environment must hold before it imports torch or Numba."""

WORKER_ENV: dict[str, str] = {
    # Torch's idle threads would spin for milliseconds, on cores that our kernels or another stage can use.
    "GOMP_SPINCOUNT": "1000",
    "KMP_BLOCKTIME": "0",
}
