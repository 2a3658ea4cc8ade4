"""Lets transformers load a pretrained model onto the card."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from explorer.scratch.imports import AfterImport

_HUB_KERNELS = "USE_HUB_KERNELS"


class _NumberedCards(TorchFunctionMode):
    """A torch that was built without CUDA does not take a device map's `torch.device(0)` for a card."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.device and len(args) == 1 and isinstance(args[0], int):
            args = ("cuda", *args)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def pretrained_on_card() -> Iterator[None]:
    with contextlib.ExitStack() as changes:

        def number_cards_in(modeling: ModuleType) -> None:
            load = modeling.PreTrainedModel.from_pretrained.__func__

            def from_pretrained(*args: Any, **kwargs: Any) -> Any:
                with _NumberedCards():
                    return load(*args, **kwargs)

            changes.enter_context(
                mock.patch.object(modeling.PreTrainedModel, "from_pretrained", classmethod(from_pretrained))
            )

        changes.enter_context(_without_hub_kernels())
        if not torch.backends.cuda.is_built():
            changes.callback(AfterImport("transformers.modeling_utils", number_cards_in).cancel)
        yield


@contextlib.contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """It would download native kernels for the card, which cannot run on tensors that have no values."""
    before, os.environ[_HUB_KERNELS] = os.environ.get(_HUB_KERNELS), "NO"
    try:
        yield
    finally:
        os.environ.pop(_HUB_KERNELS, None)
        if before is not None:
            os.environ[_HUB_KERNELS] = before
