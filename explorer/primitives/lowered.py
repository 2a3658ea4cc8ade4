"""A capture together with its verdicts: all that is computed once, whatever the rules."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import fx

from explorer.capture.call import Call
from explorer.capture.trace import Capture, trace
from explorer.primitives.support import Verdict, verdicts_of


@dataclass(frozen=True, eq=False)
class Subject:
    """What the user handed over."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    backward: bool = False
    recompute: bool = True


@dataclass(frozen=True, eq=False)
class Lowered:
    capture: Capture
    verdicts: Mapping[str, Mapping[fx.Node, Verdict]]  # by graph name
    key: Hashable  # a call with this key and these overlaps can use the capture
    overlaps: Hashable


def lower(call: Call, *, backward: bool, recompute: bool) -> Lowered:
    capture = trace(call, backward=backward, recompute=recompute)
    verdicts = {name: verdicts_of(graph) for name, graph in capture.graphs.items()}
    return Lowered(capture, verdicts, call.key, call.overlaps())


def lower_subject(subject: Subject) -> Lowered:
    return lower(Call(subject.fn, subject.args, subject.kwargs), backward=subject.backward, recompute=subject.recompute)
