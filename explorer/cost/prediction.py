"""A call's time, launches and memory on a named card, in eager and under a plan, with nothing run."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from explorer.cost.groups import KINDS
from explorer.cost.library_work import scratch_bytes
from explorer.cost.peak import peak_bytes
from explorer.cost.pricing import Priced, Pricing, priced, priced_eager
from explorer.cost.timeline import events_of, step_seconds
from explorer.cost.traffic import as_eager
from explorer.graph.ops import kind_name
from explorer.partition.grouping import Grouping
from explorer.wording import counted, format_bytes, format_seconds

HOST_BOUND = 1.1  # a step this much longer than its kernels has the GPU waiting
_SHARE_NOTED = 0.05
KIND_NAMES = dict(zip(KINDS, ("matmul", "convolution", "attention", "fused", "other eager"), strict=True))
_DIFFERS_ON_A_GPU = re.compile("attention|safe_softmax|bernoulli|dropout|_norm")
_NO_CARD = (
    "These ops were not traced for a GPU, where attention, dropout and norms differ. "
    "For a GPU's own ops, capture with gpu=, or record on a GPU."
)
_UNKNOWN_CARD = "The program's own GPU is not a known card. `python -m explorer.calibrate` measures it."


@dataclass(frozen=True, repr=False)
class Prediction:
    """`eager` and `fused` are seconds of kernel time. The other figures are the plan's, unless they start with eager_.

    kinds: kernel time by the kind of group.
    wall: from one call to the next in a loop, on a host like the calibration's.
    limit: "gpu", or "host" if the GPU waits for its launches.
    calibrated: whether this card was measured. If not, its data sheet is used.
    """

    gpu: str
    calibrated: bool
    eager: float
    fused: float
    kinds: Mapping[str, float]
    eager_kinds: Mapping[str, float]
    launches: int
    eager_launches: int
    wall: float
    eager_wall: float
    limit: str
    eager_limit: str
    peak_bytes: int
    eager_peak_bytes: int
    notes: tuple[str, ...]

    @property
    def label(self) -> str:
        return label_of(self.gpu, self.calibrated)

    def to_dict(self) -> dict[str, Any]:
        return {"provenance": "predicted", **asdict(self), "notes": list(self.notes)}

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [("", "eager", "this plan")]
        rows.append(("kernel time", format_seconds(self.eager), format_seconds(self.fused)))
        for kind, name in KIND_NAMES.items():
            if self.eager_kinds[kind] or self.kinds[kind]:
                times = (kinds[kind] for kinds in (self.eager_kinds, self.kinds))
                rows.append((f"  {name}", *(format_seconds(time) if time else "-" for time in times)))
        rows += [
            ("launches", f"{self.eager_launches:,}", f"{self.launches:,}"),
            ("wall time", format_seconds(self.eager_wall), format_seconds(self.wall)),
            ("limited by", *({"gpu": "the GPU", "host": "the host"}[each] for each in (self.eager_limit, self.limit))),
            ("peak memory", format_bytes(self.eager_peak_bytes), format_bytes(self.peak_bytes)),
        ]
        lines = [f"{name:<14}{eager:>10}{plan:>11}" for name, eager, plan in rows]
        return "\n".join([f"{self.label[0].upper()}{self.label[1:]}, not measured", *lines, *self.notes])


def label_of(gpu: str, calibrated: bool) -> str:
    return f"predicted for the {gpu}{'' if calibrated else ' (uncalibrated, from its data sheet)'}"


def predict(grouping: Grouping, pricing: Pricing) -> Prediction:
    calibration, sides, notes = pricing.calibration, dict[str, Any](), []
    for prefix, eager in (("", False), ("eager_", True)):
        events = events_of(grouping, pricing, eager)
        launched = [event.cause for event in events if isinstance(event.cause, Priced)]
        kinds = {kind: sum((each.seconds for each in launched if each.group.kind == kind), 0.0) for kind in KINDS}
        if not eager:
            notes += _uncompiled_note(grouping, launched)
        seconds, wall = sum(kinds.values()), step_seconds(events)
        sides["eager" if eager else "fused"] = seconds
        sides |= {
            f"{prefix}kinds": kinds,
            f"{prefix}launches": sum(each.kernels for each in launched),
            f"{prefix}wall": wall,
            f"{prefix}limit": "host" if wall > HOST_BOUND * seconds else "gpu",
            f"{prefix}peak_bytes": _peak(grouping, pricing, eager),
        }
    notes += _notes(grouping)
    if (card := calibration.card).memory < sides["peak_bytes"]:
        notes.append(f"It would not fit in the {card}'s {format_bytes(card.memory)}.")
    return Prediction(card.name, calibration.is_measured, **sides, notes=tuple(notes))


def _peak(grouping: Grouping, pricing: Pricing, eager: bool) -> int:
    launches = {}
    for name, p in grouping.graphs.items():
        own, groups = (as_eager(p), priced_eager(p, pricing)) if eager else (p, priced(p, pricing))
        launches[name] = own, [(each.group, scratch_bytes(each.subject)) for each in groups]
    return peak_bytes(grouping.step, launches, writes_in_place=eager)


def _uncompiled_note(grouping: Grouping, launched: Sequence[Priced]) -> list[str]:
    """Says how much of the plan's kernel time no fuser can change, if that is worth knowing."""
    outside = [each for each in launched if not grouping.graphs[each.group.graph].graph.is_compiled]
    share = sum(each.seconds for each in outside) / (sum(each.seconds for each in launched) or 1)
    if share < _SHARE_NOTED:
        return []
    return [
        f"Not compiled: {counted(len(outside), 'op')} outside Dynamo's graphs, with {share:.0%} of the kernel time."
    ]


def _notes(grouping: Grouping) -> list[str]:
    graphs = [p.graph for p in grouping.graphs.values()]
    if any(graph.device.type == "cuda" for graph in graphs):
        return [] if grouping.card else [_UNKNOWN_CARD]
    return [_NO_CARD] if any(_DIFFERS_ON_A_GPU.search(kind_name(op)) for graph in graphs for op in graph.ops) else []
