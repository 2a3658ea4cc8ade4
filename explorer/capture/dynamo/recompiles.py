"""Where torch.compile compiles a function again, and why."""

from __future__ import annotations

import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field

from explorer.capture.state.code import is_capturing
from explorer.graph.origin import Origin, is_torchs
from explorer.torch_internals.dynamo import is_scaffolding
from explorer.torch_internals.recompiles import FailedGuard, recompile_limit
from explorer.wording import counted

_OF_SHAPES = re.compile(r"size|stride|rank mismatch")


@dataclass(frozen=True)
class Recompile:
    """One guard that fails. `count` is how often it was seen to, and 0 if it is the next call that will.

    reaches_limit: Dynamo gave the function up, and runs it in eager wherever no earlier compilation fits.
    """

    source: str
    reason: str
    guard: str
    count: int
    reaches_limit: bool
    origin: Origin = field(repr=False, compare=False)

    @property
    def is_about_shapes(self) -> bool:
        return bool(_OF_SHAPES.search(self.guard))

    def __str__(self) -> str:
        return f"{self.source}: {self.reason}"


class Recompiles:
    """Gathers failed guards. Those of one function that differ only in their numbers are one."""

    def __init__(self, earlier: Sequence[Recompile] = ()) -> None:
        self.count, self._limit = 0, recompile_limit()
        self._found: dict[object, Recompile] = dict(enumerate(earlier))

    def add(self, failed: FailedGuard) -> None:
        code = failed.code
        if not failed.compiled and (not failed.place or _is_not_the_users(failed.place[0])):
            return
        key = code.co_filename, code.co_firstlineno, re.sub(r"[\d.]+", "", failed.guard)
        earlier = self._found.get(key)
        if not failed.compiled and (earlier or str(_origin(failed)) in (each.source for each in self._found.values())):
            return
        self.count += bool(failed.compiled)
        count, guard = (earlier.count + 1, earlier.guard) if earlier else (int(failed.compiled > 0), failed.guard)
        reaches_limit = failed.compiled >= self._limit or bool(earlier and earlier.reaches_limit)
        reason = self._reason(failed, guard, count, reaches_limit)
        origin = earlier.origin if earlier else _origin(failed)
        self._found[key] = Recompile(str(origin), reason, guard, count, reaches_limit, origin)

    def in_order(self) -> tuple[Recompile, ...]:
        return tuple(self._found.values())

    def _reason(self, failed: FailedGuard, guard: str, count: int, reaches_limit: bool) -> str:
        name = re.sub(r"torch_dynamo_resume_in_|_at_\d+", "", failed.code.co_name)
        function = "the model" if _is_not_the_users(failed.code.co_filename) else f"`{name}`"
        if not count:
            return (
                f"The call changes a number that Dynamo guards (`{guard}`), so torch.compile recompiles {function} on "
                f"the next call. If that goes on, it gives up after {self._limit} compilations, and runs it in eager."
            )
        cause = "its shapes vary" if _OF_SHAPES.search(guard) else "a guard fails"
        limit = f"That reaches the limit of {self._limit} compilations, so new cases run in eager."
        if not reaches_limit:
            limit = f"The limit of {self._limit} compilations had not been reached by then."
        return f"torch.compile recompiled {function} {counted(count, 'time')}, since {cause}: `{guard}`. {limit}"


def _origin(failed: FailedGuard) -> Origin:
    """The line that the guard came from, or else the function's first, or else the line that calls it."""
    callers = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    places = [*filter(None, [failed.place]), (failed.code.co_filename, failed.code.co_firstlineno), *callers]
    return Origin.at(*next((place for place in places if not _is_not_the_users(place[0])), places[0]))


def _is_not_the_users(file: str) -> bool:
    return is_torchs(file) or is_scaffolding(file) or is_capturing(file)
