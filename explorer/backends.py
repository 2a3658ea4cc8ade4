"""The torch.compile backends, for programs that are not one graph."""

from __future__ import annotations

import importlib.metadata
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import traceback as fx_traceback

from explorer.errors import ExplorerError, flag, unknown_setting
from explorer.execute.options import OPTION_NAMES
from explorer.partition.rules import RULE_NAMES, Rules, as_rules
from explorer.plan import Plan
from explorer.primitives.lowered import Subject
from explorer.program import Program
from explorer.torch_internals.dynamo import is_wrapped_number, register_backend

_SETTINGS = (*RULE_NAMES, "rules", "recompute", *(name for name in OPTION_NAMES if name != "executor"))
_plans: weakref.WeakValueDictionary[int, Plan] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def compiled_plans() -> list[Plan]:
    """A plan for each graph that the torch.compile backends have run, oldest first. Open one with `explore(plan)`."""
    return list(_plans.values())


def nvprims_nvfuser(module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Runs partitions with nvFuser. `options=` takes the arguments of `Rules` and of `Plan.compile`."""
    return _Compiled(module, "nvfuser", settings)


def nvprims_aten(module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Runs partitions one primitive at a time, on any device."""
    return _Compiled(module, "aten", settings)


class _Graph:
    """One of Dynamo's graphs. It has slots so that capture does not take the graph's insides for the user's state."""

    __slots__ = ("__name__", "_module")

    def __init__(self, module: fx.GraphModule, name: str) -> None:
        self._module, self.__name__ = module, name

    def __call__(self, *inputs: Any) -> Any:
        is_captured = fx_traceback.has_preserved_node_meta()  # the interpreter tells capture each node's source line
        return fx.Interpreter(self._module).run(*inputs) if is_captured else self._module(*inputs)


class _Compiled:
    """Captures at the first call. There the inputs are real, and an error reaches the user as it is."""

    def __init__(self, module: fx.GraphModule, executor: str, settings: Mapping[str, Any]) -> None:
        self._module, self._executor, self._settings = module, executor, settings
        self._numbers = _unwrap_numbers(module)
        self._plan: Plan | None = None
        self._fused: Callable[..., Any] | None = None

    def __call__(self, *inputs: Any) -> Any:
        if self._numbers:
            inputs = tuple(value.item() if at in self._numbers else value for at, value in enumerate(inputs))
        if self._fused is None:
            self._fused = self._compile(inputs)
        return self._fused(*inputs)

    def _compile(self, inputs: tuple[Any, ...]) -> Callable[..., Any]:
        rules, recompute, options = _parsed(self._settings)
        number = next(_numbers)
        backward = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs)
        program = Program(Subject(_Graph(self._module, f"graph{number}"), inputs, {}, backward, recompute))
        device = program._lowered.capture.device
        if self._executor == "nvfuser" and device.type != "cuda":
            raise ExplorerError(
                f"nvprims_nvfuser runs nvFuser, which needs CUDA, and this graph has no CUDA input: it is on {device}. "
                'Move the model and its inputs with .to("cuda"), or use backend="nvprims_aten" after `import explorer`.'
            )
        self._plan = _plans[number] = program._plan(rules)
        return self._plan.compile(self._executor, **options)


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


def _unwrap_numbers(module: fx.GraphModule) -> set[int]:
    """Make the graph take Python floats as they are, and return their positions."""
    positions = set()
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        if is_wrapped_number(node) and all(user.target == "item" for user in node.users):
            positions.add(position)
            for user in list(node.users):
                user.replace_all_uses_with(node)
                module.graph.erase_node(user)
    module.recompile()
    return positions


register_backend(nvprims_aten, tags=("debug",))
# Where the package is installed, torch registers this one itself, and refuses to do so twice.
if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="nvprims_nvfuser"):
    register_backend(nvprims_nvfuser)
