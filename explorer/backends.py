"""The torch.compile backends, for programs that are not one graph."""

from __future__ import annotations

import importlib.metadata
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from explorer.capture.dynamo.graph import DynamoGraph
from explorer.errors import ExplorerError, flag, unknown_setting
from explorer.execute.kernel import OPTION_NAMES, Options
from explorer.fusers.offered import under_rules
from explorer.partition.rules import RULE_NAMES, Rules, as_rules
from explorer.plan import Plan
from explorer.primitives.lowered import Subject, lower_subject
from explorer.program import Program
from explorer.step.step import Step
from explorer.step.usage import Usage
from explorer.torch_internals.dynamo import register_backend

_SETTINGS = (*RULE_NAMES, "rules", "recompute", *(name for name in OPTION_NAMES if name != "executor"))
_plans: weakref.WeakValueDictionary[int, Plan] = weakref.WeakValueDictionary()
_numbers, _runs = itertools.count(), itertools.count()


def compiled_plans() -> list[Plan]:
    """A plan for each graph that the torch.compile backends have run, oldest first. Open one with `explore(plan)`."""
    return list(_plans.values())


def nvprims_nvfuser(module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Runs partitions with nvFuser. `options=` takes the arguments of `Rules` and of `Plan.compile`."""
    return _backend(module, "nvfuser", settings)


def nvprims_aten(module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Runs partitions one primitive at a time, on any device."""
    return _backend(module, "aten", settings)


class _Compiled:
    """Captures at the first call. There the inputs are real, and an error reaches the user as it is."""

    def __init__(self, graph: DynamoGraph, executor: str, settings: Mapping[str, Any]) -> None:
        self._graph, self._executor, self._settings = graph, executor, settings
        self._plan: Plan | None = None
        self._run: Callable[..., Any] | None = None

    def __call__(self, *inputs: Any) -> Any:
        if self._run is None:
            self._run = self._compile(inputs)
        return self._run(*inputs)

    def _compile(self, inputs: tuple[Any, ...]) -> Callable[..., Any]:
        rules, recompute, options = _parsed(self._settings)
        graph = self._graph
        subject = Subject(graph, inputs, {}, graph.needs_backward, recompute)
        try:
            lowered = lower_subject(subject)
        except ExplorerError as error:
            return graph.in_eager(error, strict=Options.of(**options).strict)
        if self._executor == "nvfuser" and lowered.device.type != "cuda":
            raise ExplorerError(
                "nvprims_nvfuser runs nvFuser, which needs CUDA, and this graph has no CUDA input: it is on "
                f'{lowered.device}. Move the model and its inputs with .to("cuda"), or use backend="nvprims_aten" '
                "after `import explorer`."
            )
        breaks = [replace(graph.ending, after="forward", ends=("forward",))] if graph.ending else []
        program = Program(replace(Step.of(subject, lowered, breaks), usage=Usage(compiles=True)))
        # The rules' selectors are not checked, since they are meant for all of the function's graphs.
        self._plan = _plans[next(_runs)] = program.plan_of(program.explored.grouping(under_rules(rules)))
        return self._plan.compile(self._executor, **options)


def _backend(module: fx.GraphModule, executor: str, settings: Mapping[str, Any]) -> Callable[..., Any]:
    graph = DynamoGraph(module, f"graph{next(_numbers)}")
    return graph.for_dynamo(_Compiled(graph, executor, settings))


def _parsed(settings: Mapping[str, Any]) -> tuple[Rules, bool, dict[str, Any]]:
    if settings.get("mode"):
        raise ExplorerError(
            f"mode={settings['mode']!r} is Inductor's. Pass options={{...}} with {', '.join(_SETTINGS)}."
        )
    given = dict(settings.get("options") or {})
    for name in given.keys() - _SETTINGS:
        raise unknown_setting("options", name, _SETTINGS)
    named = {name: given.pop(name) for name in RULE_NAMES if name in given}
    if named and "rules" in given:
        raise ExplorerError(f"options has both rules and {', '.join(named)}. Put them all in one or the other.")
    return as_rules(given.pop("rules", named)), flag("recompute", given.pop("recompute", True)), given


register_backend(nvprims_aten, tags=("debug",))
# Where the package is installed, torch registers this one itself, and refuses to do so twice.
if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="nvprims_nvfuser"):
    register_backend(nvprims_nvfuser)
