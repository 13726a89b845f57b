"""Linear layers and paged attention: plain torch for any device, Numba for the CPU, Triton for CUDA.

This module imports nothing, so that the driver can read `environment` without loading torch.
"""
