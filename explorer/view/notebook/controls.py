"""The ipywidgets above the canvas: rules, the choice of graph, and the options of a run."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import ipywidgets as widgets

from explorer.errors import Advised, ExplorerError
from explorer.execute.kernel import EXECUTORS, Executor
from explorer.fusers.offered import OTHER_FUSERS, PADDING_CHOICE, RULE_CHOICES
from explorer.partition.grouping import Fuser
from explorer.partition.rules import Rules
from explorer.view.data.runs import LEVERS

W = TypeVar("W", bound=widgets.DOMWidget)
_TOOLTIP = "tooltip" if hasattr(widgets.Checkbox, "tooltip") else "description_tooltip"  # Colab has ipywidgets 7
_CHOICES = {**RULE_CHOICES, "pad": PADDING_CHOICE}

RUN_FLAGS = {
    "fast_math": ("fast_math", "Allow approximate division and transcendentals. The error is shown beside the speed"),
    "tune": ("tune", "Time several schedules and eager for each partition, and keep the fastest correct one"),
    "cuda_graph": ("cuda_graph", "Replay all kernels with one launch"),
    "torch_compile": ("time torch.compile too", "Add torch.compile to the plot. It can take a minute to compile"),
    "in_process": ("in this process", "For a program that cannot be pickled. A crash then ends the notebook's kernel"),
}


def styled(widget: W, *names: str) -> W:
    for name in names:
        widget.add_class(f"fx-{name}")
    return widget


def message_of(error: Exception) -> str:
    if isinstance(error, Advised) and error.argument in RUN_FLAGS:
        return f'{error.cause} Tick "{RUN_FLAGS[error.argument][0]}" and try again.'
    if isinstance(error, Advised):
        return f"{error.cause} There is no control for this, so use widget.plan in a cell. {error.advice}"
    return str(error) if isinstance(error, ExplorerError) else f"{type(error).__name__}: {error}"


def in_words_of_controls(text: str) -> str:
    """Messages are written for a call, and name its arguments."""
    for name, (label, _) in RUN_FLAGS.items():
        text = text.replace(f"{name}=True", f'"{label}"')
    text = re.sub(r"The compiled callable's .*", "Click the partition for the whole error and a repro script.", text)
    return re.sub(r'executor="(\w+)"', r"Executor: \1", text)


class _Controls:
    """Tells a change that the user made from one that `show` made. `show` is called with the lock held."""

    def __init__(self, lock: AbstractContextManager[Any]) -> None:
        self._lock, self._is_syncing = lock, False

    def _set(self, control: widgets.Widget, **traits: Any) -> None:
        self._is_syncing = True
        try:
            for name, value in traits.items():
                setattr(control, name, value)
        finally:
            self._is_syncing = False

    def _on_user_change(self, control: widgets.Widget, callback: Callable[[Any], None]) -> None:
        def changed(change: Any) -> None:
            with self._lock:
                if not self._is_syncing:
                    callback(change.new)

        control.observe(changed, "value")


class RuleControls(_Controls):
    def __init__(
        self,
        lock: AbstractContextManager[Any],
        graphs: Sequence[str],
        on_rule: Callable[[str, Any], None],
        on_graph: Callable[[str], None],
        on_fuser: Callable[[Fuser], None],
        *,
        can_pad: bool,
    ) -> None:
        super().__init__(lock)
        self._fusers = dict(OTHER_FUSERS)  # with their options, which are kept while another plan is shown
        others = [(fuser.labels.title, name) for name, fuser in self._fusers.items()]
        self._inputs = {
            "ops": widgets.ToggleButtons(description="Fuser", options=[*_options("ops"), *others]),
            "views": widgets.Dropdown(description="Views", options=_options("views")),
            "single_op": widgets.Checkbox(description=RULE_CHOICES["single_op"][0], indent=False),
        }
        if can_pad:
            self._inputs["pad"] = widgets.Checkbox(description=_CHOICES["pad"][0], indent=False)
        self._help = {name: styled(widgets.HTML(), "help") for name in self._inputs}
        self._graph = widgets.ToggleButtons(options=[(name.capitalize(), name) for name in graphs])

        def on_change(name: str, value: Any) -> None:
            if value in self._fusers:
                on_fuser(self._fusers[value])
            else:
                on_rule(name, value)

        def on_toggle(fuser_name: str, option: str, is_on: bool) -> None:
            fuser = self._fusers[fuser_name]
            options = {other: value for other, value in fuser.options.items() if other != option}
            if is_on:
                options[option] = fuser.toggles[option].flipped
            on_fuser(fuser.with_options(options))

        for name, control in self._inputs.items():
            self._on_user_change(control, partial(on_change, name))
        self._toggles = {name: _checkboxes(fuser) for name, fuser in self._fusers.items()}
        for name, boxes in self._toggles.items():
            for option, box in boxes.items():
                self._on_user_change(box, partial(on_toggle, name, option))
        self._on_user_change(self._graph, on_graph)
        self._rule_columns = [
            styled(widgets.VBox([control, self._help[name]]), f"rule-{name}") for name, control in self._inputs.items()
        ]
        self._toggle_columns = {
            name: styled(widgets.HBox(list(boxes.values())), "toggles") for name, boxes in self._toggles.items()
        }
        display = None if len(graphs) > 1 else "none"
        graph_column = styled(widgets.VBox([self._graph], layout={"display": display}), "graphs")
        self.columns = [*self._rule_columns, *self._toggle_columns.values(), graph_column]

    def show(self, rules: Rules, fuser: Fuser, graph: str) -> None:
        """Show the controls of `fuser`. Those for rules keep `rules` while it is one that has none."""
        self._set(self._graph, value=graph if self._graph.options else None)
        for name, control in self._inputs.items():
            if name == "ops" and fuser.name in self._fusers:
                self._fusers[fuser.name] = fuser
                value, help = fuser.name, fuser.labels.help
            else:
                value = getattr(rules, name)
                help = _CHOICES[name][1][value][1]
            self._set(control, value=value)
            self._help[name].value = help
        for column in self._rule_columns[1:]:
            column.layout.display = None if fuser.rules else "none"
        for name, own in self._fusers.items():
            for option, box in self._toggles[name].items():
                self._set(box, value=own.options.get(option) == own.toggles[option].flipped)
            self._toggle_columns[name].layout.display = None if name == fuser.name else "none"


class RunOptions(_Controls):
    """`chosen` is what the user last left the controls at. A call such as `run(tune=True)` only borrows them."""

    def __init__(self, lock: AbstractContextManager[Any], on_change: Callable[[], None]) -> None:
        super().__init__(lock)
        tooltip = "What runs each partition. auto takes the first of nvfuser, inductor and aten that can run here"
        self._inputs = {"executor": widgets.Dropdown(description="Executor", options=EXECUTORS, **{_TOOLTIP: tooltip})}
        for name, (description, tooltip) in RUN_FLAGS.items():
            self._inputs[name] = widgets.Checkbox(description=description, indent=False, **{_TOOLTIP: tooltip})
        self.controls = list(self._inputs.values())
        self._own_executors: dict[str, Executor] = {}
        self.chosen = self.values()

        def changed(_value: Any) -> None:
            self.chosen = self.values()
            on_change()

        for control in self.controls:
            self._on_user_change(control, changed)

    def values(self) -> dict[str, Any]:
        """The keywords of a job."""
        values = {name: control.value for name, control in self._inputs.items()}
        return values | {"executor": self._own_executors.get(values["executor"], values["executor"])}

    def key(self) -> dict[str, Any]:
        """The options that a measured time depends on."""
        return {name: self._inputs[name].value for name in ("executor", *LEVERS)}

    def borrow(self, options: Mapping[str, Any]) -> None:
        """Show the executor and levers of a run that the controls did not ask for."""
        for name in self.key().keys() & options.keys():
            control, value = self._inputs[name], options[name]
            if isinstance(value, Executor):
                self._own_executors[value.name] = value
                value = value.name
            if name == "executor" and value not in control.options:
                self._set(control, options=(*control.options, value))
            self._set(control, value=value)

    def show(self, fuser: Fuser) -> None:
        for name, control in self._inputs.items():
            control.layout.display = None if fuser.takes(name) else "none"


def _checkboxes(fuser: Fuser) -> dict[str, widgets.Checkbox]:
    return {
        name: widgets.Checkbox(
            description=toggle.label, indent=False, **{_TOOLTIP: f"{toggle.help} ({name}={toggle.flipped})"}
        )
        for name, toggle in fuser.toggles.items()
    }


def _options(rule: str) -> list[tuple[str, Any]]:
    return [(label, value) for value, (label, _) in RULE_CHOICES[rule][1].items()]
