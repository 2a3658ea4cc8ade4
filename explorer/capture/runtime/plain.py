"""A light autograd function for the common graph, which returns only new tensors and writes at most to buffers.

AOT Autograd's own runtime handles every case, and costs more than a small step's kernels.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from explorer.errors import ExplorerError
from explorer.graph.ops import Graph, producer, specs_of
from explorer.graph.spec import TensorSpec
from explorer.torch_internals import Boxed, is_tensor_view
from explorer.torch_internals.autograd import fastest_apply, output_position


@dataclass(frozen=True)
class PlainOutputs:
    """What `PlainFunction` needs to know of a graph's outputs."""

    returned: int
    tangents: tuple[tuple[int, TensorSpec], ...]  # the outputs that backward takes a gradient for, and its layout
    constant: tuple[int, ...]  # the other outputs

    @classmethod
    def of(cls, graphs: Mapping[str, Graph], written: int, returned: int) -> PlainOutputs | None:
        """Describes the graphs, or gives None if they need AOT Autograd's runtime.

        Forward returns the `written` inputs' new values first, and the user's outputs up to `returned`.
        """
        if "backward" not in graphs:
            return None
        forward, backward = graphs["forward"], graphs["backward"]
        results, returned = forward.outputs[written:returned], returned - written
        if len(set(results)) < returned or not all(map(_is_new_tensor, results)):
            return None
        tangents = backward.inputs[len(forward.saved) :]
        positions = [position for node in tangents if (position := output_position(node)) is not None]
        if len(positions) < len(tangents) or not all(map(specs_of, (*tangents, *forward.saved))):
            return None
        layouts = tuple(zip(positions, (specs_of(node)[0] for node in tangents), strict=True))
        return cls(returned, layouts, tuple(sorted(set(range(returned)) - set(positions))))


def _is_new_tensor(node: object) -> bool:
    if not isinstance(node, fx.Node):
        return False
    op = producer(node)
    return op.op == "call_function" and not getattr(op.target, "is_view", False)


class PlainFunction(torch.autograd.Function):
    """Runs a forward and a backward graph as one node of autograd's."""

    @staticmethod
    def forward(ctx: Any, setting: tuple[PlainOutputs, Mapping[str, Boxed]], *inputs: torch.Tensor) -> Any:
        plain, runners = ctx.setting = setting
        ctx.set_materialize_grads(False)
        outputs = runners["forward"](list(inputs))
        # A saved view would hold on to its base's history, and so to this node.
        saved = outputs[plain.returned :]  # an LSTM's workspace may be None
        ctx.save_for_backward(*[t.detach() if t is not None and is_tensor_view(t) else t for t in saved])
        if plain.constant:
            ctx.mark_non_differentiable(*[outputs[at] for at in plain.constant])
        return tuple(outputs[: plain.returned])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise ExplorerError(
                "A compiled backward graph cannot be differentiated again (create_graph=True). "
                "Call torch.autograd.grad inside the function that is captured."
            )
        plain, runners = ctx.setting
        inputs = list(ctx.saved_tensors)
        ctx.maybe_clear_saved_tensors()  # so that each is freed after its last use
        for at, spec in plain.tangents:
            gradient = gradients[at]
            if gradient is not None and (gradient.stride() != spec.stride or gradient.is_conj() or gradient.is_neg()):
                gradient = spec.empty().copy_(gradient)
            inputs.append(gradient)
        return None, *runners["backward"](inputs)


apply_plain = fastest_apply(PlainFunction)
