"""A call's time, launches and memory on a named card, in eager and under a plan, with nothing run."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from explorer.cost.fit import fit_notes, room_on
from explorer.cost.groups import KINDS
from explorer.cost.memory_use import Alive, Memory, MemoryUse
from explorer.cost.peak import memory_use
from explorer.cost.pricing import Priced, Pricing
from explorer.cost.timeline import events_of, step_seconds
from explorer.graph.ops import kind_name
from explorer.graph.runs import MEMORY_KINDS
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
    memory: `peak_bytes` by kind. `alive` has the tensors that make it up, largest first.
    batch: the first dimension of the first data that meets a weight, or None if none does.
    largest_batch: the largest that fits on the card, less 5% and 1 GiB for fragmentation and the CUDA context.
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
    memory: Memory
    eager_memory: Memory
    alive: tuple[Alive, ...]
    eager_alive: tuple[Alive, ...]
    batch: int | None
    largest_batch: int | None
    eager_largest_batch: int | None
    notes: tuple[str, ...]

    @property
    def label(self) -> str:
        return label_of(self.gpu, self.calibrated)

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        fields |= {name: list(value) for name, value in fields.items() if isinstance(value, tuple)}
        fields |= {name: dict(value) for name, value in fields.items() if isinstance(value, Memory)}
        return {"provenance": "predicted", **fields}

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
        for kind in MEMORY_KINDS:
            if any(sizes := (self.eager_memory[kind], self.memory[kind])):
                rows.append((f"  {kind}", *(format_bytes(size) if size else "-" for size in sizes)))
        if self.largest_batch is not None and self.eager_largest_batch is not None:
            rows.append(("batch", *[f"{self.batch:,}"] * 2))
            rows.append(("largest batch", f"{self.eager_largest_batch:,}", f"{self.largest_batch:,}"))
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
        }
    card = calibration.card
    eager_use, use = memory_uses(grouping, pricing)
    for prefix, each in (("", use), ("eager_", eager_use)):
        sides |= {
            f"{prefix}peak_bytes": sum(each.at_peak.values()),
            f"{prefix}memory": each.at_peak,
            f"{prefix}alive": tuple(alive for alive, _ in each.alive),
            f"{prefix}largest_batch": each.largest_batch(room_on(card)),
        }
    batch = use.batch.size if use.batch else None
    notes += [*_notes(grouping), *fit_notes(card, eager_use, use)]
    return Prediction(card.name, calibration.is_measured, **sides, batch=batch, notes=tuple(notes))


def memory_uses(grouping: Grouping, pricing: Pricing) -> tuple[MemoryUse, MemoryUse]:
    """Eager's memory over the step, and the plan's."""
    return memory_use(grouping, pricing, eager=True), memory_use(grouping, pricing, eager=False)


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
