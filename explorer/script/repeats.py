"""In a dry run, skips the calls of a model that only repeat earlier ones, as in an evaluation or an accumulation.

A call is skipped once two before it, in the same step, took the same shapes, gave the same shapes and changed no
Python state. If a window is open they must have run the same ops too, and it hears those ops again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from explorer.capture.call import whole_state
from explorer.capture.dry.run import DryRun
from explorer.capture.recording.allocations import dense_tensors
from explorer.capture.recording.excerpts import Echo, Excerpt
from explorer.capture.recording.listener import CallListener
from explorer.capture.state.snapshot import PythonState
from explorer.script.blanks import Blank, blank_of
from explorer.script.model_call import ModelCall
from explorer.torch_internals.dispatch import next_node_number, nodes_since
from explorer.torch_internals.dynamo import uncompiled
from explorer.torch_internals.storages import accumulated_leaf


@dataclass(eq=False)
class _Heard:
    """One call. `backward` is what ran from the first of its autograd nodes to the end of that pass."""

    outputs: Blank
    forward: Excerpt
    next_node: int
    is_whole: bool  # if it has a backward pass, that has been heard too
    backward: Excerpt | None = None

    @property
    def course(self) -> object:
        return self.outputs, self.forward.course, self.backward and self.backward.course


@dataclass(eq=False)
class _Series:
    """Calls of one model with alike inputs. `state` is the model's before the first of `heard`."""

    inputs: Blank
    state: PythonState | None = None
    heard: list[_Heard] = field(default_factory=list)

    def has_changed(self) -> bool:
        return bool(self.state and any(each.differences(each.before) for each in self.state.writable()))

    @property
    def settled(self) -> _Heard | None:
        if len(self.heard) < 2:
            return None
        earlier, latest = self.heard[-2:]
        return latest if earlier.is_whole and latest.is_whole and earlier.course == latest.course else None


class Repeats:
    """`skipped` counts the calls that were skipped."""

    def __init__(self) -> None:
        self.skipped = 0
        self._series: dict[nn.Module, _Series] = {}
        self._awaited: _Heard | None = None  # its backward pass is still to come
        self._next_node = -1  # as the last backward pass ended

    def forget(self) -> None:
        """Call it when a step ends, and when weights are updated."""
        self._series, self._awaited = {}, None

    def call(self, call: ModelCall, listener: CallListener | None, run: Callable[[], Any]) -> Any:
        """`run()`, or a value like the one that it would give."""
        model = call.model
        if not (DryRun.current and isinstance(model, nn.Module) and (inputs := _inputs_of(call))):
            return run()
        series = self._series.get(model)
        # Gradients must flow through this call alone. With other ranks, the last pass is the one that reduces them.
        is_alone = next_node_number() == self._next_node and not torch.distributed.is_initialized()
        if not series or series.inputs != inputs or (torch.is_grad_enabled() and not is_alone) or series.has_changed():
            self._series[model] = _Series(inputs)
            return run()
        if heard := series.settled:
            self.skipped += 1
            return _stand_in(heard)
        series.state = series.state or whole_state(uncompiled(model), (), {})
        forward = Excerpt(listener)
        output = run()
        outputs, tensors = blank_of(output)
        forward.end(tensors)
        if outputs and all(each.is_floating_point() for each in tensors) and _inputs_of(call) == inputs:
            self._note(series, outputs, forward, [each.grad_fn for each in tensors if each.grad_fn], listener)
        else:
            del self._series[model]
        return output

    def backward(self, run: Callable[[], Any], roots: Any) -> Any:
        """Run a backward pass. It has `roots` if it leaves every weight's gradient in `.grad`."""
        heard, self._awaited = self._awaited, None
        if heard and roots is not None:
            later = nodes_since(heard.next_node, dense_tensors(roots))
            if any(accumulated_leaf(earlier) is not None for node in later for earlier, _ in node.next_functions):
                roots = None
        result = run()
        if heard and heard.backward and roots is not None:
            heard.backward.end()
            heard.is_whole = True
        self._next_node = next_node_number()
        return result

    def _note(
        self, series: _Series, outputs: Blank, forward: Excerpt, nodes: list[Any], listener: CallListener | None
    ) -> None:
        heard = _Heard(outputs, forward, next_node_number(), is_whole=not nodes)
        series.heard.append(heard)

        def on_reaching(_gradients: Any) -> None:
            heard.backward = heard.backward or Excerpt(listener)

        for node in nodes:
            node.register_prehook(on_reaching)
            self._awaited = heard


def _inputs_of(call: ModelCall) -> Blank | None:
    modes = call.autocast, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return blank_of((call.args, call.kwargs, modes))[0]


def _stand_in(heard: _Heard) -> Any:
    echo = Echo(heard.forward, heard.backward)
    made = _Skipped.apply(torch.empty(0, device="cpu", requires_grad=True), heard.outputs, echo)
    return heard.outputs.filled(made)


class _Skipped(torch.autograd.Function):
    """Earlier passes have given the weights their gradients, and in a dry run to add to one changes nothing."""

    @staticmethod
    def forward(ctx: Any, _anchor: torch.Tensor, outputs: Blank, echo: Echo) -> tuple[torch.Tensor, ...]:
        tensors = echo.forward([spec for spec, _ in outputs.specs])
        ctx.echo = echo
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(each for each, (_, needs) in zip(tensors, outputs.specs, strict=True) if not needs)
        )
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[None, None, None]:
        ctx.echo.backward(dense_tensors(gradients))
        return None, None, None
