"""The state of random generators: the global ones, and any that a call is handed."""

import random
from typing import Any

import numpy as np
import torch

from rayresume.resumable.tensors import digest_json, memory

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_HAS_MPS = torch.backends.mps.is_available()


def state_of(generator: Any) -> Any:
    """A generator's state. The modules `random` and `numpy.random` stand for their global generators."""
    if isinstance(generator, torch.Generator):
        state = generator.get_state()
        return bytes(memory(state))
    if isinstance(generator, np.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    return _without_arrays(generator.get_state(legacy=False))


def as_json(state: Any) -> Any:
    """A state as JSON data. Most states are only compared, so they are not converted until they are stored."""
    return state.hex() if isinstance(state, bytes) else state


def digest(state: Any) -> str:
    return digest_json(as_json(state))


def set_state(generator: Any, state: Any) -> None:
    """Give a generator a state that `as_json` made."""
    if isinstance(generator, torch.Generator):
        generator.set_state(_tensor(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _with_arrays(state)
    elif generator is random or isinstance(generator, random.Random):
        version, words, next_gaussian = state
        generator.setstate((version, tuple(words), next_gaussian))
    else:
        generator.set_state(_with_arrays(state))


def global_generators() -> dict[str, Any]:
    generators = {"torch": torch.default_generator, "random": random, "numpy": np.random}
    if torch.cuda.is_initialized():
        for index, generator in enumerate(torch.cuda.default_generators):
            generators[f"cuda:{index}"] = generator
    if _HAS_MPS:
        generators["mps"] = torch.mps._get_default_mps_generator()
    return generators


def global_states(known: dict[str, Any]) -> dict[str, Any]:
    """The state of each global generator, by name. The states in `known` are taken from there, and not read."""
    return {name: known.get(name) or state_of(generator) for name, generator in global_generators().items()}


def outside_torch(states: dict[str, Any]) -> dict[str, Any]:
    """Only the states of Python's and NumPy's generators."""
    return {name: states[name] for name in ("random", "numpy")}


def _tensor(state: str) -> torch.Tensor:
    return torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8)


def _without_arrays(state: Any) -> Any:
    """A NumPy generator's state, with each array replaced by its dtype and its bytes in hex."""
    if isinstance(state, dict):
        return {name: _without_arrays(value) for name, value in state.items()}
    if isinstance(state, np.ndarray):
        return state.dtype.str, state.tobytes().hex()
    return state


def _with_arrays(state: Any) -> Any:
    """The reverse of `_without_arrays`."""
    if isinstance(state, dict):
        return {name: _with_arrays(value) for name, value in state.items()}
    if isinstance(state, list | tuple):
        dtype, text = state
        return np.frombuffer(bytearray.fromhex(text), dtype)
    return state
