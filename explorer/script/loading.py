"""Measures how long a script takes to get a step's data ready. That work is the host's, so it is real in a dry run."""

from __future__ import annotations

import contextlib
import copy
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

from torch.utils.data import DataLoader

from explorer.capture.recording.listener import CallListener
from explorer.collector import collector_paused
from explorer.graph.origin import Origin
from explorer.script.stack import stack_now, users_line
from explorer.step.usage import Loading
from explorer.torch_internals.dispatch import unheard

_BATCHES, _PATIENCE = 3, 1.0  # to time, and the seconds after which no more is started
_NOTICEABLE = 0.005  # seconds. Less is within the noise of a few timings
_NOTICEABLE_IF_WATCHED = 0.02


class _Started(NamedTuple):
    loader: DataLoader[Any]
    batches: weakref.ref[Any]
    origin: Origin | None


class Loaders:
    """Keeps the DataLoaders that are being read. Their workers run ahead of a watched step, which hides their pace."""

    def __init__(self) -> None:
        self._started: list[_Started] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        original = DataLoader.__iter__

        def start(loader: DataLoader[Any]) -> Any:
            batches = original(loader)
            self._started = [each for each in self._started if each.batches()]
            self._started.append(_Started(loader, weakref.ref(batches), users_line(stack_now())))
            return batches

        with mock.patch.object(DataLoader, "__iter__", start):
            yield

    def loading(self, batch_count: int) -> Loading | None:
        """Times some more batches of the latest, in this process. The script is about to be stopped."""
        started = next((each for each in reversed(self._started) if each.batches()), None)
        if started is None:
            return None
        alone, times = copy.copy(started.loader), list[float]()
        alone.num_workers, alone.pin_memory, alone.timeout = 0, False, 0
        with contextlib.suppress(Exception), unheard(), collector_paused():  # a dataset may need its worker
            batches = iter(alone)
            while len(times) < 2 or (len(times) < _BATCHES and sum(times) < _PATIENCE):  # the first may fill a buffer
                start = time.perf_counter()
                next(batches)
                times.append(time.perf_counter() - start)
        seconds = min(times, default=0.0) * batch_count
        return Loading(started.origin, seconds, started.loader.num_workers) if seconds > _NOTICEABLE else None


class LineClock:
    """Times a loop's own lines, from its head to the first call of a model, without the ops that we listen to."""

    def __init__(self) -> None:
        self._least: dict[Origin, float] = {}
        self._running: tuple[Origin, CallListener | None, float] | None = None
        self._collector = contextlib.ExitStack()

    def start(self, line: Origin, listener: CallListener | None) -> None:
        self._collector.enter_context(collector_paused())  # it would be our objects that it went through
        self._running = line, listener, _now(listener)

    def stop(self) -> None:
        if self._running:
            (line, listener, start), self._running = self._running, None
            seconds = _now(listener) - start
            self._least[line] = min(self._least.get(line, seconds), seconds)
            self._collector.close()

    def loading(self, passes: int) -> Loading | None:
        """That of the slowest line."""
        line = max(self._least, key=self._least.__getitem__, default=None)
        return (
            Loading(line, self._least[line] * passes) if line and self._least[line] > _NOTICEABLE_IF_WATCHED else None
        )


def _now(listener: CallListener | None) -> float:
    return time.perf_counter() - (listener.busy_seconds if listener else 0.0)
