"""Turns the views at the head of a recipe into strides of its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from explorer.capture.graph import TensorSpec
from explorer.execute.builder import Builder
from explorer.primitives.recipe import Recipe, Ref
from explorer.primitives.table import PRIMITIVES

_STRIDE_ONLY = ("view", "slice", "transpose", "squeeze")


@dataclass(frozen=True)
class Window:
    """An input of the new recipe: an old input, or with a `spec` a view of it."""

    source: int
    spec: TensorSpec | None = None
    offset: int = 0

    def open(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        tensor = tensors[self.source]
        if self.spec is None:
            return tensor
        return tensor.as_strided(self.spec.shape, self.spec.stride, tensor.storage_offset() + self.offset)


def hoisted(recipe: Recipe) -> tuple[Recipe, list[Window]]:
    metas = {number: replace(spec, device=torch.device("meta")).empty() for number, spec in enumerate(recipe.inputs)}
    windows = {number: Window(number) for number in metas}
    for ref, step in recipe.numbered():
        if step.primitive in _STRIDE_ONLY and step.args[0] in metas and ref not in recipe.outputs:
            base = metas[step.args[0]]
            view = PRIMITIVES[step.primitive].in_torch(step.spec, base, *step.args[1:])
            if view.untyped_storage() is base.untyped_storage():
                metas[ref] = view
                spec = replace(step.spec, stride=view.stride())
                windows[ref] = Window(windows[step.args[0]].source, spec, view.storage_offset())

    rest = [(ref, step) for ref, step in recipe.numbered() if ref not in windows]
    used = list(dict.fromkeys(source for _, step in rest for source in step.refs if source in windows))
    builder = Builder([windows[ref].spec or recipe.inputs[ref] for ref in used])
    new = {ref: Ref(number) for number, ref in enumerate(used)}
    for ref, step in rest:
        new[ref] = builder.add(step.renumbered(new.__getitem__))
    return builder.finish([new[ref] for ref in recipe.outputs], recipe.output_specs), [windows[ref] for ref in used]
