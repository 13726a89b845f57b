"""Tensor parallelism inside a stage."""

from rayresume.core.compute import Placement


def least(value: int, placement: Placement) -> int:
    return value
