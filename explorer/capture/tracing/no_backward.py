"""Gives the results of a program that has no backward graph a history, which raises if a gradient reaches it.

Without one they would pass for constants, and whatever they were computed from would silently stop training.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from explorer.capture.call import callable_name
from explorer.capture.tracing.aot import AotTrace, FlatFn
from explorer.errors import ExplorerError
from explorer.torch_internals import FakeTensorMode
from explorer.torch_internals.autograd import fastest_apply, view_again
from explorer.torch_internals.dynamo import never_compile

Tensors = list[torch.Tensor]


class HistoryTrace(AotTrace):
    """Runs the program on fake tensors with gradients on, and makes no graph. Only that shows its own `no_grad`."""

    def __init__(self, *traced: Any) -> None:
        super().__init__(*traced, recompute=False)  # type: ignore[misc]

    def _run_pass(self, flat_fn: FlatFn, *given: torch.Tensor) -> Tensors:
        return flat_fn(*given)

    def _hand_over(self, flat_fn: FlatFn, tensors: Sequence[torch.Tensor]) -> None:
        mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.inputs: Tensors = list(map(mode.from_tensor, tensors))
        before = [fake.grad_fn for fake in self.inputs]
        with mode:
            self.outputs = flat_fn(*self.inputs)
            self.is_rewritten = [fake.grad_fn is not old for fake, old in zip(self.inputs, before, strict=True)]


@dataclass(frozen=True)
class History:
    """Which tensors eager would give a history. Numbers are positions among a call's tensors or outputs."""

    sources: tuple[int, ...]  # the inputs that need a gradient
    written: tuple[int, ...] = ()  # the inputs that are given one by a write
    outputs: frozenset[int] | None = frozenset()  # None for every output that can have one
    views: tuple[tuple[int, int], ...] = ()  # each output that is a view of an input, with that input

    @classmethod
    def of(cls, tensors: Tensors, written: Sequence[int], trace: Callable[[], Any]) -> History:
        """Works it out for a call.

        `written` are the inputs that the graph writes to, and `trace` gives the `HistoryTrace` of this call.
        """
        sources = tuple(at for at, tensor in enumerate(tensors) if tensor.requires_grad)
        if not sources:
            return cls(sources)
        try:
            traced: HistoryTrace = trace()
        except ExplorerError:  # it runs only with gradients off, so nothing can be ruled out
            return cls(sources, tuple(at for at in written if _can_be_given_history(tensors[at])), None)
        positions = {id(tensor): at for at, tensor in enumerate(tensors)}
        rewritten = []
        sharing: dict[torch.UntypedStorage, list[int]] = {}
        for real, fake, is_rewritten in zip(traced.tensors, traced.inputs, traced.is_rewritten, strict=True):
            if id(real) in positions:
                sharing.setdefault(fake.untyped_storage(), []).append(positions[id(real)])
                if is_rewritten:
                    rewritten.append(positions[id(real)])
        outputs, views = set(), []
        for number, output in enumerate(traced.outputs):
            under = sharing.get(output.untyped_storage(), [])
            if output.grad_fn is not None and len(under) == 1 and _is_only_a_view(output, traced.inputs):
                views.append((number, under[0]))
            elif output.grad_fn is not None:
                outputs.add(number)
        return cls(sources, tuple(rewritten), frozenset(outputs), tuple(views))

    def attach(self, fn: Callable[..., Any], tensors: Tensors, results: Sequence[torch.Tensor]) -> Tensors:
        """Gives the results of `fn` on `tensors` their history. A view of an input gets eager's own gradient."""
        if not self.sources:
            return list(results)
        name = callable_name(fn)
        outputs, sources = list(results), [tensors[at] for at in self.sources]
        for at in self.written:
            _mark_written(tensors[at], name, *sources)
        for number, at in self.views:
            if outputs[number] is not tensors[at]:
                outputs[number] = view_again(outputs[number], tensors[at])
        chosen = [output for number, output in enumerate(outputs) if self.outputs is None or number in self.outputs]
        new = {id(output): output for output in chosen if _is_differentiable(output) and output.grad_fn is None}
        for source in sources:
            new.pop(id(source), None)
        if not new:
            return outputs
        marked = dict(zip(new, _mark_outputs(list(new.values()), name, *sources), strict=True))
        return [marked.get(id(output), output) for output in outputs]


def _is_only_a_view(output: torch.Tensor, inputs: Tensors) -> bool:
    """Whether no custom function lies between an output and its input. One may have a gradient of its own."""
    node, known = output.grad_fn, {fake.grad_fn for fake in inputs}
    while node is not None and node not in known:
        if isinstance(node, torch.autograd.function.FunctionCtx):
            return False
        node = node.next_functions[0][0] if node.next_functions else None
    return True


def _is_differentiable(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _can_be_given_history(tensor: torch.Tensor) -> bool:
    return _is_differentiable(tensor) and not tensor.is_leaf


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: Tensors, name: str, *sources: torch.Tensor) -> Any:
        ctx.callable_name = name
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if any(gradient is not None for gradient in gradients):
            raise ExplorerError(
                f"A gradient reached {ctx.callable_name}, which was captured without backward=True. Capture it with "
                "backward=True to train it, or call it under torch.no_grad() to keep it fixed."
            )
        return (None,) * len(ctx.needs_input_grad)


class _NoBackwardOfWrite(_NoBackward):
    @staticmethod
    def forward(ctx: Any, written: torch.Tensor, name: str, *sources: torch.Tensor) -> Any:  # type: ignore[override]
        ctx.callable_name = name
        ctx.mark_dirty(written)
        return written


never_compile(_NoBackward.backward)
_mark_outputs, _mark_written = fastest_apply(_NoBackward), fastest_apply(_NoBackwardOfWrite)
