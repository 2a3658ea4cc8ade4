"""Holds every load and store of a launch against the memory that it owns."""

from __future__ import annotations

from explorer.execute.nvfuser.safety.accesses import Access, KernelReader
from explorer.execute.nvfuser.safety.expressions import LOOKED_UP
from explorer.execute.nvfuser.safety.integers import Divisions, Sum
from explorer.execute.nvfuser.safety.memory import Call, UnsafeKernel
from explorer.execute.nvfuser.safety.search import TooHard, example


def prove_safe(call: Call) -> None:
    """Raises `UnsafeKernel` unless, for every thread, each access is in bounds and aligned to its own size."""
    reader = KernelReader(call)
    for access in dict.fromkeys(reader.accesses()):
        what = f"{'store to' if access.is_store else 'load from'} {access.buffer.name}"
        try:
            if fault := _fault(access, reader.scope.divisions):
                raise UnsafeKernel(f"its kernel would {what} {fault}")
        except TooHard:
            raise UnsafeKernel(f"its kernel's {what} could not be shown to be safe") from None


def _fault(access: Access, divisions: Divisions) -> str | None:
    """Where an access goes wrong, or None if it never does."""
    buffer, offset, nbytes = access.buffer, access.offset, access.nbytes
    owned = buffer.writable if access.is_store else buffer.readable
    looked_up = [weight for variable, weight in offset.terms if variable.name == LOOKED_UP]
    if looked_up and (access.is_store or any(weight % nbytes for weight in looked_up)):
        return "at a place that depends on data"

    def element_where(goal: Sum) -> int | None:
        values = example(goal, access.conditions, divisions)
        if values is None:
            return None
        at = offset.constant + sum(weight * values.get(variable, 0) for variable, weight in offset.terms)
        return at // buffer.item_bytes

    for outside in (offset + nbytes - owned.stop - 1, -offset + owned.start - 1):
        if (element := element_where(outside)) is not None:
            return f"at element {element:,}, outside the {len(owned) // buffer.item_bytes:,} that it may"
    address = offset + buffer.address % nbytes
    if address.common_factor % nbytes and divisions.without_remainders(address).common_factor % nbytes:
        excess = divisions.divided(address, nbytes)[1]
        if any(element_where(excess * sign - 1) is not None for sign in (1, -1)):
            return f"in vectors of {nbytes} bytes that are not aligned"
    return None
