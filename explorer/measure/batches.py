"""A plan's partitions at other batch sizes. Only a new trace can tell which of their constants follow the batch."""

from __future__ import annotations

import contextlib

from explorer.capture.call import Call
from explorer.capture.dynamo_graph import DynamoGraph
from explorer.errors import ExplorerError
from explorer.execute.code import Batches
from explorer.measure.recapture import CaptureFacts, Changed, capture_again, current_capture
from explorer.measure.resize import leading_dimension
from explorer.partition.captured import Captured
from explorer.partition.grouping import Grouping
from explorer.partition.partitioner import partition_all
from explorer.primitives.recorded import Recorded


def at_other_batches(captured: Captured, grouping: Grouping) -> Batches | str:
    """Or a sentence that says why there are none."""
    subject, lowered = captured.subject, captured.lowered
    if isinstance(lowered, Recorded) or isinstance(subject.fn, DynamoGraph):
        return "Dynamo fixed its sizes. For other batch sizes, export it from explorer.capture."
    try:
        current_capture(subject, CaptureFacts.of(lowered), lowered)
        resized = leading_dimension(subject, lowered.autocast)
        single = resized(1)
        before, after = (Call(each.fn, each.args, each.kwargs).tensors for each in (subject, single))
        own = next(len(old) for old, new in zip(before, after, strict=False) if old is not new)
        groupings = {own: grouping}
        for batch in {2, 7, 2 * own + 9} - {own}:
            groupings[batch] = partition_all(capture_again(resized(batch), lowered.autocast), grouping.rules, [])
    except Changed:
        return "The program had changed since its capture, so it could not be traced at other sizes."
    except ExplorerError:
        return "The program does not accept inputs with any leading dimension."
    if own != 1:
        with contextlib.suppress(ExplorerError):  # as batch norm refuses
            groupings[1] = partition_all(capture_again(single, lowered.autocast), grouping.rules, [])
    return Batches(own, groupings)
