"""A captured function or module, ready to be partitioned under any rules."""

from __future__ import annotations

import contextlib
import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from explorer.capture.call import callable_name, checked_callable, keyword_names
from explorer.capture.card_ops import is_math_attention
from explorer.capture.dry.run import DryRun
from explorer.cost.calibration import target_named
from explorer.errors import ExplorerError, did_you_mean, flag, warn
from explorer.execute.kernel import OPTION_NAMES
from explorer.explored import GROUPINGS_KEPT, Explored
from explorer.files import PathLike
from explorer.fusers.offered import INDUCTOR, under_rules
from explorer.graph.target import Target
from explorer.measure.jobs import rank_job
from explorer.measure.status import StatusLine
from explorer.partition.grouping import Grouping
from explorer.partition.rules import RULE_NAMES, Rules, as_rules
from explorer.plan import Plan
from explorer.primitives.lowered import Subject
from explorer.progress import Progress
from explorer.results.timings import Timings
from explorer.step.step import Step
from explorer.step.usage import Usage
from explorer.torch_internals.dynamo import uncompiled
from explorer.wording import counted

_SETTINGS = ("kwargs", "backward", "recompute", "rules", "gpu")


class Program:
    """Made by `explorer.capture` or `explorer.record`."""

    def __init__(self, step: Step) -> None:
        self.name, self.breaks = step.name, list(step.breaks)
        self.recompiles, self.stand_ins = list(step.recompiles), list(step.stand_ins)
        self.explored = Explored(step)
        self._plans = functools.lru_cache(GROUPINGS_KEPT)(functools.partial(Plan, self, self.explored))

    def partition(self, rules: Rules | None = None) -> Plan[Program]:
        """The partitions that `rules` give. Nothing is captured or compiled."""
        return self.plan_of(self.explored.grouping(under_rules(self.explored.checked(as_rules(rules)))))

    def inductor(self, *, progress: Progress | None = None, **options: Any) -> Plan[Program]:
        """What torch.compile makes of the program, from Inductor's own scheduler. Nothing is built or run.

        options: those of Inductor's settings that change fusion, such as aggressive_fusion=True.
        progress: a function of (done, total, text). By default, a long wait shows a status line.
        """
        if progress is not None and not callable(progress):
            raise ExplorerError(f"progress must be a function of (done, total, text), not {progress!r}.")
        with contextlib.closing(StatusLine()) as status:
            return self.plan_of(self.explored.grouping(INDUCTOR.with_options(options), progress or status))

    def rank(self, **options: Any) -> Timings:
        """Time every distinct plan that `ops`, `single_op` and `views` can give. The options are `Plan.benchmark`'s."""
        return rank_job(self.explored.step, under_rules(Rules()), **options).run()

    def plan_of(self, grouping: Grouping) -> Plan[Program]:
        """The plan of one of `explored`'s groupings."""
        return self._plans(grouping)

    def __repr__(self) -> str:
        sizes = [f"{counted(len(graph.ops), 'op')} {name}" for name, graph in self.explored.step.graphs.items()]
        if self.breaks:
            sizes.append(counted(len(self.breaks), "graph break"))
        return f"<Program {self.name}: {', '.join(sizes)}>"


def _keyword_inputs(fn: Any, typed: Mapping[str, Any], kwargs: Any) -> Any:
    """A keyword that the callable does not name, and that looks like a setting of ours, is a slip."""
    named, is_open = keyword_names(fn)
    for name in typed.keys() - named:
        way_out = f" If it is an input, pass it as kwargs={{{name!r}: ...}}." if is_open else ""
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


def _card_for(gpu: PathLike | None) -> Target | None:
    """The one that is named, or else that of the dry run."""
    dry_run = DryRun.current
    if gpu is None:
        return dry_run.card if dry_run else None
    return target_named(gpu, is_dry=bool(dry_run and dry_run.is_used))


def _usage(fn: Callable[..., Any]) -> Usage:
    """Whether it is compiled: itself, or a model that it names."""
    with contextlib.suppress(TypeError, ValueError):  # not a function, or a variable of its closure is unset
        variables = inspect.getclosurevars(fn)
        named = [*variables.nonlocals.values(), *variables.globals.values()]
        if any(isinstance(each, nn.Module) and uncompiled(each) is not each for each in named):
            return Usage.seen(has_compiled_module=True)
    return Usage.seen(has_compiled_module=uncompiled(fn) is not fn)


def capture(
    fn_or_module: Callable[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    recompute: bool = True,
    gpu: PathLike | None = None,
    **inputs: Any,
) -> Program:
    """Trace `fn_or_module(*args, **inputs)` without running it or changing anything.

    kwargs: more keyword inputs, for a name that is also a setting.
    backward: also capture the backward graph.
    recompute: let backward compute cheap values again instead of saving them.
    gpu: a card such as "H100", or a calibration file. CPU or meta inputs are traced as that card would trace them.
    """
    inputs = _keyword_inputs(fn_or_module, inputs, kwargs)
    fn = checked_callable(fn_or_module, args, inputs)
    card = _card_for(gpu)
    subject = Subject(fn, args, dict(inputs), flag("backward", backward), flag("recompute", recompute), card)
    step = Step.capture(subject)
    if step.device.type == "meta" and any(map(is_math_attention, step.graphs["forward"].ops)):
        warn(
            "On the meta device, attention is traced as separate matrix products and a softmax, which is not what a "
            'GPU would run. Name a card, as in gpu="H100", to get its one fused op.'
        )
    return Program(replace(step, usage=_usage(fn_or_module)))


def record(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Program:
    """Call `fn(*args, **kwargs)` once, for real, and keep every op that it runs: in Dynamo's graphs, or between.

    It takes what `capture` cannot: a branch on data, a growing cache, an optimizer, a call of `backward()`.
    """
    subject = Subject(checked_callable(fn, args, kwargs), args, kwargs, card=_card_for(None))
    return Program(replace(Step.record(subject), usage=_usage(fn)))
