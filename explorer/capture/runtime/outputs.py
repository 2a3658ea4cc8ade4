"""From a graph's flat outputs to what the user's function returns and assigns."""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from explorer.capture.state.changes import Place
from explorer.capture.state.snapshot import PythonState
from explorer.capture.state.walk import is_plain_value
from explorer.torch_internals import pytree

_TENSOR, _OBJECT = object(), object()
_SHARED = (type, types.FunctionType, types.ModuleType)


class Result:
    """A result taken apart. Objects such as a cache or a dataclass are pickled around their tensors."""

    ERRORS = (TypeError, AttributeError, pickle.PicklingError)  # of `pickled`

    def __init__(self, result: Any, is_known: Callable[[object], bool] = lambda _: False) -> None:
        leaves, self.structure = pytree.tree_flatten(result, is_leaf=lambda value: isinstance(value, torch.Size))
        self.tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self.blanks = [_blank(leaf) for leaf in leaves]
        self.objects = [leaf for leaf, blank in zip(leaves, self.blanks, strict=True) if blank is _OBJECT]
        self.shared: list[Any] = []  # what the objects refer to, and a new result would too
        self._is_known = is_known

    def pickled(self) -> bytes:
        """Pickles the objects without their tensors, which it adds to `tensors`."""
        if not self.objects:
            return b""
        positions = {id(tensor): at for at, tensor in enumerate(self.tensors)}

        def persistent_id(value: Any) -> tuple[bool, int] | None:
            if isinstance(value, torch.Tensor):
                if positions.setdefault(id(value), len(self.tensors)) == len(self.tensors):
                    self.tensors.append(value)
                return True, positions[id(value)]
            is_closure = isinstance(value, types.FunctionType) and value.__closure__  # it may hold traced tensors
            if self._is_known(value) or (isinstance(value, _SHARED) and not is_closure):
                self.shared.append(value)
                return False, len(self.shared) - 1
            return None

        file = io.BytesIO()
        _Pickler(file, persistent_id).dump(self.objects)
        return file.getvalue()


@dataclass(frozen=True)
class Outputs:
    """Builds a call's result from a graph's outputs, and assigns those that go into the state.

    Numbers stand for a state's objects and holders, so they serve any call that fits the capture.
    """

    blanks: list[Any]
    structure: Any
    pickled: bytes
    shared: Sequence[tuple[int | None, Any]]
    assigned: list[tuple[int, Any]]
    is_one_tensor: bool

    @classmethod
    def of(cls, result: Result, pickled: bytes, assigned: Sequence[Place], state: PythonState) -> Outputs:
        shared = [(state.numbers[id(v)], None) if id(v) in state.numbers else (None, v) for v in result.shared]
        numbers = state.holder_numbers(holder for holder, _ in assigned)
        places = [(number, key) for number, (_, key) in zip(numbers, assigned, strict=True)]
        is_one_tensor = result.structure.is_leaf() and result.blanks[0] is _TENSOR
        return cls(result.blanks, result.structure, pickled, shared, places, is_one_tensor)

    def is_within(self, state: PythonState) -> bool:
        """Whether `state` has every object and holder that these refer to."""
        has_objects = all(number is None or number < len(state.objects) for number, _ in self.shared)
        return has_objects and all(at < len(state.holders) for at, _ in self.assigned)

    def deliver(self, state: PythonState, tensors: Sequence[torch.Tensor]) -> Any:
        if self.assigned:
            for (at, key), tensor in zip(self.assigned, tensors[-len(self.assigned) :], strict=True):
                state.holders[at].write(key, tensor)
        if self.is_one_tensor:
            return tensors[0]
        remaining, objects = iter(tensors), iter(self._objects(state, tensors))
        return self.structure.unflatten(
            [next(remaining) if b is _TENSOR else next(objects) if b is _OBJECT else b for b in self.blanks]
        )

    def _objects(self, state: PythonState, tensors: Sequence[torch.Tensor]) -> list[Any]:
        if not self.pickled:
            return []
        shared = [value if number is None else state.objects[number] for number, value in self.shared]
        return _Unpickler(self.pickled, lambda key: (tensors if key[0] else shared)[key[1]]).load()  # type: ignore[no-any-return]


def _blank(leaf: object) -> object:
    if isinstance(leaf, torch.Tensor):
        return _TENSOR
    return leaf if is_plain_value(leaf) or isinstance(leaf, torch.Size) else _OBJECT


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, refer: Callable[[Any], Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._refer = refer

    def persistent_id(self, value: Any) -> Any:
        return self._refer(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, find: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._find = find

    def persistent_load(self, key: Any) -> Any:
        return self._find(key)
