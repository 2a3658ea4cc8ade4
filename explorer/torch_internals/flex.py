"""Traces flex attention as one op, which says how much of the scores its block mask leaves to compute."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._higher_order_ops.flex_attention import FlexAttentionHOP, flex_attention, flex_attention_backward
from torch.nn.attention import flex_attention as public
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from explorer.torch_internals import has_no_values
from explorer.torch_internals.fake_cuda import in_this_thread

_SHARE = "SHARE_OF_BLOCKS"  # among the kernel's options, which backward is given too
_MAX_SAMPLES = 2**25


def share_of_blocks(args: Sequence[Any]) -> float | None:
    """For the arguments of flex attention or its backward: the share of the scores that it computes, if known."""
    return next((arg.get(_SHARE) for arg in args if isinstance(arg, Mapping)), None)


@contextlib.contextmanager
def flex_attention_traced(real: Mapping[int, Tensor]) -> Iterator[None]:
    """In this thread, does the part of flex attention that is otherwise Dynamo's. `real` is by a traced tensor's id."""
    run = FlexAttentionHOP.__call__

    def call(
        op: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Any,
        mask: Any,
        scale: float,
        options: dict[str, Any],
        score_tensors: Any = (),
        mask_tensors: Any = (),
    ) -> Any:
        if _SHARE not in options:  # torch calls it again at each dispatch key
            mask_mod = mask[-1]
            if not isinstance(score_mod, fx.GraphModule):
                indices = [query.new_zeros((), dtype=torch.int) for _ in range(4)]
                score_mod, score_tensors = _lifted(score_mod, [query.new_zeros(()), *indices])
                mask_mod, mask_tensors = _lifted(mask_mod, indices)
            known = tree_map_only(Tensor, lambda tensor: real.get(id(tensor), tensor), mask)
            lengths = query.shape[-2], key.shape[-2]
            with ThreadPoolExecutor(1) as untraced:  # tracing modes are thread-local
                options = options | {_SHARE: untraced.submit(_share, known, lengths, bool(mask_tensors)).result()}
            mask = (*mask[:-1], mask_mod)
        return run(op, query, key, value, score_mod, mask, scale, options, score_tensors, mask_tensors)

    with (
        in_this_thread(FlexAttentionHOP, "__call__", call),
        in_this_thread(public, "_warn_once", lambda *_, **__: None),  # that it is not compiled
    ):
        yield


class _Closure(TorchFunctionMode):
    """Finds the tensors that a function closes over, and puts `replacements` in their place."""

    def __init__(self, arguments: Sequence[Tensor], replacements: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._own, self._replacements = {id(each): each for each in arguments}, replacements
        self.found: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self._operand, (args, kwargs or {}))
        result = func(*args, **kwargs)
        self._own |= {id(leaf): leaf for leaf in tree_leaves(result) if id(leaf) not in self.found}
        return result

    def _operand(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._own:
            self.found[id(tensor)] = tensor
        return self._replacements.get(id(tensor), tensor)


def _lifted(fn: Callable[..., Tensor], examples: list[Tensor]) -> tuple[Callable[..., Tensor], tuple[Tensor, ...]]:
    """A function that takes the tensors that `fn` closes over as further arguments, and those tensors."""
    with TransformGetItemToIndex(), _Closure(examples, {}) as closure:
        fn(*examples)

    def lifted(*args: Tensor) -> Tensor:
        own, given = args[: len(examples)], args[len(examples) :]
        with _Closure(own, dict(zip(closure.found, given, strict=True))):
            return fn(*own)

    return lifted, tuple(closure.found.values())


def _share(mask: Any, lengths: tuple[int, int], reads_tensors: bool) -> float | None:
    """`mask` is a block mask as a tuple. Where its counts have no values, its function is tried on each block."""
    partial_counts, full_counts, sizes = mask[2], mask[4], mask[-3:-1]
    if all(size >= length for size, length in zip(sizes, lengths, strict=True)):
        return 1.0
    if not has_no_values(partial_counts):
        blocks = sum(int(counts.sum()) for counts in (partial_counts, full_counts) if counts is not None)
        return blocks / (partial_counts.numel() * -(-lengths[1] // sizes[1]))  # type: ignore[no-any-return]
    return None if reads_tensors else _sampled_share(mask[-1], partial_counts.shape[:2], lengths, sizes)


def _sampled_share(mask_mod: Any, batch: Sequence[int], lengths: Sequence[int], sizes: Sequence[int]) -> float | None:
    """The share of the blocks that have a score kept at a corner, the middle of an edge or the centre."""
    rows, columns = (
        (torch.arange(0, length, size)[:, None] + torch.tensor([0, size // 2, size - 1])).clamp(max=length - 1)
        for length, size in zip(lengths, sizes, strict=True)
    )
    shape = (*batch, rows.numel(), columns.numel())
    if torch.Size(shape).numel() > _MAX_SAMPLES:
        return None
    try:
        indices = torch.meshgrid(*map(torch.arange, batch), rows.flatten(), columns.flatten(), indexing="ij")
        kept = mask_mod(*indices).expand(shape).reshape(*batch, *rows.shape, *columns.shape)
        return float(kept.any((3, 5)).float().mean())
    except Exception:  # it is the user's, and was written for single numbers on the card
        return None


@contextlib.contextmanager
def flex_attention_as_one_call() -> Iterator[None]:
    """Inductor schedules it like a library call. Its template would ask the driver, and be built to be timed."""
    from torch._inductor import ir, lowering

    def one_call(op: Any) -> Callable[..., Any]:
        call = lowering.fallback_handler(op, add_to_fallback_set=False)
        return lambda *args: call(*tree_map_only(ir.Subgraph, lambda _: None, args))

    with mock.patch.dict(lowering.lowerings, {op: one_call(op) for op in (flex_attention, flex_attention_backward)}):
        yield
