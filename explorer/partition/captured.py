"""A program's graphs, and the grouping that each set of rules gives them."""

from __future__ import annotations

import threading

from explorer.partition.grouping import Grouping
from explorer.partition.inductor.plans import InductorPlans
from explorer.partition.lookup import check_selectors
from explorer.partition.partitioner import partition_all
from explorer.partition.rules import SELECTORS, Rules
from explorer.step.step import Step

GROUPINGS_KEPT = 32  # every setting of the three main rules, and as many what-ifs


class Captured:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.name, self.subject, self.breaks, self.card = step.name, step.subject, step.breaks, step.card
        self._groupings: dict[Rules, Grouping] = {}  # least recently used first
        self._lock = threading.Lock()
        self.inductor = InductorPlans(step)

    def check(self, rules: Rules) -> Rules:
        """Refuses a selector that picks no op, unless earlier rules had it: those may be meant for several graphs."""
        accepted = {word for known in list(self._groupings) for name in SELECTORS for word in getattr(known, name)}
        check_selectors(self.step.graphs, rules, accepted)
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
        return partition_all(self.step, rules, earlier)
