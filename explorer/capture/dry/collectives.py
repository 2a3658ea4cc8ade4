"""Runs a collective in one process, as if every other rank held what this one does."""

from __future__ import annotations

import itertools
from typing import Any

from torch import Tensor

from explorer.capture.dry import contents
from explorer.torch_internals.dispatch import flat_tensors, named_arguments
from explorer.torch_internals.dry.placement import is_valueless
from explorer.torch_internals.dry.process_group import finished_work, ranks_summed, result_count


def run_collective(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For an op of c10d's. Its first argument is what it writes, and its second may be what it reads."""
    named = named_arguments(op, args, kwargs)
    outputs, inputs = flat_tensors(args[:1], {}), flat_tensors(args[1:2], {})
    factor = ranks_summed(named.get("process_group"), named.get("reduce_op"))
    for output, source in zip(outputs, itertools.cycle(inputs or [None]), strict=False):
        if is_valueless(output) and not contents.is_followed(output):
            continue
        if source is not None and source.numel():
            output.copy_(_repeated(source, output.numel()).view(output.shape))
        if factor > 1 and output.dtype.is_signed:
            output.mul_(factor)
    if not result_count(op):
        return None
    return finished_work(outputs) if result_count(op) == 1 else (args[0], finished_work(outputs))


def _repeated(source: Tensor, count: int) -> Tensor:
    return source.reshape(-1).repeat(-(-count // source.numel()))[:count]
