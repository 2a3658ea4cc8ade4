"""Whether a runner gives eager's results."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import Any

import torch

from explorer.execute.difference import Gap, gap
from explorer.graph.spec import TensorSpec
from explorer.measure.sandbox import Results, Sandbox
from explorer.results.values import Agreement

# A few roundings' worth, by the coarsest dtype that the program computes in.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4, torch.float64: 1e-9}
ROUNDING_ALLOWANCE = 3  # times eager's own distance from a more precise run
_REDRAWS = 30

Key = tuple[str, str]


def tolerance_for(dtypes: Collection[torch.dtype]) -> float:
    return max((TOLERANCES.get(dtype.to_real(), 0.0) for dtype in dtypes), default=0.0)


class EagerResults:
    """Holds eager's results, and compares other runners with them."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._tolerance = tolerance_for(sandbox.facts.dtypes)
        self._expected = sandbox.results(sandbox.subject.fn)
        self._random: set[Key] = set()
        self._doubt = ""
        self._redraw()

    def compare(self, fn: Callable[..., Any]) -> Agreement:
        actual, expected = self._sandbox.results(fn), self._expected
        if problem := self._mismatch_in_form(actual):
            return Agreement("wrong", None, self._tolerance, problem)
        gaps = {key: gap(actual[key], expected[key]) for key in expected if key not in self._random}
        beyond = [key for key in gaps if not gaps[key].relative <= self._tolerance]
        for _ in range(_REDRAWS if self._sandbox.is_random else 0):  # two draws of a few coins can agree by chance
            if not self._random.issuperset(beyond):
                self._redraw()
        gaps = {key: found for key, found in gaps.items() if key not in self._random}
        beyond = [key for key in beyond if key in gaps]
        errors = _pooled(gaps)
        if wrong := [key for key in beyond if not self._is_rounding(key, actual[key])]:
            return self._wrong(wrong, gaps, errors)
        if not gaps:
            cause = "all depend on random numbers" if self._random else "hold no tensor"
            detail = f"Values are not compared with eager's: the results {cause}. Shapes and dtypes match."
            return Agreement("not compared", None, self._tolerance, detail)
        groups = ", ".join(dict.fromkeys(group for group, _ in gaps))
        detail = (
            f"Error is ‖result − eager‖ / ‖eager‖ over the {groups}; each tensor may differ by {self._tolerance:g}."
        )
        if beyond:
            detail += f" {len(beyond)} of {len(gaps)} differ by more, within eager's own rounding error"
            ours, eagers = (
                _together(gap(results[key], self._precise[key]) for key in beyond) for results in (actual, expected)
            )
            detail += f": against a more precise run they are off by {ours:.1e}, and eager's by {eagers:.1e}."
        if self._random:
            detail += f" {len(self._random)} of {len(expected)} depend on random numbers and are not compared."
        return Agreement("match", max(errors.values(), default=None), self._tolerance, detail, errors)

    def _wrong(self, keys: list[Key], gaps: dict[Key, Gap], errors: dict[str, float]) -> Agreement:
        worst = max(keys, key=lambda key: gaps[key].relative)
        error = gaps[worst].relative
        others = f" {len(keys) - 1} more are wrong too." if len(keys) > 1 else ""
        if not math.isfinite(error):
            detail = f"{worst[1]} and eager's differ in where they are NaN or infinite.{others}"
            return Agreement("wrong", None, self._tolerance, detail, errors)
        detail = f"{worst[1]} differs from eager's by {error:.1e} of its norm, and {self._tolerance:g} is allowed."
        return Agreement("wrong", error, self._tolerance, detail + others + self._doubt, errors)

    def _mismatch_in_form(self, actual: Results) -> str | None:
        for _, name in sorted(actual.keys() ^ self._expected.keys()):
            return f"{name} is there in only one of this run and eager's."
        for key, expected in self._expected.items():
            ours = actual[key]
            if (ours.shape, ours.dtype, ours.device) != (expected.shape, expected.dtype, expected.device):
                return f"{key[1]} is {TensorSpec.of(ours)}, and eager's is {TensorSpec.of(expected)}."
            if key in self._random and expected.isfinite().all() and not ours.isfinite().all():
                return f"{key[1]} has NaN or infinite values, and eager's has none."
        return None

    def _redraw(self) -> None:
        """What changes between eager runs depends on random numbers, which a fused kernel draws differently."""
        if self._sandbox.is_random:
            again = self._sandbox.results(self._sandbox.subject.fn)
            unsettled = self._expected.keys() - self._random
            self._random |= {key for key in unsettled if gap(again[key], self._expected[key]).distance}

    def _is_rounding(self, key: Key, actual: torch.Tensor) -> bool:
        """Fusion skips eager's intermediate rounding, so where they differ it may be eager that is off."""
        precise = self._precise.get(key)
        if precise is None or precise.shape != actual.shape:
            return False
        ours, eagers = gap(actual, precise), gap(self._expected[key], precise)
        return ours.relative <= self._tolerance or ours.distance <= ROUNDING_ALLOWANCE * eagers.distance < math.inf

    @cached_property
    def _precise(self) -> Results:
        is_half = self._tolerance > TOLERANCES[torch.float32]
        try:
            return self._sandbox.precise_results(torch.float32 if is_half else torch.float64)
        except RuntimeError as error:  # the program fixes its own dtypes, or does not fit in memory when widened
            cause = "ran out of memory" if isinstance(error, torch.OutOfMemoryError) else "failed"
            self._doubt = f" It may be eager that is off: the more precise run that would tell {cause}."
            return {}


def _together(gaps: Iterable[Gap]) -> float:
    """The error of several tensors, taken as one."""
    return Gap(*(math.hypot(*parts) for parts in zip(*gaps, strict=True))).relative


def _pooled(gaps: dict[Key, Gap]) -> dict[str, float]:
    groups = dict.fromkeys(group for group, _ in gaps)
    errors = {group: _together(found for key, found in gaps.items() if key[0] == group) for group in groups}
    return {group: error for group, error in errors.items() if math.isfinite(error)}
