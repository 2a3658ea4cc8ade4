"""The rules that the canvas asks for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from explorer.partition.rules import Rules, as_selector

_OPPOSITE = {"as_view": "as_compute", "as_compute": "as_view"}


def rules_from(settings: Mapping[str, Any], current: Rules) -> Rules:
    """The rules that `settings` describe. JSON can only name a `supported_by`, so that is the current one."""
    kept = current.supported_by if settings.get("supported_by") else None
    return Rules(**{**settings, "supported_by": kept})


def edited(rules: Rules, setting: str, add: Sequence[str] = (), remove: Sequence[str] = ()) -> Rules:
    """`rules` with one list edited. The canvas sends edits and not whole lists, so that quick ones add up."""
    added = set(map(as_selector, add))
    lists = {setting: set(getattr(rules, setting)).difference(remove) | added}
    if opposite := _OPPOSITE.get(setting):
        lists[opposite] = set(getattr(rules, opposite)) - added
    return replace(rules, **lists)  # type: ignore[arg-type]
