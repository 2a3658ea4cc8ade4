"""The fusers that a person can choose between."""

from __future__ import annotations

from explorer.fusers.inductor.fuser import Inductor
from explorer.fusers.nvfuser.choices import RULE_CHOICES
from explorer.fusers.nvfuser.fuser import NvFuser
from explorer.partition.grouping import Fuser
from explorer.partition.rules import Rules

__all__ = ["INDUCTOR", "OTHER_FUSERS", "RULE_CHOICES", "under_rules"]

INDUCTOR = Inductor()
OTHER_FUSERS: dict[str, Fuser] = {fuser.name: fuser for fuser in [INDUCTOR]}  # those that follow no rules


def under_rules(rules: Rules) -> Fuser:
    """Our partitioner with these rules."""
    return NvFuser(rules)
