"""A program's graphs, and the grouping that each set of rules gives them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import replace

import torch

from explorer.capture.call import callable_name
from explorer.capture.dynamo.breaks import Break
from explorer.errors import ExplorerError
from explorer.graph.cards import Card, card_named
from explorer.partition.grouping import Grouping
from explorer.partition.inductor.plans import InductorPlans
from explorer.partition.lookup import check_selectors
from explorer.partition.partitioner import partition_all
from explorer.partition.rules import SELECTORS, Rules
from explorer.primitives.lowered import Lowered, Subject
from explorer.primitives.recorded import Recorded

GROUPINGS_KEPT = 32  # every setting of the three main rules, and as many what-ifs


class Captured:
    def __init__(self, subject: Subject, lowered: Lowered | Recorded, breaks: Sequence[Break] = ()) -> None:
        self.name = callable_name(subject.fn)
        self.subject, self.lowered, self.breaks = subject, lowered, tuple(breaks)
        self._groupings: dict[Rules, Grouping] = {}  # least recently used first
        self._lock = threading.Lock()
        self.card = subject.card or _real_card(lowered.device)
        self.inductor = InductorPlans(subject, lowered, self._titled)

    def check(self, rules: Rules) -> Rules:
        """Refuses a selector that picks no op, unless earlier rules had it: those may be meant for several graphs."""
        accepted = {word for known in list(self._groupings) for name in SELECTORS for word in getattr(known, name)}
        check_selectors(self.lowered.graphs, rules, accepted)
        return rules

    def grouping(self, rules: Rules) -> Grouping:
        with self._lock:
            grouping = self._groupings.pop(rules, None) or self._partitioned(rules)
            if rules.supported_by is None:  # or else its answers may have changed by the next time
                self._groupings[rules] = grouping
            if len(self._groupings) > GROUPINGS_KEPT:
                del self._groupings[next(iter(self._groupings))]
            return grouping

    def _partitioned(self, rules: Rules) -> Grouping:
        earlier = [p for grouping in self._groupings.values() for p in grouping.graphs.values()]
        return self._titled(partition_all(self.lowered, rules, earlier))

    def _titled(self, grouping: Grouping) -> Grouping:
        return replace(grouping, name=self.name, breaks=self.breaks, card=self.card)


def _real_card(device: torch.device) -> Card | None:
    with contextlib.suppress(ExplorerError):  # it is not in the table
        if device.type == "cuda" and torch.cuda.is_available():
            return card_named(torch.cuda.get_device_name(device))
    return None
