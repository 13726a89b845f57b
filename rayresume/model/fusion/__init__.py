"""Puts a model's own code on our kernels."""
