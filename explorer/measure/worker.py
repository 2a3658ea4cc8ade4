"""Measurements as jobs, which run one after another in a reusable worker process."""

from __future__ import annotations

import contextlib
import functools
import queue
import tempfile
import threading
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from explorer.capture.call import whole_state
from explorer.errors import ExplorerError, ExplorerWarning, flag
from explorer.execute.options import Options
from explorer.measure import parcel
from explorer.measure.bench import bench_for
from explorer.measure.identity import Changed, Identity, call_of, check_runnable, current_capture
from explorer.measure.process import Cancelled, Notice, Worker
from explorer.measure.resize import Inputs, checked_sizes
from explorer.measure.status import StatusLine
from explorer.measure.tasks import Benchmark, Rank, SizeSweep, Task
from explorer.partition.captured import Captured
from explorer.partition.grouping import Grouping
from explorer.partition.rules import Rules
from explorer.primitives.lowered import Lowered
from explorer.progress import Progress
from explorer.results import tables
from explorer.results.sweep import Sweep
from explorer.results.timings import Timings

Result = TypeVar("Result", Timings, Sweep)
_CANCEL_SECONDS = 10
_POLL_SECONDS = 0.5

_worker = Worker()
_tokens: weakref.WeakKeyDictionary[Lowered, str] = weakref.WeakKeyDictionary()
_last_capture: dict[str, Lowered] = {}  # in the worker, by token


class Job(Generic[Result]):
    """`run` it and wait, or `start` it and carry on. `progress(done, total, text)` may be called on another thread."""

    def __init__(
        self,
        captured: Captured,
        task: Task,
        in_process: bool,
        progress: Progress | None,
    ) -> None:
        check_runnable(captured.lowered)
        if progress is not None and not callable(progress):
            raise ExplorerError(f"progress must be a function of (done, total, text), not {progress!r}.")
        self._captured, self._task, self._progress = captured, task, progress
        self._in_process = flag("in_process", in_process)
        self._settings = parcel.Settings.current()
        self._future: Future[Result] = Future()
        self._cancelled = threading.Event()
        self._claim = threading.Lock()  # taken by whoever settles the future
        self._notices: list[Notice] = []
        self._step = 0, 1, "Waiting for an earlier run"

    def start(self) -> Job[Result]:
        _waiting_jobs().put(self)
        return self

    def run(self) -> Result:
        """With no `progress` of the caller's, a long run shows a status line."""
        with contextlib.closing(StatusLine()) as status:
            if self._in_process:
                self._progress = self._progress or status
                self._execute()
            else:
                self.start()._wait(None if self._progress else status)
        return self.result()

    def cancel(self) -> None:
        """Kills the worker. A job in this process stops at its next step instead."""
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
                    status(*self._step)
        except KeyboardInterrupt:
            self.cancel()
            wait([self._future], _CANCEL_SECONDS)
            raise

    def _execute(self) -> None:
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
        self._step = done, total, text
        if self._progress:
            self._progress(done, total, text)

    def _measure(self) -> Any:
        subject, lowered = self._captured.subject, self._captured.lowered
        identity = Identity.of(lowered)
        known = lowered if isinstance(lowered, Lowered) else None
        if self._in_process:
            with self._as_recorded(), bench_for(subject, identity, known, self._report) as bench:
                return self._task(bench, self._report)
        is_unchanged = known and call_of(subject, identity.autocast, known.seen).key == known.key
        token = _tokens.setdefault(known, uuid.uuid4().hex) if known and is_unchanged else None
        with contextlib.suppress(parcel.Unloadable, Changed):
            return self._send(_Order(self._settings, identity, token), with_source=False)
        if known:
            current_capture(subject, identity, known)
        # The program is as it was captured, so the worker cannot import the user's modules, or gets other ones.
        try:
            return self._send(_Order(self._settings, identity, token), with_source=True)
        except Changed:
            raise ExplorerError(
                "In the worker process the program gives other ops than it does here. It may depend on a patched "
                "library, or on state that cannot be sent. Pass in_process=True to run it in this process."
            ) from None

    def _as_recorded(self) -> contextlib.AbstractContextManager[None]:
        lowered = self._captured.lowered
        return contextlib.nullcontext() if isinstance(lowered, Lowered) else lowered.rewind.applied()

    def _send(self, order: _Order, *, with_source: bool) -> Any:
        with tempfile.TemporaryDirectory(prefix="explorer-") as directory:
            path = Path(directory, "program.pt")
            subject, is_recorded = self._captured.subject, order.identity.names is not None
            with self._as_recorded():
                tensors = whole_state(subject.fn, subject.args, subject.kwargs).tensors if is_recorded else []
                gradients = [(t, t.grad) for t in tensors if t.is_leaf and t.grad is not None]  # pickling drops them
                parcel.pack((subject, self._task, gradients), path, with_source=with_source)
            return _worker.call(order, path, progress=self._report, notices=self._notices, cancelled=self._cancelled)


@dataclass(frozen=True)
class _Order:
    """Called in the worker. The same `token` as last time means that the last capture still fits."""

    settings: parcel.Settings
    identity: Identity
    token: str | None

    def __call__(self, path: Path, progress: Progress) -> Any:
        progress(0, 1, "Loading the program")
        self.settings.apply()
        known = _last_capture.get(self.token or "")
        _last_capture.clear()
        with parcel.unpacked(path) as (subject, task, gradients):
            for tensor, gradient in gradients:
                tensor.grad = gradient
            if known:
                call = call_of(subject, self.identity.autocast)
                is_same = known.capture.needs_only(call)
                known = replace(known, key=call.key, overlaps=call.overlaps(), seen=()) if is_same else None
            with bench_for(subject, self.identity, known, progress) as bench:
                if self.token and isinstance(bench.lowered, Lowered):
                    _last_capture[self.token] = bench.lowered
                return task(bench, progress)


@functools.cache
def _waiting_jobs() -> queue.SimpleQueue[Job[Any]]:
    """One thread starts every worker and never ends, because a worker dies with the thread that started it."""
    jobs: queue.SimpleQueue[Job[Any]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            jobs.get()._execute()

    threading.Thread(target=serve, name="explorer-jobs", daemon=True).start()
    return jobs


def benchmark_job(
    captured: Captured,
    grouping: Grouping,
    *,
    torch_compile: bool = False,
    in_process: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Job[Timings]:
    how = Options.of(**options), flag("torch_compile", torch_compile)
    return Job(captured, Benchmark(grouping.rules, grouping.content, *how), in_process, progress)


def sweep_job(
    captured: Captured,
    rules: Rules,
    inputs: Inputs | None = None,
    sizes: Iterable[int] | None = None,
    *,
    torch_compile: bool = False,
    in_process: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Job[Sweep]:
    if inputs is not None and not callable(inputs):
        raise ExplorerError("inputs must be a function from a size to the inputs. For sizes alone: sweep(sizes=[...]).")
    if not isinstance(captured.lowered, Lowered):
        raise ExplorerError("A recorded program has no size sweep. Record it at each size, and benchmark each plan.")
    checked = None if sizes is None else checked_sizes(sizes)
    task = SizeSweep(rules, Options.of(**options), flag("torch_compile", torch_compile), inputs, checked)
    return Job(captured, task, in_process, progress)


def rank_job(
    captured: Captured,
    *,
    torch_compile: bool = False,
    in_process: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Job[Timings]:
    return Job(captured, Rank(Options.of(**options), flag("torch_compile", torch_compile)), in_process, progress)
