"""Listens at torch's dispatcher and autograd engine, where every op of a real call passes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from explorer.torch_internals.dynamo import never_compile

unheard = _disable_current_modes
running_node: Any = torch._C._current_autograd_node  # gives None outside a backward pass
backward_pass_number = torch._C._current_graph_task_id  # type: ignore[attr-defined]
next_node_number = torch.autograd._get_sequence_nr  # autograd numbers the nodes that each thread makes

_KEY = torch._C.DispatchKey


class OpListener(TorchDispatchMode):
    """Runs each op as eager would, and then tells `heard`. Dynamo compiles as if it were not there."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def heard(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)  # a library is working out shapes
        if isinstance(func, torch._ops.OpOverload):
            if any(kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl for kind in types):
                return NotImplemented  # a subclass such as DTensor first turns it into ops on plain tensors
            if _is_made_of_other_ops(func):
                with self:
                    return func._op_dk(_KEY.CompositeImplicitAutograd, *args, **kwargs)
        result = func(*args, **kwargs)
        self.heard(func, args, kwargs, result)
        return result


never_compile(OpListener.__torch_dispatch__)


@functools.cache
def _is_made_of_other_ops(op: Any) -> bool:
    """Autograd takes such an op apart before a listener sees it, but inference mode skips autograd."""
    if op.namespace != "aten" or not torch._C._dispatch_has_kernel(op.name()):
        return False
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    own = (_KEY.CPU, _KEY.CUDA, _KEY.CompositeExplicitAutograd, _KEY.CompositeExplicitAutogradNonFunctional)
    return has_kernel(_KEY.CompositeImplicitAutograd) and not any(map(has_kernel, own))


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that an op writes to, by name. Each is a tensor or a list of them."""
    if not isinstance(op, torch._ops.OpOverload) or not op._schema.is_mutable:
        return {}
    given = {each.name: value for each, value in zip(op._schema.arguments, args, strict=False)} | kwargs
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
