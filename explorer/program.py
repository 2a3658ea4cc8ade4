"""A captured function or module, ready to be partitioned under any rules."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from explorer.capture.breaks import Break
from explorer.capture.call import callable_name, checked_callable, keyword_names
from explorer.errors import ExplorerError, did_you_mean, flag
from explorer.execute.options import OPTION_NAMES
from explorer.measure.timings import Timings
from explorer.measure.worker import rank_job
from explorer.partition.lookup import check_selectors
from explorer.partition.partitioner import partition_all
from explorer.partition.rules import RULE_NAMES, SELECTORS, Rules, as_rules
from explorer.partition.wording import counted
from explorer.plan import Plan
from explorer.primitives.lowered import Lowered, Subject, lower_subject
from explorer.primitives.recorded import Recorded

_PLANS_KEPT = 32  # every setting of the three main rules, and as many what-ifs
_SETTINGS = ("kwargs", "backward", "recompute", "rules")


class Program:
    """Made by `explorer.capture` or `explorer.record`."""

    def __init__(self, subject: Subject, lowered: Lowered | Recorded, breaks: Sequence[Break] = ()) -> None:
        self.name = callable_name(subject.fn)
        self.breaks = list(breaks)
        self._subject, self._lowered = subject, lowered
        self._plans: dict[Rules, Plan] = {}

    def partition(self, rules: Rules | None = None) -> Plan:
        """The partitions that `rules` give. Nothing is captured or compiled."""
        rules = as_rules(rules)
        accepted = {word for known in self._plans for setting in SELECTORS for word in getattr(known, setting)}
        check_selectors(self._lowered.graphs, rules, accepted)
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
        sizes = [f"{counted(len(graph.ops), 'op')} {name}" for name, graph in self._lowered.graphs.items()]
        sizes += [counted(len(self.breaks), "graph break")] * bool(self.breaks)
        return f"<Program {self.name}: {', '.join(sizes)}>"


def _keyword_inputs(fn: Any, typed: Mapping[str, Any], kwargs: Any) -> Any:
    """A keyword that the callable does not name, and that looks like a setting of ours, is a slip."""
    named, is_open = keyword_names(fn)
    for name in typed.keys() - named:
        way_out = f" If it is an input, pass it as kwargs={{{name!r}: ...}}." * is_open
        if name in RULE_NAMES:
            raise ExplorerError(
                f"{name} is a rule. Pass Rules({name}=...) as explore's rules=, or to partition().{way_out}"
            )
        if name in OPTION_NAMES:
            raise ExplorerError(f"{name} is an option of a plan's compile() and benchmark().{way_out}")
        if close := difflib.get_close_matches(name.lower(), _SETTINGS, n=1, cutoff=0.8):
            hint = "Pass it to explore() or partition()." if name == "rules" else f"Did you mean {close[0]!r}?"
            raise ExplorerError(f"There is no setting {name!r} here. {hint}{way_out}")
        if not is_open:
            known = did_you_mean(name, [*named, *_SETTINGS])
            raise ExplorerError(f"{callable_name(fn)} takes no {name!r}, and there is no such setting.{known}")
    if not isinstance(kwargs, Mapping):
        return typed if kwargs is None else kwargs
    for name in typed.keys() & kwargs.keys():
        raise ExplorerError(f"{name!r} is given twice: as a keyword, and in kwargs.")
    return {**kwargs, **typed}


def capture(
    fn_or_module: Callable[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    recompute: bool = True,
    **inputs: Any,
) -> Program:
    """Trace `fn_or_module(*args, **inputs)` without running it or changing anything.

    kwargs: more keyword inputs, for a name that is also a setting.
    backward: also capture the backward graph.
    recompute: let backward compute cheap values again instead of saving them.
    """
    inputs = _keyword_inputs(fn_or_module, inputs, kwargs)
    fn = checked_callable(fn_or_module, args, inputs)
    subject = Subject(fn, args, dict(inputs), flag("backward", backward), flag("recompute", recompute))
    return Program(subject, lower_subject(subject))


def record(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Program:
    """Call `fn(*args, **kwargs)` once, for real, and keep each graph that Dynamo finds and the breaks between them.

    It takes what `capture` cannot: a branch on data, a growing cache, an optimizer, a call of `backward()`.
    """
    subject = Subject(checked_callable(fn, args, kwargs), args, kwargs)
    recorded = Recorded(subject)
    return Program(subject, recorded, recorded.breaks)
