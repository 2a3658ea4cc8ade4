"""A call's time, launches and memory on a named card, in eager and under a plan, with nothing run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from explorer.collector import collector_paused
from explorer.cost.eager_side import eager_side
from explorer.cost.fit import fit_notes, room_on
from explorer.cost.groups import KINDS
from explorer.cost.memory_use import Alive, Memory, MemoryUse
from explorer.cost.notes import notes_on
from explorer.cost.peak import memory_use
from explorer.cost.pricing import Priced, Pricing
from explorer.cost.timeline import Event, events_of, step_seconds
from explorer.cost.unpriced import Unpriced, unpriced_in
from explorer.graph.runs import MEMORY_KINDS
from explorer.partition.grouping import Grouping
from explorer.wording import format_bytes, format_seconds

HOST_BOUND = 1.25  # a step this much longer than the GPU's work is the host's to shorten
HOST_RANGE = (0.6, 1.5)  # how many times as long as the calibration's host a fast one and a slow one are taken to be
KIND_NAMES = dict(zip(KINDS, ("matmul", "convolution", "attention", "fused", "other eager"), strict=True))
LIMITS = {"gpu": "the GPU", "host": "the host"}


@dataclass(frozen=True, repr=False)
class Prediction:
    """`eager` and `fused` are seconds of kernel time. The other figures are the plan's, unless they start with eager_.

    kinds: kernel time by the kind of group.
    wall: from one call to the next in a loop, on a host like the calibration's.
    wall_range: the same on a fast host, and on a slow one.
    limit: "gpu", or "host" if the GPU waits for its launches.
    calibrated: whether this card was measured. If not, its data sheet is used.
    memory: `peak_bytes` by kind. `alive` has the tensors that make it up, largest first.
    batch: that of the first data that meets a weight, or None if none does.
    largest_batch: the largest that fits on the card, less 5% and 1 GiB for fragmentation and the CUDA context.
    unpriced: the ops whose cost we do not know, and whose work is in no total.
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
    wall_range: tuple[float, float]
    eager_wall_range: tuple[float, float]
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
    unpriced: tuple[Unpriced, ...]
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
        return "\n".join([self.table(), *self.notes])

    def table(self) -> str:
        """Its figures as text, without the notes."""
        rows: list[tuple[str, ...]] = [("", "eager", "this plan")]
        rows.append(("kernel time", format_seconds(self.eager), format_seconds(self.fused)))
        for kind, name in KIND_NAMES.items():
            if self.eager_kinds[kind] or self.kinds[kind]:
                times = (kinds[kind] for kinds in (self.eager_kinds, self.kinds))
                rows.append((f"  {name}", *(format_seconds(time) if time else "-" for time in times)))
        rows += [
            ("launches", f"{self.eager_launches:,}", f"{self.launches:,}"),
            ("wall time", format_seconds(self.eager_wall), format_seconds(self.wall)),
            ("limited by", *(LIMITS[each] for each in (self.eager_limit, self.limit))),
            ("peak memory", format_bytes(self.eager_peak_bytes), format_bytes(self.peak_bytes)),
        ]
        for kind in MEMORY_KINDS:
            if any(sizes := (self.eager_memory[kind], self.memory[kind])):
                rows.append((f"  {kind}", *(format_bytes(size) if size else "-" for size in sizes)))
        if self.largest_batch is not None and self.eager_largest_batch is not None:
            rows.append(("batch", *[f"{self.batch:,}"] * 2))
            rows.append(("largest batch", f"{self.eager_largest_batch:,}", f"{self.largest_batch:,}"))
        lines = [f"{name:<13} {eager:>10} {plan:>10}" for name, eager, plan in rows]
        return "\n".join([f"{self.label[0].upper()}{self.label[1:]}, not measured", *lines])


def label_of(gpu: str, calibrated: bool) -> str:
    return f"predicted for the {gpu}{'' if calibrated else ' (uncalibrated, from its data sheet)'}"


@collector_paused()
def predict(grouping: Grouping, pricing: Pricing) -> Prediction:
    calibration, sides = pricing.calibration, dict[str, Any]()
    own, eager = events_of(grouping, pricing), events_of(grouping, pricing, eager=True)
    for prefix, events in (("", own), ("eager_", eager)):
        launched = _launched(events)
        kinds = {kind: sum((each.seconds for each in launched if each.group.kind == kind), 0.0) for kind in KINDS}
        sides |= {
            "eager" if prefix else "fused": sum(kinds.values()),
            f"{prefix}kinds": kinds,
            f"{prefix}launches": sum(each.kernels for each in launched),
            f"{prefix}wall": step_seconds(events),
            f"{prefix}wall_range": tuple(step_seconds(events, slowness) for slowness in HOST_RANGE),
            f"{prefix}limit": limit_of(events),
        }
    card = calibration.card
    eager_use, use = memory_uses(grouping, pricing)
    for prefix, each in (("", use), ("eager_", eager_use)):
        sides |= {
            f"{prefix}peak_bytes": each.peak_bytes,
            f"{prefix}memory": each.at_peak,
            f"{prefix}alive": tuple(alive for alive, _ in each.alive),
            f"{prefix}largest_batch": each.largest_batch(room_on(card)),
        }
    batch = use.batch.samples if use.batch else None
    notes = [*notes_on(grouping, _launched(own)), *fit_notes(card, eager_use, use)]
    notes += _host_notes({"In eager": eager, "Under this plan": own})
    return Prediction(
        card.name,
        calibration.is_measured,
        **sides,
        batch=batch,
        unpriced=unpriced_in(_launched(own)),
        notes=tuple(notes),
    )


def memory_uses(grouping: Grouping, pricing: Pricing) -> tuple[MemoryUse, MemoryUse]:
    """Eager's memory over the step, and the plan's."""
    return memory_use(eager_side(grouping), pricing, eager=True), memory_use(grouping, pricing, eager=False)


def _launched(events: Sequence[Event]) -> list[Priced]:
    return [event.cause for event in events if isinstance(event.cause, Priced)]


def limit_of(events: Sequence[Event], slowness: float = 1.0) -> str:
    return "host" if step_seconds(events, slowness) > HOST_BOUND * sum(event.gpu for event in events) else "gpu"


def _host_notes(sides: Mapping[str, Sequence[Event]]) -> list[str]:
    """A sentence for each side whose limit is not the same on every host."""
    notes = []
    for subject, events in sides.items():
        if len({limit_of(events, slowness) for slowness in HOST_RANGE}) > 1:
            fastest, slowest = (format_seconds(step_seconds(events, slowness)) for slowness in HOST_RANGE)
            notes.append(
                f"{subject} the limit depends on the host. A step takes from {fastest} on a fast one, where the GPU "
                f"sets the pace, to {slowest} on a slow one, where the host does."
            )
    return notes
