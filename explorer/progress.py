"""How long work reports where it is."""

from collections.abc import Callable

Progress = Callable[[int, int, str], None]  # steps done, steps in all, and what is happening now
