"""The widget: controls, canvas and results round one `ViewState`."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from explorer.files import PathLike, write_text
from explorer.measure.jobs import Job, benchmark_job, rank_job, sweep_job
from explorer.partition.captured import Captured
from explorer.partition.grouping import Grouping
from explorer.partition.inductor_options import checked_options
from explorer.partition.rules import Rules, as_rules
from explorer.results.sweep import Sweep
from explorer.results.timings import Timings
from explorer.view.data.figures import Result, results_of
from explorer.view.data.runs import Runs
from explorer.view.data.state import QUESTIONS, ViewState
from explorer.view.export.dot import to_dot
from explorer.view.export.page import page
from explorer.view.export.plain import grouping_dict
from explorer.view.export.svg import to_svg
from explorer.view.notebook.canvas import Canvas, Channel
from explorer.view.notebook.controls import RuleControls, RunOptions, message_of, styled
from explorer.view.notebook.kernel import when_idle
from explorer.view.notebook.results import Results
from explorer.view.notebook.runner import IN_BACKGROUND, Runner
from explorer.view.notebook.scheduling import Scheduling
from explorer.view.notebook.snapshot import Snapshots

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_RESTARTED = "The program, hardware or thread count has changed, so this run starts a new set of timings."


class Explorer(widgets.VBox):
    """Made by `explorer.explore`."""

    _ipython_display_ = None  # ipywidgets 7 has one, which IPython would call in place of _repr_mimebundle_

    def __init__(
        self,
        captured: Captured,
        grouping: Grouping,
        plan_of: Callable[[Grouping], Any],
        remember: Callable[[Grouping, Timings], object],
        timings: Timings | None,
    ) -> None:
        self._state = ViewState(captured, grouping)
        self._plan_of, self._remember = plan_of, remember
        self._running = grouping  # that of the latest job
        self._lock = threading.RLock()  # the browser, a cell and a finished job each have their own thread
        self._ahead: Iterator[object] | None = None
        self._snapshots = Snapshots()
        self._channel = Channel(self._state.overview(), self._respond)
        self._canvas = Canvas(channel=self._channel)
        # A program in several pieces has its graphs on the canvas, among its breaks.
        graphs = [] if self._channel.overview["sequence"] else list(grouping.graphs)
        self._rule_controls = RuleControls(
            graphs, self._on_rule, lambda name: self._respond("graph", name, name=name), self._on_inductor
        )
        self._options = RunOptions(lambda: self._set_runs(replace(self._state.runs, options=self._options.values())))
        self._runner = runner = Runner()
        run = runner.button("Run", self._benchmark, self._record, button_style="primary", icon="play")
        self._clear = widgets.Button(description="Clear timings", layout={"display": "none"})
        self._clear.on_click(lambda _button: self.clear_timings())
        self._results = Results(
            {
                "Timings": [self._clear],
                "Size sweep": runner.button_with_status("Sweep sizes", self._sweep, self._record_sweep),
                "Ranking": runner.button_with_status("Rank all plans", self._rank, self._record),
            }
        )
        self._channel.observe(lambda change: self._results.set_dark(change.new), "dark")
        self._show_controls()
        rules_bar = styled(widgets.HBox(self._rule_controls.columns), "rules")
        run_bar = styled(widgets.HBox([*self._options.controls, run]), "run")
        super().__init__([rules_bar, run_bar, runner.status, self._canvas, self._results.tabs])
        self.add_class("fx-widget")
        if timings:
            self._record(timings)

    @property
    def plan(self) -> Any:
        """The `Plan` on the screen."""
        return self._plan_of(self._state.grouping)

    @property
    def timings(self) -> Timings | None:
        """Eager beside every setting that was run here, or None before the first run."""
        return self._state.runs.timings

    @property
    def rules(self) -> Rules:
        """Set it to change the picture, as the controls do. Under Inductor, they are those last shown."""
        return self._state.rules

    @rules.setter
    def rules(self, rules: Rules) -> None:
        with self._lock:
            self._state.set_rules(as_rules(rules))
            self._repaint()

    def run(self, **options: Any) -> Timings:
        """Press Run and wait. Takes the options of `Plan.benchmark`; the others are as the controls have them."""
        self._runner.run(lambda progress: self._benchmark(**{"progress": progress, **options}), self._record)
        assert self.timings is not None
        return self.timings

    def clear_timings(self) -> None:
        """Forget every run, ranking and sweep of this widget."""
        self._set_runs(Runs())

    def save_html(self, path: PathLike) -> Path:
        """Write one offline page, with the timings of every setting that was run here."""
        return write_text(path, self._download("html"))

    def close(self) -> None:
        if hasattr(self, "_runner"):  # ipywidgets also closes a widget that failed to open
            self._ahead = None
            self._runner.cancel()
            self._channel.close()
        _close_children(self)  # their callbacks would keep the user's model in memory
        super().close()

    def __repr__(self) -> str:
        return repr(self.plan)

    def _repr_mimebundle_(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """With a picture, for viewers that have no kernel. Colab draws the canvas only with anywidget's metadata."""
        data, metadata = self._canvas._repr_mimebundle_(**kwargs)  # type: ignore[misc]
        self._snapshots.reserve()
        with self._lock:
            return {
                _WIDGET_VIEW: data[_WIDGET_VIEW] | {"model_id": self.model_id},
                "text/plain": repr(self),
                "image/svg+xml": to_svg([self._state.diagram()]),
            }, metadata

    def _benchmark(self, **options: Any) -> Job[Timings]:
        self._running = self._state.grouping
        chosen = self._options.values() if self._running.inductor is None else self._options.for_inductor()
        return benchmark_job(self._state.captured, self._running, **chosen | options)

    def _sweep(self, **options: Any) -> Job[Sweep]:
        self._running = self._state.grouping
        return sweep_job(self._state.captured, self._running, **self._options.values() | options)

    def _rank(self, **options: Any) -> Job[Timings]:
        return rank_job(self._state.captured, **self._options.values() | options)

    def _record(self, timings: Timings) -> None:
        self._set_runs(self._state.runs.plus(timings))
        if timings.is_ranking:
            self._results.open("Ranking")
        else:
            self._remember(self._running, timings)
            self._results.open("Timings", "Per partition", "Kernel timeline")
        if self._state.runs.restarted and not self._runner.message.value:
            self._runner.say(_RESTARTED, is_error=False)

    def _record_sweep(self, sweep: Sweep) -> None:
        runs = self._state.runs
        self._set_runs(replace(runs, sweeps={**runs.sweeps, self._running.rules: sweep}))

    def _set_runs(self, runs: Runs) -> None:
        with self._lock:
            self._state.set_runs(runs)
            self._repaint()

    def _repaint(self) -> None:
        self._channel.show(self._state.overview())
        self._show_controls()
        runs = self._state.runs
        others = {
            "Ranking": runs.ranking,
            "Size sweep": self._state.grouping.inductor is None and runs.sweeps.get(self.rules),
        }
        results = {name: Result(measured) for name, measured in others.items() if measured}
        self._clear.layout.display = None if runs.timings or runs.sweeps else "none"
        self._results.show(results | (results_of(runs.timings, self._state.shown().row) if runs.timings else {}))
        if self._ahead:
            self._work_ahead()

    def _work_ahead(self) -> None:
        """So that a toggle only sends what is ready. It waits while any widget is timing."""
        self._ahead = steps = self._state.ahead()

        def step() -> bool:
            if IN_BACKGROUND:
                return self._ahead is steps
            with self._lock:
                return self._ahead is steps and next(steps, None) is not None

        when_idle(step)

    def _respond(self, question: str, graph: str, **details: Any) -> Any:
        with self._lock:
            match question:
                case "ping":
                    pass
                case "shown":
                    self._work_ahead()
                case "removed":  # its cell was run again or cleared, so no one could see a job or cancel it
                    self._ahead = None
                    if self._runner in IN_BACKGROUND:
                        self._runner.cancel()
                case "snapshot":
                    self._snapshots.update(to_svg([self._state.diagram()]))
                case "inductor":
                    self._on_inductor(**details)
                case "download":
                    return self._download(**details)
                case "advice":
                    return self._state.advice(**details)
                case _ if question in QUESTIONS:
                    return self._state.ask(question, graph, **details)
                case _:
                    self._state.act(question, **details)
                    self._repaint()
        return None

    def _download(self, format: str) -> str:
        state, grouping = self._state, self._state.grouping
        if format == "html":
            return page(state.captured, grouping, self.timings)
        if format == "json":
            return json.dumps(grouping_dict(grouping), indent=1)
        diagrams = list(map(state.diagram, grouping.graphs))
        return to_svg(diagrams) if format == "svg" else to_dot(diagrams).source

    def _on_rule(self, name: str, value: Any) -> None:
        try:
            self.rules = replace(self.rules, **{name: value})
        except Exception as error:
            self._runner.say(message_of(error))
            self._show_controls()

    def _on_inductor(self, options: dict[str, Any]) -> None:
        captured, checked = self._state.captured, checked_options(options)
        if known := captured.inductor.known.get(checked):
            self._show_grouping(known)
        else:
            self._runner.start(partial(Scheduling, captured, checked), self._show_grouping, self._show_controls)

    def _show_grouping(self, grouping: Grouping) -> None:
        with self._lock:
            self._state.set_grouping(grouping)
            self._repaint()

    def _show_controls(self) -> None:
        inductor = self._state.grouping.inductor
        self._rule_controls.show(self.rules, inductor, self._state.graph)
        self._options.show(inductor is not None)


def _close_children(widget: widgets.Widget) -> None:
    for child in getattr(widget, "children", ()):
        _close_children(child)
        child.close()
