"""A captured function or module, ready to be partitioned under any rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from explorer.capture.breaks import Break
from explorer.capture.call import callable_name, checked_callable
from explorer.errors import ExplorerError, did_you_mean, flag
from explorer.measure.timings import Timings
from explorer.measure.worker import rank_job
from explorer.partition.lookup import check_selectors
from explorer.partition.partitioner import partition_all
from explorer.partition.rules import RULE_NAMES, SELECTORS, Rules, as_rules
from explorer.partition.wording import counted
from explorer.plan import Plan
from explorer.primitives.lowered import Subject, lower_subject

_PLANS_KEPT = 32  # every setting of the three main rules, and as many what-ifs


class Program:
    """Made by `explorer.capture`."""

    def __init__(self, subject: Subject) -> None:
        self.name = callable_name(subject.fn)
        self.breaks: list[Break] = []
        self._subject = subject
        self._lowered = lower_subject(subject)
        self._plans: dict[Rules, Plan] = {}

    def partition(self, rules: Rules | None = None) -> Plan:
        """The partitions that `rules` give. Nothing is captured or compiled."""
        rules = as_rules(rules)
        accepted = {word for known in self._plans for setting in SELECTORS for word in getattr(known, setting)}
        check_selectors(self._lowered.capture.graphs, rules, accepted)
        return self._plan(rules)

    def rank(self, **options: Any) -> Timings:
        """Time every distinct plan that `ops`, `single_op` and `views` can give. The options are `Plan.benchmark`'s."""
        return rank_job(self, **options).run()

    def _plan(self, rules: Rules) -> Plan:
        """With no check on selectors, for rules that were meant for several graphs."""
        earlier = [p for plan in self._plans.values() for p in plan._partitionings.values()]
        if rules.supported_by is not None:  # its answers may have changed since it was last asked
            return Plan(self, rules, partition_all(self._lowered, rules, earlier))
        plan = self._plans.pop(rules, None) or Plan(self, rules, partition_all(self._lowered, rules, earlier))
        self._plans[rules] = plan
        if len(self._plans) > _PLANS_KEPT:
            del self._plans[next(iter(self._plans))]
        return plan

    def __repr__(self) -> str:
        sizes = (f"{counted(len(graph.ops), 'op')} {name}" for name, graph in self._lowered.capture.graphs.items())
        return f"<Program {self.name}: {', '.join(sizes)}>"


def refuse_keywords(unknown: Mapping[str, Any]) -> None:
    for name in unknown:
        if name in RULE_NAMES:
            raise ExplorerError(f"{name} is a rule. Pass Rules({name}=...) as explore's rules=, or to partition().")
        known = did_you_mean(name, ("kwargs", "backward", "recompute", "rules"))
        raise ExplorerError(f"There is no setting {name!r}.{known} Pass a keyword input as kwargs={{{name!r}: ...}}.")


def capture(
    fn_or_module: Callable[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    recompute: bool = True,
    **unknown: Any,
) -> Program:
    """Trace `fn_or_module(*args, **kwargs)` without running it or changing any of its tensors.

    backward: also capture the backward graph.
    recompute: let backward compute cheap values again instead of saving them.
    """
    refuse_keywords(unknown)
    kwargs = {} if kwargs is None else kwargs
    fn = checked_callable(fn_or_module, args, kwargs)
    return Program(Subject(fn, args, dict(kwargs), flag("backward", backward), flag("recompute", recompute)))
