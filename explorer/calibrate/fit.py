"""Fits each class of kernel's rates to the samples. A class with few samples stays near the class above it."""

from __future__ import annotations

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy

from explorer.calibrate.host import fitted_host
from explorer.calibrate.samples import Sample
from explorer.calibrate.subjects import body_of, op_calls
from explorer.cost.calibration import DEFAULT_CARD, Calibration, Rates
from explorer.cost.fused_work import Body
from explorer.cost.op_call import OpCall
from explorer.cost.pricing import work_of
from explorer.cost.work import Work
from explorer.errors import ExplorerError
from explorer.graph.cards import Card, card_named

_FIRST_GUESS = Rates(1.2, 1.5, 1, 0.01, 2e-6, 1)
_FEWEST = 4  # samples for a class of its own. Fused kernels are slow to compile, and make do with two
_PULL = 0.2  # towards the guess: a factor of e away costs as much as one sample that is 20% off
_KNOWN_PULL, _SAME_CHIP_PULL = 0.3, 2.0  # the same, where the default card has the class
_ONLY_A_LAUNCH = 4e-6  # seconds
_OUTLIER = 0.15
# A step's total is mostly its long kernels, so a long sample weighs as this power of its time, up to a limit.
_LENGTH_COUNTS, _HEAVIEST = 0.3, 3
_FASTEST = math.log(0.9)  # of the data sheet's time for the bytes, which only the cache can beat
_STAGES = {"transposes": re.compile("(?i)nchwTo|ToNchw"), "bias": re.compile("^(add|sum)$")}  # by the kernel's name


class Point(NamedTuple):
    work: Work
    seconds: float
    kernels: int


def points_of(samples: Sequence[Sample], card: Card) -> Iterator[Point]:
    """In a program an operand is in the cache only sometimes, so a time lies between the cold one and the warm."""
    timed = [sample for sample in samples if sample.get("cold") and sample.get("warm")]
    ops, fused = ([sample for sample in timed if key in sample] for key in ("op", "recipe"))
    subjects: list[OpCall | Body] = [*op_calls(ops), *(body_of(sample["recipe"]) for sample in fused)]
    for sample, subject in zip([*ops, *fused], subjects, strict=True):
        works = work_of(subject, card, matmul_tf32=sample["family"] == "tf32", convolution_tf32=True)
        if not works:  # it is unpriced
            continue
        cold, warm = (_by_stage(sample[cache], works) for cache in ("cold", "warm"))
        yield from (
            Point(work, math.sqrt(sum(cold[work]) * sum(warm[work])), len(warm[work])) for work in warm if cold[work]
        )


def _by_stage(kernels: Sequence[tuple[str, float]], works: Sequence[Work]) -> dict[Work, list[float]]:
    times = defaultdict(list)
    for name, seconds in kernels:
        times[next((work for work in works[1:] if _STAGES[work.classes[0]].search(name)), works[0])].append(seconds)
    return times


def fitted_rates(points: Sequence[Point], known: Mapping[str, Rates], known_pull: float) -> dict[str, Rates]:
    """A class's first guess is the class above it, moved as far as the two are apart in the `known` rates."""
    members: dict[str, list[Point]] = defaultdict(list)
    above: dict[str, str] = {}
    for point in points:
        above |= zip(point.work.classes, ("", *point.work.classes), strict=False)
        for name in point.work.classes:
            members[name].append(point)
    for name in known.keys() - above.keys():
        above[name] = max((other for other in known if name.startswith(f"{other} ")), key=len, default="")
    rates, known = {"": _FIRST_GUESS}, {"": _FIRST_GUESS, **known}
    for name in sorted(above, key=len):
        parent = above[name]
        while parent not in rates:
            parent = above[parent]
        is_enough = len(members[name]) >= (2 if name.startswith("fused") and name not in known else _FEWEST)
        # Fitting the same samples again would only undo the pull.
        if name in known or (is_enough and len(members[name]) != len(members[parent])):
            guess = numpy.log(rates[parent][:-1])
            guess += (
                numpy.log(known[name][:-1]) - numpy.log(known[parent][:-1]) if {name, parent} <= known.keys() else 0
            )
            logs = _least_squares(members[name], guess, known_pull if name in known else _PULL) if is_enough else guess
            kernels = statistics.median([point.kernels for point in members[name]] or [known[name].kernels])
            rates[name] = Rates._make([*(float(f"{value:.3g}") for value in numpy.exp(logs)), kernels])
    del rates[""]
    return rates


def _least_squares(points: Sequence[Point], guess: numpy.ndarray, pull: float) -> numpy.ndarray:
    """Gauss-Newton on the logarithms, from several starts, with less weight on the samples that fit worst."""
    terms = numpy.array([point.work[1:] for point in points])
    measured, identity = numpy.log([point.seconds for point in points]), numpy.eye(len(guess))
    weights = numpy.exp(_LENGTH_COUNTS * (measured - measured.mean())).clip(1, _HEAVIEST)

    if max(point.seconds for point in points) < _ONLY_A_LAUNCH:  # such samples say nothing of a large kernel
        return numpy.append(guess[:-1], numpy.median(measured))

    def errors(logs: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray]:
        squares, fixed = (terms * numpy.exp(logs[:-1])) ** 2, numpy.exp(logs[-1])
        length = numpy.sqrt(squares.sum(1)) + 1e-30
        slopes = numpy.column_stack([squares / length[:, None], numpy.full(len(terms), fixed)])
        return numpy.log(fixed + length) - measured, slopes / (fixed + length)[:, None]

    def descend(logs: numpy.ndarray) -> numpy.ndarray:
        for _ in range(40):
            error, slopes = errors(logs)
            weighted = weights * slopes.T / numpy.hypot(1, error / _OUTLIER)
            curvature = weighted @ slopes + (pull**2 + 0.01) * identity
            logs = logs - numpy.linalg.solve(curvature, weighted @ error + pull**2 * (logs - guess)).clip(-0.5, 0.5)
            logs[0] = max(logs[0], _FASTEST)
        return logs

    def loss(logs: numpy.ndarray) -> float:
        misfit = 2 * _OUTLIER**2 * (weights * numpy.hypot(1, errors(logs)[0] / _OUTLIER)).sum()
        return float(misfit + pull**2 * ((logs - guess) ** 2).sum())

    return min((descend(guess + shift) for shift in (0, *(4 * identity[1:-1]), 3 * identity[1:-1].sum(0))), key=loss)


def fitted(samples: Sequence[Sample], known: Mapping[str, Rates]) -> Calibration:
    hardware = next(sample for sample in samples if sample["family"] == "hardware")
    card = _card_of(hardware)
    is_same_chip = card.capability == card_named(DEFAULT_CARD).capability
    rates = fitted_rates(list(points_of(samples, card)), known, _SAME_CHIP_PULL if is_same_chip else _KNOWN_PULL)
    return Calibration(card, rates, fitted_host(samples), hardware["versions"])


def _card_of(hardware: Sample) -> Card:
    """The fit is relative to the data sheet, so a card that has none here can borrow one."""
    try:
        return card_named(hardware["name"])
    except ExplorerError:
        own = {key: hardware[key] for key in ("name", "sms", "memory", "l2_bytes")}
        like, capability = card_named(DEFAULT_CARD), tuple(hardware["capability"])
        share = hardware["sms"] / like.sms
        rates = {key: getattr(like, key) * share for key in ("half_flops", "float_flops", "double_flops")}
        tf32 = rates["half_flops"] / 2 if capability >= (8, 0) else None
        return Card(**own, **rates, capability=capability, bandwidth=hardware["bandwidth"], tf32_flops=tf32)  # type: ignore[arg-type]
