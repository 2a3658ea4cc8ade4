"""The work of a generated kernel, from the primitives in it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from explorer.cost.work import Work, reduces_inner
from explorer.graph.cards import Card
from explorer.graph.ops import specs_of
from explorer.graph.recipe import RecipeStep
from explorer.graph.spec import TensorSpec
from explorer.partition.launch import Launch
from explorer.primitives.graph import PrimitiveGraph

_REDUCTIONS = frozenset({"sum", "amax", "amin", "prod", "var", "var_mean"})
_FREE = frozenset(
    {"view", "view_of", "reshape", "slice", "transpose", "squeeze", "broadcast_in_dim", "getitem", "clone"}
)
_SLOW = frozenset(
    {"div", "erf", "exp", "expm1", "log", "log1p", "pow", "rand_like", "reciprocal", "sigmoid", "sin", "cos", "tanh"}
)
INTERLEAVING = 4  # nvFuser runs a stack on the last dimension as three kernels, and passes its values between them
UNPAIRING = 2  # `_looked_up_bytes` of a value whose every entry is taken, in multiples of its size
_UNVECTORISED = 5  # times as long. A roll of 39 MB by three elements took 92 µs on an H200, and by whole rows 20
_SLOW_COST = 8  # additions
_HELD = 65536  # elements of a row that a block keeps between two passes
# A block waits for memory at each turn of its loop, however idle the rest of the card is. One block took 5,453 µs
# for 12,295 turns on an H100. This is that wait less what the rate of its class adds.
_TURN_SECONDS = 0.4e-6
_FIRST_TURNS = 12  # these are in a kernel's fixed time


class Part(NamedTuple):
    """A step, with the spec of its first operand and the positions of the parts that it reads."""

    step: RecipeStep
    operand: TensorSpec | None
    sources: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Body:
    inputs: Sequence[TensorSpec]
    parts: Sequence[Part]
    outputs: Sequence[TensorSpec]
    bytes: float
    loop: float = math.inf  # the elements that it goes over, if a fuser has said that it is one kernel
    turns: int = 0  # as in `Launch`

    @classmethod
    def of(cls, primitives: PrimitiveGraph, launch: Launch) -> Body:
        nodes, inside = primitives.nodes, set(launch.numbers)

        def spec(number: int) -> TensorSpec | None:
            return nodes[number].spec if nodes[number].step or specs_of(nodes[number].op) else None

        positions = {number: at for at, number in enumerate(n for n in sorted(inside) if nodes[n].step)}
        members = [nodes[number] for number in positions]
        given = dict.fromkeys(source for node in members for source in node.inputs if source not in inside)
        parts = [
            Part(step, next(map(spec, node.inputs), None), tuple(positions[n] for n in node.inputs if n in positions))
            for node in members
            if (step := node.step)
        ]
        outputs = [nodes[number].spec for number in positions if primitives.is_written(number, inside)]
        return cls(list(filter(None, map(spec, given))), parts, outputs, launch.bytes, launch.loop_size, launch.turns)

    def moving(self, nbytes: float) -> Body:
        return replace(self, bytes=nbytes)


def fused_work(body: Body, card: Card) -> list[Work]:
    """Its main kernel, and any that nvFuser runs beside that."""
    steps = ((part.step.primitive.rpartition(".")[2], part.step.spec) for part in body.parts if part.operand)
    costs = ((_SLOW_COST if name in _SLOW else name not in _FREE) * min(spec.numel, body.loop) for name, spec in steps)
    words, read_again = _passes(body) if body.loop == math.inf else (["pointwise"], 0)
    if body.loop == math.inf:
        read_again += sum(INTERLEAVING * part.step.spec.nbytes for part in body.parts if _interleaves(part))
        read_again += _looked_up_bytes(body)
    memory = max((body.bytes + read_again) / card.bandwidth, (body.turns - _FIRST_TURNS) * _TURN_SECONDS)
    copies = _joins(body) if words[-1] in ("inner", "both") else []
    return [
        Work.of(["fused", *words], memory, sum(costs) / card.float_flops),
        *(Work.of(["fused", "pointwise"], nbytes / card.bandwidth) for nbytes in copies),
    ]


def _joins(body: Body) -> list[float]:
    """A large cat or pad cannot share a kernel that reduces rows. This gives the bytes that each is priced as."""
    largest = max(part.step.spec.numel for part in body.parts)
    joins = {at: part for at, part in enumerate(body.parts) if part.step.primitive in ("cat", "pad")}
    inner = {source for part in joins.values() for source in part.sources}  # as in a roll along two dimensions
    return [
        2 * part.step.spec.nbytes * (_UNVECTORISED if _breaks_vectors(part) else 1)
        for at, part in joins.items()
        if at not in inner and not _interleaves(part) and 2 * part.step.spec.numel >= largest
    ]


def _breaks_vectors(join: Part) -> bool:
    """Whether it shifts the elements of a row so that they can only be moved one at a time."""
    assert join.operand
    return bool((join.step.spec.shape[-1] - join.operand.shape[-1]) * join.operand.dtype.itemsize % 4)


def _passes(body: Body) -> tuple[list[str], float]:
    """What uses a reduction down columns, or along rows too long to hold, has to read its operands again."""
    largest = max((part.step.spec.numel for part in body.parts), default=0)
    sides, longest, late = set(), 0.0, set()  # the parts that wait for such a reduction
    for at, (step, operand, sources) in enumerate(body.parts):
        if step.primitive in _REDUCTIONS and operand and 8 * operand.numel >= largest and step.spec.numel:
            dims = _reduced_dims(step)
            held = _HELD / 4 if 0 in dims and len(dims) > 1 else _HELD  # a batch norm's channel lies in pieces
            is_held = reduces_inner(operand, dims) and operand.numel <= held * step.spec.numel
            sides.add("inner" if reduces_inner(operand, dims) else "outer")
            longest = max(longest, operand.numel / step.spec.numel * is_held)
            late |= set() if is_held else {at}
        if not late.isdisjoint(sources):
            late.add(at)
    if (len(sides) > 1 and longest > _HELD / 4) or any(2 * body.parts[at].step.spec.numel >= largest for at in late):
        return ["reduction"], min(sum(spec.nbytes for spec in body.inputs), body.bytes)
    return ["reduction", "once", "both" if len(sides) > 1 else min(sides)] if sides else ["pointwise"], 0


def _interleaves(part: Part) -> bool:
    return (
        part.step.primitive == "cat"
        and part.operand is not None
        and part.operand.shape[-1] == 1 < part.step.spec.shape[-1]
    )


def _looked_up_bytes(body: Body) -> int:
    """Counts the traffic of slices of one entry between two computations. Each is a lookup, in a table in memory."""
    computed = set[int]()
    for at, part in enumerate(body.parts):
        if part.step.primitive not in _FREE or not computed.isdisjoint(part.sources):
            computed.add(at)
    used = set[int]()
    for at, part in reversed(list(enumerate(body.parts))):
        if part.step.primitive not in _FREE or at in used:
            used.update(part.sources)
    lookups = [body.parts[at] for at in computed & used if _takes_one_entry(body.parts[at])]
    tables = {part.sources: part.operand.nbytes for part in lookups if part.operand}
    return sum(tables.values()) + sum(part.step.spec.nbytes for part in lookups)


def _takes_one_entry(part: Part) -> bool:
    if part.step.primitive != "slice" or part.operand is None:
        return False
    dim = part.step.args[1]
    return bool(part.step.spec.shape[dim] == 1 < part.operand.shape[dim])


def _reduced_dims(step: RecipeStep) -> Sequence[int]:
    return next((arg for arg in step.args if isinstance(arg, (list, tuple))), ())
