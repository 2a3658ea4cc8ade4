"""A source line with its modules and its ops, in few words."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile

from explorer.wording import listed

_MODULES_NAMED = 4
_WORTH_A_NAME = 0.05  # of a line's time
_NUMBERS = re.compile(r"[\d–,*]+")

Parts = tuple[str, ...]


def place_of(source: str, modules: Iterable[str]) -> str:
    """`model.py:12 in layers.0–31.mlp.{up, down}`, from the names that `merged_modules` gives.

    A module is left out where one around it is named.
    """
    paths = _by_role(modules)
    outermost = (path for path in paths if not any(path[:length] in paths for length in range(len(path))))
    return _written(source, dict.fromkeys(outermost, ""))


def place_with_shares(source: str, shares: Mapping[str, float]) -> str:
    """As `place_of`, with the share of each module that has only a part of the line's time.

    A module is left out where one inside it is named, since the shares show what is left.
    """
    remarks = {}
    for path, names in _by_role(shares).items():
        if (share := sum(shares[name] for name in names)) >= _WORTH_A_NAME:
            remarks[path] = f" ({share:.0%})" if share < 1 - _WORTH_A_NAME else ""
    outer = {path[:length] for path in remarks for length in range(len(path))}
    return _written(source, {path: remark for path, remark in remarks.items() if path not in outer})


def ops_in_words(ops: Mapping[str, Sequence[str]]) -> list[str]:
    return [f"{graph}: {listed(names)}" for graph, names in ops.items()]


def _by_role(modules: Iterable[str]) -> dict[Parts, list[str]]:
    """Joins those whose parents differ only in their numbers, as in `layer*.*.conv1`."""
    alike: dict[Parts, dict[str, Parts]] = defaultdict(dict)
    for name in modules:
        *parents, own = name.partition(" ×")[0].split(".")
        alike[*(_NUMBERS.sub("*", parent) for parent in parents), own][name] = (*parents, own)
    joined = {}
    for starred, paths in alike.items():
        columns = zip(starred, zip(*paths.values(), strict=True), strict=True)
        joined[tuple(parts[0] if len(set(parts)) == 1 else star for star, parts in columns)] = list(paths)
    return joined


def _written(source: str, remarks: Mapping[Parts, str]) -> str:
    paths = list(remarks)
    if not paths:
        return source
    columns = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, columns)))
    names = [".".join(path[shared:]) + remarks[path] for path in paths]
    if len(names) > _MODULES_NAMED:
        names[_MODULES_NAMED - 1 :] = [f"{len(names) - _MODULES_NAMED + 1:,} more"]
    ending = f"{{{', '.join(names)}}}" if shared and len(names) > 1 else ", ".join(names)
    return f"{source} in {'.'.join([*paths[0][:shared], ending])}"
