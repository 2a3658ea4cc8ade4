"""A card with the measured efficiency of each class of kernel: all that turns work into seconds."""

from __future__ import annotations

import functools
import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from explorer.cost.groups import KINDS
from explorer.cost.work import Work
from explorer.errors import ExplorerError
from explorer.files import PathLike, as_path
from explorer.graph.cards import Card, card_named
from explorer.graph.target import Target

FORMAT = 2
DEFAULT_CARD = "H100"
SHIPPED = Path(__file__).with_name("calibrations")


class Rates(NamedTuple):
    """A class of kernel. The first four say how many times longer than the data sheet's time each part takes."""

    memory: float
    compute: float
    blocks: float
    serial: float
    fixed: float  # seconds
    kernels: float  # launches for each op

    def seconds(self, work: Work) -> float:
        """Memory and arithmetic overlap, but not wholly."""
        return self.fixed + math.hypot(*(rate * part for rate, part in zip(self, work[1:], strict=False)))


class Host(NamedTuple):
    """The host's seconds for each eager op, view, call of cuBLAS or cuDNN on top of that, partition and graph."""

    op: float
    view: float
    matmul: float
    library: float
    partition: float
    graph: float
    autograd: float  # more for each op and view that autograd records or runs
    listed: float  # more for each tensor of an op that takes lists, with the optimizer's Python around it
    backward: float  # for a step that runs its backward: autograd's change of thread, and the optimizer's start


@dataclass(frozen=True, eq=False)
class Calibration:
    """With `is_measured` off, the rates are another card's, applied to this one's data sheet."""

    card: Card
    rates: Mapping[str, Rates]
    host: Host
    versions: Mapping[str, str]
    is_measured: bool = True

    def rates_for(self, work: Work) -> Rates:
        return next(self.rates[name] for name in reversed(work.classes) if name in self.rates)

    def seconds(self, work: Work) -> float:
        return self.rates_for(work).seconds(work)

    def to_json(self) -> str:
        head = {"format": FORMAT, "card": asdict(self.card), "versions": self.versions, "host": self.host}
        lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in head.items()]
        rates = ",\n".join(f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in sorted(self.rates.items()))
        return "{" + ",\n".join([*lines, f'"rates": {{\n{rates}\n}}']) + "}\n"


def calibration_for(gpu: object) -> Calibration:
    """`gpu` is a card, its name, or the path of a file that `python -m explorer.calibrate` wrote."""
    if isinstance(gpu, Target):
        return calibration_for(gpu.calibration or gpu.name)
    return _loaded(as_path(gpu)) if _is_file(gpu) else _shipped(card_named(gpu))


def target_named(gpu: Any, *, is_dry: bool = False) -> Target:
    """The card to trace for. `gpu` is as in `calibration_for`."""
    file = as_path(gpu).absolute() if _is_file(gpu) else None
    return Target(**vars(calibration_for(gpu).card), calibration=file, is_dry=is_dry)


def _is_file(gpu: object) -> TypeGuard[PathLike]:
    return isinstance(gpu, os.PathLike) or (isinstance(gpu, str) and gpu.strip().lower().endswith(".json"))


@functools.cache
def _shipped(card: Card) -> Calibration:
    own = SHIPPED / f"{card.name}.json"
    return _loaded(own) if own.exists() else replace(calibration_for(DEFAULT_CARD), card=card, is_measured=False)


def _loaded(path: Path) -> Calibration:
    try:
        data = json.loads(path.read_bytes())
        if data["format"] not in (1, FORMAT):
            raise ValueError(f"its format is {data['format']!r}, and this package reads 1 and {FORMAT}")
        sheet = dict(data["card"])
        name, capability, tf32 = str(sheet.pop("name")), _numbers(sheet.pop("capability")), sheet.pop("tf32_flops")
        if not all(_numbers(sheet.values())):
            raise ValueError("a figure of its card is 0")
        card = Card(name=name, capability=tuple(capability), tf32_flops=tf32 and _numbers([tf32])[0], **sheet)
        rates = {name: Rates(*_numbers(each)) for name, each in data["rates"].items()}
        if missing := {*KINDS, "transposes", "bias"} - rates.keys():
            raise KeyError(min(missing))
        return Calibration(card, rates, _host_in(data), dict(data["versions"]))
    except OSError as error:
        raise ExplorerError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ExplorerError(f"{path} is not a calibration from `python -m explorer.calibrate`: {cause}.") from None


def _host_in(data: Mapping[str, Any]) -> Host:
    """Format 1 timed no whole steps. What only they show is the default card's host's."""
    costs = _numbers(data["host"])
    if data["format"] == 1:
        costs += calibration_for(DEFAULT_CARD).host[-2:]
    return Host(*costs)


def _numbers(values: Any) -> list[Any]:
    values = list(values)
    if not all(type(value) in (int, float) and 0 <= value < 1e30 for value in values):
        raise ValueError(f"{values!r:.60} should be numbers, and none negative")
    return values
