"""Checks a new kernel's values against torch's. nvFuser's schedules have given wrong ones with no error."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from explorer.execute.difference import count_far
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
_FAR_SHARE = 0.05  # of an output's elements. With this many far off, the kernel is wrong
_NOISE_MARGIN = 8
_REARRANGING = ("view", "transpose", "cat", "pad", "slice", "strided_slice")
_ALIGNMENT = 64  # bytes, which every new tensor has


def check_values(recipe: Recipe, inputs: list[torch.Tensor], run: Run) -> None:
    """Raises if `run` puts values in other places than torch does.

    Only a recipe that reduces or rearranges is checked, and only where there is memory for it.
    Float inputs are drawn afresh, since a program's own can be all alike.
    """
    rows = [PRIMITIVES[step.primitive] for step in recipe.steps]
    moves_values = any(row.is_reduction or row.name in _REARRANGING for row in rows)
    if moves_values and not any(row.is_random for row in rows) and _has_room(recipe):
        with contextlib.suppress(torch.OutOfMemoryError):  # the kernel itself may still fit
            _check_outputs(simplified(recipe), inputs, run)


def _has_room(recipe: Recipe) -> bool:
    elements = max(max(spec.numel, spec.span) for spec in recipe.specs)
    return elements <= _SMALL or elements * _BYTES_AN_ELEMENT <= torch.cuda.mem_get_info(recipe.device)[0]


def _check_outputs(recipe: Recipe, inputs: list[torch.Tensor], run: Run) -> None:
    with random_state_kept(recipe.device):
        inputs = [_drawn(each) if each.dtype in FLOATS and each.numel() else each for each in inputs]
    for at, (got, expected) in enumerate(zip(run(inputs), run_in_torch(recipe, *inputs), strict=True)):
        if _is_near(got, expected):
            continue
        with contextlib.suppress(torch.OutOfMemoryError):  # then nothing excuses the difference
            if _is_near(got, expected, _noise(recipe, inputs, at, expected)):
                continue
        raise RuntimeError(f"its kernel gave other values than torch does for output {at}")


def _drawn(like: torch.Tensor) -> torch.Tensor:
    """Makes a random tensor with the strides and the alignment of `like`, so that it gets the same kernel."""
    spec, offset = TensorSpec.of(like), like.data_ptr() % _ALIGNMENT // like.itemsize
    flat = torch.empty(offset + spec.span, dtype=spec.dtype, device=spec.device)
    return flat.uniform_(0.5, 1.5).as_strided(spec.shape, spec.stride, offset)


def _is_near(got: torch.Tensor, expected: torch.Tensor, noise: float = 0.0) -> bool:
    if expected.dtype not in FLOATS or expected.numel() < _FEWEST_ELEMENTS:
        return True
    # Drawn inputs may overflow, or leave an op's domain. That misplaces nothing, so such results count as 0.
    got, expected = (each.float().nan_to_num(0, 0, 0) for each in (got, expected))
    atol = _FAR * expected.abs().mean().item() + _NOISE_MARGIN * noise
    return count_far(got, expected, atol=atol, rtol=_FAR) / expected.numel() < _FAR_SHARE


def _noise(recipe: Recipe, inputs: list[torch.Tensor], at: int, expected: torch.Tensor) -> float:
    """Estimates how far output number `at` typically moves when every step rounds another way.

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
