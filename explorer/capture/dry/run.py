"""Starts and ends a dry run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar, NoReturn

import torch

from explorer.capture.card_ops import card_ops
from explorer.capture.dry.card import AbsentCard
from explorer.capture.dry.checkpoints import sparse_safetensors
from explorer.capture.dry.cuda_ops import cuda_composites
from explorer.capture.dry.pretrained import pretrained_on_card
from explorer.capture.dry.ranks import one_rank
from explorer.capture.dry.reads import StandIn
from explorer.capture.own_profiler import profiler_on_host
from explorer.errors import ExplorerError
from explorer.graph.target import Target
from explorer.torch_internals.dry.cuda_module import cuda_answered, real_cuda_kept
from explorer.torch_internals.dry.kernels import dispatching
from explorer.torch_internals.dry.leaving import leaving_the_card
from explorer.torch_internals.dry.moves import moves_to_card
from explorer.torch_internals.dry.placement import CardMemory, is_on_card, storage_of
from explorer.torch_internals.dry.tensors import tensors_on_cuda
from explorer.torch_internals.dry.weights import Weights
from explorer.torch_internals.dynamo import list_torchs_functions
from explorer.torch_internals.fake_cuda import fakes_on_cuda
from explorer.torch_internals.triton_kernels import triton_launches_as_ops


class DryRun:
    """While it is entered, `card` seems to be there. `DryRun.current` is the one that is entered, if any."""

    current: ClassVar[DryRun | None] = None

    def __init__(self, card: Target) -> None:
        self.card = card
        self.weights = Weights()
        self._ops = AbsentCard(CardMemory(_workspace_bytes(card)), self.weights)
        self._changes = contextlib.ExitStack()

    @property
    def stand_ins(self) -> list[StandIn]:
        """One for each read of a made-up value so far."""
        return self._ops.stand_ins

    @property
    def is_used(self) -> bool:
        """Whether anything is on the card."""
        return self._ops.memory.allocated > _workspace_bytes(self.card)

    def is_left_over(self, tensor: torch.Tensor) -> bool:
        """Whether another dry run put it on its card, and no op of this one has used it."""
        return is_on_card(tensor) and not self._ops.memory.holds(storage_of(tensor))

    def __enter__(self) -> DryRun:
        if DryRun.current:
            raise ExplorerError(f"This is already a dry run, on the {DryRun.current.card}. End that one first.")
        composites, memory = card_ops(self.card), self._ops.memory
        list_torchs_functions()
        has_real_tensors = torch.cuda.is_initialized()
        with contextlib.ExitStack() as changes:
            changes.enter_context(real_cuda_kept())
            changes.enter_context(fakes_on_cuda(self.card, composites, keeps_host=True))
            changes.enter_context(cuda_answered(self.card, memory, _refuse_graph))
            changes.enter_context(tensors_on_cuda(memory))
            changes.enter_context(moves_to_card(memory))
            changes.enter_context(leaving_the_card(memory, self.weights))
            changes.enter_context(sparse_safetensors(self.weights))
            changes.enter_context(one_rank())
            changes.enter_context(profiler_on_host())
            changes.enter_context(pretrained_on_card())
            changes.enter_context(triton_launches_as_ops())
            changes.enter_context(
                dispatching(self._ops, composites | cuda_composites(), memory, has_real_tensors=has_real_tensors)
            )
            self._changes = changes.pop_all()
        DryRun.current, self._ops.is_there = self, True
        return self

    def __exit__(self, *_error: object) -> None:
        DryRun.current, self._ops.is_there = None, False
        self._changes.close()


def check_outside_dry_run() -> None:
    """For what launches real kernels, which must never be given the card's tensors."""
    if DryRun.current:
        raise ExplorerError("A plan cannot be compiled, run or timed inside a dry run. Do that after the block.")


@contextlib.contextmanager
def outside_dry_run() -> Iterator[None]:
    """Torch is as it was, for a while."""
    with contextlib.ExitStack() as stack:
        if paused := DryRun.current:
            paused.__exit__()
            stack.callback(paused.__enter__)
        yield


@contextlib.contextmanager
def dry_run_again(card: object) -> Iterator[None]:
    """For a program that a dry run gave, which can be traced only in one. Any other `card` changes nothing."""
    with contextlib.ExitStack() as stack:
        if isinstance(card, Target) and card.is_dry and not (DryRun.current and DryRun.current.card == card):
            stack.enter_context(outside_dry_run())
            stack.enter_context(DryRun(card))
        yield


def _workspace_bytes(card: Target) -> int:
    """What torch sets aside for cuBLAS, in the script's thread and in autograd's, and for cuBLASLt."""
    return 2 * (32 << 20 if card.capability >= (9, 0) else 8320 << 10) + (1 << 20)


def _refuse_graph(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise ExplorerError(
        "A dry run cannot see what a CUDA graph replays. Turn the script's own graphs off for it: the kernels are the "
        'same. torch.compile(mode="reduce-overhead") is understood.'
    )
