"""Cuts each partition out of the primitive graph as a recipe."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, replace

from explorer.execute.layout import is_packed
from explorer.graph.ops import is_view
from explorer.graph.recipe import Recipe, Ref
from explorer.primitives.checks import checked_values
from explorer.primitives.graph import Node, PrimitiveGraph
from explorer.primitives.table import PRIMITIVES


@dataclass(frozen=True, eq=False)
class Piece:
    """A partition's recipe, and where it joins its graph. The other fields hold numbers of the graph's nodes."""

    recipe: Recipe
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    members: tuple[int, ...]
    computed: tuple[int, ...]  # the members that the outputs need
    peeled: frozenset[int]  # views that leave the partition. They must share memory as in eager, so torch makes them


def extract(primitives: PrimitiveGraph, members: tuple[int, ...], *, gives_checked: bool = True) -> Piece:
    """Makes a recipe of the nodes `members`.

    With `gives_checked`, an index that is computed inside is an output too, so that it can be checked.
    """
    checked: Container[int] = checked_values(primitives) if gives_checked else ()
    nodes, inside = primitives.nodes, set(members)
    peeled: set[int] = set()
    outputs = []
    for number in reversed(members):
        node = nodes[number]
        if node.is_returned or number in checked or any(user not in inside or user in peeled for user in node.users):
            if _only_aliases(node):
                peeled.add(number)
            else:
                outputs.append(number)
    outputs.reverse()

    needed = set(outputs)
    for number in reversed(members):
        if number in needed:
            needed.update(nodes[number].step.refs)  # type: ignore[union-attr]
    computed = [number for number in members if number in needed]
    steps = [step for number in computed if (step := nodes[number].step)]
    inputs = list(dict.fromkeys(int(ref) for step in steps for ref in step.refs if ref not in inside))
    local = {number: position for position, number in enumerate([*inputs, *computed])}
    for position, number in enumerate(computed):
        step = steps[position].renumbered(local.__getitem__)
        if number in outputs and not nodes[number].is_result and not is_packed(step.spec):
            step = replace(step, spec=step.spec.packed())
        steps[position] = step
    # A 0-dim CPU operand is moved to the device when the partition runs.
    specs = tuple(replace(nodes[number].spec, device=primitives.graph.device) for number in inputs)
    recipe = Recipe(specs, tuple(steps), tuple(Ref(local[number]) for number in outputs))
    return Piece(recipe, tuple(inputs), tuple(outputs), members, tuple(computed), frozenset(peeled))


def _only_aliases(node: Node) -> bool:
    """Whether the node shares its operand's memory. `sum(keepdim=True)` ends in a view, but gives a new tensor."""
    assert node.step is not None
    return PRIMITIVES[node.step.primitive].is_view and (is_view(node.op) or not node.is_result)
