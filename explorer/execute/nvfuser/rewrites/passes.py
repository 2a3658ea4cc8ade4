"""Cuts a partition after its reductions, for when they are too long to hold on chip, as in batch norm.

nvFuser would cut there too, but often stores large intermediates between its kernels.
"""

from __future__ import annotations

from explorer.execute.nvfuser.fusion import Fusion, part_of
from explorer.graph.recipe import Recipe, RecipeStep
from explorer.primitives.table import PRIMITIVES


def in_passes(recipe: Recipe) -> list[Fusion]:
    """Each pass reads the inputs again, rather than store a large intermediate."""
    if any(PRIMITIVES[step.primitive].is_random for step in recipe.steps):
        return [Fusion.whole(recipe)]
    level = [0] * len(recipe.inputs)
    reduced: set[int] = set()  # results of reductions over large tensors, and what follows from those alone
    small: set[int] = set()  # what follows from them and other values, up to the broadcast that makes it large again
    handed_on: set[int] = set(recipe.outputs)
    bound: dict[int, int] = {}  # for each of those, the size of the largest reduced tensor behind it
    for ref, step in recipe.numbered():
        derived = [source for source in step.refs if source in reduced or source in small]
        largest = max((recipe.specs[source].numel for source in derived), default=0)
        if derived and reduced.issuperset(step.refs) and step.spec.numel == largest:
            kind, ends = reduced, set()
        elif derived and step.spec.numel <= max(bound[source] for source in derived):
            kind, ends = small, reduced
        elif not derived and _reshapes_a_factor(recipe, step):
            kind, ends = small, set()
        else:
            kind, ends = reduced if PRIMITIVES[step.primitive].is_reduction else set(), set(derived)
        level.append(max((level[source] + (source in ends) for source in step.refs), default=0))
        handed_on.update(source for source in derived if level[source] < level[ref])
        kind.add(ref)
        bound[ref] = max([step.spec.numel, *map(bound.__getitem__, derived)])

    fusions = []
    available = set(range(len(recipe.inputs)))
    for number in sorted({level[ref] for ref in handed_on}):
        targets = sorted(ref for ref in handed_on if level[ref] == number)
        fusions.append(part_of(recipe, available, targets))
        available.update(targets)
    return fusions


def _reshapes_a_factor(recipe: Recipe, step: RecipeStep) -> bool:
    """Inside a large kernel, nvFuser would cut there as it sees fit."""
    if step.primitive != "view" or step.spec.numel * 16 > max(spec.numel for spec in recipe.inputs):
        return False
    return sum(source < len(recipe.inputs) for source in recipe.needed_by(step.refs)) > 1


def rows_then_columns(recipe: Recipe) -> list[Fusion] | None:
    """One fusion for the outputs that need no sum over columns, and one that reads the inputs again for the rest."""
    columns = {
        ref
        for ref, step in recipe.numbered()
        if PRIMITIVES[step.primitive].is_reduction and step.args[1] != (len(step.spec.shape),)
    }
    rows = [ref for ref in recipe.outputs if columns.isdisjoint(recipe.needed_by([ref]))]
    rest = [ref for ref in recipe.outputs if ref not in rows]
    if not rows or not rest or any(PRIMITIVES[step.primitive].is_random for step in recipe.steps):
        return None
    given = set(range(len(recipe.inputs)))
    return [part_of(recipe, given, sorted(rows)), part_of(recipe, given | set(rows), sorted(rest))]
