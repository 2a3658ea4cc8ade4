"""Records one of a script's steps where it runs, from one moment to another, whoever's loop it is in."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

from torch import nn

from explorer.capture.call import callable_name, whole_state
from explorer.errors import ExplorerError
from explorer.graph.cards import Card
from explorer.primitives.lowered import Subject
from explorer.script.own_dynamo import distributions_unchecked
from explorer.step.recording import RecordedCall, Recording
from explorer.step.step import Step
from explorer.torch_internals.storages import stored_parts
from explorer.torch_internals.threads import compiled_functions_eager

# What goes through Dynamo in a window.
NOTHING, AS_WRITTEN, MODELS = "nothing", "what the script compiles", "each model that the script calls"


class _Caller:
    """Calls `fn`. Dynamo's path to a module starts there, where that of an argument would start with `args.0`."""

    def __init__(self, name: str) -> None:
        self.__name__ = name
        self.fn: Any = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)


class Window:
    """It is open from when it is made. `model` gives the step its name, and its modules theirs."""

    def __init__(self, model: Callable[..., Any], card: Card | None, compiles: str) -> None:
        self._caller, self.compiles = _Caller(callable_name(model)), compiles
        self._changes = contextlib.ExitStack()
        if compiles == MODELS:
            self._changes.enter_context(distributions_unchecked())
        self._recording = Recording(Subject(self._caller, (), {}, card=card))
        self._call = RecordedCall(self._recording, whole_state(model, (), {}), hears_reads=True)
        self.listener = self._call.listener
        for weight in model.parameters() if isinstance(model, nn.Module) else ():
            for part in stored_parts(weight):
                self.listener.allocations.shared(part)  # the step's own, even if it reads only autocast's copy
        if compiles == NOTHING:
            self._changes.enter_context(compiled_functions_eager())
        self._changes.enter_context(self._call)

    def call(self, model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Make the script's call of a model as torch.compile would."""
        with mock.patch.object(self._caller, "fn", model):
            return self._call.under_dynamo(args, kwargs)

    def close(self) -> None:
        self._changes.close()

    def step(self) -> Step | ExplorerError:
        """What ran while it was open."""
        try:
            return Step.heard_by(self._recording, self._call.heard(assumes_backward=False))
        except ExplorerError as error:
            return error
