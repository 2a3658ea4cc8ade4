"""A partition as Python source: a `FusionDefinition` for each fusion, and a function that runs them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from explorer.execute.layout import dimension_order
from explorer.execute.nvfuser.fusion import Fusion, Window
from explorer.execute.nvfuser.guards import (
    as_lookup,
    could_lose_nan,
    could_misplace_writes,
    needs_own_table,
    reshapes_of_repeats,
    rounds_twice,
    takes_one_entry,
    through_float32,
)
from explorer.graph.recipe import Recipe, RecipeStep
from explorer.graph.spec import TensorSpec
from explorer.primitives.definition import NARROW_INTEGERS, Code, call, cast, data_type, operand_as, ops
from explorer.primitives.table import PRIMITIVES, in_nvfuser

MAX_NESTED_RESIZES = 3  # nvFuser computes a value anew for each slice of it, so each level doubles its work
_RESIZES = ("slice", "strided_slice", "pad")


@dataclass(frozen=True, eq=False)
class Arrangement:
    """Values are numbered as in `recipe`."""

    recipe: Recipe
    fusions: Sequence[Fusion]
    label: str

    def source(self) -> str:
        """Defines `define_0(fd)`, `define_1(fd)`, ... and `run(fusions, inputs)`. It needs `torch` and `DataType`."""
        definitions = [definition_source(fusion, f"define_{number}") for number, fusion in enumerate(self.fusions)]
        return "\n\n".join([*definitions, self._run_source()])

    def _run_source(self) -> str:
        lines = [f"{[Code(f'v{number}') for number in range(len(self.recipe.inputs))]} = inputs"]
        for number, fusion in enumerate(self.fusions):
            for value, spec in fusion.allocates:
                empty = call("torch.empty_strided", spec.shape, spec.stride, dtype=spec.dtype, device=str(spec.device))
                lines.append(f"v{value:d} = {empty}")
            given = [
                Code(_opened(window) + ".int()" * (spec.dtype in NARROW_INTEGERS))
                for window, spec in zip(fusion.reads, fusion.recipe.inputs, strict=True)
            ]
            given += [_opened(window) for window in fusion.writes if window.spec]
            lines.append(
                f"{[_opened(window) for window in fusion.writes if not window.spec]} = fusions[{number}]({given})"
            )
            for window, spec in zip(fusion.writes, fusion.recipe.output_specs, strict=True):
                if window.spec or window.source >= len(self.recipe.specs):
                    continue
                name, wanted = _opened(window), self.recipe.specs[window.source]
                if fusion.loops:
                    wanted = (
                        wanted.packed() if window.source in self.recipe.outputs else wanted.changed(shape=wanted.shape)
                    )
                    lines.append(f"{name} = {name}.as_strided({wanted.shape}, {wanted.stride})")
                elif spec.shape != wanted.shape:
                    lines.append(f"{name} = {name}.reshape({wanted.shape})")
                is_read = any(read.source == window.source for later in self.fusions for read in later.reads)
                if is_read and not fusion.loops:  # nvFuser may return it expanded
                    order = dimension_order(wanted) if window.source in self.recipe.outputs else []
                    lines.append(f"{name} = {_packed(name, order)}")
        results = [
            Code(f"v{ref:d}" + f".to({spec.dtype})" * (spec.dtype in NARROW_INTEGERS))
            for ref, spec in zip(self.recipe.outputs, self.recipe.output_specs, strict=True)
        ]
        return _function("run(fusions, inputs)", [*lines, f"return {results}"])


def definition_source(fusion: Fusion, name: str) -> str:
    recipe = fusion.recipe
    names = [Code(f"t{number}") for number in range(len(recipe.specs))]
    lines = [
        f"{name} = {_input(spec, _open_dimension(fusion))}" for name, spec in zip(names, recipe.inputs, strict=False)
    ]
    reducers: dict[int, set[str]] = {}
    for step in recipe.steps:
        if PRIMITIVES[step.primitive].is_reduction:
            reducers.setdefault(step.args[0], set()).add(step.primitive)
    resized = {step.args[0] for step in recipe.steps if step.primitive in _RESIZES}
    copied = reshapes_of_repeats(recipe)
    depth = [0] * len(recipe.inputs)  # slices and pads in a row, since the last cut
    for ref, step in recipe.numbered():
        args = step.bind(names)
        is_resize = step.primitive in _RESIZES
        depth.append(max((depth[source] for source in step.refs), default=0) + is_resize)
        if PRIMITIVES[step.primitive].is_reduction and len(reducers[step.args[0]]) > 1:
            args[0] = ops.set(args[0])  # nvFuser pads an operand with one reduction's identity, so each needs a copy
        elif could_lose_nan(recipe, ref):
            args[0] = ops.set(args[0])
        elif rounds_twice(recipe, step):
            args[0] = through_float32(args[0])
        elif needs_own_table(recipe, step) or could_misplace_writes(recipe, step):
            args[0] = ops.segment_set(args[0])
        if takes_one_entry(recipe, step):
            value = as_lookup(step, args[0], recipe.specs[step.args[0]].shape[step.args[1]])
        else:
            value = in_nvfuser(step, args)
        if ref in copied:
            value = ops.set(value)
        if step.primitive == "normal":  # nvFuser takes the logarithm of 0 where torch takes that of 1, and draws 0
            lines.append(f"{names[ref]} = {value}")
            zero = operand_as(0, step.spec.dtype)
            value = cast(ops.where(ops.isfinite(names[ref]), names[ref], zero), step.spec.dtype)
        if PRIMITIVES[step.primitive].is_random and _is_repeated(recipe, ref):
            value = ops.segment_set(value)  # or each copy of the value would be drawn anew
        if depth[ref] >= MAX_NESTED_RESIZES and PRIMITIVES[step.primitive].is_pointwise and ref in resized:
            value, depth[ref] = ops.segment_set(value), 0
        lines.append(f"{names[ref]} = {value}")
    for ref, window in zip(recipe.outputs, fusion.writes, strict=True):
        if window.spec:
            lines.append(call("fd.add_output", names[ref], alias_input=_input(window.spec)))
        else:
            lines += _output(names[ref], recipe.steps[ref - len(recipe.inputs)])
    return _function(f"{name}(fd)", lines)


def _output(name: Code, step: RecipeStep) -> list[Code]:
    """nvFuser takes `stride_order` for a view and cuts before it. Searching for cuts doubles the time to compile."""
    spec, row, order = step.spec, PRIMITIVES[step.primitive], dimension_order(step.spec)
    if len([size for size in spec.shape if size > 1]) <= 1:
        return [call("fd.add_output", name)]
    if order == sorted(order) and (row.is_pointwise or row.is_reduction or row.name == "getitem"):
        axes: object = call(f"{name}.get_logical_domain")
    elif row.is_pointwise:
        axes = [call(f"{name}.axis", dim) for dim in order]
    else:  # it may be another name for an input
        return [call("fd.add_output", ops.stride_order(name, _ranks(spec)))]
    return [call(f"{name}.set_allocation_domain", axes, True), call("fd.add_output", name)]


def _packed(name: Code, order: list[int]) -> str:
    """The tensor with no gaps or repeats, and its dimensions in this order in memory."""
    if order == sorted(order):
        return f"{name}.contiguous()"
    return f"{name}.permute({order}).contiguous().permute({[order.index(dim) for dim in range(len(order))]})"


def _function(signature: str, lines: Sequence[str]) -> str:
    return "\n    ".join([f"def {signature}:", *lines]) + "\n"


def _opened(window: Window) -> Code:
    name = f"v{window.source:d}"
    if window.spec is None:
        return Code(name)
    offset = [Code(f"{name}.storage_offset() + {window.offset}")] if window.offset else []
    return call(f"{name}.as_strided", window.spec.shape, window.spec.stride, *offset)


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


def _open_dimension(fusion: Fusion) -> int | None:
    """nvFuser unrolls every loop whose length it knows. A long one then takes a minute to compile, and runs slower."""
    if not (loops := fusion.loops):
        return None
    if loops.tiling.is_streamed:
        return loops.outer + loops.strip if max(spec.shape[-1] for spec in fusion.recipe.inputs) > 2**16 else None
    return loops.outer if loops.tiling.vectors and not loops.tiling.steps else None


def _input(spec: TensorSpec, open_dimension: int | None = None) -> Code:
    spec = spec.packed() if spec.dtype in NARROW_INTEGERS else spec  # it is widened into a new tensor
    contiguity: list[bool | None] = []
    packed_stride = 1
    for dim in reversed(dimension_order(spec)):
        size, stride = spec.shape[dim], spec.stride[dim]
        is_broadcast = size == 1 or stride == 0
        contiguity.insert(0, None if is_broadcast else stride == packed_stride)
        packed_stride = packed_stride if is_broadcast else size * stride
    sizes = [-1 if dim == open_dimension and size > 1 else size for dim, size in enumerate(spec.shape)]
    return call("fd.define_tensor", sizes, contiguity, data_type(spec.dtype), stride_order=_ranks(spec))
