"""Tries a new kernel against torch, since nvFuser's schedules for reductions have given wrong values with no error."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from explorer.execute.layout import Run
from explorer.execute.recipes.algebra import simplified
from explorer.execute.tuning.race import random_state_kept
from explorer.graph.recipe import Recipe
from explorer.graph.spec import TensorSpec
from explorer.primitives.definition import HALVES
from explorer.primitives.table import FLOATS, PRIMITIVES, run_in_torch

_SMALL = 2**24  # elements, for which there is taken to be room
_BYTES_AN_ELEMENT = 128  # must be free, so that torch's run in float32 takes only a part of what is left
_FEWEST_ELEMENTS = 8
_FAR = 0.05  # of an element and of its neighbours. This looks for misplaced values, and not for rounding
_NOISE_MARGIN = 8
_REARRANGING = ("view", "transpose", "cat", "pad")
_ALIGNMENT = 64  # bytes, which every new tensor has


def check_values(recipe: Recipe, inputs: list[torch.Tensor], run: Run) -> None:
    """Floats are drawn afresh, since a program's own can be all alike."""
    rows = [PRIMITIVES[step.primitive] for step in recipe.steps]
    moves_values = any(row.is_reduction or row.name in _REARRANGING for row in rows)
    if moves_values and not any(row.is_random for row in rows) and _has_room(recipe):
        with contextlib.suppress(torch.OutOfMemoryError):  # the kernel itself may still fit
            _compare(simplified(recipe), inputs, run)


def _has_room(recipe: Recipe) -> bool:
    elements = max(max(spec.numel, spec.span) for spec in recipe.specs)
    return elements <= _SMALL or elements * _BYTES_AN_ELEMENT <= torch.cuda.mem_get_info(recipe.device)[0]


def _compare(recipe: Recipe, inputs: list[torch.Tensor], run: Run) -> None:
    with random_state_kept(recipe.device):
        inputs = [_drawn(each) if each.dtype in FLOATS and each.numel() else each for each in inputs]
    for at, (got, expected) in enumerate(zip(run(inputs), run_in_torch(recipe, *inputs), strict=True)):
        if _share_far(got, expected) <= _FAR:
            continue
        with contextlib.suppress(torch.OutOfMemoryError):  # then nothing excuses the difference
            if _share_far(got, expected, _noise(recipe, inputs, at, expected)) <= _FAR:
                continue
        raise RuntimeError(f"its kernel gave other values than torch does for output {at}")


def _drawn(like: torch.Tensor) -> torch.Tensor:
    """It is as far out of alignment as `like`, so that it gets the same kernel."""
    spec, offset = TensorSpec.of(like), like.data_ptr() % _ALIGNMENT // like.itemsize
    flat = torch.empty(offset + spec.span, dtype=spec.dtype, device=spec.device)
    return flat.uniform_(0.5, 1.5).as_strided(spec.shape, spec.stride, offset)


def _share_far(got: torch.Tensor, expected: torch.Tensor, noise: float = 0.0) -> float:
    if expected.dtype not in FLOATS or expected.numel() < _FEWEST_ELEMENTS:
        return 0.0
    got, expected = (each.float().nan_to_num(0, 0, 0) for each in (got, expected))
    allowed = _FAR * (expected.abs() + expected.abs().mean()) + _NOISE_MARGIN * noise
    return ((got - expected).abs() > allowed).float().mean().item()


def _noise(recipe: Recipe, inputs: list[torch.Tensor], at: int, expected: torch.Tensor) -> float:
    """How far output number `at` typically moves when every step rounds another way.

    A result that cancels, such as the variance of equal values, is nothing but rounding error, and may differ so far.
    """

    def jittered(value: Any) -> Any:
        if not torch.is_tensor(value) or value.dtype not in FLOATS - HALVES:
            return value
        return value * (1 + torch.finfo(value.dtype).eps * value.new_empty(value.shape).normal_())

    with random_state_kept(recipe.device):
        values = list(map(jittered, inputs))  # so that the repeats of an expanded input differ too
        for step in recipe.steps:
            values.append(jittered(PRIMITIVES[step.primitive].in_torch(step.spec, *step.bind(values))))
    return (values[recipe.outputs[at]].double() - expected).nan_to_num(0, 0, 0).square().mean().sqrt().item()
