"""Integer expressions as a kernel computes them: weighted sums of variables, quotients and remainders."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Variable:
    """Takes any value from `least` to `most`, such as a thread's number or a loop's counter."""

    name: str
    least: int
    most: int


@dataclass(frozen=True, eq=False)
class Division:
    """Ties two variables to a numerator as C's `/` and `%` do: a remainder has its numerator's sign."""

    numerator: Sum
    divisor: int
    quotient: Variable
    remainder: Variable


@dataclass(frozen=True)
class Sum:
    constant: int = 0
    terms: frozenset[tuple[Variable, int]] = frozenset()

    @classmethod
    def of(cls, variable: Variable) -> Sum:
        return cls(0, frozenset([(variable, 1)]))

    def __add__(self, other: Sum | int) -> Sum:
        if isinstance(other, int):
            return Sum(self.constant + other, self.terms)
        weights = dict(self.terms)
        for variable, weight in other.terms:
            weights[variable] = weights.get(variable, 0) + weight
        return Sum(self.constant + other.constant, frozenset(term for term in weights.items() if term[1]))

    def __mul__(self, factor: int) -> Sum:
        terms = frozenset((variable, weight * factor) for variable, weight in self.terms if factor)
        return Sum(self.constant * factor, terms)

    def __neg__(self) -> Sum:
        return self * -1

    def __sub__(self, other: Sum | int) -> Sum:
        return self + -other

    @property
    def least(self) -> int:
        return self.constant + sum(weight * (v.least if weight > 0 else v.most) for v, weight in self.terms)

    @property
    def most(self) -> int:
        return self.constant + sum(weight * (v.most if weight > 0 else v.least) for v, weight in self.terms)

    @property
    def common_factor(self) -> int:
        """A number that divides every value of the sum."""
        return math.gcd(self.constant, *(weight for _, weight in self.terms))


def ranging(name: str, least: int, most: int) -> Sum:
    """A new variable, or a constant if it has only one value."""
    return Sum(least) if least >= most else Sum.of(Variable(name, least, most))


class Divisions:
    """The divisions of one kernel. Equal ones share their variables."""

    def __init__(self) -> None:
        self._made: dict[tuple[Sum, int], Division] = {}
        self._by_result: dict[Variable, Division] = {}

    def divided(self, numerator: Sum, divisor: int) -> tuple[Sum, Sum]:
        """The quotient and the remainder, for a positive divisor."""
        common = math.gcd(numerator.common_factor, divisor)
        if common > 1 or divisor == 1:
            terms = frozenset((variable, weight // common) for variable, weight in numerator.terms)
            reduced = Sum(numerator.constant // common, terms)
            quotient, remainder = (reduced, Sum()) if common == divisor else self.divided(reduced, divisor // common)
            return quotient, remainder * common
        least, most = _truncated(numerator.least, divisor), _truncated(numerator.most, divisor)
        if least == most:
            return Sum(least), numerator - least * divisor
        if (numerator, divisor) not in self._made:
            rest = Variable("remainder", 0 if numerator.least >= 0 else 1 - divisor, divisor - 1)
            made = Division(numerator, divisor, Variable("quotient", least, most), rest)
            self._made[numerator, divisor] = self._by_result[made.quotient] = self._by_result[made.remainder] = made
        division = self._made[numerator, divisor]
        return Sum.of(division.quotient), Sum.of(division.remainder)

    def behind(self, sums: Iterable[Sum]) -> list[Division]:
        """The divisions that these sums depend on, however deeply."""
        found: dict[Division, None] = {}
        waiting = list(sums)
        while waiting:
            for variable, _ in waiting.pop().terms:
                if (division := self._by_result.get(variable)) and division not in found:
                    found[division] = None
                    waiting.append(division.numerator)
        return list(found)

    def without_remainders(self, value: Sum) -> Sum:
        """The same value, with each remainder written as its numerator less a multiple of its quotient."""
        for variable, weight in value.terms:
            if (division := self._by_result.get(variable)) and variable is division.remainder:
                rest = self.without_remainders(division.numerator) - Sum.of(division.quotient) * division.divisor
                value += (rest - Sum.of(variable)) * weight
        return value


def _truncated(numerator: int, divisor: int) -> int:
    return numerator // divisor if numerator >= 0 else -(-numerator // divisor)
