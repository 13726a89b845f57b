"""Triton kernels for NVIDIA GPUs. No sum's order depends on the batch, so a row has the same bits in any."""
