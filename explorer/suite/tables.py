"""A report as tables: the bars, then the rows of each part."""

from __future__ import annotations

from explorer.results.tables import Table, duration, times, warnings_for
from explorer.results.values import NOISY_NOTE, ratio
from explorer.suite.bars import outcomes
from explorer.suite.report import MODEL_PARTS, PARTS, Entry, Report, heading, origins
from explorer.wording import format_bytes


def bars_table(report: Report) -> Table:
    records = [
        {
            "work": heading(outcome.entries) if outcome.entries else PARTS[outcome.bar.part],
            "figure": outcome.bar.what,
            "bar": outcome.bar.demand,
            "mean": times(outcome.mean),
            "worst row": f"{times(outcome.worst[0])} {outcome.worst[1]}" if outcome.worst else "",
            "verdict": outcome.verdict,
        }
        for outcome in outcomes(report)
    ]
    machines = dict.fromkeys(entry.timings.hardware.in_full() for entry in report.entries if entry.timings)
    bridges = dict.fromkeys(row.bridge for entry in report.entries if (row := entry.row("fused")) and row.bridge)
    notes = ["Each figure is the other side's time or memory over ours: higher is better."]
    return Table(["Bars", *machines, *bridges], records, notes)


def section_table(section: list[Entry]) -> Table:
    clocks = " or ".join(dict.fromkeys(entry.clock for entry in section if entry.timings))
    jobs = " or ".join(map(str, sorted({entry.jobs for entry in section})))
    notes = [f"Median {clocks or 'wall'} time per call. Run with --jobs {jobs}."]
    for entry in section:
        if entry.failure:
            notes.append(f"FAILED {entry.title}: {' '.join(entry.failure.split()):.400}")
        if entry.timings and entry.part != "fallback":
            notes += [f"{note} ({entry.title})" for note in warnings_for(entry.timings.rows)]
        if entry.timings:
            notes += [note for note in entry.timings.notes if note not in (*notes, NOISY_NOTE)]
        if entry.part in MODEL_PARTS and entry.agreement:
            notes.append(f"{entry.name}{', in eval mode' if entry.without_dropout else ''}: {entry.agreement.detail}")
    noisy = [e.title for e in section if e.timings and e.clock == "wall" and NOISY_NOTE in e.timings.notes]
    if noisy:
        notes.append(f"{NOISY_NOTE} ({', '.join(noisy)})")
    return Table([heading(section), *origins(section)], [record(entry) for entry in section], notes)


def record(entry: Entry) -> dict[str, str]:
    if entry.timings is None:
        return {"row": entry.title, "note": "FAILED"}
    timings, ours, agreement = entry.timings, entry.timings.fused, entry.agreement
    cells = {
        "row": entry.title,
        "eager": duration(entry.seconds("eager")),
        "torch.compile": duration(entry.seconds("torch.compile")),
        "ours": str(ours.time(entry.clock)),
        "vs eager": times(entry.speedup_over("eager")),
        "vs torch.compile": times(entry.speedup_over("torch.compile")),
    }
    if entry.clock == "kernel":
        share = ratio(timings.floor_seconds, entry.seconds("fused"))
        cells["predicted vs eager"] = times(timings.predicted_speedup())
        cells["of floor"] = f"{share:.0%}" if share else ""
        cells["kernels"] = f"{timings.eager.kernel_count} → {ours.kernel_count}"
    if entry.part in MODEL_PARTS and agreement:
        if entry.part == "models":
            cells["first step"] = duration(entry.first_step_seconds("fused"))
            cells["torch.compile's"] = duration(entry.first_step_seconds("torch.compile"))
            cells["peak memory"] = " → ".join(
                format_bytes(peak) for row in (timings.eager, ours) if (peak := row.peak_bytes)
            )
        for column, group in (("loss error", "outputs"), ("gradient error", "gradients")):
            cells[column] = f"{agreement.errors[group]:.1e}" if group in agreement.errors else ""
    else:
        cells["error"] = str(agreement or "")
    return cells | {"note": entry.fault or ""}


def markdown(report: Report) -> str:
    return (
        "\n\n".join(table.markdown() for table in (bars_table(report), *map(section_table, report.sections()))) + "\n"
    )
