"""The work of a generated kernel, from the primitives in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from explorer.cost.work import Work
from explorer.graph.cards import Card
from explorer.graph.ops import specs_of
from explorer.graph.recipe import Step
from explorer.graph.spec import TensorSpec
from explorer.primitives.graph import PrimitiveGraph

_REDUCTIONS = frozenset({"sum", "amax", "amin", "prod", "var", "var_mean"})


class Part(NamedTuple):
    """A step, with the spec of its first operand."""

    step: Step
    operand: TensorSpec | None


@dataclass(frozen=True, eq=False)
class Body:
    inputs: Sequence[TensorSpec]
    parts: Sequence[Part]
    outputs: Sequence[TensorSpec]
    bytes: float

    @classmethod
    def of(cls, primitives: PrimitiveGraph, numbers: Sequence[int], nbytes: float) -> Body:
        nodes, inside = primitives.nodes, set(numbers)

        def spec(number: int) -> TensorSpec | None:
            return nodes[number].spec if nodes[number].step or specs_of(nodes[number].op) else None

        members = [nodes[number] for number in numbers if nodes[number].step]
        given = dict.fromkeys(source for node in members for source in node.inputs if source not in inside)
        parts = [Part(node.step, spec(node.inputs[0]) if node.inputs else None) for node in members if node.step]
        outputs = [node.spec for node in members if node.is_returned or not inside.issuperset(node.users)]
        return cls(list(filter(None, map(spec, given))), parts, outputs, nbytes)

    def moving(self, nbytes: float) -> Body:
        return replace(self, bytes=nbytes)


def fused_work(body: Body, card: Card) -> Work:
    reduces = any(part.step.primitive in _REDUCTIONS for part in body.parts)
    elements = sum(part.step.spec.numel for part in body.parts)
    return Work.of(
        ["fused", "reduction" if reduces else "pointwise"], body.bytes / card.bandwidth, elements / card.float_flops
    )
