"""Memory over a whole step, in eager and under a plan, ready for JSON."""

from __future__ import annotations

import itertools
from typing import Any

import numpy

from explorer.cost.fit import fit_notes, margin_on
from explorer.cost.memory_use import Alive, Block, MemoryUse
from explorer.cost.prediction import memory_uses, predict
from explorer.cost.pricing import Pricing
from explorer.files import PathLike
from explorer.graph.runs import MEMORY_KINDS
from explorer.partition.grouping import Grouping
from explorer.view.data.budget import CARD_NAMES
from explorer.view.graph.shown import ShownGraph
from explorer.wording import format_bytes

Json = dict[str, Any]

MAX_COLUMNS = 240
MAX_PHASES = 48  # more would be too narrow to tell apart
MAX_ROWS = 40
_LEAST_SHARE = 0.18  # of the width, for each of three phases: an optimizer may be one kernel among thousands
_MAX_CODE = 160


def memory(shown: ShownGraph, card: PathLike | None = None) -> Json:
    return fit(shown.grouping, card) | sides(shown.grouping, card)


def fit(grouping: Grouping, card: PathLike | None) -> Json:
    """All that depends on the card."""
    pricing = Pricing.of(grouping, card)
    found, uses = predict(grouping, pricing), memory_uses(grouping, pricing)
    gpu = pricing.calibration.card
    warnings = fit_notes(gpu, *uses)
    notes, batch = [note for note in found.notes if note not in warnings], None
    largest = found.eager_largest_batch, found.largest_batch
    if None not in largest and (first := uses[-1].batch):
        batch = {"size": first.samples, "largest": " → ".join(dict.fromkeys(f"{each:,}" for each in largest))}
        which = "second" if first.is_second else "first"
        source = f"The batch is taken to be the {which} dimension of the input {list(first.shape)}."
        notes.insert(0, f"{source} For the largest, {margin_on(gpu)}.")
    peaks = f"{format_bytes(found.eager_peak_bytes)} → {format_bytes(found.peak_bytes)}"
    return {
        "card": found.gpu,
        "cards": CARD_NAMES,
        "capacity": gpu.memory,
        "headline": f"peak memory predicted for the {found.gpu}: {peaks}",
        "kinds": MEMORY_KINDS,
        "batch": batch,
        "warnings": warnings,
        "notes": notes,
    }


def sides(grouping: Grouping, card: PathLike | None) -> Json:
    """Eager's memory and the plan's, which are the same on every card."""
    eager, plan = memory_uses(grouping, Pricing.of(grouping, card))
    return {"eager": _side(eager, grouping), "plan": _side(plan, grouping)}


def _side(use: MemoryUse, grouping: Grouping) -> Json:
    rest = [alive for alive, _ in use.alive[MAX_ROWS:]]
    return {
        "peak": list(use.at_peak.values()),
        "phases": _phases(use),
        "alive": [_row(alive, largest, grouping) for alive, largest in use.alive[:MAX_ROWS]],
        "rest": {"count": sum(alive.count for alive in rest), "bytes": sum(alive.bytes for alive in rest)},
    }


def _phases(use: MemoryUse) -> list[Json]:
    """Each with its share of the width, and its columns. A column is the fullest of the moments that it stands for."""
    lengths = [(name, len(list(moments))) for name, moments in itertools.groupby(use.phases)]
    if len(lengths) > MAX_PHASES:
        lengths = [("", len(use.phases))]
    least = _LEAST_SHARE * 3 / max(len(lengths), 3)
    shares = [max(length / len(use.phases), least) for _, length in lengths]
    totals, phases, start = use.by_kind.sum(0), [], 0
    for (name, length), share in zip(lengths, shares, strict=True):
        count = min(length, round(MAX_COLUMNS * share / sum(shares)))
        moments = [part[totals[part].argmax()] for part in numpy.array_split(numpy.arange(length) + start, count)]
        phases.append(
            {
                "name": name,
                "share": round(share / sum(shares), 4),
                "columns": use.by_kind[:, moments].T.tolist(),
                "peak": moments.index(use.peak_moment) if use.peak_moment in moments else None,
            }
        )
        start += length
    return phases


def _row(alive: Alive, largest: Block, grouping: Grouping) -> Json:
    code = largest.origin.text()[:_MAX_CODE] if largest.origin else ""
    return vars(alive) | {"code": code, "op": _drawn_op(largest, grouping)}


def _drawn_op(block: Block, grouping: Grouping) -> tuple[str, str] | None:
    """The graph and the name of the block's op. Eager may run one that the plan lacks, and then its line serves."""
    if not (block.op and block.origin):
        return None
    graph, op = block.op
    if graph in grouping.graphs and grouping.graphs[graph].graph.origins.get(op) == block.origin:
        return block.op
    on_line = [
        (name, op.name)
        for name, p in grouping.graphs.items()
        for op in p.graph.ops
        if p.graph.origins.get(op.name) == block.origin
    ]
    return min(on_line, key=lambda found: not found[1].startswith(block.name), default=None)
