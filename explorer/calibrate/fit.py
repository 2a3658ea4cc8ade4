"""Fits each class of kernel's rates to the samples. A class with few samples stays near the class above it."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy

from explorer.calibrate.samples import Sample
from explorer.calibrate.subjects import body_of, op_calls
from explorer.cost.calibration import DEFAULT_CARD, Calibration, Host, Rates, calibration_for
from explorer.cost.fused_work import Body
from explorer.cost.groups import kind_named
from explorer.cost.op_call import OpCall
from explorer.cost.pricing import work_of
from explorer.cost.work import Work
from explorer.errors import ExplorerError
from explorer.graph.cards import Card, card_named

_FIRST_GUESS = numpy.log([1.2, 1.5, 0.1, 2e-6])
_FEWEST = 3  # samples for a class of its own
_PULL = 0.08  # towards the class above: a factor of e away costs as much as one sample that is 8% off
_OUTLIER = 0.15
_OPS_IN_A_GRAPH_CALL = 4  # about what checking the inputs and entering a compiled graph costs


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
        cold, warm = (sum(seconds for _, seconds in sample[cache]) for cache in ("cold", "warm"))
        work = work_of(subject, card, matmul_tf32=sample["family"] == "tf32", convolution_tf32=True)
        yield Point(work, (cold * warm) ** 0.5, len(sample["warm"]))


def fitted_rates(points: Sequence[Point]) -> dict[str, Rates]:
    by_class: dict[tuple[str, ...], list[Point]] = defaultdict(list)
    for point in points:
        for depth in range(len(point.work.classes)):
            by_class[point.work.classes[: depth + 1]].append(point)
    logs, rates = {(): _FIRST_GUESS}, {}
    for path in sorted(by_class, key=len):
        if len(members := by_class[path]) >= _FEWEST:
            logs[path] = _least_squares(members, logs[path[:-1]])  # type: ignore[index]
            kernels = statistics.median(point.kernels for point in members)
            rates[path[-1]] = Rates(*(float(f"{value:.3g}") for value in numpy.exp(logs[path])), kernels)  # type: ignore[call-arg, index]
    return rates


def _least_squares(points: Sequence[Point], prior: numpy.ndarray) -> numpy.ndarray:
    """Gauss-Newton on the logarithms, from several starts, with less weight on the samples that fit worst."""
    terms = numpy.array([point.work[1:] for point in points])
    measured = numpy.log([point.seconds for point in points])

    def errors(logs: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray]:
        squares, fixed = (terms * numpy.exp(logs[:3])) ** 2, numpy.exp(logs[3])
        length = numpy.sqrt(squares.sum(1)) + 1e-30
        slopes = numpy.column_stack([squares / length[:, None], numpy.full(len(terms), fixed)])
        return numpy.log(fixed + length) - measured, slopes / (fixed + length)[:, None]

    def descend(logs: numpy.ndarray) -> numpy.ndarray:
        for _ in range(40):
            error, slopes = errors(logs)
            weighted = slopes.T / numpy.hypot(1, error / _OUTLIER)
            curvature = weighted @ slopes + (_PULL**2 + 0.01) * numpy.eye(4)
            logs = logs - numpy.linalg.solve(curvature, weighted @ error + _PULL**2 * (logs - prior)).clip(-0.5, 0.5)
        return logs

    def loss(logs: numpy.ndarray) -> float:
        misfit = 2 * _OUTLIER**2 * numpy.hypot(1, errors(logs)[0] / _OUTLIER).sum()
        return float(misfit + _PULL**2 * ((logs - prior) ** 2).sum())

    return min((descend(prior + shift) for shift in ([0, 0, 0, 0], [0, 3, 0, 0], [0, 0, 3, 0])), key=loss)


def fitted_host(samples: Sequence[Sample]) -> Host:
    """Least squares on the eager programs. What the compiled one has left over is its partitions'."""
    eager = [sample for sample in samples if sample["family"] == "host" and "ops" in sample]
    counts = numpy.array([_host_counts(sample) for sample in eager]) / [[sample["seconds"]] for sample in eager]
    costs = numpy.linalg.lstsq(counts, numpy.ones(len(eager)))[0].clip(0)
    op, view, matmul, library, autograd = (float(f"{cost:.3g}") for cost in costs)
    compiled = next(sample for sample in samples if "groups" in sample)
    kinds, graph = Counter[str](compiled["groups"]), _OPS_IN_A_GRAPH_CALL * op
    left = compiled["seconds"] - graph - kinds["matmul"] * (op + matmul + view)
    return Host(
        op, view, matmul, library, float(f"{max(left / kinds['fused'], op):.3g}"), float(f"{graph:.3g}"), autograd
    )


def _host_counts(sample: Sample) -> list[int]:
    kinds, views = Counter(kind_named(op.rpartition(".")[0]) for op in sample["ops"]), sample["views"]
    tracked = (kinds.total() + views) * sample["backward"]
    return [kinds.total(), views, kinds["matmul"], kinds["convolution"] + kinds["attention"], tracked]


def fitted(samples: Sequence[Sample]) -> Calibration:
    """A class of kernel that could not be timed keeps the default card's rates."""
    hardware = next(sample for sample in samples if sample["family"] == "hardware")
    card, default = _card_of(hardware), calibration_for(DEFAULT_CARD)
    rates = fitted_rates(list(points_of(samples, card)))
    untimed = {name: each for name, each in default.rates.items() if name.split()[0] not in rates}
    return Calibration(card, rates | untimed, fitted_host(samples), hardware["versions"])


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
