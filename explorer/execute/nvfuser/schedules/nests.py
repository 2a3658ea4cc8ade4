"""The schedule of a loop nest. Its tensors all have one rank, so each is split and ordered alike."""

from __future__ import annotations

import functools
import math
from typing import Any

from explorer.execute.layout import VECTOR_BYTES
from explorer.execute.nvfuser.compiled_fusion import Scheduled
from explorer.execute.nvfuser.fusion import Fusion, Loops
from explorer.execute.nvfuser.schedules.manual import Tensors, launch_and_compile_parameters, scheduled_definition
from explorer.graph.spec import TensorSpec

_GROUP = 14  # nvFuser's ParallelType::Group, which its bindings do not name
# A value that outlives a row's reduction is not inlined past `across`, so the strip's loops come before that.
_LOOPS = ("down", "steps", "unroll", "across", "turns", "vectors", "vector")  # after one over the blocks
_DOWN, _STEPS, _UNROLL, _ACROSS, _TURNS = range(1, 6)


def as_loops(fusion: Fusion, fast_math: bool) -> Scheduled:
    from nvfuser_direct import SchedulerType

    launching, compiling = launch_and_compile_parameters(fusion)
    crossed: list[Any] = []
    fd = scheduled_definition(fusion, functools.partial(_schedule, fusion, crossed))
    if crossed and not _is_safe(fd, compiling, crossed):
        fd = scheduled_definition(fusion, functools.partial(_schedule, fusion, None))
    return Scheduled(fusion, fd, launching, compiling, SchedulerType.inner_persistent, fast_math)


def _is_safe(fd: Any, compiling: Any, crossed: list[Any]) -> bool:
    """nvFuser may reuse a square's registers for its own transpose, which overwrites what is yet to be read."""
    try:
        lines = fd.fusion.print_kernel(compiling).replace(";", "").splitlines()
    except RuntimeError:
        return False
    names = {str(tensor).partition("_")[0] for tensor in crossed}
    return not any(names.intersection(line.split()) for line in lines if line.lstrip().startswith("auto& "))


def _schedule(fusion: Fusion, crossed: list[Any] | None, tensors: Tensors) -> None:
    """`crossed` is given the registers that lie the other way round. With None, there are none."""
    import nvfuser_direct as nv

    loops, recipe = fusion.loops, fusion.recipe
    assert loops is not None
    tiling, strip = loops.tiling, loops.outer + loops.strip - 1
    has_strip = any(spec.shape[strip] > 1 for spec in recipe.boundary_specs)
    held, grouped = [], []
    for tensor in tensors.computed():
        axes = tensor.get_loop_domain()
        is_line = len(axes) == 1  # an iota
        if is_line:
            continue
        if has_strip and all(str(axis).startswith("b") for axis in axes[loops.outer : strip + 1]):
            held.append(tensor)
        _tile(tensor, loops)
        axes = tensor.get_loop_domain()
        serial = [at for at, axis in enumerate(axes) if axis.is_reduction() and at not in (_DOWN, _ACROSS)]
        if serial and (axes[_DOWN].is_reduction() or axes[_ACROSS].is_reduction()):
            tensor.rfactor(serial)  # each thread reduces its own elements first
            if axes[_DOWN].is_reduction() and tiling.vector > 1 and tiling.down > 1:
                grouped.append(tensor)
    for line in (tensor for tensor in tensors.computed() if len(tensor.get_loop_domain()) == 1):
        user = next(each for each in tensors.computed() if each.definition() in line.uses())
        nv.schedule.transform_like(user, [line])
        nv.schedule.parallelize_like(user, -1, [line])
    for tensor in grouped:
        tensor.axis(-1).parallelize(nv.ParallelType(_GROUP))

    offsets = [window.offset for window in fusion.reads] + [0] * len(recipe.outputs)
    registers = [*tensors.loads, *tensors.stores]
    moves = zip([*tensors.loads, *tensors.outputs], registers, recipe.boundary_specs, offsets, strict=True)
    for tensor, register, spec, offset in moves:
        size, length = tiling.vector, _vector_of(spec, -1, tiling.vector, offset)
        if length == 1 and crossed is not None and (length := _vector_of(spec, strip, tiling.unroll, offset)) > 1:
            size = tiling.unroll
            crossed.append(register)
            for each in {id(each): each for each in (tensor, register)}.values():
                each.reorder({_UNROLL: -1})
        if length > 1:
            if length < size:
                tensor.split(-1, length)
            tensor.axis(-1).parallelize(nv.ParallelType.vectorize)

    most = max(spec.numel for spec in recipe.boundary_specs)
    large = [load for load, spec in zip(tensors.loads, recipe.inputs, strict=True) if spec.numel == most]
    large = [load for load in large if not any(load is each for each in held)]
    for tensor in large:  # all of a thread's loads are issued before it waits for one
        nv.schedule.inline_at(tensor, _TURNS + 1 if tiling.is_streamed else _UNROLL, True, [tensor])
    _inline_held(held)
    if rest := tensors.computed(but=[*large, *held]):
        nv.schedule.inline_most(rest)


def _inline_held(tensors: list[Any]) -> None:
    """Each call maps the whole fusion and holds the GIL, so one serves all the tensors that it can reach."""
    import nvfuser_direct as nv

    def is_inlined(tensor: Any) -> bool:
        position = _DOWN if str(tensor.axis(_DOWN)).startswith("b") else _STEPS  # a last broadcast is left out
        return f"ca_pos( {position} )" in str(tensor)

    while tensors:
        nv.schedule.inline_at(tensors[0], _STEPS, True, tensors)
        tensors = [tensor for tensor in tensors[1:] if not is_inlined(tensor)]


def _tile(tensor: Any, loops: Loops) -> None:
    import nvfuser_direct as nv

    tiling = loops.tiling
    tensor.split(-1, tiling.vector)
    for _ in range(loops.outer - 1):
        tensor.merge(0, 1)
    tensor.split(loops.strip, tiling.unroll)
    for _ in range(loops.strip - 1):
        tensor.merge(1, 2)
    while len(tensor.get_loop_domain()) > 5:
        tensor.merge(3, 4)
    names = ["outer", "steps", "unroll", "turns", "vector"]

    def split(name: str, inner: str, factor: int, outer: str | None = None) -> None:
        at = names.index(name)
        tensor.split(at, factor)
        names[at : at + 1] = outer or name, inner

    def arrange(order: list[str]) -> None:
        tensor.reorder({at: order.index(name) for at, name in enumerate(names)})
        names[:] = order

    split("turns", "across", tiling.across)
    is_tiled = bool(tiling.vectors) and not tiling.is_streamed
    if tiling.vectors:
        split("turns", "vectors", tiling.vectors, "tiles" if is_tiled else "turns")
    split("steps" if tiling.shares_strip else "outer", "down", tiling.down)
    if tiling.steps:
        split("steps", "steps", tiling.steps, "strips")
    blocks = [name for name in ("outer", "strips", "tiles") if name in names]
    inner = [name for name in _LOOPS if name in names]
    arrange(blocks + inner)
    for _ in blocks[1:]:
        tensor.merge(0, 1)
    for at, kind in ((0, "grid_x"), (_DOWN, "block_y"), (_ACROSS, "block_x")):
        tensor.axis(at).parallelize(getattr(nv.ParallelType, kind))


def _vector_of(spec: TensorSpec, dim: int, most: int, offset: int) -> int:
    """How many elements along this dimension can be moved at once."""
    if spec.shape[dim] == 1 or spec.stride[dim] != 1:
        return 1
    others = [step for at, step in enumerate(spec.stride) if spec.shape[at] > 1 and at != dim % len(spec.shape)]
    return math.gcd(most, VECTOR_BYTES // spec.dtype.itemsize, spec.shape[dim], offset, *others)
