"""A recipe as the source of a function that fills in an nvFuser `FusionDefinition`."""

from __future__ import annotations

from explorer.capture.graph import TensorSpec
from explorer.execute.layout import dimension_order
from explorer.primitives.definition import Code, call, data_type, ops
from explorer.primitives.recipe import Recipe
from explorer.primitives.table import PRIMITIVES, in_nvfuser


def fusion_source(recipe: Recipe) -> str:
    """Defines `define(fd)`, and needs `DataType`."""
    names = [Code(f"t{number}") for number in range(len(recipe.specs))]
    lines = [f"{name} = {_input(spec)}" for name, spec in zip(names, recipe.inputs, strict=False)]
    broadcast = recipe.needed_by(step.refs[0] for step in recipe.steps if step.primitive == "broadcast_in_dim")
    for ref, step in recipe.numbered():
        value = in_nvfuser(step, step.bind(names))
        if PRIMITIVES[step.primitive].is_random and ref in broadcast and _is_repeated(recipe, ref):
            value = ops.segment_set(value)  # or each copy of the value would be drawn anew
        lines.append(f"{names[ref]} = {value}")
    for ref, spec in zip(recipe.outputs, recipe.output_specs, strict=True):
        is_layout_open = len([size for size in spec.shape if size > 1]) > 1
        lines.append(
            call("fd.add_output", ops.stride_order(names[ref], _ranks(spec)) if is_layout_open else names[ref])
        )
    return "\n    ".join(["def define(fd):", *lines]) + "\n"


def _is_repeated(recipe: Recipe, draw: int) -> bool:
    """Whether the draw reaches a broadcast that repeats it, with no reduction in between."""
    carriers = {draw}
    for ref, step in recipe.numbered():
        if sources := carriers.intersection(step.refs):
            size = recipe.specs[min(sources)].numel
            if step.primitive == "broadcast_in_dim" and step.spec.numel > size:
                return True
            if not PRIMITIVES[step.primitive].is_reduction:
                carriers.add(ref)
    return False


def _ranks(spec: TensorSpec) -> list[int]:
    """nvFuser's stride order: for each dimension, how many lie inside it."""
    inner_first = dimension_order(spec)[::-1]
    return [inner_first.index(dim) for dim in range(len(spec.shape))]


def _input(spec: TensorSpec) -> Code:
    contiguity: list[bool | None] = []
    packed_stride = 1
    for dim in reversed(dimension_order(spec)):
        size, stride = spec.shape[dim], spec.stride[dim]
        is_broadcast = size == 1 or stride == 0
        contiguity.insert(0, None if is_broadcast else stride == packed_stride)
        packed_stride = packed_stride if is_broadcast else size * stride
    return call("fd.define_tensor", list(spec.shape), contiguity, data_type(spec.dtype), stride_order=_ranks(spec))
