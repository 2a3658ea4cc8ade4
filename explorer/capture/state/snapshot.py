"""A snapshot of a program's Python state.

A compiled callable watches it, so that any change leads to a new capture instead of a stale answer.
"""

from __future__ import annotations

import contextlib
import gc
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from explorer.capture.state.changes import Changes, tensors_in
from explorer.capture.state.holders import Entries, Fields, Holder, Items, Namespace, Owner
from explorer.capture.state.walk import Seen, Walk
from explorer.torch_internals import is_traced


class PythonState(Walk):
    """Everything that can be reached from the named `roots`, and from the code that was `seen` to run."""

    def __init__(
        self,
        roots: Mapping[str, object],
        seen: Sequence[Seen] = (),
        *,
        everything: bool = False,
        to_watch: bool = False,
    ) -> None:
        """Walks the state. One that is made `to_watch` may be kept for long, so it lets weakly held objects die."""
        super().__init__(roots, everything=everything)
        for code in seen:
            self.add_code(code)
        if to_watch:
            self.release_weak_targets()
        self.is_current = _checker(self)

    def install(self, stand_ins: Mapping[int, Any]) -> None:
        """Put each object's stand-in, keyed by the object's id, wherever the object is held."""
        for holder in self.writable():
            if not stand_ins.keys().isdisjoint(map(id, chain(holder.before, holder.before.values()))):
                holder.reset(holder.substituted(stand_ins))

    def changes(self, stand_ins: Mapping[int, Any]) -> Changes:
        """What was changed since `install`, apart from what libraries set up for themselves."""
        found = Changes(self)
        for holder in self.writable():
            found.add(holder, holder, holder.substituted(stand_ins))
        return found

    def restore(self) -> None:
        for holder in self.writable():
            holder.reset(holder.before)

    def clear_traced_results(self) -> None:
        """Empties each `lru_cache` that a trace has left a tensor of its own in."""
        for function in self.cached_functions:
            if any(map(is_traced, tensors_in(gc.get_referents(function), self))):
                function.cache_clear()

    @contextlib.contextmanager
    def changes_kept(self) -> Iterator[None]:
        """Keeps what changes inside from being undone, since it is not the program's doing."""
        untouched = [holder for holder in self.writable() if not holder.differences(holder.before)]
        yield
        for holder in untouched:
            holder.before = holder.read()

    def writable(self) -> Iterable[Holder]:
        return (holder for holder in self.holders if holder.owner is not Owner.TORCH)


class Untouchable:
    """Stands in for an iterator, since a step of the real one could not be taken back."""

    def __init__(self, refusal: Callable[[], BaseException]) -> None:
        self._refusal = refusal

    def __iter__(self) -> Untouchable:
        return self

    def __next__(self) -> Any:
        raise self._refusal()


def _checker(walk: Walk) -> Callable[[], bool]:
    """Makes the test of whether a walk is still current.

    Every holder must hold the very objects that it held. The test runs on each compiled call, so its loops are C's.

    The collector can list what any object holds, apart from a dict's text keys. Under Python 3.13 it also leaves out
    the values of an instance's `__dict__`, which lie in the instance.
    """
    holders = walk.watched()
    filled = [
        holder.target
        for holder in holders
        if isinstance(holder, Fields) or (isinstance(holder, (Entries, Items)) and holder.before)
    ]
    dicts = [holder.target for holder in holders if isinstance(holder, Entries) and holder.before]
    keys = [dict.keys(each) for each in dicts]
    unlisted = [dict.values(each) for each in dicts if not gc.get_referents(each)]
    sized = [holder.target for holder in holders if isinstance(holder, (Entries, Items, Namespace))]
    named = [(holder.target, name) for holder in holders if isinstance(holder, Namespace) for name in holder.followed]
    tables, names = [table for table, _ in named], [name for _, name in named]
    readers, instances = list(walk.readings), list(walk.instances)

    def held() -> list[Any]:
        return [*gc.get_referents(*filled), *chain.from_iterable(unlisted), *map(dict.get, tables, names)]

    def shape() -> list[Any]:
        return [*map(len, sized), *chain.from_iterable(keys), *map(operator.call, readers), *map(type, instances)]

    held_before, shape_before = held(), shape()
    if threading.active_count() > 1 and any(holder.differences(holder.before) for holder in holders):
        return lambda: False  # another thread has been quicker than the walk

    def is_current() -> bool:
        now = held()
        return len(now) == len(held_before) and all(map(operator.is_, now, held_before)) and shape() == shape_before

    return is_current
