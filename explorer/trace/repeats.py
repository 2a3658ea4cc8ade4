"""Finds where the steps start in a trace that does not mark them.

Kernels repeat from step to step, but also from layer to layer. So a repeat counts only if it accounts for the whole
trace, or if each of its rounds holds something that no layer does, such as an optimizer's update.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise

from explorer.trace.events import Kernel
from explorer.trace.names import kind_by_name, short_name

Cuts = list[int]  # where each step starts, and the last ends
_SIGNS = "multi_tensor_apply", "nll_loss|ArgMax|multinomial"  # of a step: an optimizer, or else a loss or a new token
_SETS_UP = re.compile(r"^Mem(cpy|set)|distribution|normal|uniform|fill|copy|arange|with_index")
_ALIKE = 0.8  # the share of their kernels that two steps have in common
_STRAY = 0.02  # the share of a step's kernels that may be in no other
_LEAST_REPEATED = 0.2  # of a step, for an exact repeat to count
_ANCHORS_TRIED, _MOST_IN_A_STEP = 12, 4


def cuts_without_marks(kernels: Sequence[Kernel], updates: Sequence[int]) -> tuple[Cuts, str]:
    """The cuts, and how they were found. `updates` are the places where an optimizer finished."""
    rough = [_rough_name(kernel.name) for kernel in kernels]
    full = [(kernel.name, kernel.blocks) for kernel in kernels]
    signs, anchors = updates if len(updates) > 1 else _signs(kernels), list(_anchors(rough))
    exact = [_exact(full, each, rough) for each in _anchors(full)]
    exact += [cuts for each in anchors if _each_has(cuts := _exact(rough, each, rough), signs)]
    near = [[0, *updates[::-stride][::-1]] for stride in range(1, _MOST_IN_A_STEP + 1)]
    near += [_around(rough, each) for each in anchors]
    near = [cuts for cuts in near if (_each_has(cuts, signs) if signs else _has_all(rough, cuts))]
    best, other = (max(found, key=len, default=[]) for found in (exact, [c for c in near if _are_alike(rough, c)]))
    # A kernel that only every tenth step runs makes an exact repeat of ten steps.
    if best := other if len(other) - 1 > 2 * (len(best) - 1) else best:
        return best, "so the steps were found where its kernels repeat"
    if len(updates) > 1:
        return [0, *updates], "so each update of an optimizer is taken to end a step"
    return [0, len(kernels)], "and its kernels do not repeat, so all of it is taken as one step"


def _rough_name(name: str) -> str:
    """Where shapes vary, a library picks other kernels for the same work."""
    kind = kind_by_name(name)
    return short_name(name) if kind in ("eager", "fused") else kind


def _signs(kernels: Sequence[Kernel]) -> list[int]:
    """The places just after the kernels that mark a step."""
    names = {kernel.name for kernel in kernels}
    for sign in _SIGNS:
        if own := {name for name in names if re.search(sign, name)}:
            return [at for at, kernel in enumerate(kernels, 1) if kernel.name in own]
    return []


def _each_has(cuts: Cuts, signs: Sequence[int]) -> bool:
    counts = [bisect_right(signs, cut) for cut in cuts]
    return all(before < after for before, after in pairwise(counts))


def _has_all(tokens: Sequence[Hashable], cuts: Cuts) -> bool:
    """Whether one round has every kernel of the trace. A layer lacks those of the model's ends."""
    return len(cuts) > 2 and set(tokens[cuts[1] : cuts[2]]) == set(tokens)


def _anchors(tokens: Sequence[Hashable]) -> Iterator[list[int]]:
    """Places that may lie one step apart: those of a rare kernel, which a step may run more than once."""
    by_count: dict[int, list[Hashable]] = {}
    for token, count in Counter(tokens).items():
        if count > 1:
            by_count.setdefault(count, []).append(token)
    rarest = [token for _, own in sorted(by_count.items()) for token in dict.fromkeys([own[0], own[-1]])]
    for token in rarest[:_ANCHORS_TRIED]:
        places = [at for at, each in enumerate(tokens) if each == token]
        yield from (places[::stride] for stride in range(1, _MOST_IN_A_STEP + 1) if len(places) > stride)


def _exact(tokens: Sequence[Hashable], anchors: Sequence[int], rough: Sequence[str]) -> Cuts:
    """The whole rounds, if every kernel is the one that ran a round before. A set-up or a warm-up may come first."""
    period, end = anchors[-1] - anchors[-2], len(tokens)
    start = next((at + 1 for at in reversed(range(end - period)) if tokens[at] != tokens[at + period]), 0)
    if not start:
        return list(range(0, end + 1, period)) if end - period >= _LEAST_REPEATED * period else []
    step, before = Counter(rough[-period:]), Counter(rough[: end - (end - start) // period * period])
    is_warm_up = (before & step).total() >= _ALIKE * period and start >= period / 2
    if end - start < max(2 * period, end / 2) or not (is_warm_up or all(map(_SETS_UP.search, rough[:start]))):
        return []
    return list(range(end, start - 1, -period))[::-1]


def _around(tokens: Sequence[Hashable], anchors: Sequence[int]) -> Cuts:
    """Cuts that lie as far apart as the anchors: from the trace's start, or from its end if it starts with a set-up."""
    first, last, period = anchors[0], anchors[-1], anchors[-1] - anchors[-2]
    step = Counter(tokens[last - period : last])
    starts_clean, ends_clean = (
        (Counter(part) - step).total() <= _STRAY * period for part in (tokens[:first], tokens[last:])
    )
    if starts_clean:
        cuts = [max(at - first, 0) for at in (*anchors, last + period)]
    else:
        shift = len(tokens) - last if ends_clean else 0
        cuts = [at + shift for at in (first - period, *anchors) if at + shift >= 0]
    if len(tokens) - cuts[-1] <= _STRAY * period:
        cuts[-1] = len(tokens)
    return cuts


def _are_alike(tokens: Sequence[Hashable], cuts: Cuts) -> bool:
    """Whether the cuts make steps of most of the trace. Of three or more, the first and the last may be unlike."""
    parts = list(pairwise(cuts))
    parts = parts[1:] if len(parts) > 2 else parts
    parts = parts[:-1] if len(parts) > 2 else parts
    if len(parts) < 2 or parts[-1][1] - parts[0][0] < len(tokens) / 3:
        return False
    for one, other in pairwise(Counter(tokens[start:end]) for start, end in parts):
        if (one & other).total() < _ALIKE * max(one.total(), other.total()):
            return False
        if len(one & other) < _ALIKE * len(one | other):
            return False
    return True
