"""Shares a program's time out among a few modules, or lines if it has none."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from explorer.graph.modules import layer_pattern
from explorer.graph.origin import Origin

MOST = 8  # one colour for each
REST = "the rest"


def places_of(times: Sequence[tuple[Origin | None, float]]) -> tuple[str, dict[Origin | None, str]]:
    """What the places are, and each origin's place, those with the most time first."""
    seconds: Counter[Origin | None] = Counter()
    for origin, time in times:
        seconds[origin] += time  # type: ignore[assignment]
    paths = {origin: _path(origin) for origin in seconds}
    is_by_module = len(set(paths.values())) > 1
    names = _modules(paths, seconds) if is_by_module else {origin: str(origin or REST) for origin in seconds}
    totals: Counter[str] = Counter()
    for origin, name in names.items():
        totals[name] += seconds[origin]
    ranked = [name for name, _ in totals.most_common() if name != REST]
    kept = ranked if len(totals) <= MOST else ranked[: MOST - 1]
    places = {origin: name for name in kept for origin in names if names[origin] == name}
    return "module" if is_by_module else "line", places | {origin: REST for origin in names if origin not in places}


def _path(origin: Origin | None) -> tuple[str, ...]:
    return tuple(layer_pattern(origin.module).split(".")) if origin and origin.module else ()


def _modules(paths: dict[Origin | None, tuple[str, ...]], seconds: Counter[Origin | None]) -> dict[Origin | None, str]:
    """Opens the costliest module while it has over a third of the time."""
    depths = dict.fromkeys(paths, 1)
    while True:
        totals: Counter[tuple[str, ...]] = Counter()
        for origin, path in paths.items():
            if len(path) > depths[origin]:
                totals[path[: depths[origin]]] += seconds[origin]
        if not totals or (largest := totals.most_common(1)[0])[1] < seconds.total() / 3:
            return {origin: ".".join(path[: depths[origin]]) or "top level" for origin, path in paths.items()}
        for origin, path in paths.items():
            depths[origin] += path[: depths[origin]] == largest[0]
