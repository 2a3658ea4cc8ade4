"""A setting of Inductor's that fuses two ops, found by scheduling again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import fx

from explorer.explain.paths import path_from
from explorer.fusers.inductor.apart import library_between
from explorer.fusers.inductor.reasons import launch_at, log_of, places_of
from explorer.fusers.inductor.settings import TOGGLES
from explorer.partition.fuser import Pays, Remedy
from explorer.partition.grouping import GroupedGraph, Search
from explorer.wording import listed

MAX_OPS_TRIED = 150  # each try compiles the whole program


class OptionSearch:
    def __init__(self, p: GroupedGraph, search: Search) -> None:
        self._p, self._under = p, search.under
        self._may_compile = search.is_thorough and len(p.graph.ops) <= MAX_OPS_TRIED

    def find(self, ops: Sequence[fx.Node], pays: Pays = lambda _: True) -> Remedy:
        options = self._p.fuser.options
        changes = [{name: TOGGLES[name].flipped for name in names.split()} for names in self._candidates(ops)]
        changes = [change for change in changes if options | change != options]
        if not changes:
            return Remedy("")
        if not self._may_compile:
            return Remedy("No other setting was tried, since each would compile the whole program again.")
        them = "them" if len(ops) == 2 else "it"
        found = []
        for change in changes:
            other = self._under(self._p.fuser.with_options(options | change))
            same = {op.name: op for op in other.graph.ops}
            places = [set(other.fused_in(same[op.name])) if op.name in same else set() for op in ops]
            if places[0] & places[-1]:
                words = f"set {_in_words(change)}"
                aim = "launch them as one kernel" if "combo_kernels" in change else f"fuse {them}"
                found.append(Remedy(f"To {aim}, {words}: that was tried, and it does.", other.fuser, words))
                if pays(other.fuser):
                    return found[-1]
        return (
            found[0] if found else Remedy(f"Nothing that was tried fuses {them}: {'; '.join(map(_in_words, changes))}.")
        )

    def _candidates(self, ops: Sequence[fx.Node]) -> list[str]:
        """The settings, alone or in pairs, that have a bearing on this graph."""
        p, log = self._p, log_of(self._p)
        launches = [launch_at(p, place) for op in ops for place in places_of(p, op)]
        calls = [launch for launch in launches if launch.partition is None]
        if any(not p.fused_in(op) for op in ops):
            return ["pattern_matcher"] if any(len(p.ops_in(call.numbers)) > 1 for call in calls) else []
        if library_between(p, ops[0], ops[-1]) is not None:
            return []
        is_pointwise = all(launch.kind == "pointwise" for launch in launches)
        bears = {
            "aggressive_fusion": is_pointwise,
            "score_fusion_memory_threshold": "score_fusion_memory_threshold" in log.refusals.values(),
            "aggressive_fusion score_fusion_memory_threshold": is_pointwise,
            "max_fusion_size": "exceeds max fusion" in log.refusals.values(),
            "realize_reads_threshold": "mark_reuse" in log.stored.values(),
            "split_reductions": p.graph.device.type != "cpu" and any(each.kind == "reduction" for each in launches),
            "layout_optimization": any("convolution" in launch.name for launch in log.launches),
            "shape_padding": bool(log.guessed_padding),
            "combo_kernels": p.graph.device.type != "cpu" and not path_from(ops[0], ops[-1]),
        }
        return [name for name, does in bears.items() if does]


def _in_words(change: Mapping[str, bool | int]) -> str:
    return listed(f"{name}={value}" for name, value in change.items())
