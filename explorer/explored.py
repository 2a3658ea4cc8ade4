"""A step with all that has been worked out or measured of it, which a program, its plans and its widgets share."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable

from explorer.errors import ExplorerError
from explorer.partition.grouping import Fuser, Grouping
from explorer.partition.lookup import check_selectors
from explorer.partition.rules import SELECTORS, Rules
from explorer.progress import Progress
from explorer.results.timings import Timings
from explorer.step.step import Step
from explorer.trace.measured import Measured
from explorer.trace.trace import Trace

GROUPINGS_KEPT = 32  # every setting of the three main rules, and as many what-ifs. A slow fuser's are all kept


class Explored:
    def __init__(self, step: Step) -> None:
        self.step = step
        self._groupings: dict[str, dict[Fuser, Grouping]] = defaultdict(dict)  # least recently used first
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)  # so that a slow fuser holds up no other
        self._timings: dict[Hashable, Timings] = {}  # the latest of each plan, oldest first
        self._traces: dict[str, Trace] = {}  # the latest of eager and of torch.compile, oldest first
        self.trace_listeners: list[weakref.WeakMethod[Callable[[], None]]] = []  # called after each new one
        self._placed = functools.lru_cache(GROUPINGS_KEPT)(_placed)

    def grouping(self, fuser: Fuser, progress: Progress | None = None) -> Grouping:
        """The fuser's grouping of the step, which is made once."""
        if fuser.is_slow and (grouping := self.ready(fuser)):
            return grouping
        known = self._groupings[fuser.name]
        with self._locks[fuser.name]:
            grouping = known.pop(fuser, None) or fuser.group(self.step, list(known.values()), progress)
            if not (fuser.rules and fuser.rules.supported_by):  # whose answers may have changed by the next time
                known[fuser] = grouping
            if len(known) > GROUPINGS_KEPT and not fuser.is_slow:
                del known[next(iter(known))]
            return grouping

    def ready(self, fuser: Fuser) -> Grouping | None:
        """The fuser's grouping, unless it would have to be waited for."""
        return self._groupings[fuser.name].get(fuser) if fuser.is_slow else self.grouping(fuser)

    def known(self) -> list[Grouping]:
        return [grouping for own in list(self._groupings.values()) for grouping in list(own.values())]

    def checked(self, rules: Rules) -> Rules:
        """Refuses a selector that picks no op, unless earlier rules had it: those may be meant for several graphs."""
        earlier = (grouping.fuser.rules for grouping in self.known())
        accepted = {word for each in earlier if each for name in SELECTORS for word in getattr(each, name)}
        check_selectors(self.step.graphs, rules, accepted)
        return rules

    def remember(self, grouping: Grouping, timings: Timings) -> Timings:
        key = grouping.fuser, grouping.digest
        self._timings.pop(key, None)
        self._timings[key] = timings
        return timings

    def timings_of(self, grouping: Grouping) -> Timings | None:
        """The grouping's latest benchmark."""
        return self._timings.get((grouping.fuser, grouping.digest))

    def timings_beside(self, grouping: Grouping) -> list[Timings]:
        """The benchmarks of every plan that can share a table with the grouping's own, which comes last."""
        runs = sorted(self._timings.values(), key=lambda run: run is self.timings_of(grouping))
        return [run for run in runs if (run.fingerprint, run.hardware) == (runs[-1].fingerprint, runs[-1].hardware)]

    def remember_trace(self, measured: Measured) -> Measured:
        self._traces.pop(measured.ran, None)
        self._traces[measured.ran] = measured.trace
        for listener in filter(None, (each() for each in self.trace_listeners)):
            listener()
        return measured

    def measurements_of(self, grouping: Grouping) -> list[Measured]:
        """The remembered traces that fit the grouping, latest first. One of eager fits every plan of the step."""
        placed = (self._placed(grouping, trace) for trace in reversed(list(self._traces.values())))
        return [each for each in placed if each]


def _placed(grouping: Grouping, trace: Trace) -> Measured | None:
    try:
        return Measured(grouping, trace)
    except ExplorerError:
        return None
