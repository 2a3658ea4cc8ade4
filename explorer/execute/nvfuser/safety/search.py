"""Searches for integers that meet a set of inequalities, by narrowing each variable's range and then halving one."""

from __future__ import annotations

from collections.abc import Sequence

from explorer.execute.nvfuser.safety.integers import Division, Divisions, Sum, Variable

MOST_STEPS = 400_000  # inequalities looked at, which is about a second's work

_Ranges = dict[Variable, tuple[int, int]]


class TooHard(Exception):
    """The search ran out of steps, with no answer either way."""


def example(goal: Sum, conditions: Sequence[Sum], divisions: Divisions) -> dict[Variable, int] | None:
    """Values for which the goal and every condition are at least 0, or None if there are none."""
    if goal.most < 0:
        return None
    return _Search(goal, conditions, divisions).run()


class _Search:
    def __init__(self, goal: Sum, conditions: Sequence[Sum], divisions: Divisions) -> None:
        self._divisions = divisions.behind([goal, *conditions])
        self._sums = [goal, *conditions]
        for division in self._divisions:
            rest = division.numerator - Sum.of(division.quotient) * division.divisor - Sum.of(division.remainder)
            self._sums += [rest, -rest]
        of_goal = [goal, *(division.numerator for division in divisions.behind([goal]))]
        self._of_goal = {variable for each in of_goal for variable, _ in each.terms}
        self._steps = 0

    def run(self) -> dict[Variable, int] | None:
        waiting = [{v: (v.least, v.most) for each in self._sums for v, _ in each.terms}]
        while waiting:
            ranges = waiting.pop()
            if not self._narrow(ranges):
                continue
            unsettled = [variable for variable, (least, most) in ranges.items() if least < most]
            if not unsettled:
                return {variable: least for variable, (least, _) in ranges.items()}
            # The goal's own come first: halving the others would meet the same dead end again and again.
            chosen = min(unsettled, key=lambda v: (v not in self._of_goal, ranges[v][1] - ranges[v][0], v.name))
            least, most = ranges[chosen]
            middle = (least + most) // 2
            waiting += [ranges | {chosen: (middle + 1, most)}, ranges | {chosen: (least, middle)}]
        return None

    def _narrow(self, ranges: _Ranges) -> bool:
        """Takes from each range what the inequalities rule out. False if they cannot all hold."""
        before = None
        while ranges != before:
            before = dict(ranges)
            signs = [each for division in self._divisions for each in _signs(division, ranges)]
            self._steps += len(self._sums) + len(signs)
            if self._steps > MOST_STEPS:
                raise TooHard
            if not all(_narrow_by(each, ranges) for each in (*self._sums, *signs)):
                return False
        return True


def _narrow_by(inequality: Sum, ranges: _Ranges) -> bool:
    slack = _most(inequality, ranges)
    if slack < 0:
        return False
    for variable, weight in inequality.terms:
        least, most = ranges[variable]
        reach = slack // abs(weight)
        if reach < most - least:
            ranges[variable] = (most - reach, most) if weight > 0 else (least, least + reach)
    return True


def _most(value: Sum, ranges: _Ranges) -> int:
    return value.constant + sum(weight * ranges[variable][weight > 0] for variable, weight in value.terms)


def _signs(division: Division, ranges: _Ranges) -> list[Sum]:
    """What follows from a remainder's having the sign of its numerator."""
    if division.remainder.least == 0:
        return []
    follows = []
    for sign in (1, -1):
        numerator, remainder = division.numerator * sign, Sum.of(division.remainder) * sign
        if _most(-numerator, ranges) <= 0:
            follows.append(remainder)
        if _most(-remainder, ranges) < 0:
            follows.append(numerator)
    return follows
