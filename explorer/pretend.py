"""`dry_run`, in which a card seems to be there."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from explorer.capture.dry.run import DryRun
from explorer.capture.dynamo.as_written import OwnCompiles
from explorer.cost.calibration import DEFAULT_CARD, target_named
from explorer.files import PathLike
from explorer.measure.weights_held import weights_held_back
from explorer.torch_internals.dry.process_group import process_group_ended


@contextlib.contextmanager
def dry_run(gpu: PathLike = DEFAULT_CARD) -> Iterator[None]:
    """Inside it, "cuda" works at any size with no GPU. What is put there has shapes, and nothing is computed.

    gpu: a card's name, or a file from `python -m explorer.calibrate`.

    What stays on the host is real. `capture` and `record` are for this card, and afterwards torch is as it was.
    Changes to files wait until the block ends. If it saved the card's tensors, only its logs and plots are kept.
    If it read a value from the card, no file that existed is replaced or deleted.
    """
    run = DryRun(target_named(gpu, is_dry=True))
    files_kept = weights_held_back(run.weights, run.stand_ins)
    with run, OwnCompiles(), _default_device_kept(), process_group_ended(), files_kept:
        yield


@contextlib.contextmanager
def _default_device_kept() -> Iterator[None]:
    before = torch.get_default_device()
    try:
        yield
    finally:
        if torch.get_default_device() != before:
            torch.set_default_device(None if before.type == "cpu" else before)
