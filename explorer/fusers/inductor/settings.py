"""The few settings of Inductor that change what fuses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from explorer.errors import ExplorerError, flag, unknown_setting
from explorer.partition.fuser import Toggle

Settings = tuple[tuple[str, bool | int], ...]  # sorted, and under their names in Inductor's config
REPLAYS = "triton.cudagraphs"


TOGGLES = {
    "aggressive_fusion": Toggle(True, "Aggressive", "Also try pointwise kernels that index no tensor alike."),
    "score_fusion_memory_threshold": Toggle(0, "Any saving", "Fuse independent kernels, however few bytes they share."),
    "max_fusion_size": Toggle(1024, "Larger kernels", "Let a kernel hold 1,024 stored values, and not 64."),
    "realize_reads_threshold": Toggle(32, "Recompute more", "Recompute a shared value that reads up to 32 tensors."),
    "split_reductions": Toggle(False, "Whole reductions", "Do not split a long reduction into two kernels."),
    "layout_optimization": Toggle(False, "Keep layouts", "Do not turn convolutions to channels_last."),
    "pattern_matcher": Toggle(False, "No rewrites", "Do not rewrite patterns, such as attention written by hand."),
    "shape_padding": Toggle(False, "No padding", "Do not pad a matrix product to aligned sizes."),
    "combo_kernels": Toggle(True, "Combo kernels", "Launch independent kernels as one. It saves launches, not bytes."),
}


def checked_settings(given: Mapping[str, Any]) -> Settings:
    options = {}
    for name, value in given.items():
        if name not in TOGGLES:
            raise unknown_setting("inductor()", name, [*TOGGLES, "progress"])
        if isinstance(TOGGLES[name].flipped, bool):
            value = flag(name, value)
        elif type(value) is not int or value < 0:
            raise ExplorerError(f"{name} must be a whole number that is not negative, not {value!r}.")
        options[name] = value
    return tuple(sorted(options.items()))
