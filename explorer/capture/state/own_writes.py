"""Tells a traced program's writes to shared state from those of other threads, and undoes only its own."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

from explorer.capture.state.changes import tensors_in
from explorer.capture.state.footprint import Footprint
from explorer.capture.state.holders import MISSING, Contents, Holder
from explorer.capture.state.snapshot import PythonState
from explorer.torch_internals import is_traced

_WRITING_METHODS = frozenset(
    name
    for names in (
        "append appendleft extend extendleft insert pop popleft popitem remove discard clear add update setdefault",
        "sort reverse rotate move_to_end difference_update intersection_update symmetric_difference_update",
    )
    for name in names.split()
)
_WRITING_MODULES = ("_heapq", "_bisect")


class OwnWrites:
    """Finds and undoes the changes that the traced thread made to state which was not copied."""

    def __init__(self, state: PythonState, footprint: Footprint) -> None:
        self._state, self._footprint = state, footprint
        self._methods: dict[int, set[str]] = {}  # those called to change a container, by its id
        self._appended: list[tuple[Any, Any]] = []
        self._writes_through_functions = False
        self.has_appended = False  # then each pass must be watched, to know its items

    def note_return(self, function: Any) -> None:
        """Notes a native function that has returned, if it writes to a container."""
        container = function.__self__
        if function.__name__ in _WRITING_METHODS and id(container) in self._state.numbers:
            self._methods.setdefault(id(container), set()).add(function.__name__)
            if function.__name__ == "append" and isinstance(container, (list, deque)) and container:
                self._appended.append((container, container[-1]))
        self._writes_through_functions |= function.__module__ in _WRITING_MODULES

    def find(self, holders: Iterable[Holder]) -> dict[Holder, list[Any]]:
        """The keys that the program changed in each of these holders."""
        changed = {holder: found for holder in holders if (found := holder.differences(holder.before))}
        if not changed or threading.active_count() == 1:
            return {holder: list(differences) for holder, differences in changed.items()}
        touched = self._footprint.touched(self._state)
        own = {
            holder: [key for key, value in differences.items() if self._is_own(holder, key, value, touched)]
            for holder, differences in changed.items()
        }
        return {holder: keys for holder, keys in own.items() if keys}

    def undo(self, holders: Iterable[Holder]) -> None:
        for holder, keys in self.find(holders).items():
            if self._methods.get(id(holder.target)) == {"append"} and getattr(holder.target, "maxlen", None) is None:
                self._remove_appended(holder.target)
            elif holder.is_sequence or len(keys) == len(holder.differences(holder.before)):
                holder.reset(holder.before)
            else:
                for key in keys:
                    holder.write(key, holder.before.get(key, MISSING))
        self.has_appended |= bool(self._appended)
        self._appended.clear()
        self._state.clear_traced_results()

    def _is_own(self, holder: Holder, key: Any, value: Any, touched: dict[int, Any]) -> bool:
        if id(holder.target) in self._methods or any(map(is_traced, tensors_in([value], self._state))):
            return True
        is_reached = holder.parent in touched or holder.parent not in self._state.numbers  # globals are no object
        if isinstance(holder, Contents) or (self._writes_through_functions and holder.is_sequence):
            return is_reached
        return is_reached and self._footprint.may_write(holder, key)

    def _remove_appended(self, container: Any) -> None:
        for item in (item for owner, item in reversed(self._appended) if owner is container):
            places = [at for at, each in enumerate(list(container)) if each is item]
            if places:
                del container[places[-1]]
