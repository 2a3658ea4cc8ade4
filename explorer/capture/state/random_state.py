"""Reads and sets the state of a random generator: Python's, NumPy's or torch's."""

from __future__ import annotations

import pickle
import random
from collections.abc import Hashable
from typing import Any

import numpy
import torch

from explorer.torch_internals import without_torch_function
from explorer.torch_internals.modes import no_modes

GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator, numpy.random.BitGenerator)
NUMPYS_GLOBAL = numpy.random.get_state.__self__  # type: ignore[attr-defined]


def has_random_state(value: object) -> bool:
    """Whether it is a generator that can be set back. One that draws from the system cannot."""
    kind = type(value)
    return issubclass(kind, (*GENERATORS, torch.Generator)) and not issubclass(kind, random.SystemRandom)


def random_state_of(generator: Any) -> Hashable:
    """A generator's state, as a value that `==` compares. Arrays and tensors are not such values."""
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    if isinstance(generator, torch.Generator):
        with no_modes(), without_torch_function():
            return generator.get_state().numpy().tobytes()
    if isinstance(generator, numpy.random.RandomState):  # it keeps a spare normal number beside its bits
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(_bits_of(generator).state)


def set_random_state(generator: Any, state: Any) -> None:
    """Sets a generator back to what `random_state_of` gave."""
    if isinstance(generator, random.Random):
        random.Random.setstate(generator, state)
    elif isinstance(generator, torch.Generator):
        with no_modes(), without_torch_function():
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, numpy.random.RandomState):
        generator.set_state(pickle.loads(state))
    else:
        _bits_of(generator).state = pickle.loads(state)


def _bits_of(generator: Any) -> Any:
    return generator.bit_generator if isinstance(generator, numpy.random.Generator) else generator
