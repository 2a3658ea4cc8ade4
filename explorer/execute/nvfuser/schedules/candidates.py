"""Schedules other than nvFuser's own choice, for a fusion that is one kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from explorer.execute.nvfuser.compiled_fusion import CompiledFusion, Scheduled, definition
from explorer.execute.nvfuser.fusion import Fusion, with_loads_cached
from explorer.execute.nvfuser.rewrites.arrangements import is_large
from explorer.execute.nvfuser.schedules.nests import as_loops
from explorer.execute.nvfuser.schedules.tiles import tile_widths, tiled

_ALL_REGISTERS = 255


@dataclass(frozen=True)
class Variation:
    label: str
    fusion: Fusion
    make: Callable[[], CompiledFusion | Scheduled | None]  # it may fail, or give None


def known_to_win(fusion: Fusion, fast_math: bool) -> Variation | None:
    """A schedule of ours that needs no trial."""
    if fusion.loops:
        return Variation("its own tiling", fusion, partial(as_loops, fusion, fast_math))
    return next(_tilings(fusion, fast_math), None) if is_large(fusion.recipe) else None


def _tilings(fusion: Fusion, fast_math: bool) -> Iterator[Variation]:
    for run_bytes in tile_widths(fusion):
        yield Variation(f"register tiles, {run_bytes} bytes wide", fusion, partial(tiled, fusion, fast_math, run_bytes))


def variations(fusion: Fusion, fast_math: bool) -> Iterator[Variation]:
    yield from _tilings(fusion, fast_math)
    if tile_widths(fusion):
        return
    own = _own_choice(fusion)
    # The reduction scheduler never looks at how a load is used. The parts of a cat may be a kernel each.
    if fusion.allocates or (own and own[1].name != "reduction"):
        cached = with_loads_cached(fusion)
        yield Variation("nvFuser's schedule with cached loads", cached, partial(CompiledFusion, cached, fast_math))
    if own:
        for changes in _changes(*own[1:]):
            settings = ", ".join(f"{name}={value}" for name, value in changes.items() if name != "maxrregcount")
            make = partial(_changed, fusion, fast_math, changes)
            yield Variation(f"the {own[1].name} scheduler with {settings}", fusion, make)


def _own_choice(fusion: Fusion) -> tuple[Any, Any, Any] | None:
    from nvfuser_direct import schedule

    fd = definition(fusion)
    inputs = [spec.empty() for spec, _ in fusion.operands]
    for kind in schedule.find_compatible_schedulers(fd.fusion, inputs):
        if kind.name in ("pointwise", "inner_persistent", "reduction"):
            return fd, kind, schedule.compute_heuristics(fd.fusion, kind, inputs)
    return None


def _changes(kind: Any, own: Any) -> list[dict[str, Any]]:
    if kind.name == "pointwise":
        # Unrolling the outer side reuses a broadcast operand from registers.
        outer = [{"unroll_factor_outer": 4, "flip_grid_binding": False}] if own.break_point else []
        return [{"unroll_factor_inner": 2}, *outer]
    if kind.name == "inner_persistent":
        batches = own.batches_per_block_inner_reduction
        longer = {"batches_per_block_inner_reduction": 2 * batches, "maxrregcount": _ALL_REGISTERS}
        return [longer, longer | {"batches_per_block_inner_reduction": 4, "project_persistent_buffers": True}]
    return [] if own.fastest_dim else [{"unroll_factor_inner_reduction": 2 * own.unroll_factor_inner_reduction}]


def _changed(fusion: Fusion, fast_math: bool, changes: dict[str, Any]) -> Scheduled:
    from nvfuser_direct import schedule

    own = _own_choice(fusion)
    assert own is not None
    fd, kind, parameters = own
    compiling = parameters.cparams
    for name, value in changes.items():
        setattr(compiling if name == "maxrregcount" else parameters, name, value)
    schedule.schedule(fd.fusion, kind, parameters)
    return Scheduled(fusion, fd, parameters.lparams, compiling, kind, fast_math)
