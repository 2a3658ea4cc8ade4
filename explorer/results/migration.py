"""Reads what earlier releases saved. It is all that knows how their timings and sweeps differ from today's.

Every saved value stays as it was written. Calibrations have not changed since their first release.
"""

from __future__ import annotations

from typing import Any

# By class, the fields that format 1 has gained, each with what a file that lacks it means.
_ADDED_FIELDS: dict[str, dict[str, Any]] = {
    "Row": {"grouping": None, "baseline": None, "bridge": None, "ops": [], "peak_bytes": None},
    "Sweep": {"axis": "size"},
}


def with_added_fields(class_name: str, saved: dict[str, Any]) -> dict[str, Any]:
    """The saved fields of an object, and those that were added after it was saved."""
    return _ADDED_FIELDS.get(class_name, {}) | saved


def counts_eager_partitions(grouping: str | None) -> bool:
    """Whether a row's predicted bytes allow for partitions that ran eagerly. Before rows had a grouping, none did."""
    return grouping is not None


def in_todays_words(executor_reason: str) -> str:
    """Drops a claim about "here", which was the machine that saved the file."""
    return executor_reason.removesuffix(", and it can run here")
