"""Raises for the values that eager refuses: at once on a CPU, and through the device's own assertion elsewhere."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from explorer.errors import ExplorerError
from explorer.execute.launching.assertions import assert_between, assert_index
from explorer.graph.ops import label
from explorer.primitives.checks import Between, Check, Index
from explorer.primitives.graph import PrimitiveGraph


class BadValue(ExplorerError, IndexError, RuntimeError):
    """A value that an op refuses. Eager raises an IndexError or a RuntimeError, so a handler of either catches it."""


def checker(primitives: PrimitiveGraph, check: Check) -> Callable[[torch.Tensor], None]:
    """Gives the function that makes the check, on the tensor of `check.value`."""
    allowed, op = check.allowed, label(primitives.graph, check.op)
    is_on_cpu = primitives.nodes[check.value].spec.device.type == "cpu"
    if isinstance(allowed, Index):
        if is_on_cpu:
            return partial(_check_index, op, allowed)
        return partial(assert_index, size=allowed.size, wraps=allowed.wraps, ignored=allowed.ignored)
    if isinstance(allowed, Between):
        if is_on_cpu:
            return partial(_check_between, op, allowed)
        return partial(assert_between, low=allowed.low, high=allowed.high)
    return partial(_check_divisor, op)


def _check_index(op: str, allowed: Index, index: torch.Tensor) -> None:
    if allowed.ignored is not None:
        index = index * (index.long() != allowed.ignored)
    for position in map(int, index.aminmax()):
        if not allowed.low <= position < allowed.size:
            raise BadValue(f"The index {position} is out of range for {op}, which has {allowed.size} to choose from.")


def _check_between(op: str, allowed: Between, values: torch.Tensor) -> None:
    for value in map(float, values.detach().aminmax()):
        if not allowed.low <= value <= allowed.high:
            raise BadValue(f"{op} takes values between {allowed.low} and {allowed.high}, and was given {value}.")


def _check_divisor(op: str, divisor: torch.Tensor) -> None:
    if not divisor.all():
        raise BadValue(f"ZeroDivisionError: {op} divides a whole number by zero.")
