"""Results as tables that print as text, HTML or Markdown."""

from __future__ import annotations

import html
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from explorer.results.migration import in_todays_words
from explorer.results.values import Measurement, PartitionTiming, Row, baseline_of, has_other_eager, origin_of
from explorer.wording import format_bytes, format_seconds

_ALARM = re.compile(r"^(WRONG|FALLBACK|MISSED|FAILED|UNRELIABLE)")
_FALLBACKS_LISTED = 3
_BRIDGE = "The bridge is the explorer's own C++ link to nvFuser, which lets several partitions compile at once."
_IN_EAGER = (
    '"In eager" is the partition\'s own ops, one at a time. Where the plan recomputes or decomposes an op, '
    "that is more than the eager step runs."
)
_BANDWIDTH = (
    '"Of bandwidth" sets the predicted bytes per second against a large copy\'s. '
    "It can pass 100%, since the GPU's cache may hold some of those bytes."
)


@dataclass(frozen=True, repr=False)
class Table:
    """Each record maps a heading to its text. A column with no text is left out."""

    title: Sequence[str]
    records: Sequence[dict[str, str]]
    notes: Sequence[str] = ()

    def _grid(self) -> list[list[str]]:
        headings = dict.fromkeys(heading for record in self.records for heading in record)
        used = [heading for heading in headings if any(record.get(heading) for record in self.records)]
        return [used, *([record.get(heading, "") for heading in used] for record in self.records)] if used else []

    def __repr__(self) -> str:
        grid = self._grid()
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in grid]
        return "\n\n".join("\n".join(part) for part in (self.title, lines, self.notes) if part)

    def _repr_html_(self) -> str:
        def element(tag: str, text: str) -> str:
            alarm = ";color:#d55e00;font-weight:bold" if _ALARM.match(text) else ""
            return f'<{tag} style="text-align:left{alarm}">{html.escape(text)}</{tag}>'

        rows = "".join(
            f"<tr>{''.join(element('td' if index else 'th', cell) for cell in cells)}</tr>"
            for index, cells in enumerate(self._grid())
        )
        title = "".join(element("div" if index else "b", line) for index, line in enumerate(self.title))
        notes = "".join(element("div", note) for note in self.notes)
        # The classes keep MathJax off a name with dollar signs in it.
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}<table>{rows}</table><small>{notes}</small></div>'

    def markdown(self) -> str:
        def escaped(text: str) -> str:
            return re.sub(r"([\\|<>*`$])", r"\\\1", text)

        rows = [f"| {' | '.join(map(escaped, cells))} |" for cells in self._grid()]
        if rows:
            rows.insert(1, "|---" * len(self._grid()[0]) + "|")
        heading = [f"### {escaped(line)}" for line in self.title[:1]]
        return "\n\n".join(
            filter(None, [*heading, *map(escaped, self.title[1:]), "\n".join(rows), *map(escaped, self.notes)])
        )


def duration(seconds: float | None) -> str:
    return "" if seconds is None else format_seconds(seconds)


def size(count: float | None) -> str:
    return "" if count is None else format_bytes(count)


def times(factor: float | None) -> str:
    return "" if factor is None else f"{factor:{'.2g' if factor < 0.1 else '.2f' if factor < 10 else '.1f'}}×"


def _text(value: object) -> str:
    return "" if value is None else str(value)


def marks(row: Row) -> str:
    """What must not be missed about a row."""
    fallbacks = f"FALLBACK in {len(row.fallbacks)} of {len(row.partitions)} partitions" if row.fallbacks else ""
    return ", ".join(filter(None, ["WRONG RESULT" if row.is_wrong else "", fallbacks]))


def of_timings(timings: Measurement) -> Table:
    ranked = timings.ranking() if timings.is_ranking else [(None, row) for row in timings.rows]
    shared = Counter(place for place, _ in ranked)
    records = [
        {
            "place": "" if place is None else f"{place} (tie)" if shared[place] > 1 else str(place),
            "setting": row.name,
            "wall time": str(row.wall),
            "speed-up": times(timings.speedup(row)),
            "its eager": _own_eager(timings, row, "wall"),
            "kernel time": _text(row.kernel),
            "kernel speed-up": times(timings.speedup(row, "kernel")),
            "its eager's kernels": _own_eager(timings, row, "kernel"),
            "kernels": _text(row.kernel_count),
            "predicted traffic": _prediction(timings, row),
            "compile": duration(row.compile_seconds),
            "error": _text(row.agreement),
            "note": marks(row),
        }
        for place, row in ranked
    ]
    return Table(
        [timings.subject, timings.origin], records, [*warnings_for(timings.rows), *timings.notes, *_method(timings)]
    )


def _own_eager(timings: Measurement, row: Row, clock: str) -> str:
    return _text(baseline_of(timings, row).time(clock)) if has_other_eager(timings, row) else ""


def _prediction(timings: Measurement, row: Row) -> str:
    if not row.has_prediction:
        return ""
    factor = times(timings.predicted_speedup(row)) if row.kind == "fused" else ""
    return size(row.predicted_bytes) + (f" ({factor})" if factor else "")


def warnings_for(rows: Iterable[Row]) -> list[str]:
    notes = []
    for row in rows:
        if row.agreement and row.is_wrong:
            notes.append(f"WRONG RESULT from {row.name}: {row.agreement.detail}")
        for partition in row.fallbacks[:_FALLBACKS_LISTED]:
            cause = (partition.error or "").strip().partition("\n")[0]
            notes.append(f"FALLBACK in {row.name}: {partition.name} ran eagerly. {cause:.200}")
    return notes


def _method(timings: Measurement) -> list[str]:
    rows = timings.rows
    notes = [f"{row.name} is also the plan of: {'; '.join(row.same_plan)}." for row in rows if row.same_plan]
    checked = [row.agreement for row in rows if row.kind == "fused" and row.agreement and not row.is_wrong]
    notes += [agreement.detail for agreement in checked[-1:]]
    notes += dict.fromkeys(_executor_note(timings, row) for row in rows if row.executor_reason)
    notes += bridge_notes(rows)
    if any(has_other_eager(timings, row) for row in rows):
        notes.append('A row from another run has its speed-up against the eager of that run, shown as "its eager".')
    if timings.floor_seconds:
        notes.append(
            f"Memory floor: {duration(timings.floor_seconds)}, for {size(timings.floor_bytes)} "
            f"at the {size(timings.hardware.bandwidth)}/s that a copy reached on the {timings.hardware}."
        )
    on_cpu = " These are CPU timings, which have no kernel time." if timings.hardware.device == "cpu" else ""
    return [*notes, f"Medians per call, ± half the interquartile range.{on_cpu}"]


def bridge_notes(rows: Iterable[Row]) -> list[str]:
    """What the bridge is, for a table whose heading speaks of it."""
    return [_BRIDGE] if any(row.bridge for row in rows) else []


def _executor_note(timings: Measurement, row: Row) -> str:
    """A reason is about the machine that ran, which for a recording is not the reader's."""
    when = " (when recorded)" if timings.provenance == "recorded" else ""
    return f"Executor {row.executor}{when}: {in_todays_words(row.executor_reason)}"


def of_partitions(timings: Measurement, row: Row) -> Table:
    records = [
        {
            "partition": partition.name,
            "ops": op_list(partition.ops),
            "status": "FALLBACK" if partition.status == "fallback" else partition.status,
            "time": duration(partition.seconds),
            "in eager": duration(partition.eager_seconds),
            "speed-up": times(partition.speedup),
            "kernels": kernel_list(partition),
            "bytes": size(partition.bytes),
            "of bandwidth": f"{partition.bandwidth_share:.0%}" if partition.bandwidth_share else "",
            "tuning": partition.tuning or "",
        }
        for partition in sorted(row.partitions, key=lambda partition: -(partition.seconds or 0))
    ]
    notes = warnings_for([row]) if records else ["This plan has no partitions."]
    if any(partition.bandwidth_share for partition in row.partitions):
        notes.append(_BANDWIDTH)
    if timings.backward and any(partition.eager_seconds for partition in row.partitions):
        notes.append(_IN_EAGER)
    return Table([f"{timings.subject}: {row.name}", origin_of(timings, [row])], records, notes)


def op_list(ops: Sequence[str], shown: int = 3) -> str:
    return ", ".join(ops[:shown]) + (f" +{len(ops) - shown}" if len(ops) > shown else "")


def kernel_list(partition: PartitionTiming) -> str:
    kinds = Counter(kernel.scheduler or kernel.name for kernel in partition.kernels)
    return op_list([kind if count == 1 else f"{count} {kind}" for kind, count in kinds.items()])
