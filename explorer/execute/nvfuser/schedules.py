"""Schedules other than nvFuser's own choice, for a stage that is one kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from explorer.execute.nvfuser.fusion import Scheduled, definition
from explorer.execute.nvfuser.stage import Stage
from explorer.execute.nvfuser.tiles import RUN_BYTES, can_be_tiled, tiled

_ALL_REGISTERS = 255


def variations(stage: Stage) -> Iterator[tuple[str, Callable[[], Scheduled | None]]]:
    """Each is a description and a builder. A builder may fail, or give None."""
    if can_be_tiled(stage):
        for run_bytes in RUN_BYTES:
            yield f"register tiles, {run_bytes} bytes wide", functools.partial(tiled, stage, run_bytes)
    if own := _own_choice(stage):
        for changes in _changes(*own[1:]):
            label = ", ".join(f"{name}={value}" for name, value in changes.items() if name != "maxrregcount")
            yield f"the {own[1].name} scheduler with {label}", functools.partial(_changed, stage, changes)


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


def _changed(stage: Stage, changes: dict[str, Any]) -> Scheduled:
    from nvfuser_direct import schedule

    own = _own_choice(stage)
    assert own is not None
    fd, kind, parameters = own
    compiling = parameters.cparams
    for name, value in changes.items():
        setattr(compiling if name == "maxrregcount" else parameters, name, value)
    schedule.schedule(fd.fusion, kind, parameters)
    return Scheduled(stage, fd, parameters.lparams, compiling, kind)
