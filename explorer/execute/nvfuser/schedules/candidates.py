"""Schedules other than nvFuser's own choice, for a stage that is one kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from explorer.execute.nvfuser.fusion import Fusion, Scheduled, definition
from explorer.execute.nvfuser.native.bridge import bridge
from explorer.execute.nvfuser.rewrites.arrangements import is_large
from explorer.execute.nvfuser.schedules.rows import by_rows, thread_counts
from explorer.execute.nvfuser.schedules.tiles import tile_widths, tiled
from explorer.execute.nvfuser.stage import Stage, with_loads_cached

SLOW_LAUNCH_BYTES = 128 << 20  # without the bridge, a fixed schedule takes as long to launch as to move this much
MAX_DEFAULT_THREADS = 256  # for a row. With more, too few blocks fit on a multiprocessor
MAX_THREADS = 1024
_ALL_REGISTERS = 255


@dataclass(frozen=True)
class Variation:
    label: str
    stage: Stage
    make: Callable[[], Fusion | Scheduled | None]  # it may fail, or give None


def known_to_win(stage: Stage, fast_math: bool) -> Variation | None:
    """A schedule of ours that needs no trial."""
    first = next(_ours(stage, fast_math, MAX_DEFAULT_THREADS), None) if is_large(stage.recipe) else None
    return first if first and (stage.recipe.moved_bytes >= SLOW_LAUNCH_BYTES or bridge()) else None


def _ours(stage: Stage, fast_math: bool, most_threads: int) -> Iterator[Variation]:
    for run_bytes in tile_widths(stage):
        yield Variation(f"register tiles, {run_bytes} bytes wide", stage, partial(tiled, stage, fast_math, run_bytes))
    for threads in thread_counts(stage):
        if threads <= most_threads:
            yield Variation(f"{threads} threads for each row", stage, partial(by_rows, stage, fast_math, threads))


def variations(stage: Stage, fast_math: bool) -> Iterator[Variation]:
    yield from _ours(stage, fast_math, MAX_THREADS)
    if not tile_widths(stage) and (own := _own_choice(stage)):
        if own[1].name != "reduction":  # that scheduler never looks at how a load is used
            cached = with_loads_cached(stage)
            yield Variation("nvFuser's schedule with cached loads", cached, partial(Fusion, cached, fast_math))
        for changes in _changes(*own[1:]):
            settings = ", ".join(f"{name}={value}" for name, value in changes.items() if name != "maxrregcount")
            make = partial(_changed, stage, fast_math, changes)
            yield Variation(f"the {own[1].name} scheduler with {settings}", stage, make)


def _own_choice(stage: Stage) -> tuple[Any, Any, Any] | None:
    from nvfuser_direct import schedule

    fd = definition(stage)
    inputs = [spec.empty() for spec, _ in stage.operands]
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


def _changed(stage: Stage, fast_math: bool, changes: dict[str, Any]) -> Scheduled:
    from nvfuser_direct import schedule

    own = _own_choice(stage)
    assert own is not None
    fd, kind, parameters = own
    compiling = parameters.cparams
    for name, value in changes.items():
        setattr(compiling if name == "maxrregcount" else parameters, name, value)
    schedule.schedule(fd.fusion, kind, parameters)
    return Scheduled(stage, fd, parameters.lparams, compiling, kind, fast_math)
