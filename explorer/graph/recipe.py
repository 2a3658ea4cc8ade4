"""Straight-line programs of primitives: what an aten op becomes, and what an executor is given."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from explorer.graph.spec import TensorSpec

LOOKUPS = ("index_select", "gather")  # the primitives that read only some entries of their first operand, the table


class Ref(int):
    """A value in a recipe. Inputs are numbered first, then steps."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"t{int(self)}"


class Cast(enum.Enum):
    """Why a cast is there, which decides whether it may go."""

    PROMOTION = "promotion"  # type promotion put it there
    USER = "user"  # the program asked for it
    EXACT = "exact"  # it feeds an op that jumps, such as floor or ==, which must see eager's rounding

    def __repr__(self) -> str:
        return self.value


@dataclass(frozen=True, slots=True)
class RecipeStep:
    """One primitive. Shapes and dtypes among its arguments are left out, since `spec` has them."""

    primitive: str
    args: tuple[Any, ...]
    spec: TensorSpec

    @property
    def refs(self) -> list[Ref]:
        return [arg for arg in self.args if type(arg) is Ref]

    def renumbered(self, number: Callable[[Ref], int]) -> RecipeStep:
        args = tuple([Ref(number(arg)) if type(arg) is Ref else arg for arg in self.args])
        return RecipeStep(self.primitive, args, self.spec)

    def bind(self, values: Sequence[Any]) -> list[Any]:
        return [values[arg] if type(arg) is Ref else arg for arg in self.args]


@dataclass(frozen=True, eq=False)
class Recipe:
    inputs: tuple[TensorSpec, ...]
    steps: tuple[RecipeStep, ...]
    outputs: tuple[Ref, ...]

    @cached_property
    def specs(self) -> tuple[TensorSpec, ...]:
        return self.inputs + tuple(step.spec for step in self.steps)

    @property
    def output_specs(self) -> list[TensorSpec]:
        return [self.specs[ref] for ref in self.outputs]

    @property
    def boundary_specs(self) -> list[TensorSpec]:
        """Those of the inputs, and then of the outputs."""
        return [*self.inputs, *self.output_specs]

    @property
    def moved_bytes(self) -> int:
        """A table counts only the entries that are looked up."""
        moved = [spec.nbytes for spec in self.boundary_specs]
        for table in {step.args[0] for step in self.steps if step.primitive in LOOKUPS}:
            if table < len(self.inputs) and (lookups := self.only_lookups_in(table)):
                moved[table] = min(moved[table], sum(step.spec.nbytes for step in lookups))
        return sum(moved)

    def only_lookups_in(self, table: int) -> list[RecipeStep]:
        """The steps that read this value, if it is the table of them all."""
        readers = [step for step in self.steps if table in step.refs]
        return readers if all(step.primitive in LOOKUPS and step.args[0] == table for step in readers) else []

    @property
    def device(self) -> torch.device:
        return self.steps[-1].spec.device

    def given(self, inputs: Sequence[torch.Tensor]) -> Recipe:
        """This recipe for inputs laid out as these are."""
        return replace(self, inputs=tuple(map(TensorSpec.of, inputs)))

    @cached_property
    def key(self) -> str:
        """Equal for recipes that can share one compiled kernel."""
        steps = [(step.primitive, step.args, step.spec.shape, step.spec.dtype) for step in self.steps]
        return repr((self.inputs, steps, [(ref, self.specs[ref]) for ref in self.outputs]))

    def numbered(self) -> Iterable[tuple[Ref, RecipeStep]]:
        return ((Ref(number), step) for number, step in enumerate(self.steps, len(self.inputs)))

    def needed_by(self, refs: Iterable[int]) -> set[int]:
        """`refs` and all that they are computed from."""
        needed = set(refs)
        for number in reversed(range(len(self.inputs), len(self.specs))):
            if number in needed:
                needed.update(self.steps[number - len(self.inputs)].refs)
        return needed

    def pruned(self) -> Recipe:
        """Without the steps that no output needs."""
        needed = self.needed_by(self.outputs)
        numbers = {number: number for number in range(len(self.inputs))}
        steps = []
        for ref, step in self.numbered():
            if ref in needed:
                steps.append(step.renumbered(numbers.__getitem__))
                numbers[ref] = len(numbers)
        return replace(self, steps=tuple(steps), outputs=tuple(Ref(numbers[ref]) for ref in self.outputs))

    def __str__(self) -> str:
        lines = [f"t{number}: {spec}" for number, spec in enumerate(self.inputs)]
        for ref, step in self.numbered():
            lines.append(f"{ref!r}: {step.spec} = {step.primitive}({', '.join(map(repr, step.args))})")
        return "\n".join([*lines, f"return {', '.join(map(repr, self.outputs))}"])
