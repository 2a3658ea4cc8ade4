"""The fusers that a person can choose between."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from explorer.fusers.inductor.fuser import Inductor
from explorer.fusers.nvfuser.choices import PADDING_CHOICE, RULE_CHOICES
from explorer.fusers.nvfuser.fuser import NvFuser
from explorer.partition.grouping import Fuser
from explorer.partition.rules import Rules

__all__ = ["INDUCTOR", "OTHER_FUSERS", "PADDING_CHOICE", "RULE_CHOICES", "inductor_as_written", "under_rules"]

INDUCTOR = Inductor()
OTHER_FUSERS: dict[str, Fuser] = {fuser.name: fuser for fuser in [INDUCTOR]}  # those that follow no rules


def under_rules(rules: Rules) -> Fuser:
    """Our partitioner with these rules."""
    return NvFuser(rules)


def inductor_as_written(config: Mapping[str, Any]) -> tuple[Fuser, list[str]]:
    """Inductor with what a script passed to torch.compile, and the settings left out since they time real kernels."""
    left_out = [name for name, value in config.items() if value and re.search("autotun|benchmark|tuning", name)]
    kept = {name: value for name, value in sorted(config.items()) if name not in left_out and value.__hash__}
    others = tuple((name, value) for name, value in kept.items() if name not in INDUCTOR.toggles)
    toggled = {name: value for name, value in kept.items() if name in INDUCTOR.toggles}
    return Inductor(others=others).with_options(toggled), left_out
