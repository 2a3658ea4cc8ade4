"""One nvFuser fusion within a partition, and where in memory its operands lie."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import torch

from explorer.execute.nvfuser.tiling import Tiling
from explorer.execute.recipes.builder import Builder
from explorer.graph.recipe import Recipe, RecipeStep, Ref
from explorer.graph.spec import TensorSpec
from explorer.primitives.definition import NARROW_INTEGERS
from explorer.primitives.table import PRIMITIVES


@dataclass(frozen=True)
class Window:
    """The partition's value number `source`, or with a `spec` a strided view of it."""

    source: int
    spec: TensorSpec | None = None
    offset: int = 0


@dataclass(frozen=True)
class Loops:
    """For a fusion that is a loop nest: how many of its dimensions are outer, and then how many are its strip."""

    outer: int
    strip: int
    tiling: Tiling


@dataclass(frozen=True, eq=False)
class Fusion:
    """An output whose window has a `spec` is written into a part of a tensor in `allocates`."""

    recipe: Recipe
    reads: tuple[Window, ...]
    writes: tuple[Window, ...]
    allocates: tuple[tuple[int, TensorSpec], ...] = ()
    loops: Loops | None = None

    @classmethod
    def whole(cls, recipe: Recipe) -> Fusion:
        return cls(recipe, tuple(map(Window, range(len(recipe.inputs)))), tuple(map(Window, recipe.outputs)))

    @property
    def operands(self) -> list[tuple[TensorSpec, int]]:
        """What its fusion is called with, each with its offset in memory: the inputs, and then the destinations."""
        inputs = [
            (spec.packed().changed(dtype=torch.int32), 0) if spec.dtype in NARROW_INTEGERS else (spec, window.offset)
            for spec, window in zip(self.recipe.inputs, self.reads, strict=True)
        ]
        return inputs + [(window.spec, window.offset) for window in self.writes if window.spec]


def part_of(recipe: Recipe, available: set[int], targets: Sequence[int]) -> Fusion:
    """What computes `targets` from the values that are `available`."""
    needed = set(targets)
    for ref, step in reversed(list(recipe.numbered())):
        if ref in needed and ref not in available:
            needed.update(step.refs)
    given = sorted(needed & available)

    def stored(ref: int) -> TensorSpec:
        spec = recipe.specs[ref]
        return spec if ref < len(recipe.inputs) or ref in recipe.outputs else spec.changed(shape=spec.shape)

    builder = Builder([stored(ref) for ref in given])
    new = {ref: Ref(number) for number, ref in enumerate(given)}
    for ref, step in recipe.numbered():
        if ref in needed and ref not in available:
            new[ref] = builder.add(step.renumbered(new.__getitem__))
    part = builder.finish([new[ref] for ref in targets], [stored(ref) for ref in targets])
    return Fusion(part, tuple(map(Window, given)), tuple(map(Window, targets)))


def with_views_as_strides(fusion: Fusion, *, broadcasts: bool = False) -> Fusion:
    """Views of an input become inputs with other strides, which leaves a plainer fusion."""
    recipe = fusion.recipe
    kinds = ("view", "slice", "strided_slice", "transpose", "squeeze", *(["broadcast_in_dim"] if broadcasts else []))
    metas = {number: replace(spec, device=torch.device("meta")).empty() for number, spec in enumerate(recipe.inputs)}
    windows = dict(enumerate(fusion.reads))
    for ref, step in recipe.numbered():
        if step.primitive in kinds and step.args[0] in metas and ref not in recipe.outputs:
            base, outer = metas[step.args[0]], windows[step.args[0]]
            view = PRIMITIVES[step.primitive].in_torch(step.spec, base, *step.args[1:])
            if view.untyped_storage() is base.untyped_storage():
                metas[ref] = view
                offset = outer.offset + int(view.storage_offset() - base.storage_offset())
                window = Window(outer.source, replace(step.spec, stride=view.stride()), offset)
                is_whole = not offset and any(
                    w == Window(outer.source) and s == window.spec
                    for w, s in zip(fusion.reads, recipe.inputs, strict=True)
                )
                windows[ref] = Window(outer.source) if is_whole else window

    rest = [(ref, step) for ref, step in recipe.numbered() if ref not in windows]
    used = [source for _, step in rest for source in step.refs if source in windows]
    specs = {windows[ref]: windows[ref].spec or replace(recipe.specs[ref], stride=metas[ref].stride()) for ref in used}
    builder = Builder(list(specs.values()))
    new = {ref: Ref(list(specs).index(windows[ref])) for ref in used}
    for ref, step in rest:
        new[ref] = builder.add(step.renumbered(new.__getitem__))
    plainer = builder.finish([new[ref] for ref in recipe.outputs], recipe.output_specs)
    return replace(fusion, recipe=plainer, reads=tuple(specs))


def with_outputs_copied(fusion: Fusion, chosen: Container[int]) -> Fusion:
    recipe = fusion.recipe
    steps, outputs = list(recipe.steps), []
    for ref in recipe.outputs:
        if ref in chosen:
            steps.append(RecipeStep("clone", (ref,), recipe.specs[ref]))
        outputs.append(Ref(len(recipe.inputs) + len(steps) - 1) if ref in chosen else ref)
    return replace(fusion, recipe=Recipe(recipe.inputs, tuple(steps), tuple(outputs)))


def with_loads_cached(fusion: Fusion) -> Fusion:
    """nvFuser's loads ask to be evicted first, unless their values are expanded. So each input is, and squeezed again.

    The repeat is made of a dimension that the input arrives with, since a new one would cut a write in place.
    Only nvFuser can run the result: torch does not squeeze an expanded dimension.
    """
    recipe = fusion.recipe
    specs = [replace(spec, shape=(1, *spec.shape), stride=(spec.span, *spec.stride)) for spec in recipe.inputs]
    builder, new = Builder(specs), []
    for number, spec in enumerate(recipe.inputs):
        dims = tuple(range(len(spec.shape) + 1))
        repeated = builder.emit("broadcast_in_dim", Ref(number), dims, like=spec, shape=(2, *spec.shape))
        new.append(builder.emit("squeeze", repeated, (0,), like=spec))
    for step in recipe.steps:
        new.append(builder.add(step.renumbered(new.__getitem__)))
    reads = tuple(replace(window, spec=spec) for window, spec in zip(fusion.reads, specs, strict=True))
    return replace(
        fusion, recipe=builder.finish([new[ref] for ref in recipe.outputs], recipe.output_specs), reads=reads
    )
