"""Runs cases in worker processes, so that one that fails or crashes costs only its own rows."""

from __future__ import annotations

import contextlib
import queue
import tempfile
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from explorer.measure.worker import Worker
from explorer.scratch.caches import caches_moved_into
from explorer.suite.cases import Case, Setup
from explorer.suite.report import Entry


def run_cases(cases: Sequence[Case], setup: Setup) -> Iterator[list[Entry]]:
    """The entries of each case, as it finishes. One that ran out of memory beside others is run again alone."""
    crowded_out = []
    for case, entries in _in_parallel(cases, setup):
        if setup.jobs > 1 and any(map(_lacked_memory, entries)):
            crowded_out.append(case)
        yield entries
    for _, entries in _in_parallel(crowded_out, replace(setup, jobs=1)):
        yield entries


def _lacked_memory(entry: Entry) -> bool:
    """For the row itself, or for the precise run that judges it."""
    return "out of memory" in (entry.failure or (entry.agreement.detail if entry.agreement else ""))


def _in_parallel(cases: Sequence[Case], setup: Setup) -> Iterator[tuple[Case, list[Entry]]]:
    waiting, cancelled = deque(cases), threading.Event()
    finished: queue.SimpleQueue[tuple[Case, list[Entry]]] = queue.SimpleQueue()

    def serve() -> None:
        with contextlib.closing(Worker()) as worker, contextlib.suppress(IndexError):
            while not cancelled.is_set():
                case = waiting.popleft()
                finished.put((case, _entries(case, setup, worker, cancelled)))

    threads = [threading.Thread(target=serve) for _ in range(min(setup.jobs, len(cases)))]
    for thread in threads:
        thread.start()
    try:
        for _ in cases:
            yield finished.get()
    finally:
        cancelled.set()
        for thread in threads:
            thread.join()


def _entries(case: Case, setup: Setup, worker: Worker, cancelled: threading.Event) -> list[Entry]:
    try:
        with contextlib.ExitStack() as stack:
            if case.is_model:  # the time to the first step needs a new process and empty caches
                caches = stack.enter_context(
                    tempfile.TemporaryDirectory(prefix="explorer-", ignore_cleanup_errors=True)
                )
                worker = stack.enter_context(contextlib.closing(Worker(caches_moved_into(caches))))
            return worker.call(case, setup, progress=lambda *_: None, notices=[], cancelled=cancelled)  # type: ignore[no-any-return]
    except Exception as error:
        failure = "\n".join([str(error) or repr(error), *getattr(error, "__notes__", ())])
        return [case.entry(part, setup, failure=failure) for part in case.parts]
