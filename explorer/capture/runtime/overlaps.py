"""Inputs that share memory, in a program that writes to one. They are traced as views of one flat input.

AOT Autograd merges such inputs too, but then takes returned views from the wrong tensor.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence

import torch

from explorer.errors import ExplorerError
from explorer.graph.spec import TensorSpec
from explorer.torch_internals import view_base
from explorer.torch_internals.autograd import overlapping


def overlapping_groups(tensors: Sequence[torch.Tensor], written: Container[int]) -> list[list[int]]:
    """The positions of tensors that share memory, in groups, where one of the group is written to."""
    by_storage: dict[torch.UntypedStorage, list[int]] = {}
    for at, tensor in enumerate(tensors):
        if tensor.numel():
            by_storage.setdefault(tensor.untyped_storage(), []).append(at)
    return [
        group
        for group in by_storage.values()
        if len(group) > 1 and any(at in written for at in group) and _overlap([tensors[at] for at in group])
    ]


def _overlap(tensors: list[torch.Tensor]) -> bool:
    if len({tensor.dtype for tensor in tensors}) == 1:
        return overlapping(tensors)
    spans = sorted((t.storage_offset() * t.itemsize, _end(t) * t.itemsize) for t in tensors)
    return any(start < end for (_, end), (start, _) in itertools.pairwise(spans)) or overlapping(tensors)


def _end(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) + TensorSpec.of(tensor).span


def _room(tensor: torch.Tensor) -> int:
    """How long a flat tensor must be for `_cut_out`: whole rows, if the storage has them."""
    rows = max((size * step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1), default=0)
    return max(_end(tensor), min(rows, tensor.untyped_storage().nbytes() // tensor.itemsize))


def _cut_out(flat: torch.Tensor, shape: torch.Size, stride: tuple[int, ...], offset: int) -> torch.Tensor:
    """`flat.as_strided(...)` in slices and reshapes where it can be, since torch cannot trace a write through that."""
    dims = sorted((dim for dim in range(len(shape)) if shape[dim] > 1 and stride[dim]), key=lambda dim: -stride[dim])
    view, rest = flat, offset
    for at, dim in enumerate(dims):
        inner = 1 + sum((shape[later] - 1) * stride[later] for later in dims[at + 1 :])
        start, length = max(0, rest + inner - stride[dim]), shape[dim] * stride[dim]
        if inner > stride[dim] or start + length > view.shape[-1]:
            return flat.as_strided(shape, stride, offset)
        view, rest = view.narrow(-1, start, length).unflatten(-1, (shape[dim], stride[dim])), rest - start
    view = view.select(-1, rest).permute([dims.index(dim) for dim in sorted(dims)])
    view = view.view([size if dim in dims else 1 for dim, size in enumerate(shape)])
    return view if view.shape == shape else view.expand(shape)


class Merger:
    """Turns each group of overlapping inputs into one flat input, and back.

    A group's flat input takes the place of its first member, and the other members are left out.
    """

    def __init__(
        self, tensors: Sequence[torch.Tensor], names: Sequence[str], groups: list[list[int]], backward: bool
    ) -> None:
        self._groups = {group[0]: group for group in groups}
        self._names, self._backward = names, backward
        self._first = {at: group[0] for group in groups for at in group}
        self._views = {
            at: (tensors[at].shape, tensors[at].stride(), tensors[at].storage_offset()) for at in self._first
        }
        self._ends = {group[0]: max(_room(tensors[at]) for at in group) for group in groups}
        self._needs_grad = [backward and tensor.requires_grad for tensor in tensors]
        self.kept = [at for at in range(len(tensors)) if self._first.get(at, at) == at]
        for group in groups:
            if len({(tensors[at].dtype, tensors[at].is_conj(), tensors[at].is_neg()) for at in group}) > 1:
                raise self.refusal(group[0], "read it as different types")

    def is_merged(self, at: int) -> bool:
        return at in self._first

    def merged(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [self._flat(tensors, at) if at in self._groups else tensors[at] for at in self.kept]

    def split(self, merged: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        given = dict(zip(self.kept, merged, strict=True))
        return [
            self._member(given[self._first[at]], at) if at in self._first else given[at]
            for at in range(len(self._names))
        ]

    def refusal(self, member: int, problem: str) -> ExplorerError:
        names = " and ".join(f"`{self._names[at]}`" for at in self._groups[self._first[member]])
        return ExplorerError(
            f"{names} share memory that the program writes to, and {problem}. "
            "Pass one tensor and take the others from it inside the function, or pass clones."
        )

    def _member(self, flat: torch.Tensor, at: int) -> torch.Tensor:
        return _cut_out(flat if self._needs_grad[at] else flat.detach(), *self._views[at])  # type: ignore[arg-type]

    def _flat(self, tensors: Sequence[torch.Tensor], first: int) -> torch.Tensor:
        tracked = [tensors[at] for at in self._groups[first] if self._needs_grad[at]]
        bases = {id(base): base for base in (t if view_base(t) is None else view_base(t) for t in tracked)}
        base = next(iter(bases.values()), tensors[first].detach())
        assert base is not None
        if len(bases) > 1 or (tracked and not base.requires_grad):
            raise self.refusal(first, "need gradients that do not lead to one tensor")
        with torch.enable_grad():
            return base.as_strided((self._ends[first],), (1,), 0)
