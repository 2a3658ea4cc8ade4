"""Traces activation checkpointing as Dynamo does: a checkpoint's function runs once, and its ops are marked."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.wrap import TagActivationCheckpoint
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import checkpoint
from torch.utils._pytree import tree_map_only

from explorer.torch_internals.fake_cuda import in_this_thread

_RECOMPUTED = (checkpoint.CheckpointPolicy.PREFER_RECOMPUTE, checkpoint.CheckpointPolicy.MUST_RECOMPUTE)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """One call of a checkpointed function.

    numbers: those of the autograd nodes that it made.
    stops_early: eager runs it again only as far as the last tensor that backward needs.
    cached: the names of the nodes that a selective checkpoint keeps.
    """

    numbers: range
    stops_early: bool
    cached: frozenset[str]


def checkpoint_of(node: fx.Node) -> Checkpoint | None:
    """The outermost checkpoint around a forward op."""
    return node.meta.get("checkpoint")


@contextlib.contextmanager
def checkpoints_marked() -> Iterator[None]:
    """In this thread, a checkpoint only marks its ops, for the split into forward and backward to compute again."""
    numbers, reentrant_apply = itertools.count(1), checkpoint.CheckpointFunction.apply
    name = "_checkpoint_without_reentrant_generator"
    has_impl = hasattr(checkpoint, f"{name}_impl")  # later versions call that directly, with keywords

    def without_reentry(*args: Any, **settings: Any) -> Iterator[None]:
        context_fn, early_stop = (settings["context_fn"], settings["early_stop"]) if has_impl else (args[2], args[5])
        with _marking(next(numbers), context_fn, early_stop=early_stop):
            yield

    def reentrant(fn: Callable[..., Any], keeps_rng: bool, *args: Any) -> Any:
        if not any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args):
            return reentrant_apply(fn, keeps_rng, *args)  # it will have no backward
        with _marking(next(numbers), is_reentrant=True):
            result = fn(*args)
        return tuple(map(_as_output, result)) if type(result) is tuple else _as_output(result)

    def from_dynamo(_op: Any, module: fx.GraphModule, *args: Any, **settings: Any) -> Any:
        context_fn = module.meta.get("_checkpoint_context_fn", checkpoint.noop_context_fn)
        is_reentrant = settings.get("use_reentrant") is not False
        with _marking(
            next(numbers), context_fn, is_reentrant=is_reentrant, early_stop=settings.get("early_stop", True)
        ):
            return fx.Interpreter(module).run(*args)

    with (
        in_this_thread(checkpoint, f"{name}_impl" if has_impl else name, without_reentry),
        in_this_thread(checkpoint.CheckpointFunction, "apply", reentrant),
        in_this_thread(TagActivationCheckpoint, "__call__", from_dynamo),
    ):
        yield


def _as_output(value: Any) -> Any:
    """An autograd function's output has a gradient only if it is a tensor, and not if it holds one."""
    return value if isinstance(value, torch.Tensor) else tree_map_only(torch.Tensor, torch.Tensor.detach, value)


@contextlib.contextmanager
def _marking(
    number: int, context_fn: Any = checkpoint.noop_context_fn, *, is_reentrant: bool = False, early_stop: bool = True
) -> Iterator[None]:
    if not torch.is_grad_enabled():
        yield
        return
    if checkpoint._enable_checkpoint_early_stop is not None:
        early_stop = checkpoint._enable_checkpoint_early_stop
    mode, first = get_proxy_mode(), torch.autograd._get_sequence_nr()
    nodes = mode.tracer.graph.nodes if mode else ()  # AOT Autograd's first pass makes no graph
    earlier = len(nodes)
    try:
        with context_fn()[0]:  # a selective one marks each op with its policy
            yield
    finally:
        for key in ("recompute", "ac_graph_id"):
            fx_traceback.get_current_meta().pop(key, None)
    own: list[fx.Node] = list(itertools.islice(reversed(nodes), len(nodes) - earlier))
    own = [node for node in own if node.op == "call_function"]
    for node in own:
        node.meta.setdefault("recompute", checkpoint.CheckpointPolicy.PREFER_RECOMPUTE)
    cached = frozenset(node.name for node in own if node.meta["recompute"] not in _RECOMPUTED)
    marked = Checkpoint(range(first, torch.autograd._get_sequence_nr()), early_stop and not is_reentrant, cached)
    for node in own:
        node.meta.update(checkpoint=marked, ac_graph_id=number)
