"""Puts each kernel of some steps on the launch of a plan that it ran."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TypeVar

import numpy as np

from explorer.cost.groups import Group
from explorer.trace.alignment import align
from explorer.trace.calls import Call, calls_of
from explorer.trace.events import Kernel
from explorer.trace.expected import Expected
from explorer.trace.laps import Ran, is_sure, laps_of, passes_in, ran_as, true_laps
from explorer.trace.likeness import NAMED, Likeness
from explorer.trace.names import COMMUNICATION, plain_name, short_name

MOST_STEPS = 8  # of a longer trace, this many are placed, spread evenly
_MOST_PAIRS = 10**8  # of a call and a launch to align, beyond the first step's
_NEAR = 12  # how far from its place a call is looked for, if no sizes vouch for it
_AS_GOOD = 0.9  # of the shapes that the best step shares with the plan

Timed = TypeVar("Timed", Call, Expected)


@dataclass(eq=False)
class Placement:
    """What became of the kernels of `steps` steps.

    passes: how often they went through the plan.
    surplus: those of the `left_over` that ran a launch of the plan more often than that.
    intruders: those that ran in the middle of a pass.
    moved: the time of the library calls that ran far from their place in the plan.
    """

    expected: Sequence[Expected]
    has_varying_sizes: bool
    steps: int = 0
    passes: int = 0
    moved: float = 0.0
    runs: list[Ran] = field(default_factory=list)
    left_over: list[Call] = field(default_factory=list)
    surplus: list[Call] = field(default_factory=list)
    intruders: list[Call] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum(run.seconds for run in self.runs)

    @property
    def matched(self) -> float:
        placed = self.seconds
        return placed and placed / (placed + sum(call.seconds for call in self.left_over))

    def seconds_where(self, same_sizes: bool | None) -> float:
        return sum(run.seconds for run in self.runs if run.same_sizes is same_sizes)

    def by_group(self) -> dict[Group, list[Ran]]:
        runs = defaultdict(list)
        for run in self.runs:
            runs[self.expected[run.item].group].append(run)
        return dict(runs)


def place(steps: Sequence[Sequence[Kernel]], expected: Sequence[Expected]) -> Placement:
    """A step may go through the plan several times, as with micro-batches, or several steps through it once."""
    expected = _with_casts_sorted(expected, lambda each: plain_name(each.name) == "copy")
    sizes = [frozenset(op.shapes for kernel in step for op in kernel.ops[-1:] if op.shapes) for step in steps]
    likeness, placement = Likeness(expected), Placement(expected, len(set(sizes)) > 1)
    names = likeness.names
    together = min(max(round(len(expected) / max(len(calls_of(steps[0], names)), 1)), 1), len(steps))
    if together == 1:  # where batches vary, those of the plan's sizes are taken
        planned = {each.shapes for each in expected}
        shared = [len(own & planned) for own in sizes]
        least = _AS_GOOD * max(shared)
        steps = [step for step, count in zip(steps, shared, strict=True) if count >= least]
    firsts = range(0, len(steps) - together + 1, together)
    most = min(max(_MOST_PAIRS // max(len(expected), 1) ** 2, 1), MOST_STEPS)
    for first in firsts[:: math.ceil(len(firsts) / most)]:
        calls = calls_of((kernel for step in steps[first : first + together] for kernel in step), names)
        placement.steps += together
        if expected:
            _place_calls(_with_casts_sorted(calls, _is_cast), likeness, placement)
        else:
            placement.left_over += calls
    return placement


def _is_cast(call: Call) -> bool:
    return plain_name(call.op.name) == "copy" if call.op else short_name(call.main.name).endswith(("_copy", "DtoD"))


def _with_casts_sorted(launches: Sequence[Timed], is_cast: Callable[[Timed], bool]) -> list[Timed]:
    """Autocast casts an op's operands in the order that a C++ compiler chose, so both sides are put in one order."""
    runs = groupby(launches, is_cast)
    return [each for is_run, own in runs for each in (sorted(own, key=lambda cast: cast.seconds) if is_run else own)]


def _place_calls(calls: list[Call], likeness: Likeness, placement: Placement) -> None:
    expected, before = placement.expected, [None, *calls]
    matches = align(len(calls), len(expected), lambda at: likeness.scores(calls[at], before[at]))
    laps = true_laps(laps_of(calls, matches, expected), expected)
    in_order = [run for lap in laps for run in lap]
    passes = passes_in(in_order, expected)
    room, placed = np.full(len(expected), passes), set[Call]()

    def keep(run: Ran) -> None:
        if room[run.item] and run.calls[0] not in placed:
            room[run.item] -= 1
            placement.runs.append(run)
            placed.update(run.calls)

    # A call that fits badly may only have swapped places with a neighbour, so it waits for those that surely fit.
    for run in in_order:
        if is_sure(run, expected[run.item]):
            keep(run)
    latest = next((match.item for match in matches if match), 0)
    for call, match in zip(calls, matches, strict=True):
        latest = match.item if match else latest
        if call not in placed and room.any() and (found := _out_of_order(call, latest, room, likeness, expected)):
            keep(found)
            if expected[found.item].is_library and abs(found.item - latest) > 2 * _NEAR:
                placement.moved += found.seconds
    for run in in_order:
        keep(run)

    positions = {call: at for at, call in enumerate(calls)}
    inside = {call for lap in laps for call in calls[positions[lap[0].calls[0]] : positions[lap[-1].calls[0]]]}
    fitting = {call for run in in_order if run.is_named and is_sure(run, expected[run.item]) for call in run.calls}
    placement.passes += passes
    for call in calls:
        if call not in placed:
            placement.left_over.append(call)
            if call in fitting:
                placement.surplus.append(call)
            elif call in inside and call.kind != COMMUNICATION:
                placement.intruders.append(call)


def _out_of_order(
    call: Call, latest: int, room: np.ndarray, likeness: Likeness, expected: Sequence[Expected]
) -> Ran | None:
    """The best launch nearby that still lacks a run. Two versions of torch may order launches otherwise."""
    scores, distances = likeness.scores(call)[0], abs(np.arange(len(room)) - latest)
    fits = (room > 0) & (scores > np.where(distances <= _NEAR, NAMED - 1, NAMED))
    if not fits.any():
        return None
    item = int(np.where(fits, scores - distances / (distances + 4 * _NEAR), -np.inf).argmax())
    return ran_as(item, [call], expected[item])
