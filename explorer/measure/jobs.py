"""Measurements as jobs, which run one after another in a reusable worker process."""

from __future__ import annotations

import contextlib
import os
import queue
import tempfile
import threading
import uuid
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from explorer.capture.call import whole_state
from explorer.errors import Advised, ExplorerError, ExplorerWarning, flag
from explorer.execute.kernel import Options
from explorer.measure import pickling
from explorer.measure.benchmark import benchmark_for
from explorer.measure.confinement import LostFolder, confine_worker
from explorer.measure.experiments import rank_plans, sweep_sizes
from explorer.measure.files_held import files_held
from explorer.measure.recapture import CaptureFacts, Changed, call_of, check_runnable, current_capture, fits
from explorer.measure.resize import Inputs, checked_sizes
from explorer.measure.settings import Settings
from explorer.measure.status import StatusLine
from explorer.measure.worker import Cancelled, Notice, Worker
from explorer.partition.grouping import Fuser, Grouping
from explorer.primitives.lowered import LoweredCapture
from explorer.progress import Progress
from explorer.results import tables
from explorer.results.sweep import Sweep
from explorer.results.timings import Timings
from explorer.step.step import Step

Result = TypeVar("Result", Timings, Sweep)
_CANCEL_SECONDS = 10
_POLL_SECONDS = 0.5
_DIFFERS_IN_WORKER = (
    "In the worker process the program gives other ops than it does here. "
    "It may depend on a patched library, or on state that cannot be sent."
)

_worker = Worker()
_turn = threading.Lock()  # two jobs at once would disturb each other's times
_tokens: weakref.WeakKeyDictionary[LoweredCapture, str] = weakref.WeakKeyDictionary()
_last_capture: dict[str, LoweredCapture] = {}  # in the worker, by token


class Job(Generic[Result]):
    """`run` it and wait, or `start` it and carry on. `progress(done, total, text)` may be called on another thread."""

    def __init__(
        self,
        step: Step,
        experiment: Callable[..., Result],
        /,
        *,
        torch_compile: bool = False,
        in_process: bool = False,
        progress: Progress | None = None,
        **options: Any,
    ) -> None:
        how = {"options": Options.of(**options), "torch_compile": flag("torch_compile", torch_compile)}
        check_runnable(step)
        if progress is not None and not callable(progress):
            raise ExplorerError(f"progress must be a function of (done, total, text), not {progress!r}.")
        self._step, self._progress = step, progress
        self._experiment: Callable[..., Result] = partial(experiment, **how)
        self._in_process = flag("in_process", in_process)
        self._settings = Settings()
        self._future: Future[Result] = Future()
        self._cancelled = threading.Event()
        self._claim = threading.Lock()  # taken by whoever settles the future
        self._notices: list[Notice] = []
        self._stage = 0, 1, "Waiting for an earlier run"

    def start(self) -> Job[Result]:
        if not self._in_process:
            _waiting_jobs().put(self)
            return self
        has_count = threading.Event()

        def on_own_thread() -> None:
            torch.get_num_threads()  # from here on, this thread keeps the count that is set now
            has_count.set()
            with _turn:
                self.execute()

        threading.Thread(target=on_own_thread, name="explorer-job", daemon=True).start()
        has_count.wait()
        return self

    def run(self) -> Result:
        """With no `progress` of the caller's, a long run shows a status line."""
        with contextlib.closing(StatusLine()) as status:
            if self._in_process:
                self._progress = self._progress or status
                self.execute()
            else:
                self.start()
                self._wait(None if self._progress else status)
        return self.result()

    def cancel(self) -> None:
        """Kills the worker. A job in this process stops between two calls of the program instead."""
        self._cancelled.set()
        if self._claim.acquire(blocking=False):  # it was still waiting for its turn
            self._future.set_exception(Cancelled())

    def done(self) -> bool:
        return self._future.done()

    def add_done_callback(self, callback: Callable[[Job[Result]], object]) -> None:
        self._future.add_done_callback(lambda _future: callback(self))

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(text for _, text in self._notices))

    def outcome(self) -> Result:
        """Wait for the result. An interrupt cancels the job."""
        self._wait(None)
        return self._future.result()

    def result(self) -> Result:
        """As `outcome`, and the job's warnings are given here."""
        result = self.outcome()
        notices, self._notices = self._notices, []
        for category, text in dict.fromkeys(notices):
            warnings.warn(text, category, stacklevel=4)
        return result

    def _wait(self, status: Progress | None) -> None:
        try:
            while wait([self._future], _POLL_SECONDS).not_done:
                if status:  # from this thread, or Jupyter would show it under another cell
                    status(*self._stage)
        except KeyboardInterrupt:
            self.cancel()
            wait([self._future], _CANCEL_SECONDS)
            raise

    def execute(self) -> None:
        """Measure on this thread, unless the job was cancelled, and settle its outcome."""
        if not self._claim.acquire(blocking=False):
            return
        try:
            self._report(0, 1, "Preparing the run")
            result = self._measure()
            measured = [point.timings for point in result.points] if isinstance(result, Sweep) else [result]
            wrong = [row for timings in measured for row in timings.rows if row.is_wrong]
            self._notices += [(ExplorerWarning, tables.warnings_for([row])[0]) for row in wrong]
        except BaseException as error:
            self._future.set_exception(error)
        else:
            self._future.set_result(result)

    def _report(self, done: int, total: int, text: str) -> None:
        if self._cancelled.is_set():
            raise Cancelled
        self._stage = done, total, text
        if self._progress:
            self._progress(done, total, text)

    def _measure(self) -> Any:
        step = self._step
        subject, facts, known = step.subject, CaptureFacts.of(step), step.whole
        if self._in_process:
            with self._as_recorded(), benchmark_for(subject, facts, known, self._report) as benchmark:
                return self._experiment(benchmark)
        token = _tokens.setdefault(known, uuid.uuid4().hex) if known and fits(known, subject, facts) else None
        with contextlib.suppress(pickling.Unloadable, Changed):
            return self._send(facts, token, with_source=False)
        if known:
            current_capture(subject, facts, known)
        # The program is as it was captured, so the worker cannot import the user's modules, or gets other ones.
        try:
            return self._send(facts, token, with_source=True)
        except Changed:
            raise Advised(_DIFFERS_IN_WORKER, *pickling.WAY_OUT) from None

    def _as_recorded(self) -> contextlib.AbstractContextManager[None]:
        recording = self._step.recording
        return recording.rewind.applied() if recording else contextlib.nullcontext()

    def _send(self, facts: CaptureFacts, token: str | None, *, with_source: bool) -> Any:
        folder = _workers_folder().name
        os.makedirs(folder, 0o700, exist_ok=True)  # the system clears old ones away
        with tempfile.TemporaryDirectory(dir=folder) as directory:
            path, subject = Path(directory, "program.pt"), self._step.subject
            with self._as_recorded():
                tensors = whole_state(subject.fn, subject.args, subject.kwargs).tensors if facts.is_recorded else []
                gradients = [(t, t.grad) for t in tensors if t.is_leaf and t.grad is not None]  # pickling drops them
                pickling.pack((subject, self._experiment, gradients), path, with_source=with_source)
            run = partial(_in_worker, path, self._settings, facts, token)
            call = partial(_worker.call, run, progress=self._report, notices=self._notices, cancelled=self._cancelled)
            with contextlib.suppress(LostFolder):
                return call()
            _worker.close()
            return call()


def _in_worker(path: Path, settings: Settings, facts: CaptureFacts, token: str | None, progress: Progress) -> Any:
    """The same `token` as last time means that the last capture still fits."""
    progress(0, 1, "Loading the program")
    settings.apply()
    confine_worker(str(path.parents[1]))
    known = _last_capture.get(token or "")
    _last_capture.clear()
    # Loading imports the user's modules, which may open their logs.
    with files_held(path.parent), pickling.unpacked(path) as (subject, experiment, gradients):
        for tensor, gradient in gradients:
            tensor.grad = gradient
        if known:
            call = call_of(subject, facts.autocast)
            is_same = known.capture.needs_only(call)
            known = replace(known, key=call.key, overlaps=call.overlaps(), seen=()) if is_same else None
        with benchmark_for(subject, facts, known, progress) as benchmark:
            if token and benchmark.step.whole:
                _last_capture[token] = benchmark.step.whole
            return experiment(benchmark)


@cache
def _workers_folder() -> tempfile.TemporaryDirectory[str]:
    """The one place of ours where the worker can write. It is deleted from here, since the worker may be killed."""
    return tempfile.TemporaryDirectory(prefix="explorer-", ignore_cleanup_errors=True)


@cache
def _waiting_jobs() -> queue.SimpleQueue[Job[Any]]:
    """One thread starts every worker and never ends, because a worker dies with the thread that started it."""
    jobs: queue.SimpleQueue[Job[Any]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            job = jobs.get()
            with _turn:
                job.execute()
            del job  # or it would keep the user's model in memory

    threading.Thread(target=serve, name="explorer-jobs", daemon=True).start()
    return jobs


def benchmark_job(grouping: Grouping, /, **options: Any) -> Job[Timings]:
    return Job(grouping.step, grouping.fuser.timing(grouping), **options)


def sweep_job(grouping: Grouping, /, inputs: Inputs | None = None, sizes: Any = None, **options: Any) -> Job[Sweep]:
    grouping.fuser.check_sweep()
    if inputs is not None and not callable(inputs):
        raise ExplorerError("inputs must be a function from a size to the inputs. For sizes alone: sweep(sizes=[...]).")
    if grouping.step.recording:
        raise ExplorerError("A recorded program has no size sweep. Record it at each size, and benchmark each plan.")
    experiment = partial(sweep_sizes, grouping.fuser, inputs, () if sizes is None else checked_sizes(sizes))
    return Job(grouping.step, experiment, **options)


def rank_job(step: Step, fuser: Fuser, /, **options: Any) -> Job[Timings]:
    """The job that times every distinct plan among a fuser's variants."""
    return Job(step, partial(rank_plans, fuser.variants()), **options)
