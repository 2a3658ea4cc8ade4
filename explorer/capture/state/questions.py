"""What a trace learned from outside the Python state, such as an environment variable. Each call asks again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from explorer.capture.state.walk import is_plain_value

Tensors = Sequence[torch.Tensor]


class Questions:
    """Functions that each call runs again, with the answers that they gave the trace."""

    def __init__(self) -> None:
        self._asked: dict[Hashable, tuple[Callable[[Tensors], Any], Any]] = {}
        self._settings: dict[Hashable, list[Callable[[], Any]]] = {}

    def add(self, topic: Hashable, ask: Callable[[], Any]) -> None:
        self.add_about_tensors(topic, lambda _: ask(), ())

    def add_about_tensors(self, topic: Hashable, ask: Callable[[Tensors], Any], tensors: Tensors) -> Any:
        """Adds a question that is given a call's tensors, and returns its answer for these."""
        if topic not in self._asked:
            self._asked[topic] = ask, ask(tensors)
        return self._asked[topic][1]

    def add_attribute(self, owner: object, name: str) -> None:
        """Adds a question about an attribute, if its value is plain. Any other may be a new object each time."""
        read = functools.partial(getattr, owner, name, None)
        if _is_plain(_answer_of(read)):
            self.add((id(owner), name), lambda: repr(_answer_of(read)))

    def add_setting(self, topic: Hashable, ways_to_read: list[Callable[[], Any]]) -> None:
        """Adds a setting, which is first read in `read_settings`, since tracing changes some."""
        self._settings[topic] = ways_to_read

    def read_settings(self) -> None:
        for ways in self._settings.values():
            for read in ways:
                if (answer := _answer_of(read)) is not TypeError and (answer is RuntimeError or _is_plain(answer)):
                    self._asked[read] = (lambda _, read=read: _answer_of(read)), answer  # type: ignore[misc]

    def have_same_answers(self, tensors: Tensors) -> bool:
        return all(ask(tensors) == answer for ask, answer in self._asked.values())


def _answer_of(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except TypeError:  # it takes an argument, so it is no setting
        return TypeError
    except (RuntimeError, ValueError):  # as when TF32 was set in both of torch's ways
        return RuntimeError


def _is_plain(answer: Any) -> bool:
    is_enum = hasattr(type(answer), "__members__")
    return is_enum or is_plain_value(answer) or (type(answer) in (list, tuple) and all(map(is_plain_value, answer)))
