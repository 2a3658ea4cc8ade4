"""Turns a rewrite's pattern away at a glance. Inductor would start a full match of each at every node of its kind."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx
from torch._inductor.pattern_matcher import CallFunction, FailedMatch, MultiOutputPattern, PatternExpr

from explorer.torch_internals.fake_cuda import in_this_thread


@contextlib.contextmanager
def patterns_screened() -> Iterator[None]:
    with (
        in_this_thread(PatternExpr, "match", _screened(PatternExpr.match)),
        in_this_thread(MultiOutputPattern, "match", _screened(MultiOutputPattern.match)),
    ):
        yield


def _screened(match: Callable[..., Any]) -> Callable[..., Any]:
    def matched(pattern: Any, node: fx.Node) -> Any:
        root = pattern.outputs[0] if type(pattern) is MultiOutputPattern else pattern
        return match(pattern, node) if _could_match(root, node) else FailedMatch("another op")

    return matched


def _could_match(pattern: Any, value: Any) -> bool:
    """Whether it has the pattern's op, and so has its first operand, and that one's first operand."""
    while type(pattern) is CallFunction:
        if not pattern._match_fns(value):
            return False
        if not (pattern.args and value.args):
            break
        pattern, value = pattern.args[0], value.args[0]
    return True
