"""Finds and uploads the constants that a GPU program makes on the CPU, as `torch.tensor(0.5)` and `x[[0, 2]]` do.

Copying one to the GPU waits for every kernel before it, and cannot be part of a CUDA graph. So it is copied once.
"""

from __future__ import annotations

from collections.abc import Callable, Container

import torch
from torch import fx

from explorer.errors import ExplorerError
from explorer.graph.ops import Graph, kind_name, producer, specs_of

_COPY_THEIR_OPERANDS = frozenset(f"aten.{name}" for name in ("_to_copy", "copy", "index", "index_put", "where"))


def host_constants(graph: Graph, forward: Graph) -> set[fx.Node]:
    """Finds the CPU values that are the same in every call. A backward graph inherits those that `forward` saves."""
    if graph.device.type == "cpu":
        return set()
    known = host_constants(forward, forward) if graph is not forward else set()
    constants = {given for given, saved in zip(graph.inputs, forward.saved, strict=False) if saved in known}
    for node in graph.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_pure = node.op == "get_attr" or (kind_name(producer(node)).startswith("aten.") and not is_random)
        if is_pure and _is_on_cpu(node) and constants.issuperset(node.all_input_nodes):
            constants.add(node)
    return constants


def is_uploaded(operand: fx.Node, op: fx.Node, constants: Container[fx.Node]) -> bool:
    """Whether `op` is given the GPU's copy of `operand`."""
    return operand in constants and kind_name(op) in _COPY_THEIR_OPERANDS and not _is_on_cpu(op)


def upload_once(device: torch.device) -> Callable[[torch.Tensor], torch.Tensor]:
    copies: list[torch.Tensor] = []

    def uploaded(constant: torch.Tensor) -> torch.Tensor:
        if not copies:
            copies.append(constant.to(device))
        return copies[0]

    return uploaded


def on_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Moves a tensor with no dimensions to `device`, if it is not there. It fills, since a copy would wait."""
    return tensor if tensor.device == device else torch.full((), tensor.item(), dtype=tensor.dtype, device=device)


def check_recordable(graph: Graph, constants: Container[fx.Node]) -> None:
    """Raises if the graph uses a value from another device that a CUDA graph's replay would not see change."""
    for node in graph.nodes:
        if all(spec.device == graph.device for spec in specs_of(node)):
            continue
        # Attention keeps its dropout seed in an empty or unused CPU tensor, which is harmless.
        if any("attention" in str(near.target) for near in (node, *node.users, *node.all_input_nodes)):
            continue
        readers = [user for user in node.users if user.op != "output" and user not in constants]
        is_scalar = not any(spec.shape for spec in specs_of(node))
        if node not in constants or not (is_scalar or all(is_uploaded(node, op, constants) for op in readers)):
            name = graph.input_labels.get(node.name, node.name)
            raise ExplorerError(
                f"cuda_graph=True cannot record `{name}`, which is not on {graph.device}: a replay would not see "
                "its new values. Move it to the GPU, or leave cuda_graph off."
            )


def _is_on_cpu(node: fx.Node) -> bool:
    return {spec.device.type for spec in specs_of(node)} == {"cpu"}
