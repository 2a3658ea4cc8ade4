"""Tells whether a reader's program is the one that was recorded.

The script's ops are worked out here and not stored, since each version of torch has its own.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import explorer
from course.recorded_gpt import script
from explorer.program import Program


def is_recorded_model(program: Program) -> bool:
    """Whether a capture has the ops, arguments and shapes of the script's model, on its card."""
    return _card_and_hash(program) == _scripts_card_and_hash()


def is_recorded_step(program: Program) -> bool:
    """Whether a recorded step runs the ops of the script's, on its card, with nothing else in memory."""
    ops, peak = _scripts_ops_and_peak()
    predicted = program.partition().predict()
    if (predicted.gpu, predicted.eager_peak_bytes) != (script.CARD, peak):
        return False
    # Running both steps on shapes is several times as fast as recording the script's.
    call = program.explored.step.subject
    with explorer.dry_run(script.CARD):
        return _ops_of(call.fn, *call.args, **call.kwargs) == ops


def _card_and_hash(program: Program) -> tuple[str, str]:
    data = program.partition().to_dict()
    return data["gpu"], data["grouping"]


@functools.cache
def _scripts_card_and_hash() -> tuple[str, str]:
    return _card_and_hash(script.forward_and_backward())


@functools.cache
def _scripts_ops_and_peak() -> tuple[list[str], int]:
    with explorer.dry_run(script.CARD):
        step, text = script.step_and_batch()
        step(text)
        peak = torch.cuda.max_memory_allocated()
        return _ops_of(step, text), peak


def _ops_of(fn: Callable[..., object], /, *args: object, **kwargs: object) -> list[str]:
    with _OpLog() as log:
        fn(*args, **kwargs)
    return log.ops


class _OpLog(TorchDispatchMode):
    """Lists each op with its arguments and results. Of a tensor, it keeps the dtype and the shape."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[str] = []

    def __torch_dispatch__(self, op: Any, types: object, args: Sequence[object] = (), kwargs: Any = None) -> object:
        result = op(*args, **(kwargs or {}))
        if op.namespace != "profiler":  # its marks hold addresses
            call = tree_map_only(torch.Tensor, lambda tensor: (tensor.dtype, tensor.shape), (args, kwargs, result))
            self.ops.append(f"{op}{call}")
        return result
