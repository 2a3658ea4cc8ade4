"""A partition's recipe, with the checks of values that an exported module makes beside it."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, replace

from explorer.execute.launching.assertions import assert_between, assert_index
from explorer.execute.recipes.extract import Piece
from explorer.graph.recipe import Recipe, Ref
from explorer.primitives.checks import Between, Check, Index, checks_of
from explorer.primitives.graph import PrimitiveGraph
from explorer.primitives.memory import regions_of

ASSERTIONS = "\n\n".join(
    ["assert_async = torch._assert_async\n", inspect.getsource(assert_index), inspect.getsource(assert_between)]
)


@dataclass(frozen=True)
class Checked:
    """The recipe's first `returned` outputs are the partition's, and any others are there to be checked."""

    recipe: Recipe
    returned: int
    lines: tuple[str, ...]

    def source(self) -> str:
        """Defines `checked`, which stands in for the `run` of an arrangement."""
        body = ["outputs = run(fusions, inputs)", *self.lines, f"return outputs[:{self.returned}]"]
        return "def checked(fusions, inputs):\n" + "".join(f"    {line}\n" for line in body)


def with_checks(primitives: PrimitiveGraph, piece: Piece) -> Checked:
    recipe, outputs, lines = piece.recipe, list(piece.outputs), []
    for check in checks_of(primitives):
        if set(primitives.members[check.op]).isdisjoint(piece.computed):
            continue
        allowed, holders = check.allowed, _holders(primitives, check)
        if isinstance(allowed, Index):
            call = f"assert_index({{}}, {allowed.size}, {allowed.wraps}, {allowed.ignored})"
        elif isinstance(allowed, Between):
            call = f"assert_between({{}}, {allowed.low}, float('{allowed.high}'))"
        else:
            continue  # a GPU divides by zero with no error
        if check.extremes:  # these can grow with the batch
            lines.append(call.format(f"torch.tensor({list(check.extremes)}, device='cpu')"))
        elif given := [number for number in holders if number in piece.inputs]:
            lines.append(call.format(f"inputs[{piece.inputs.index(given[0])}]"))
        elif made := [number for number in holders if number in piece.computed]:
            if made[0] not in outputs:
                outputs.append(made[0])
                recipe = _with_output(recipe, piece.computed.index(made[0]))
            lines.append(call.format(f"outputs[{outputs.index(made[0])}]"))
    return Checked(recipe, len(piece.outputs), tuple(dict.fromkeys(lines)))


def _holders(primitives: PrimitiveGraph, check: Check) -> list[int]:
    """With the op's own views of the operand, which `views="trim"` leaves outside the partition."""
    regions = regions_of(primitives)
    return [*check.holders, *(n for n in primitives.members[check.op] if regions[n] == regions[check.holders[-1]])]


def _with_output(recipe: Recipe, step: int) -> Recipe:
    steps = list(recipe.steps)
    steps[step] = replace(steps[step], spec=steps[step].spec.packed())
    return Recipe(recipe.inputs, tuple(steps), (*recipe.outputs, Ref(len(recipe.inputs) + step)))
