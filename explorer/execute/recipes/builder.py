"""Builds a new recipe from an old one, step by step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from explorer.graph.recipe import Recipe, RecipeStep, Ref
from explorer.graph.spec import TensorSpec
from explorer.primitives.table import PRIMITIVES


class Builder:
    """Collects the steps of a new recipe. A step that equals an earlier one is not added again, unless it is random."""

    def __init__(self, inputs: Sequence[TensorSpec]) -> None:
        self.inputs = tuple(inputs)
        self._steps: list[RecipeStep] = []
        self._known: dict[str, Ref] = {}

    @classmethod
    def holding(cls, recipe: Recipe) -> tuple[Builder, list[Ref]]:
        """Gives a builder with all of `recipe`, and the new number of each of its values."""
        builder = cls(recipe.inputs)
        new = [Ref(number) for number in range(len(recipe.inputs))]
        for step in recipe.steps:
            new.append(builder.add(step.renumbered(new.__getitem__)))
        return builder, new

    def step(self, value: Any) -> RecipeStep | None:
        """Gives the step that computes `value`, or None for an input or a number."""
        is_computed = type(value) is Ref and value >= len(self.inputs)
        return self._steps[value - len(self.inputs)] if is_computed else None

    def made_by(self, value: Any, *primitives: str) -> RecipeStep | None:
        step = self.step(value)
        return step if step and step.primitive in primitives else None

    def spec(self, ref: Ref) -> TensorSpec:
        step = self.step(ref)
        return step.spec if step else self.inputs[ref]

    def add(self, step: RecipeStep) -> Ref:
        key = repr((step.primitive, step.args, step.spec.shape, step.spec.dtype))
        if key not in self._known or PRIMITIVES[step.primitive].is_random:
            self._known[key] = self._append(step)
        return self._known[key]

    def emit(self, primitive: str, *args: Any, like: TensorSpec, **changes: Any) -> Ref:
        """Adds a step whose result is `like`, apart from `changes` to its shape or dtype."""
        return self.add(RecipeStep(primitive, args, like.changed(**changes)))

    def finish(self, outputs: Sequence[Ref], specs: Sequence[TensorSpec]) -> Recipe:
        """Makes the recipe. Each output gets a step of its own, which carries its strides."""
        distinct: list[Ref] = []
        for ref, spec in zip(outputs, specs, strict=True):
            if ref in distinct or self.step(ref) is None:
                ref = self._append(RecipeStep("clone", (ref,), spec))
            at = ref - len(self.inputs)
            self._steps[at] = replace(self._steps[at], spec=spec)
            distinct.append(ref)
        return Recipe(self.inputs, tuple(self._steps), tuple(distinct)).pruned()

    def _append(self, step: RecipeStep) -> Ref:
        self._steps.append(step)
        return Ref(len(self.inputs) + len(self._steps) - 1)


def rewritten(recipe: Recipe, rule: Callable[[Builder, Ref, RecipeStep], Ref | None]) -> Recipe:
    """Rebuilds a recipe with `rule` applied to each step.

    `rule` gets the step's old number, and the step in new numbers. It returns a replacement, or None to keep it.
    """
    builder = Builder(recipe.inputs)
    new = [Ref(number) for number in range(len(recipe.inputs))]
    for old, step in recipe.numbered():
        step = step.renumbered(new.__getitem__)
        replacement = rule(builder, old, step)
        new.append(builder.add(step) if replacement is None else replacement)
    return builder.finish([new[ref] for ref in recipe.outputs], recipe.output_specs)
