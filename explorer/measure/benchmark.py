"""Runs one program eagerly and in other ways, checks the results, and times them side by side."""

from __future__ import annotations

import contextlib
import datetime
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from explorer.capture.call import callable_name
from explorer.cost.traffic import Traffic, fallback_bytes, total
from explorer.errors import ExplorerError, ExplorerWarning
from explorer.execute.compiled_step import CompiledStep
from explorer.execute.kernel import Options
from explorer.execute.peer import torch_compiled
from explorer.execute.versions import Observers
from explorer.graph.spec import TensorSpec
from explorer.measure import kernels
from explorer.measure.agreement import EagerResults
from explorer.measure.files_held import files_held
from explorer.measure.hardware import busy_cpu_notes, hardware_of
from explorer.measure.partition_timer import PartitionTimer
from explorer.measure.peer_kernels import with_kernel_times
from explorer.measure.recapture import CaptureFacts, current_capture
from explorer.measure.sandbox import Repeatable, Sandbox, sandbox_for
from explorer.measure.wall import repeats_for, wall_times
from explorer.measure.worker import during, is_worker
from explorer.partition.grouping import Grouping
from explorer.partition.rules import Rules, settings_of
from explorer.primitives.lowered import LoweredCapture, Subject
from explorer.progress import Progress
from explorer.results.timings import Timings
from explorer.results.values import Agreement, PartitionTiming, Row, Stat, noise_notes
from explorer.scratch.interception import held_in_thread
from explorer.step.step import Step
from explorer.torch_internals import pytree
from explorer.torch_internals.dynamo import with_own_cache
from explorer.torch_internals.inductor import without_cuda_graphs
from explorer.trace.expected import Expected
from explorer.wording import as_arguments

REPEAT_SECONDS = 0.5
_INPUTS_NAMED = 3
_CALLS_TO_RECORD = 4
_OTHER_GRAPHS = (
    "This call ran other graphs than the recorded one did, as a branch or an optimizer's first step can cause. "
    "The times are this call's, and its new graphs have new names. Record it again to see them."
)


class PeerPlan(NamedTuple):
    """What a run needs of a plan that Inductor made."""

    settings: Mapping[str, bool | int]
    digest: str
    traffic: Traffic
    launches: Sequence[Expected]


@dataclass
class _Runner:
    fn: Callable[..., Any]
    described: dict[str, Any]  # the fields of its Row that are known before it is timed
    first_call_seconds: float | None = None
    plan: tuple[Grouping, PartitionTimer, CompiledStep, CompiledStep] | None = None  # watched, and timed
    cuda_graph: bool = False  # it holds a whole step's memory, so it is recorded only when it is checked
    launches: Sequence[Expected] = ()  # of Inductor's plan


class _LatestStep:
    """Passes progress on, and remembers it."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._due = progress, 0.0
        self.step = 0, 1, "Running in eager"

    def __call__(self, done: int, total: int, text: str) -> None:
        self.step, self._due = (done, total, text), time.monotonic() + REPEAT_SECONDS
        with held_in_thread(None):  # the user's function may keep a log
            self._progress(done, total, text)

    def repeat(self) -> None:
        """A cancelled job stops at its next report, so a long step reports again now and then."""
        if time.monotonic() >= self._due:
            self(*self.step)


@contextlib.contextmanager
def benchmark_for(
    subject: Subject, facts: CaptureFacts, known: LoweredCapture | None, progress: Progress
) -> Iterator[Benchmark]:
    """Any failure inside becomes an ExplorerError that says what was running."""
    with files_held(), _benchmark_for(subject, facts, known, _LatestStep(progress)) as benchmark:
        yield benchmark


@contextlib.contextmanager
def _benchmark_for(
    subject: Subject, facts: CaptureFacts, known: LoweredCapture | None, report: _LatestStep
) -> Iterator[Benchmark]:
    try:
        if facts.is_recorded:
            report(0, 1, "Running in eager")
            with sandbox_for(subject, facts) as sandbox:
                report(0, 1, "Recording the program")
                yield Benchmark(sandbox, _recorded_again(sandbox), report)
            return
        if known is None:  # the capture finds the state that an eager call could change
            report(0, 1, "Capturing the program")
            with contextlib.suppress(ExplorerError):  # it may need inputs as a sandbox prepares them
                known = current_capture(subject, facts, None)
        report(0, 1, "Running in eager")
        with sandbox_for(subject, facts, known) as sandbox:
            lowered = current_capture(sandbox.fresh_subject(), facts, known)
            if lowered is known or not (lowered.capture.strays or known is None):
                yield Benchmark(sandbox, Step.of(sandbox.subject, lowered), report)
                return
        # The capture found more tensors, which need their gradients and their backups too.
        with sandbox_for(subject, facts, lowered) as sandbox:
            lowered = current_capture(sandbox.fresh_subject(), facts, lowered)
            yield Benchmark(sandbox, Step.of(sandbox.subject, lowered), report)
    except ExplorerError:
        raise
    except Exception as error:
        is_memory = isinstance(error, (torch.OutOfMemoryError, MemoryError))
        what = "Ran out of memory" if is_memory else type(error).__name__
        raise ExplorerError(f"{what} {during(report.step[-1])}: {error}") from error


def _recorded_again(sandbox: Sandbox) -> Step:
    """Record in the sandbox, whose own copy of the state the user's recording may not fit."""
    found: list[Step] = []

    def record(*args: Any, **kwargs: Any) -> None:
        found.append(Step.record(replace(sandbox.subject, args=args, kwargs=kwargs), sandbox.facts.names))

    sandbox.forward(record)()
    sandbox.reset()
    return found[0]


class Benchmark:
    """Add the runners, which compiles them. Then call `check` or `measure`."""

    def __init__(self, sandbox: Sandbox, step: Step, progress: _LatestStep) -> None:
        self.sandbox, self.step, self.progress = sandbox, step, progress
        sandbox.after_reset = progress.repeat
        self._notes = [] if step.fingerprint == sandbox.facts.fingerprint else [_OTHER_GRAPHS]
        self._traffic: Traffic | None = None
        self._eager: EagerResults | None = None
        self._runners = [_Runner(sandbox.subject.fn, {"label": "eager", "kind": "eager", "executor": "eager"})]

    def warm_up(self) -> None:
        """One whole eager step, so that the first runner to compile does not also pay for loading cuBLAS and cuDNN."""
        self.progress(0, 1, "Running in eager")
        self._call_once(self.sandbox.subject.fn)

    def add_plan(self, grouping: Grouping, options: Options, same_plan: Sequence[Grouping] = ()) -> None:
        """Add a runner for our partitions. `same_plan` has the groupings of other rules that give them too."""
        rules, *same_rules = (each.fuser.rules or Rules() for each in (grouping, *same_plan))
        timer = PartitionTimer(self.sandbox)
        self.progress(0, 1, "Generating code for the partitions")
        start = time.perf_counter()
        watched_options = replace(options, cuda_graph=False)  # a replay runs no Python
        watched = CompiledStep(grouping, watched_options, Observers(timer.wrap, timer.wrap_op, self.progress))
        with timer.announcing(watched.partitions, self.progress):
            self._call_once(watched)
        seconds = time.perf_counter() - start
        # What is timed is what `Plan.compile` gives, unwatched. Its kernels are compiled by now.
        self.progress(0, 1, "Running the compiled program")
        fused = CompiledStep(grouping, options)
        with warnings.catch_warnings(action="ignore", category=ExplorerWarning):
            self._call_once(fused)
        self._traffic = total(grouping)  # eager's and the floor are the same for every grouping
        levers = [name for name in ("fast_math", "tune", "cuda_graph") if getattr(options, name)]
        described = {
            "label": ", ".join([f"{fused.executor}: {rules_label(rules)}", *levers]),
            "kind": "fused",
            "executor": fused.executor,
            "executor_reason": fused.executor_reason,
            "rules": settings_of(rules),
            "grouping": grouping.digest,
            "options": {**vars(options), "executor": getattr(options.executor, "name", options.executor)},
            "bridge": fused.bridge,
            "same_plan": tuple(map(rules_label, same_rules)),
        }
        self._runners[0].described["predicted_bytes"] = self._traffic.eager
        self._runners.append(_Runner(fused, described, seconds, (grouping, timer, watched, fused), options.cuda_graph))

    def add_torch_compile(self, plan: PeerPlan | None = None, options: Options | None = None) -> None:
        """With a `plan` of Inductor's, that is what is timed. Without, a failure leaves the other rows worth having."""
        self.progress(0, 1, "Compiling with torch.compile")
        fn = self.sandbox.subject.fn
        options, is_first = (
            options or Options(),
            all(each.described["kind"] != "torch.compile" for each in self._runners),
        )
        if is_worker() and is_first and self.step.whole:  # a recording lives in Dynamo's caches
            torch.compiler.reset()
        else:
            fn = with_own_cache(fn)
        start = time.perf_counter()
        peer = torch_compiled(fn, plan.settings if plan else {}, options)
        try:
            with without_cuda_graphs(self.sandbox.facts.device) if options.cuda_graph else contextlib.nullcontext():
                self._call_once(peer)
            seconds = time.perf_counter() - start
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if plan:
                raise
            self.sandbox.synchronize()  # raises after a CUDA fault
            self._notes.append(f"torch.compile failed, and has no row: {' '.join(str(error).split()):.300}")
            warnings.warn(self._notes[-1], ExplorerWarning, stacklevel=2)
            return
        levers = [as_arguments(plan.settings) if plan else "", "cuda_graph" if options.cuda_graph else ""]
        label = ", ".join(["torch.compile", *filter(None, levers)])
        described: dict[str, Any] = {"label": label, "kind": "torch.compile", "executor": "torch.compile"}
        if plan:
            described |= {"grouping": plan.digest, "predicted_bytes": plan.traffic.fused}
            self._traffic, self._runners[0].described["predicted_bytes"] = plan.traffic, plan.traffic.eager
        launches = plan.launches if plan else ()
        self._runners.append(_Runner(peer, described, seconds, cuda_graph=options.cuda_graph, launches=launches))

    def check(self, cuda_graph: bool | None = None) -> list[Agreement]:
        """One for each runner that was added, or for each with this `cuda_graph`."""
        self.progress(0, 1, "Running in eager")
        eager, others = self._eager or EagerResults(self.sandbox), self._added(cuda_graph)
        self._eager = eager if cuda_graph is False else None  # its precise run may not fit beside the graphs
        agreements = []
        for done, runner in enumerate(others):
            if runner.cuda_graph:
                self.progress(done, len(others), "Recording the CUDA graph")
                torch.cuda.empty_cache()  # a graph's pool cannot use what eager left cached
                for _ in range(_CALLS_TO_RECORD):
                    self._call_once(runner.fn)
            self.progress(done, len(others), f"Checking {runner.described['label']} against eager")
            agreements.append(eager.compare(runner.fn))
        return agreements

    def measure(
        self, *, kernel_time: bool = True, partition_time: bool = True, cuda_graph: bool | None = None
    ) -> Timings:
        sandbox, runners = self.sandbox, [self._runners[0], *self._added(cuda_graph)]
        agreements = [None, *self.check(cuda_graph)]
        self.progress(0, 3, "Measuring wall time")
        hardware = hardware_of(sandbox.facts.device)
        on_gpu = hardware.device == "cuda"
        steps = [sandbox.step(runner.fn) for runner in runners]
        # Wall time comes first: the profiler slows launches down.
        rows = [
            Row(**runner.described, wall=wall, agreement=agreement, compile_seconds=_compile_seconds(runner, wall))
            for runner, wall, agreement in zip(runners, wall_times(sandbox, steps), agreements, strict=True)
        ]
        if on_gpu:
            rows = [replace(row, peak_bytes=self._peak_bytes(step)) for row, step in zip(rows, steps, strict=True)]
        if on_gpu and kernel_time:
            self.progress(1, 3, "Measuring kernel time")
            rows = self._with_kernels(rows, steps, runners, hardware.bandwidth)
        for index, runner in enumerate(runners):
            if runner.plan:
                grouping, timer, watched, fused = runner.plan
                if partition_time:
                    self.progress(2, 3, f"Timing the partitions of {rows[index].label}")
                    time_partitions = timer.time_by_kernels if on_gpu else timer.time_by_clock
                    time_partitions(sandbox.step(watched), repeats_for(rows[0].wall.median))
                reports = tuple(
                    timer.report(*partitions, hardware.bandwidth)
                    for partitions in zip(watched.partitions, fused.partitions, strict=True)
                )
                predicted = _predicted(grouping, reports)
                rows[index] = replace(rows[index], partitions=reports, ops=timer.ops(), predicted_bytes=predicted)
        return Timings(
            tuple(rows),
            hardware,
            program=callable_name(sandbox.subject.fn),
            inputs=_inputs_of(sandbox.subject),
            backward=self.step.has_backward,
            fingerprint=self.step.fingerprint,
            date=datetime.date.today().isoformat(),
            notes=(*self._notes, *([] if on_gpu else busy_cpu_notes()), *noise_notes([row.wall for row in rows])),
            floor_bytes=self._traffic.floor if self._traffic else None,
        )

    def _added(self, cuda_graph: bool | None) -> list[_Runner]:
        return [runner for runner in self._runners[1:] if cuda_graph in (None, runner.cuda_graph)]

    def _call_once(self, fn: Callable[..., Any]) -> None:
        self.sandbox.step(fn)()
        self.sandbox.synchronize()
        self.sandbox.reset()

    def _peak_bytes(self, step: Repeatable) -> int:
        self.sandbox.reset()
        device = self.sandbox.facts.device
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before

    def _with_kernels(
        self, rows: list[Row], steps: list[Repeatable], runners: list[_Runner], bandwidth: float | None
    ) -> list[Row]:
        def work(recorder: kernels.KernelRecorder) -> None:
            for _ in range(repeats_for(max(row.wall.median for row in rows))):
                for index, step in enumerate(steps):
                    self.sandbox.reset()
                    recorder.flush_cache()
                    recorder.mark(index)
                    step()
                    self.sandbox.synchronize()
                    recorder.mark(None)

        spans = kernels.record(work)
        measured = []
        for index, row in enumerate(rows):
            runs = [launched for label, launched in spans if label == index]
            timeline, seconds = kernels.typical(runs), Stat.of(map(kernels.total_seconds, runs))
            measured.append(replace(row, kernel=seconds, kernel_count=len(timeline), timeline=timeline))
            if launches := runners[index].launches:
                measured[-1], notes = with_kernel_times(measured[-1], launches, runs, bandwidth)
                self._notes += notes
        return measured


def rules_label(rules: Rules) -> str:
    default = settings_of(Rules())
    changed = {name: value for name, value in settings_of(rules).items() if value != default.get(name)}
    words = [
        name if value is True else f"{name}={' + '.join(value) or 'none' if isinstance(value, list) else value}"
        for name, value in changed.items()
    ]
    return ", ".join(words) or "default rules"


def _predicted(grouping: Grouping, partitions: Sequence[PartitionTiming]) -> int:
    """A partition that ran eagerly is charged the bytes of its ops, one at a time."""
    traffic = total(grouping)
    predicted = traffic.fused
    for partition in partitions:
        if partition.ran_eagerly and (key := (partition.graph, partition.id)) in traffic.partitions:
            p, (_, fused) = grouping.graphs[partition.graph], traffic.partitions[key]
            predicted += (fallback_bytes(p)[partition.id] - fused) * p.graph.calls
    return predicted


def _compile_seconds(runner: _Runner, wall: Stat) -> float | None:
    return None if runner.first_call_seconds is None else max(0.0, runner.first_call_seconds - wall.median)


def _inputs_of(subject: Subject) -> str:
    leaves = pytree.tree_leaves((subject.args, subject.kwargs))
    specs = [str(TensorSpec.of(leaf)) for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return ", ".join([*specs[:_INPUTS_NAMED], "…"] if len(specs) > _INPUTS_NAMED else specs)
