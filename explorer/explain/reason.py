"""An op's own reason, which is worded once however many answers quote it."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from torch import fx

from explorer.partition.grouping import GroupedGraph

_REASONS: WeakKeyDictionary[GroupedGraph, dict[fx.Node, str]] = WeakKeyDictionary()


def reason_for(p: GroupedGraph, op: fx.Node) -> str:
    """Why `op` runs where it does."""
    known = _REASONS.setdefault(p, {})
    if op not in known:
        known[op] = p.fuser.reason_for(p, op)
    return known[op]
