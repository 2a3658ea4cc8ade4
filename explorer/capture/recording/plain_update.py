"""The ops that an optimizer runs in eager. Dynamo traces another form of it, with more and slower kernels."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from explorer.capture.recording.allocations import Allocations
from explorer.capture.recording.tape import Tape
from explorer.capture.state.kept import kept_by
from explorer.graph.ops import Graph
from explorer.graph.origin import Origin, is_torchs
from explorer.torch_internals.dispatch import PlainOps, flat_tensors, op_name, unhooked_step


def plain_update(graph: Graph, inputs: Sequence[Any], optimizers: Iterable[Optimizer]) -> Graph | None:
    """What eager runs in place of `graph`, if that is the whole step of one of `optimizers`. Nothing real is run."""
    given, origins = set(map(id, inputs)), list(graph.origins.values())
    if not origins or not all(is_torchs(origin.file) for origin in origins):
        return None
    for optimizer in optimizers:
        trained = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        if trained and all(id(weight) in given and not weight.grad.is_sparse for weight in trained):
            twin = _without_values(optimizer, is_on_gpu=graph.device.type == "cuda")
            names = {id(kept.tensor): kept.name for kept in kept_by([twin])}
            with _Taping(origins[-1], names) as taping, torch.no_grad():
                unhooked_step(twin)
            return replace(taping.tape.graph(graph.name, graph.device)[0], is_compiled=True)
    return None


def _without_values(optimizer: Optimizer, *, is_on_gpu: bool) -> Optimizer:
    """A copy on meta tensors, as it was before Dynamo made it capturable."""
    twin = copy.copy(optimizer)
    vars(twin).update(vars(optimizer), param_groups=[], state=defaultdict(dict))
    for group in optimizer.param_groups:
        weights = []
        for weight in group["params"]:
            weights.append(own := _like(weight))
            own.grad = _like(weight.grad)
            for name, value in optimizer.state.get(weight, {}).items():
                twin.state[own][name] = torch.ones((), device="cpu") if name == "step" else _like(value)
        foreach = is_on_gpu if group.get("foreach") is None else group["foreach"]
        twin.param_groups.append(group | {"params": weights, "capturable": False, "foreach": foreach})
    return twin


def _like(value: Any) -> Any:
    return torch.empty_like(value, device="meta") if isinstance(value, torch.Tensor) else value


class _Taping(PlainOps):
    """Writes down the ops on meta tensors. The others count steps on the host."""

    def __init__(self, origin: Origin, names: Mapping[int, str]) -> None:
        super().__init__()
        self.tape, self._origin = Tape(Allocations(), names), origin

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not any(tensor.is_meta for tensor in flat_tensors(args, kwargs)):
            return op(*args, **kwargs)
        is_in_place = op_name(op).startswith("_foreach") and op_name(op).endswith("_")
        result = None if is_in_place else op(*args, **kwargs)  # which would only take time
        self.tape.add(op, args, kwargs, result, self._origin, "")
        return result
