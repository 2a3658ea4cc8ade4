import random

import numpy
import pytest
import torch

from explorer.capture.state.random_state import has_random_state, random_state_of, set_random_state

DRAWS = {
    "python": (random.Random(1), lambda generator: generator.gauss()),
    "legacy numpy": (numpy.random.RandomState(1), lambda generator: generator.normal()),
    "numpy": (numpy.random.default_rng(1), lambda generator: generator.normal()),
    "bits": (numpy.random.Philox(1), lambda generator: generator.random_raw()),
    "torch": (torch.Generator().manual_seed(1), lambda generator: torch.randn(1, generator=generator).item()),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_generator_that_is_set_back_repeats_its_draws(name):
    generator, draw = DRAWS[name]
    draw(generator)  # some now hold a spare normal number
    state = random_state_of(generator)
    assert has_random_state(generator) and random_state_of(generator) == state
    first = draw(generator)
    assert random_state_of(generator) != state
    set_random_state(generator, state)
    assert random_state_of(generator) == state and draw(generator) == first


def test_the_systems_generator_has_no_state():
    assert not has_random_state(random.SystemRandom())
