"""Shorter ways through the three dispatch modes of a trace, for plain ops. Any other call takes torch's own way.

A model is the same layer many times, so the fake and proxy modes repeat what torch did for the first such call.
"""

from __future__ import annotations

import contextlib
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import return_and_correct_aliasing

from explorer.torch_internals.fake_results import DEVICE_OF, Call, Results, call_of, device_in_cpp, is_plain_op

_Mode = torch._C._TorchDispatchModeKey
_FUNCTIONALIZE = torch._C.DispatchKey.Functionalize
_ALIASES = (torch.ops.aten.alias.default, torch.ops.aten.detach.default)
_FUNCTIONALIZE_SET = torch._C.DispatchKeySet(_FUNCTIONALIZE)


class Shortcuts(contextlib.ExitStack):
    """Gives modes their shortcuts until it is closed. Their classes, and so other traces, stay as they are."""

    def add_to_active_modes(self) -> None:
        fake, functional, proxy = map(torch._C._get_dispatch_mode, (_Mode.FAKE, _Mode.FUNCTIONAL, _Mode.PROXY))
        if not _can_repeat(fake):
            return
        self.add_to_fake_mode(fake)
        if functional:
            self._add(functional, _Functional(functional))
        if proxy and not proxy.emulate_precision_casts:
            self._add(proxy, _Proxy(proxy, fake))

    def add_to_fake_mode(self, mode: FakeTensorMode) -> None:
        if _can_repeat(mode):
            self._add(mode, _Fake(mode))

    def _add(self, mode: Any, shortcut: _Shortcut) -> None:
        def __torch_dispatch__(_mode: Any, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
            if op is DEVICE_OF and type(args[0]) is FakeTensor:  # C++ asks this several times for each op
                return device_in_cpp(args[0])
            return shortcut.run(op, kinds, args, kwargs or {})

        if "__torch_dispatch__" not in vars(mode):
            mode.__torch_dispatch__ = types.MethodType(__torch_dispatch__, mode)
            self.callback(delattr, mode, "__torch_dispatch__")


def _can_repeat(fake_mode: Any) -> bool:
    """Not in a mode that follows real values, or whose cache the user has turned off."""
    return isinstance(fake_mode, FakeTensorMode) and fake_mode.cache_enabled


class _Shortcut:
    def __init__(self, mode: Any) -> None:
        self._mode = mode
        self._torchs_way = mode.__torch_dispatch__

    def run(self, op: Any, kinds: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _Fake(_Shortcut):
    """Makes a repeated call's results."""

    def __init__(self, mode: FakeTensorMode) -> None:
        super().__init__(mode)
        self._known: dict[Hashable, Results | None] = {}

    def run(self, op: Any, kinds: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call = call_of(self._mode, op, args, kwargs)
        if call and (results := self._known.get(call.key)):
            return results.packed(*results.made(call, copies=1))
        given = self._torchs_way(op, kinds, args, kwargs)
        if call and call.key not in self._known:
            self._known[call.key] = Results.of(self._mode, op, call, given)
        return given


class _Proxy(_Shortcut):
    """Makes a repeated call's results, and adds its nodes to the graph."""

    def __init__(self, mode: Any, fake_mode: FakeTensorMode) -> None:
        super().__init__(mode)
        self._fake_mode, self._tracer = fake_mode, mode.tracer
        self._known: dict[Hashable, tuple[Results, list[fx.Node]] | None] = {}

    def run(self, op: Any, kinds: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call = call_of(self._fake_mode, op, args, kwargs)
        slots = list(map(self._tracer.tensor_tracker.get, call.tensors)) if call else []
        if not call or any(slot is None or slot.constant is not None for slot in slots):
            return self._torchs_way(op, kinds, args, kwargs)
        if known := self._known.get(call.key):
            nodes = {id(tensor): slot.proxy.node for tensor, slot in zip(call.tensors, slots, strict=True)}
            with proxy_tensor.set_original_aten_op(op):
                return self._repeat(call, *known, *_mapped((args, kwargs), FakeTensor, lambda each: nodes[id(each)]))
        last = next(iter(reversed(self._tracer.graph.nodes)), None)
        given = self._torchs_way(op, kinds, args, kwargs)
        if last and call.key not in self._known:
            self._known[call.key] = self._learned(op, call, given, last)
        return given

    def _learned(self, op: Any, call: Call, given: Any, last: fx.Node) -> tuple[Results, list[fx.Node]] | None:
        """None unless the nodes after `last` are the op and, if it has several results, an item for each."""
        results, nodes = Results.of(self._fake_mode, op, call, given), []
        while (last := last.next).op != "root":
            nodes.append(last)
        if results is None:
            return None
        items = [] if isinstance(given, torch.Tensor) else [operator.getitem] * len(given)
        return (results, nodes) if [node.target for node in nodes] == [op, *items] else None

    def _repeat(self, call: Call, results: Results, first: list[fx.Node], args: Any, kwargs: Any) -> Any:
        tracer, op = self._tracer, first[0].target
        name = tracer.graph._target_to_str(op.overloadpacket.__name__)  # type: ignore[union-attr]
        whole = tracer.create_node("call_function", op, args, kwargs, name)
        tensors, values = results.made(call, copies=2)  # a node's value must not follow a later `t_()`
        whole.meta["val"] = results.packed(values)
        items = [tracer.create_node("call_function", operator.getitem, (whole, at), {}) for at in range(len(first) - 1)]
        for node, earlier, tensor, value in zip(items or [whole], first[1:] or first, tensors, values, strict=False):
            node.meta["val"], node.meta["tensor_meta"] = value, earlier.meta["tensor_meta"]
            tracer.tensor_tracker[tensor] = proxy_tensor._ProxyTensor(tracer.proxy(node), None)
        return results.packed(tensors)


class _Functional(_Shortcut):
    """Hands a call straight to C++'s functionalization, where no operand's memory has been written to."""

    def run(self, op: Any, kinds: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        operands: list[torch.Tensor] = []

        def unwrapped(tensor: FunctionalTensor) -> torch.Tensor:
            operands.append(tensor.elem)
            return tensor.elem

        if not is_plain_op(op) or any(kind is not FunctionalTensor for kind in kinds):
            return self._torchs_way(op, kinds, args, kwargs)
        inner_args, inner_kwargs = _mapped((args, kwargs), FunctionalTensor, unwrapped)
        is_stale = any(map(torch._functionalize_has_data_mutation, operands))  # type: ignore[attr-defined]
        if is_stale or (op in _ALIASES and any(map(_has_own_keys, operands))):
            return self._torchs_way(op, kinds, args, kwargs)

        included = torch._C._dispatch_tls_local_include_set() | _FUNCTIONALIZE_SET
        excluded = torch._C._dispatch_tls_local_exclude_set().remove(_FUNCTIONALIZE)
        with torch._C._ForceDispatchKeyGuard(included, excluded - FunctionalTensor._extra_dispatch_keys):
            reapplied_views = torch._functionalize_enable_reapply_views(True)  # type: ignore[attr-defined]
            try:
                inner_results = op._op_dk(_FUNCTIONALIZE, *inner_args, **inner_kwargs)
                results = _mapped(inner_results, torch.Tensor, self._wrapped)
            finally:
                torch._disable_functionalization()
                torch._functionalize_enable_reapply_views(reapplied_views)  # type: ignore[attr-defined]
        return return_and_correct_aliasing(op, args, kwargs, results) if op.is_view and operands else results

    def _wrapped(self, tensor: torch.Tensor) -> torch.Tensor:
        return FunctionalTensor(tensor, self._mode) if torch._is_functional_tensor(tensor) else tensor


def _has_own_keys(functional: torch.Tensor) -> bool:
    """Whether its fake tensor notes the real one's dispatch keys, which torch 2.16 passes on to an alias."""
    return getattr(torch._from_functional_tensor(functional), "dispatch_keys", None) is not None


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Pytree's `tree_map_only` for the few containers that an op's call has."""
    own = type(value)
    if own is tuple or own is list:
        return own([change(each) if type(each) is kind else _mapped(each, kind, change) for each in value])
    if own is dict:
        return {name: _mapped(each, kind, change) for name, each in value.items()}
    return change(value) if own is kind else value
