"""The state of random generators: the global ones, and any that a call is handed."""

import random
from typing import Any

import numpy as np
import torch

from rayresume.resumable.tensors import digest_json, memory

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_HAS_MPS = torch.backends.mps.is_available()


def state_of(generator: Any) -> Any:
    """The modules `random` and `numpy.random` stand for their global generators."""
    if isinstance(generator, torch.Generator):
        state = generator.get_state()
        return bytes(memory(state))
    if isinstance(generator, np.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    return _without_arrays(generator.get_state(legacy=False))


def as_json(state: Any) -> Any:
    """Most states are only compared, so this is left until one is stored."""
    return state.hex() if isinstance(state, bytes) else state


def digest(state: Any) -> str:
    return digest_json(as_json(state))


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(_tensor(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _with_arrays(state)
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    else:
        generator.set_state(_with_arrays(state))


def global_generators() -> dict[str, Any]:
    generators = {"torch": torch.default_generator, "random": random, "numpy": np.random}
    if torch.cuda.is_initialized():
        generators |= {f"cuda:{index}": each for index, each in enumerate(torch.cuda.default_generators)}
    if _HAS_MPS:
        generators["mps"] = torch.mps._get_default_mps_generator()
    return generators


def global_states(known: dict[str, Any]) -> dict[str, Any]:
    """`known` holds those that need not be read."""
    return {name: known.get(name) or state_of(generator) for name, generator in global_generators().items()}


def outside_torch(states: dict[str, Any]) -> dict[str, Any]:
    return {name: states[name] for name in ("random", "numpy")}


def _tensor(state: str) -> torch.Tensor:
    return torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8)


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _without_arrays(value) for name, value in state.items()}
    return (state.dtype.str, state.tobytes().hex()) if isinstance(state, np.ndarray) else state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _with_arrays(value) for name, value in state.items()}
    return np.frombuffer(bytearray.fromhex(state[1]), state[0]) if isinstance(state, list | tuple) else state
