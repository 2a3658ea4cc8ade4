"""Watches each torch call that the user's code makes while it is traced."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import traceback as fx_traceback
from torch.overrides import TorchFunctionMode

from explorer.capture.call import untraceable
from explorer.capture.refusals import NEEDS_DATA, NotOneGraph, Refusal
from explorer.capture.state.module_names import ModuleName
from explorer.capture.state.walk import is_traceable
from explorer.capture.state.watcher import Interrupts, watching_paused
from explorer.capture.tracing.constants import Constants
from explorer.capture.tracing.frames import origin_on_stack
from explorer.capture.tracing.tensor_facts import ASKED, TensorFacts
from explorer.errors import ExplorerError
from explorer.graph.origin import Origin, is_torchs
from explorer.torch_internals import (
    is_inside_traced,
    is_traced,
    pytree,
    without_torch_function,
)

MAX_OPS = 100_000
COUNT_FIRST_ABOVE = 5_000

_READS_VALUES = {"__bool__", "__int__", "__float__", "__complex__", "__index__", "item", "tolist", "is_nonzero"}
_BRANCHES = {"__bool__", "is_nonzero"}
_BRANCHES_ON_DATA = "branches on tensor data"
_READS_MEMORY = {"numpy", "__array__", "data_ptr", "__dlpack__"}
_METADATA = {
    *("shape", "dtype", "device", "ndim", "size", "dim", "is_cuda", "numel", "stride", "is_contiguous"),
    "layout",  # a traced tensor asks the one that it wraps, which must not be taken for a stray
}


class Retrace(BaseException):
    """Tracing must start again with what it has learned. Not an Exception, so that user code cannot catch it."""


class SharedTensors(TorchFunctionMode):
    """Swaps in the stand-ins where backward runs the user's code, as a checkpoint and a hook do."""

    def __init__(self, stand_ins: Mapping[int, Any]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def swapped(self, value: Any) -> Any:
        return self._stand_ins.get(id(value), value) if isinstance(value, torch.Tensor) else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(id(leaf) in self._stand_ins for leaf in pytree.tree_leaves((args, kwargs))):
            args, kwargs = pytree.tree_map(self.swapped, (args, kwargs))
        return func(*args, **(kwargs or {}))


def too_many_ops() -> str:
    return f"The program has more than {MAX_OPS:,} ops, which is the limit. Capture one block or one loop step of it."


class Tracer(TorchFunctionMode):
    """Stamps origins on nodes, swaps real tensors for traced ones, and refuses what a graph cannot hold."""

    def __init__(self, interrupts: Interrupts, *, is_on_card: bool, keeps_masks: bool) -> None:
        super().__init__()
        self.is_on_card, self._keeps_masks = is_on_card, keeps_masks
        self.origins: list[Origin] = []
        self.strays: dict[int, torch.Tensor] = {}  # real tensors that the state walk did not reach
        self.needs_grad = False
        self._size_is_known = False
        self._interrupts = interrupts
        self.made_at: dict[int, Origin] = {}  # by a result's id

    def begin(
        self, stand_ins: Mapping[int, torch.Tensor], facts: TensorFacts, name_of: Callable[[object], ModuleName | None]
    ) -> None:
        self._stand_ins, self._facts, self._name_of = stand_ins, facts, name_of
        self._constants = Constants(self.is_on_card)
        self._calls = 0
        self._shortcuts: dict[Hashable, Any] = {}
        self._found_stray = False

    def end(self) -> None:
        """Lets go of the example inputs."""
        del self._facts, self._name_of

    def finish(self) -> None:
        """Ends a pass. It starts again if the pass only looked for strays or counted ops."""
        counting = self._calls > COUNT_FIRST_ABOVE and not self._size_is_known
        self._size_is_known |= counting
        if counting or self._found_stray:
            raise Retrace

    def traced(self, tensor: torch.Tensor) -> torch.Tensor:
        """The traced tensor for a real one. One that has no stand-in yet is noted as a stray."""
        if is_traced(tensor):
            return tensor
        if id(tensor) in self._stand_ins:
            return self._stand_ins[id(tensor)]
        if not is_traceable(tensor):
            raise Refusal(untraceable(f"A tensor used at {self.origin().quoted()}", tensor))
        self.strays[id(tensor)] = tensor
        self._found_stray = True
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if args and is_inside_traced(args[0]):
            with without_torch_function():
                return func(*args, **kwargs)
        if name in _METADATA and args:
            return func(self._stand_ins.get(id(args[0]), args[0]), *args[1:], **kwargs)
        self._interrupts.check()
        with watching_paused():
            return self._call(func, name, args, kwargs)

    def _call(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        if any(isinstance(leaf, torch.Tensor) and not is_traced(leaf) for leaf in leaves):
            args, kwargs = pytree.tree_map_only(torch.Tensor, self.traced, (args, kwargs))
            leaves = pytree.tree_leaves((args, kwargs))

        if name in _READS_VALUES and (answer := self._constants.ask(args[0], func)) is not None:
            return answer
        self._screen(func, name, args)
        if name in ASKED:
            return self._facts.answer(name, leaves[0], lambda: self._run(func, args, kwargs, leaves), self.origin)
        if func is F.scaled_dot_product_attention and not self._keeps_masks:
            args, kwargs = self._without_needless_mask(*args, **kwargs)
        return self._run(func, args, kwargs, leaves)

    def _run(self, func: Any, args: Any, kwargs: Any, leaves: list[Any]) -> Any:
        if self._calls > COUNT_FIRST_ABOVE and not self._size_is_known:
            result = self._shortcut(func, args, kwargs, leaves)
        else:
            result = self._trace(func, args, kwargs)
            tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
            self._constants.note(func, (args, kwargs), tensors, result)
        if isinstance(result, (torch.Tensor, tuple)):
            self._calls += 1
        if self._calls > MAX_OPS:
            raise Refusal(ExplorerError(too_many_ops()))
        return result

    def _trace(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        origin = self.origin()
        self.origins.append(origin)
        try:
            with fx_traceback.annotate({"origin": len(self.origins) - 1}):
                result = func(*args, **kwargs)
        except tuple(NEEDS_DATA) as error:
            raise self._reads_data(NEEDS_DATA[type(error)]) from None
        self.made_at[id(result)] = origin
        return result

    def _shortcut(self, func: Callable[..., Any], args: Any, kwargs: Any, leaves: list[Any]) -> Any:
        """Gives a repeated call its first result, while ops are only counted. So a huge program is refused fast."""
        key = func, *((leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else repr(leaf) for leaf in leaves)
        if key not in self._shortcuts:
            self._shortcuts[key] = self._trace(func, args, kwargs)
        return self._shortcuts[key]

    def _screen(self, func: Callable[..., Any], name: str, args: Any) -> None:
        """Refuses a call that a graph cannot hold."""
        if name in _READS_VALUES:
            raise self._reads_data(_BRANCHES_ON_DATA if name in _BRANCHES else "reads tensor data into Python")
        if name in _READS_MEMORY:
            raise self._reads_data("hands a tensor's memory to NumPy or other code outside torch")
        if func in (torch.Tensor.backward, torch.autograd.backward):
            raise Refusal(NotOneGraph(self.origin(), "calls backward()", "Return the loss and pass backward=True"))
        if func is torch.autograd.grad and not self.needs_grad:
            self.needs_grad = True
            raise Retrace
        if name == "__set__" and func.__self__.__name__ in ("data", "grad"):  # type: ignore[attr-defined]
            raise Refusal(NotOneGraph(self.origin(), "assigns to .data or .grad", "Use copy_()"))
        # A stand-in has no gradient, and a graph keeps none.
        if name in ("grad", "retain_grad") and func is not torch.autograd.grad:
            raise Refusal(NotOneGraph(self.origin(), "reads .grad" if name == "grad" else "calls retain_grad()"))
        if name == "data":
            self._constants.forget()  # writes through .data leave the version as it is

    def _reads_data(self, cause: str) -> Refusal:
        origin = self.origin()
        other_way = ""
        if is_torchs(origin.file):
            other_way = "That line is torch's: pass the layer an argument that skips it"
        elif cause == _BRANCHES_ON_DATA:
            other_way = "Rewrite it with torch.where"
        return Refusal(NotOneGraph(origin, cause, other_way), reads_data=True)

    def _without_needless_mask(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **rest: Any,
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Attention's arguments, without a mask that hides nothing or is only causal.

        Traced libraries spell out masks that they skip in eager, and any mask rules out flash attention.
        """
        if attn_mask is not None and attn_mask.dtype == torch.bool and torch.compiler.is_compiling():
            lengths = query.shape[-2], key.shape[-2]
            if self._constants.ask(attn_mask, lambda mask: bool(mask.all())):
                attn_mask = None
            elif self._constants.ask(attn_mask, lambda mask: bool((mask == mask.new_ones(lengths).tril()).all())):
                attn_mask, is_causal = None, True
        return (query, key, value, attn_mask, dropout_p, is_causal), rest

    def origin(self) -> Origin:
        """Where the op that is being traced was called."""
        return origin_on_stack(sys._getframe(), self._name_of) or Origin.at("<unknown>", 0)
