"""The widget: controls, canvas and results round one state."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from explorer.files import PathLike, write_text
from explorer.measure.jobs import Job, benchmark_job, rank_job, sweep_job
from explorer.partition.captured import Captured
from explorer.partition.grouping import Grouping
from explorer.partition.rules import Rules, as_rules
from explorer.results.timings import Timings
from explorer.view.data.state import QUESTIONS, ViewState
from explorer.view.export.dot import to_dot
from explorer.view.export.page import page
from explorer.view.export.pictures import pictures_of
from explorer.view.export.plain import grouping_dict
from explorer.view.export.svg import to_svg
from explorer.view.graph.compose import compose
from explorer.view.notebook.canvas import Canvas, message_of
from explorer.view.notebook.controls import RuleControls, RunOptions, styled
from explorer.view.notebook.results import Results
from explorer.view.notebook.runner import Runner

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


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
        self._lock = threading.RLock()  # the browser, a cell and a finished job each have their own thread
        self._canvas = Canvas(self._state.overview(), self._respond)
        # A program in several pieces has its graphs on the canvas, among its breaks.
        graphs = [] if self._canvas.overview["sequence"] else list(grouping.graphs)
        self._rule_controls = RuleControls(graphs, self._on_rule, self._on_graph)
        self._options = RunOptions()
        self._runner = runner = Runner()
        run = runner.button("Run", self._benchmark, self._record, button_style="primary", icon="play")
        sweep = runner.button("Sweep sizes", self._sweep, lambda sweep: self._results.show(sweep))
        rank = runner.button("Rank all plans", self._rank, self._record)
        status = [runner.progress, runner.message]
        self._results = Results({"Size sweep": [sweep, *status], "Ranking": [rank, *status]})
        self._canvas.observe(lambda change: self._results.set_dark(change.new), "dark")
        self._rule_controls.show(grouping.rules, self._state.graph)
        rules_bar = styled(widgets.HBox(self._rule_controls.columns), "rules")
        run_bar = styled(widgets.HBox([*self._options.controls, run]), "run")
        super().__init__([rules_bar, run_bar, *status, self._canvas, self._results.tabs])
        self.add_class("fx-widget")
        if timings:
            self._record(timings)

    @property
    def plan(self) -> Any:
        """The plan on the screen."""
        return self._plan_of(self._state.grouping)

    @property
    def timings(self) -> Timings | None:
        """Eager beside every setting that was run here, or None before the first run."""
        return self._state.timings

    @property
    def rules(self) -> Rules:
        """Set it to change the picture, as the controls do."""
        return self._state.grouping.rules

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

    def save_html(self, path: PathLike) -> Path:
        """Write one offline page, with the timings of every setting that was run here."""
        return write_text(path, self._download("html"))

    def close(self) -> None:
        if hasattr(self, "_runner"):  # ipywidgets also closes a widget that failed to open
            self._runner.cancel()
        _close_children(self)  # their callbacks would keep the user's model in memory
        super().close()

    def __repr__(self) -> str:
        return repr(self.plan)

    def _repr_mimebundle_(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """With a picture, for viewers that have no kernel. Colab draws the canvas only with anywidget's metadata."""
        data, metadata = self._canvas._repr_mimebundle_(**kwargs)  # type: ignore[misc]
        with self._lock:
            return {
                _WIDGET_VIEW: data[_WIDGET_VIEW] | {"model_id": self.model_id},
                "text/plain": repr(self),
                "image/svg+xml": self._picture(),
            }, metadata

    def _benchmark(self, **options: Any) -> Job[Timings]:
        grouping = self._state.grouping
        job = benchmark_job(self._state.captured, grouping, **self._options.values() | options)
        job.add_done_callback(
            lambda done: None if done._future.exception() else self._remember(grouping, done.outcome())
        )
        return job

    def _sweep(self, **options: Any) -> Job[Any]:
        return sweep_job(self._state.captured, self.rules, **self._options.values() | options)

    def _rank(self, **options: Any) -> Job[Timings]:
        return rank_job(self._state.captured, **self._options.values() | options)

    def _record(self, timings: Timings) -> None:
        with self._lock:
            self._state.add_timings(timings)
            self._repaint()
        self._results.show(self.timings or timings)
        if timings.is_ranking:
            self._results.show(timings)

    def _repaint(self) -> None:
        self._canvas.show(self._state.overview())
        self._rule_controls.show(self.rules, self._state.graph)

    def _respond(self, question: str, graph: str, **details: Any) -> Any:
        if question == "download":
            return self._download(**details)
        with self._lock:
            if question in QUESTIONS:
                return self._state.ask(question, graph, **details)
            self._state.act(question, **details)
            return self._repaint()

    def _download(self, format: str) -> str:
        grouping = self._state.grouping
        return {
            "html": lambda: page(self._state.captured, grouping, self.timings),
            "svg": self._picture,
            "dot": lambda: to_dot(pictures_of(grouping, None, True)).source,
            "json": lambda: json.dumps(grouping_dict(grouping), indent=1),
        }[format]()

    def _picture(self) -> str:
        state = self._state
        shown = state.shown(state.graph)
        return to_svg([(shown, compose(shown, state.folding, state.shows_state))])

    def _on_rule(self, name: str, value: Any) -> None:
        try:
            self.rules = replace(self.rules, **{name: value})
        except Exception as error:
            self._runner.say(message_of(error))
            self._rule_controls.show(self.rules, self._state.graph)

    def _on_graph(self, name: str) -> None:
        try:
            self._respond("graph", name, name=name)
        except Exception as error:
            self._runner.say(message_of(error))


def _close_children(widget: widgets.Widget) -> None:
    for child in getattr(widget, "children", ()):
        _close_children(child)
        child.close()
