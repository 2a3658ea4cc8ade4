"""The settings that decide what fuses."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch import fx
from torch.fx.passes.operator_support import OperatorSupportBase

from explorer.errors import ExplorerError, choice, flag, unknown_setting
from explorer.graph.ops import graph_name, is_view, kind_name, target_name
from explorer.torch_internals.wrapped_ops import wrapped_name

OP_SETS = ("nvfuser", "nvprims")
VIEW_RULES = ("free", "trim", "compute", "eager")
SELECTORS = ("eager", "as_view", "as_compute", "alone")
_TARGET_NAMES: dict[Any, tuple[str, str]] = {}  # printing an operator is slow


@dataclass(frozen=True, init=False, repr=False)
class Rules:
    """What may fuse.

    ops: "nvfuser" for what today's nvFuser takes, "nvprims" for the primitives of PyTorch 2.0.
    single_op: whether one compute primitive may form a partition alone.
    views: "free", "trim", "compute" or "eager".
    pad: whether a large matrix product of a misaligned size runs on copies that are padded with zeros.

    The next four each list ops, by name ("silu_1"), kind ("aten.silu") or overload ("aten.silu.default").
    Each graph of a recorded step reuses the names, and "forward_1:silu" is the op of one graph.
    eager: ops that must not fuse.
    as_view, as_compute: ops that the view rule treats as views, or as compute, against their nature.
    alone: ops that may form a partition alone even with single_op off, as var_mean and batch norm always may.

    supported_by: a torch OperatorSupportBase. Ops that it rejects stay eager.
    """

    ops: str
    single_op: bool
    views: str
    pad: bool
    eager: tuple[str, ...]
    as_view: tuple[str, ...]
    as_compute: tuple[str, ...]
    alone: tuple[str, ...]
    supported_by: OperatorSupportBase | None

    def __init__(
        self,
        ops: str = "nvfuser",
        single_op: bool = False,
        views: str = "free",
        *,
        pad: bool = True,
        eager: Iterable[Any] = (),
        as_view: Iterable[Any] = (),
        as_compute: Iterable[Any] = (),
        alone: Iterable[Any] = (),
        supported_by: OperatorSupportBase | None = None,
        **unknown: Any,
    ) -> None:
        for name in unknown:
            raise unknown_setting("Rules", name, RULE_NAMES)
        if supported_by is not None and not isinstance(supported_by, OperatorSupportBase):
            raise ExplorerError(f"supported_by must be an instance of OperatorSupportBase, not {supported_by!r}.")
        vars(self).update(
            ops=choice("ops", ops, OP_SETS),
            single_op=flag("single_op", single_op),
            views=choice("views", views, VIEW_RULES),
            pad=flag("pad", pad),
            eager=_selectors(eager),
            as_view=_selectors(as_view),
            as_compute=_selectors(as_compute),
            alone=_selectors(alone),
            supported_by=supported_by,
        )
        for selector in set(self.as_view) & set(self.as_compute):
            raise ExplorerError(f"{selector!r} is in both as_view and as_compute. Keep it in one.")

    def __repr__(self) -> str:
        """An expression to paste."""
        settings = {name: repr(value).replace("'", '"') for name, value in settings_of(self).items()}
        if self.supported_by is not None:
            settings["supported_by"] = f"{type(self.supported_by).__name__}()"
        return f"Rules({', '.join(f'{name}={value}' for name, value in settings.items())})"


RULE_NAMES = tuple(field.name for field in fields(Rules))


def as_rules(rules: object) -> Rules:
    if rules is None:
        return Rules()
    if isinstance(rules, Mapping):
        return Rules(**rules)
    if not isinstance(rules, Rules):
        raise ExplorerError(f'rules must be an explorer.Rules, such as Rules(views="trim"), not {rules!r}.')
    return rules


def settings_of(rules: Rules) -> dict[str, Any]:
    """JSON-ready: the three main rules, and any other that is not at its default."""
    settings: dict[str, Any] = {"ops": rules.ops, "single_op": rules.single_op, "views": rules.views}
    if not rules.pad:
        settings["pad"] = False
    settings |= {name: list(getattr(rules, name)) for name in SELECTORS if getattr(rules, name)}
    if rules.supported_by is not None:
        settings["supported_by"] = type(rules.supported_by).__name__
    return settings


def names_for(op: fx.Node) -> tuple[str, str, str, str]:
    """The selectors that pick this op: its name, kind and overload, and its name in its graph."""
    target = wrapped_name(op) or op.target
    if target not in _TARGET_NAMES:
        _TARGET_NAMES[target] = kind_name(op).lower(), target_name(op).lower()
    return op.name.lower(), *_TARGET_NAMES[target], in_graph(graph_name(op), op.name)


def in_graph(graph: str, name: str) -> str:
    """The selector for the op of this name in one graph alone."""
    return f"{graph}:{name.lower()}"


def selects(selectors: tuple[str, ...], op: fx.Node) -> bool:
    return bool(selectors) and any(name in selectors for name in names_for(op))


def as_selector(item: object) -> str:
    """A name as it is compared. An operator, or a function such as torch.sin, stands for its kind."""
    if inspect.isroutine(item):
        item = f"aten.{item.__name__}"
    name = str(item).strip().lower().removeprefix("torch.ops.").replace("::", ".")
    return re.sub(r"\s*:\s*", ":", name)


def _selectors(given: Any) -> tuple[str, ...]:
    is_one = isinstance(given, str) or callable(given) or not isinstance(given, Iterable)
    items = [given] if is_one else given
    return tuple(sorted({as_selector(item) for item in items if item is not None} - {""}))


def counts_as_view(op: fx.Node, rules: Rules) -> bool:
    return selects(rules.as_view, op) or (is_view(op) and not selects(rules.as_compute, op))
