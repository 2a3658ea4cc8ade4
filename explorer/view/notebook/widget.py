"""The widget: controls, canvas and results round one `ViewState`."""

from __future__ import annotations

import json
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from explorer.collector import collector_paused
from explorer.execute.kernel import OPTION_NAMES, Options
from explorer.explored import Explored
from explorer.files import PathLike, write_text
from explorer.fusers.offered import OTHER_FUSERS, under_rules
from explorer.measure.jobs import benchmark_job, rank_job, sweep_job
from explorer.partition.grouping import Fuser, Grouping
from explorer.partition.rules import Rules, as_rules
from explorer.progress import Progress
from explorer.results.sweep import Sweep
from explorer.results.timings import Timings
from explorer.view.data.figures import Result, results_of
from explorer.view.data.remedies import NeedsCompiling, remedy
from explorer.view.data.runs import Runs, how_it_ran, options_of, row_of
from explorer.view.data.state import QUESTIONS, ViewState
from explorer.view.data.what_if import edited, rules_from
from explorer.view.export.dot import to_dot
from explorer.view.export.page import page
from explorer.view.export.plain import grouping_dict
from explorer.view.export.svg import to_svg
from explorer.view.notebook.background import Background
from explorer.view.notebook.canvas import Canvas, Channel, Later, Reply
from explorer.view.notebook.controls import RuleControls, RunOptions, message_of, styled
from explorer.view.notebook.kernel import when_idle
from explorer.view.notebook.lifetime import CellBox
from explorer.view.notebook.results import Elsewhere, Results
from explorer.view.notebook.runner import IN_BACKGROUND, Runner, Task
from explorer.view.notebook.snapshot import reserve_snapshot, snapshot_of

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_RESTARTED = "The program, hardware or thread count has changed, so this run starts a new set of timings."


class Explorer(CellBox):
    """Made by `explorer.explore`.

    The controls show the last choice of plan, and the canvas the last that is ready. `_choose` takes every choice.
    """

    _ipython_display_ = None  # ipywidgets 7 has one, which IPython would call in place of _repr_mimebundle_

    def __init__(
        self,
        explored: Explored,
        grouping: Grouping,
        plan_of: Callable[[Grouping], Any],
        timings: Timings | None,
    ) -> None:
        self._state = ViewState(explored, grouping)
        self._plan_of = plan_of
        self._lock = threading.RLock()  # the browser, a cell and a finished job each have their own thread
        self._ahead: Iterator[object] | None = None
        self._awaited: Fuser | None = None  # the one that was chosen last, until its plan is ready
        self._loading: Task | None = None  # makes that plan
        self._search: Task | None = None  # for a setting that fuses the selected ops
        self._options = RunOptions(self._lock, self._on_options)
        self._state.set_runs(Runs(self._options.key()))
        self._channel = Channel(self._state.overview(), self._respond)
        self._canvas = Canvas(channel=self._channel)
        # A program in several pieces has its graphs on the canvas, among its breaks.
        graphs = [] if self._channel.overview["sequence"] else list(grouping.graphs)
        self._rule_controls = RuleControls(
            self._lock, graphs, self._on_rule, lambda name: self._respond("graph", name, name=name), self._choose
        )
        self._runner = runner = Runner(self._lock)
        run = runner.button("Run", lambda: self._benchmark(self._options.values()), button_style="primary", icon="play")
        self._clear = widgets.Button(description="Clear timings", layout={"display": "none"})
        self._clear.on_click(lambda _button: self.clear_timings())
        self._results = Results(
            {
                "Timings": [self._clear],
                "Size sweep": runner.button_with_status("Sweep sizes", self._sweep),
                "Ranking": runner.button_with_status("Rank all plans", self._rank),
            }
        )
        self._channel.observe(lambda change: self._results.set_dark(change.new), "dark")
        rules_bar = styled(widgets.HBox(self._rule_controls.columns), "rules")
        run_bar = styled(widgets.HBox([*self._options.controls, run]), "run")
        super().__init__([rules_bar, run_bar, runner.status, self._canvas, self._results.tabs])
        self.add_class("fx-widget")
        self._show_controls()
        explored.trace_listeners.append(weakref.WeakMethod(self._on_trace))
        if timings:
            self._borrow_options(options_of(timings.fused))
            self._record(grouping, timings)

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
        self._choose_rules(as_rules(rules))

    def run(self, **options: Any) -> Timings:
        """Press Run and wait. Takes the options of `Plan.benchmark`; the others are as the user left the controls."""

        def task() -> Task:
            asked = self._options.chosen | options
            self._borrow_options(vars(Options.of(**{name: asked[name] for name in asked.keys() & OPTION_NAMES})))
            return self._benchmark(self._options.chosen, options)

        self._runner.run(task)
        assert self.timings is not None
        return self.timings

    def clear_timings(self) -> None:
        """Forget every run, ranking and sweep of this widget."""
        with self._lock:
            self._runner.say("")
            self._set_runs(Runs(self._options.key()))

    def save_html(self, path: PathLike) -> Path:
        """Write one offline page, with the timings of every setting that was run here."""
        return write_text(path, page(self._state.explored, self._state.grouping, self._state.runs))

    def close(self) -> None:
        if getattr(self, "comm", None):
            self._stop_working()
        super().close()

    def __repr__(self) -> str:
        return repr(self.plan)

    def _repr_mimebundle_(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """With a picture, for viewers that have no kernel. Colab draws the canvas only with anywidget's metadata."""
        model_id = self.model_id  # first, since it may open the canvas again
        data, metadata = self._canvas._repr_mimebundle_(**kwargs)  # type: ignore[misc]
        reserve_snapshot(self._channel.model_id)
        with self._lock:
            return {
                _WIDGET_VIEW: data[_WIDGET_VIEW] | {"model_id": model_id},
                "text/plain": repr(self),
                "image/svg+xml": to_svg([self._state.diagram()]),
            }, metadata

    def _choose_rules(self, rules: Rules) -> None:
        self._choose(under_rules(self._state.explored.checked(rules)))

    @collector_paused()
    def _choose(self, fuser: Fuser) -> None:
        """Show a fuser's plan, in place of any that is still being made."""
        state = self._state
        with self._lock:
            before, awaited = state.grouping, None
            if ready := state.explored.ready(fuser):
                state.set_grouping(ready)
            else:
                awaited = fuser
            earlier, self._loading, self._awaited = self._loading, None, awaited
            self._runner.withdraw(earlier)
            self._runner.withdraw(self._search)
            if awaited is not None or state.grouping is not before:
                self._runner.note_change()
            if awaited is None:
                self._repaint()
            else:
                self._load(awaited)

    def _load(self, fuser: Fuser) -> None:
        def work(progress: Progress) -> Grouping:
            progress(0, 1, f"Loading {fuser.labels.title}")
            return self._state.explored.grouping(fuser, progress)

        def end(grouping: Grouping) -> None:
            if self._loading is task:
                self._loading = self._awaited = None
                self._state.set_grouping(grouping)
                self._repaint()

        self._loading = task = Task(partial(Background, work), end, lambda _error: end(self._state.grouping))
        self._show_controls()
        self._runner.submit(task)

    def _on_rule(self, name: str, value: Any) -> None:
        try:
            self._choose_rules(replace(self.rules, **{name: value}))
        except KeyboardInterrupt:
            self._repaint()  # so that the controls and the picture agree again
        except Exception as error:
            self._runner.say(message_of(error))
            self._show_controls()

    def _on_options(self) -> None:
        self._runner.note_change()
        if self._options.key() != self._state.runs.options:
            self._set_runs(replace(self._state.runs, options=self._options.key()))

    def _borrow_options(self, options: Mapping[str, Any]) -> None:
        self._options.borrow(options)
        self._on_options()

    def _benchmark(self, controls: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Task:
        grouping = self._state.grouping
        options = {name: value for name, value in controls.items() if grouping.fuser.takes(name)}
        options |= overrides or {}
        return Task(
            lambda progress: benchmark_job(grouping, **{"progress": progress, **options}),
            partial(self._record, grouping),
        )

    def _sweep(self) -> Task:
        grouping, rules = self._state.grouping, self.rules

        def record(sweep: Sweep) -> None:
            self._set_runs(self._state.runs.plus_sweep(rules, sweep))

        return Task(partial(sweep_job, grouping, **self._options.values()), record)

    def _rank(self) -> Task:
        return Task(
            partial(rank_job, self._state.explored.step, under_rules(Rules()), **self._options.values()),
            partial(self._record, None),
        )

    def _record(self, grouping: Grouping | None, timings: Timings) -> None:
        """Keep a benchmark of `grouping`, or a ranking."""
        self._set_runs(self._state.runs.plus(timings))
        if grouping is None:
            self._results.open("Ranking")
        else:
            self._state.explored.remember(grouping, timings)
            self._results.open("Timings", "Per partition", "Kernel timeline")
        if self._state.runs.restarted and not self._runner.message.value:
            self._runner.say(_RESTARTED, is_error=False)

    def _on_trace(self) -> None:
        with self._lock:
            self._state.traces_read += 1
            self._state.set_runs(self._state.runs)  # a comparison that was kept lacks this trace
            self._channel.show(self._state.overview())

    def _set_runs(self, runs: Runs) -> None:
        self._state.set_runs(runs)
        self._repaint()

    def _repaint(self) -> None:
        self._channel.show(self._state.overview())
        self._show_controls()
        self._show_results()
        if self._ahead:
            self._work_ahead()

    def _show_controls(self) -> None:
        fuser = self._awaited or self._state.grouping.fuser
        self._rule_controls.show(self.rules, fuser, self._state.graph)
        self._options.show(fuser)
        (self.remove_class if self._awaited is None else self.add_class)("fx-loading")

    def _show_results(self) -> None:
        runs, elsewhere = self._state.runs, {}
        results = results_of(runs.timings, self._state.shown()) if runs.timings else {}
        if sweep := runs.sweep_of(self.plan.rules):
            results["Size sweep"] = Result(sweep)
        elif runs.sweeps:
            rules, row = runs.sweeps[-1][0], row_of(runs.sweeps[-1][1])
            elsewhere["Size sweep"] = Elsewhere(row.name, partial(self._go_back, options_of(row), rules))
        if ranking := runs.ranking():
            results["Ranking"] = Result(ranking)
        elif runs.rankings:
            row = runs.rankings[-1].fused
            elsewhere["Ranking"] = Elsewhere(how_it_ran(row), partial(self._go_back, options_of(row), self.rules))
        self._clear.layout.display = None if runs.timings or runs.sweeps else "none"
        self._results.show(results, elsewhere)

    def _go_back(self, options: Mapping[str, Any], rules: Rules) -> None:
        with self._lock:
            self._borrow_options(options)
            self._options.chosen = self._options.values()
            self._choose_rules(rules)

    def _work_ahead(self) -> None:
        """So that a toggle only sends what is ready. It waits while any widget is timing."""
        self._ahead = steps = self._state.ahead()

        def step() -> bool:
            if IN_BACKGROUND:
                return self._ahead is steps
            with self._lock:
                return self._ahead is steps and next(steps, None) is not None

        when_idle(step)

    def _stop_working(self) -> None:
        self._ahead = None
        if self._runner in IN_BACKGROUND:  # a cell that waits for `run` still wants it
            self._runner.cancel_all()

    def _respond(self, question: str, graph: str, **details: Any) -> Any:
        with self._lock:
            match question:
                case "ping":
                    pass
                case "shown":
                    self.has_view = True
                    self._work_ahead()
                case "removed":  # its cell was run again or cleared, so no one could see a job or cancel it
                    self.has_view = False
                    self._stop_working()
                case "snapshot":
                    return snapshot_of(to_svg([self._state.diagram()]))
                case "rules":
                    self._choose_rules(rules_from(details["settings"], self.rules))
                case "what_if":
                    self._choose_rules(edited(self.rules, **details))
                case "fuser":
                    self._choose(OTHER_FUSERS[details["name"]].with_options(details["options"]))
                case "remedy":
                    return self._remedy(graph, **details)
                case "stop_search":
                    self._runner.withdraw(self._search)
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

    def _remedy(self, graph: str, ops: list[str]) -> Any:
        """The setting that fuses `ops`. A search that has to compile goes on in the background."""
        find = partial(remedy, self._state.explored, self._state.shown(graph), ops)

        def search(reply: Reply) -> None:
            def fail(error: str | None) -> None:
                reply.answer(None) if error is None else reply.error(error)

            self._search = Task(partial(Background, find), reply.answer, fail, reply.progress)
            self._runner.submit(self._search)

        try:
            return find(None)
        except NeedsCompiling:
            return Later(search)

    def _download(self, format: str, card: str | None = None) -> Any:
        state, grouping = self._state, self._state.grouping
        make_page = partial(page, state.explored, grouping, state.runs, card)

        def save(reply: Reply) -> None:
            reply.progress(0, 1, "Saving the page")
            self._runner.submit(Task(partial(Background, make_page), reply.answer, lambda _error: reply.answer(None)))

        if format == "html":
            return Later(save)
        if format == "json":
            return json.dumps(grouping_dict(grouping), indent=1)
        diagrams = list(map(state.diagram, grouping.graphs))
        return to_svg(diagrams) if format == "svg" else to_dot(diagrams).source
