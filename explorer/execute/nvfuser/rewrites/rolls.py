"""Finds the rolls of a norm's result, which are best left as one copy after it."""

from __future__ import annotations

from explorer.graph.recipe import Recipe
from explorer.primitives.table import PRIMITIVES


def slices_of_rolls(recipe: Recipe) -> set[int]:
    """The slices that are only joined again in another order, of a value that follows a reduction.

    Moved up to the inputs, they would give each part a kernel of its own.
    """
    reduced, found = set[int](), set[int]()
    whole: dict[int, int] = {}  # for each slice, and each join of slices, what it is made of
    for ref, step in recipe.numbered():
        if PRIMITIVES[step.primitive].is_reduction or not reduced.isdisjoint(step.refs):
            reduced.add(ref)
        if step.primitive == "slice" and ref in reduced:
            whole[ref] = whole.get(step.args[0], step.args[0])
        elif step.primitive == "cat":
            source, *others = {whole.get(part) for part in step.refs}
            if source is not None and not others:
                whole[ref] = source
                found.update(recipe.needed_by([ref]) & whole.keys())
    return found
