"""A captured function or module, ready to be partitioned under any rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from explorer.capture.call import callable_name, checked_callable
from explorer.errors import flag
from explorer.partition.partitioner import partition_all
from explorer.partition.rules import Rules, as_rules
from explorer.plan import Plan
from explorer.primitives.lowered import Subject, lower_subject


class Program:
    """Made by `explorer.capture`."""

    def __init__(self, subject: Subject) -> None:
        self.name = callable_name(subject.fn)
        self._subject = subject
        self._lowered = lower_subject(subject)

    def partition(self, rules: Rules | None = None) -> Plan:
        """The partitions that `rules` give. Nothing is captured or compiled."""
        rules = as_rules(rules)
        return Plan(self, rules, partition_all(self._lowered, rules))


def capture(
    fn_or_module: Callable[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    recompute: bool = True,
) -> Program:
    """Trace `fn_or_module(*args, **kwargs)` without running it or changing any of its tensors.

    backward: also capture the backward graph.
    recompute: let backward compute cheap values again instead of saving them.
    """
    kwargs = {} if kwargs is None else kwargs
    fn = checked_callable(fn_or_module, args, kwargs)
    return Program(Subject(fn, args, dict(kwargs), flag("backward", backward), flag("recompute", recompute)))
