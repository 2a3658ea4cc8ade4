"""Listens at torch's dispatcher and autograd engine, where every op of a real call passes."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

from explorer.torch_internals.dynamo import never_compile
from explorer.torch_internals.fake_cuda import WHOLE_ON_CUDA

unheard = _disable_current_modes
running_node: Any = torch._C._current_autograd_node  # gives None outside a backward pass
backward_pass_number = torch._C._current_graph_task_id  # type: ignore[attr-defined]
next_node_number = torch.autograd._get_sequence_nr  # autograd numbers the nodes that each thread makes

_KEY = torch._C.DispatchKey


class PlainOps(TorchDispatchMode):
    """Hands `run` each op on plain tensors that has a kernel of its own. Dynamo compiles as if it were not there."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)  # a library is working out shapes
        if isinstance(func, torch._ops.OpOverload):
            if any(kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl for kind in types):
                return NotImplemented  # a subclass such as DTensor first turns it into ops on plain tensors
            if _is_made_of_other_ops(func) and not (func in WHOLE_ON_CUDA and args[0].is_cuda):
                with self:
                    return func._op_dk(_KEY.CompositeImplicitAutograd, *args, **kwargs)
        return self.run(func, args, kwargs)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """It is handed no op of this thread's, and every other mode goes on."""
        above = taken_off(self)
        try:
            yield
        finally:
            if above is not None:
                others = [torch._C._pop_torch_dispatch_stack(None) for _ in range(above)]
                for mode in (self, *reversed(others)):
                    torch._C._push_on_torch_dispatch_stack(mode)


never_compile(PlainOps.__torch_dispatch__)


def taken_off(mode: TorchDispatchMode) -> int | None:
    """Take a mode off this thread's stack, wherever it is. Gives how many were above it, or None if it was not on."""
    stack = _get_current_dispatch_mode_stack()
    if mode not in stack:
        return None
    _, *above = reversed([torch._C._pop_torch_dispatch_stack(None) for _ in stack[stack.index(mode) :]])
    for other in above:
        torch._C._push_on_torch_dispatch_stack(other)
    return len(above)


@functools.cache
def _is_made_of_other_ops(op: Any) -> bool:
    """Autograd takes such an op apart before a listener sees it, but inference mode skips autograd."""
    if op.namespace != "aten" or not torch._C._dispatch_has_kernel(op.name()):
        return False
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    own = (_KEY.CPU, _KEY.CUDA, _KEY.CompositeExplicitAutograd, _KEY.CompositeExplicitAutogradNonFunctional)
    return has_kernel(_KEY.CompositeImplicitAutograd) and not any(map(has_kernel, own))


def op_name(op: Any) -> str:
    """`add_`"""
    return op.overloadpacket.__name__  # type: ignore[no-any-return]


def flat_tensors(args: Iterable[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The tensors among an op's arguments. It is several times quicker than pytree."""
    tensors = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], int):
            tensors += flat_tensors(value, {})
    return tensors


def named_arguments(op: Any, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that were given, under the schema's names."""
    return {each.name: value for each, value in zip(op._schema.arguments, args, strict=False)} | dict(kwargs)


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that an op writes to, by name. Each is a tensor or a list of them."""
    if not isinstance(op, torch._ops.OpOverload) or not op._schema.is_mutable:
        return {}
    given = named_arguments(op, args, kwargs)
    names = (each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write)
    return {name: given[name] for name in names if name in given}


def node_number(node: Any) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]


def nodes_since(first: int, tensors: Iterable[torch.Tensor]) -> Iterator[Any]:
    """The autograd nodes behind `tensors` that this thread made from the number `first` on."""
    waiting, found = [tensor.grad_fn for tensor in tensors], set()
    end = next_node_number()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and first <= node_number(node) < end:
            found.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
            yield node


def fake_tensor(mode: FakeTensorMode, meta: torch.Tensor, device: torch.device) -> torch.Tensor:
    return FakeTensor(mode, meta, device)


def foreach_by_default() -> contextlib.AbstractContextManager[Any]:
    """An optimizer on the CPU takes all of its weights in one op, as it does on CUDA."""
    optimizers: Any = sys.modules["torch.optim.optimizer"]
    devices = [*optimizers._get_foreach_kernels_supported_devices(), "cpu"]
    return mock.patch.object(optimizers, "_get_foreach_kernels_supported_devices", lambda: devices)


def unhooked_step(optimizer: torch.optim.Optimizer) -> None:
    """Its class's own `step`, which calls no hook and tells no scheduler."""
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)
