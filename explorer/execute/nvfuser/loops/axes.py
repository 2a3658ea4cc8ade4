"""Axes: the factors of dimensions, which reshapes only regroup. Over them every view is a matter of strides."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass


class Unfit(Exception):
    """The recipe is not a loop nest of a kind that we schedule."""


@dataclass(eq=False)
class Axis:
    size: int
    parts: tuple[Axis, ...] = ()  # what it has become, outermost first

    def split(self, inner: int) -> tuple[Axis, ...]:
        self.parts = Axis(self.size // inner), Axis(inner)
        return self.parts


Strides = Mapping[Axis, int]


def new_dimension(size: int) -> tuple[Axis, ...]:
    return (Axis(size),) if size > 1 else ()


def current(axes: Iterable[Axis]) -> list[Axis]:
    return [part for axis in axes for part in (current(axis.parts) if axis.parts else [axis])]


def size_of(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def unify(first: Sequence[Axis], second: Sequence[Axis]) -> None:
    """Makes them the same axes, splitting where one is coarser."""
    while (first := current(first)) and (second := current(second)):
        small, large = sorted((first[0], second[0]), key=lambda axis: axis.size)
        if large.size % small.size:
            raise Unfit
        if small is large:
            first, second = first[1:], second[1:]
        else:
            large.parts = small, *new_dimension(large.size // small.size)


def strides_along(dimensions: Iterable[tuple[Sequence[Axis], int]]) -> dict[Axis, int]:
    """From each dimension's axes and stride. An expanded dimension is left out."""
    found = {}
    for axes, stride in dimensions:
        for axis in reversed(current(axes) if stride else ()):
            found[axis] = stride
            stride *= axis.size
    return found


def packed(axes: Container[Axis], order: Sequence[Axis]) -> Strides:
    return strides_along([([axis for axis in order if axis in axes], 1)])


def refreshed(strides: Strides) -> dict[Axis, int]:
    return strides_along(([axis], stride) for axis, stride in strides.items())


def merged(axes: Sequence[Axis], walks: Sequence[Strides]) -> list[list[Axis]]:
    """As dimensions, each of neighbouring axes that no walk tells apart."""
    dimensions: list[list[Axis]] = []
    for axis in axes:
        if dimensions and all(walk.get(dimensions[-1][-1], 0) == walk.get(axis, 0) * axis.size for walk in walks):
            dimensions[-1].append(axis)
        else:
            dimensions.append([axis])
    return dimensions or [[]]
