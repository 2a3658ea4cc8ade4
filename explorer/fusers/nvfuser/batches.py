"""A plan's partitions at other batch sizes. Only a new trace can tell which of their constants follow the batch."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings

import torch

from explorer.capture.call import Call, autocasting
from explorer.capture.dynamo.graph import DynamoGraph
from explorer.capture.tracing.any_batch import batch_conditions
from explorer.errors import ExplorerError
from explorer.fusers.nvfuser.code import Batches
from explorer.measure.recapture import CaptureFacts, Changed, capture_again, current_capture
from explorer.measure.resize import leading_dimension
from explorer.partition.grouping import Grouping
from explorer.primitives.lowered import LoweredCapture, Subject

_SEARCHED = 4096  # how far from a wanted batch size to look for one that meets the condition


class _NotSymbolic(Exception):
    """Its text says why a program's branches on the batch size are unknown."""


def at_other_batches(grouping: Grouping) -> Batches | str:
    """The groupings at other batch sizes, or a sentence that says why there are none."""
    subject, lowered = grouping.step.subject, grouping.step.whole
    if lowered is None or isinstance(subject.fn, DynamoGraph):
        return "Dynamo fixed its sizes. For other batch sizes, export it from explorer.capture."
    try:
        current_capture(subject, CaptureFacts.of(grouping.step), lowered)
        resized = leading_dimension(subject, lowered.autocast)
        single = resized(1)
        before, after = (Call(each.fn, each.args, each.kwargs).tensors for each in (subject, single))
        own = next(len(old) for old, new in zip(before, after, strict=False) if old is not new)
        size = max(own, 2)  # torch takes a dimension of 1 for a constant
        condition = _condition(subject, resized(size), size, lowered)
        if not (sizes := _sizes_that_meet(condition, own)):
            return f"The program takes the same steps at too few other batch sizes: it needs {condition}."
        groupings = {own: grouping}
        for batch in sizes - {own}:
            groupings[batch] = grouping.fuser.group(capture_again(resized(batch), lowered.autocast))
    except _NotSymbolic as reason:
        return str(reason)
    except Changed:
        return "The program had changed since its capture, so it could not be traced at other sizes."
    except (ExplorerError, ArithmeticError):  # the condition may divide by zero where the program does
        return "The program does not accept inputs with any leading dimension."
    if own != 1:
        with contextlib.suppress(ExplorerError):  # as batch norm refuses
            groupings[1] = grouping.fuser.group(capture_again(single, lowered.autocast))
    return Batches(own, groupings, condition)


def _condition(subject: Subject, resized: Subject, size: int, lowered: LoweredCapture) -> str:
    """Python that holds of each `batch` above 1 at which the program takes the steps that it takes at `size`."""
    with autocasting(lowered.autocast), warnings.catch_warnings(action="ignore"):
        before, call = (Call(each.fn, each.args, each.kwargs) for each in (subject, resized))
        batched = set(map(id, call.tensors)) - set(map(id, before.tensors))
        try:
            found = batch_conditions(call, batched, size, backward=subject.backward, card=lowered.pretended)
        except ExplorerError as error:
            cause = type(error.__cause__ or error).__name__
            raise _NotSymbolic(f"The program could not be traced with a symbol for its batch size ({cause}).") from None
    if found is None:
        raise _NotSymbolic("The program needs its exact batch size, as int(), range() or a test for that size does.")
    return " and ".join(f"({each})" if " or " in each or " if " in each else each for each in found)


def _sizes_that_meet(condition: str, own: int) -> set[int]:
    """Enough batch sizes to fit formulas to, or none. A trace on another branch would say nothing of this one."""
    code = compile(condition or "True", "<condition>", "eval")
    sizes = {own} - {1}
    for wanted in {2, 7, 2 * own + 9} - {own}:
        near = itertools.chain(range(wanted, wanted + _SEARCHED), range(own - 1, max(1, own - _SEARCHED), -1))
        met = (n for n in near if n not in sizes and eval(code, {"batch": n, "math": math, "torch": torch}))
        sizes.update(itertools.islice(met, 1))
    return sizes if len(sizes) >= 3 else set()
