"""Module paths: which lies in which, and how repeated layers are written as one."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby


def is_within(module: str, outer: str) -> bool:
    """Whether `module` is `outer` or a part of it."""
    return not outer or f"{module}.".startswith(f"{outer}.")


def layer_pattern(module: str) -> str:
    """`layers.*.mlp`, the same in every repeated block. A number at the end stays: a Sequential's layers differ."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", module)


def merged_modules(modules: Iterable[str]) -> dict[str, list[str]]:
    """Names such as `layers.0–31.mlp ×32`, each with the modules that it stands for. The top level has no name."""
    members = {tuple(module.split(".")): [module] for module in modules if module}
    for position in reversed(range(max(map(len, members), default=0))):
        members = _merged_at(position, members)
    return {".".join(path) + (f" ×{len(own)}" if len(own) > 1 else ""): own for path, own in members.items()}


def _merged_at(position: int, members: dict[tuple[str, ...], list[str]]) -> dict[tuple[str, ...], list[str]]:
    """Joins the paths that differ only by a number at `position`."""
    alike: dict[tuple[str, ...], list[tuple[str, ...]]] = defaultdict(list)
    for path in members:
        is_numbered = position < len(path) and path[position].isdecimal()
        alike[(*path[:position], "", *path[position + 1 :]) if is_numbered else path].append(path)
    merged = {}
    for path, *others in alike.values():
        own = [module for each in (path, *others) for module in members[each]]
        if others:
            numbers = _ranges(int(each[position]) for each in (path, *others))
            path = (*path[:position], numbers, *path[position + 1 :])
        merged[path] = own
    return merged


def _ranges(numbers: Iterable[int]) -> str:
    """`0–3,7`"""
    runs = groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}–{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
