"""Tensors that depend on no input, such as positions and causal masks, and so have a value while tracing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from explorer.capture.tracing.on_card import OnCard
from explorer.torch_internals import TorchDispatchMode, pytree, version_of

_MAX_DEPTH = 100


@dataclass(frozen=True, eq=False)
class _Formula:
    """How to compute a constant: one result of a call on other constants."""

    func: Callable[..., Any]
    arguments: Any  # (args, kwargs), with formulas in place of tensors
    position: int
    depth: int

    def evaluate(self, done: dict[_Formula, torch.Tensor]) -> torch.Tensor:
        if self not in done:
            args, kwargs = pytree.tree_map_only(_Formula, lambda inner: inner.evaluate(done), self.arguments)
            done[self] = pytree.tree_leaves(self.func(*args, **kwargs))[self.position]
        return done[self]


class _NotConstantError(Exception):
    pass


class _DeterministicOnly(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise _NotConstantError
        return func(*args, **(kwargs or {}))


class Constants:
    """Remembers how each constant was made, and computes it only when asked."""

    def __init__(self, is_on_card: bool = False) -> None:
        self._is_on_card = is_on_card
        self._known: dict[int, tuple[torch.Tensor, int, _Formula]] = {}

    def note(self, func: Callable[..., Any], arguments: Any, tensors: list[torch.Tensor], result: Any) -> None:
        """Notes a call whose operands are all constants. A write changes a tensor's version, and so forgets it."""
        formulas = [formula for tensor in tensors if (formula := self._formula(tensor))]
        depth = 1 + max((formula.depth for formula in formulas), default=0)
        if len(formulas) < len(tensors) or depth > _MAX_DEPTH or "empty" in getattr(func, "__name__", ""):
            return
        arguments = pytree.tree_map_only(torch.Tensor, self._formula, arguments)
        for position, leaf in enumerate(pytree.tree_leaves(result)):
            if isinstance(leaf, torch.Tensor):
                self._known[id(leaf)] = leaf, version_of(leaf), _Formula(func, arguments, position, depth)

    def forget(self) -> None:
        self._known.clear()

    def ask(self, tensor: torch.Tensor, question: Callable[[torch.Tensor], Any]) -> Any:
        """`question(value)` if `tensor` is a constant, else None."""
        formula = self._formula(tensor)
        if formula is None or (tensor.is_meta and not self._is_on_card):
            return None
        expected = tensor.dtype, tensor.shape

        def answer() -> Any:
            try:
                with _DeterministicOnly(), OnCard("cpu") if self._is_on_card else contextlib.nullcontext():
                    value = formula.evaluate({})
            except _NotConstantError:
                return None
            return question(value) if (value.dtype, value.shape) == expected else None

        # Tracing modes are thread-local, so another thread computes with real tensors.
        with ThreadPoolExecutor(1) as untraced:
            return untraced.submit(answer).result()

    def _formula(self, tensor: torch.Tensor) -> _Formula | None:
        known = self._known.get(id(tensor))
        return known[2] if known and known[1] == version_of(tensor) else None
