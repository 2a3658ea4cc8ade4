"""Any value with its tensors left out, so that it can be compared or made again without keeping them alive."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from explorer.capture.recording.allocations import is_dense
from explorer.graph.spec import TensorSpec


class Blank(NamedTuple):
    """For each tensor it has the spec, and whether it needs a gradient."""

    pickled: bytes
    specs: tuple[tuple[TensorSpec, bool], ...]

    def filled(self, tensors: Sequence[torch.Tensor]) -> Any:
        return _Filler(self, tensors).load()


def blank_of(value: Any) -> tuple[Blank | None, list[torch.Tensor]]:
    """A value's blank and its tensors. It has none if it holds a module, or a tensor whose values are real."""
    blanker = _Blanker(file := io.BytesIO())
    try:
        blanker.dump(value)
    except Exception:  # an object's own way to be pickled may raise anything
        return None, []
    found = list(blanker.tensors.values())
    return Blank(file.getvalue(), tuple((TensorSpec.of(each), each.requires_grad) for each in found)), found


class _Blanker(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, torch.Tensor] = {}  # by id

    def persistent_id(self, item: Any) -> int | None:
        if not isinstance(item, (torch.Tensor, nn.Module)):
            return None
        if type(item) is not torch.Tensor or not (is_dense(item) and item.is_cuda):
            raise pickle.PicklingError
        self.tensors[id(item)] = item
        return list(self.tensors).index(id(item))


class _Filler(pickle.Unpickler):
    def __init__(self, blank: Blank, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(blank.pickled))
        self._tensors = tensors

    def persistent_load(self, place: Any) -> torch.Tensor:
        return self._tensors[int(place)]
