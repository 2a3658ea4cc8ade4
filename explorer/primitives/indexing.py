"""Decompositions of the ops that move elements: lookups, flip, roll and upsampling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from explorer.primitives.definition import widened
from explorer.primitives.numbers import held_as
from explorer.torch_internals import NEAREST_UPSAMPLING, UNCHECKED_INDEX, decomposition_table
from explorer.torch_internals.modes import no_modes

aten, prims = torch.ops.aten, torch.ops.prims
MAX_ROLLED_DIMS = 3  # each doubles the number of slices


def rows_at(table: Tensor, dim: int, index: Tensor, *, wraps: bool = False) -> Tensor:
    """`index_select` with an index of any shape."""
    flat = index if index.ndim == 1 else index.reshape(-1)
    found = aten.index(table, [*[None] * dim, flat]) if wraps else aten.index_select(table, dim, flat)
    return _shaped(found, (*table.shape[:dim], *index.shape, *table.shape[dim + 1 :]))


def _shaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == tuple(shape) else x.reshape(shape)


def _embedding(table: Tensor, index: Tensor, *_: Any, **__: Any) -> Tensor:
    return rows_at(table, 0, index)


def _index_select(table: Tensor, dim: int, index: Tensor) -> Any:
    return rows_at(table, dim % table.ndim, index.reshape(1)) if table.ndim else NotImplemented


def _gather(table: Tensor, dim: int, index: Tensor, **_: Any) -> Any:
    """The primitive takes a table that is as large as the index in every other dimension."""
    if not table.ndim or table.ndim != index.ndim or not index.numel():
        return NotImplemented
    for axis, size in enumerate(index.shape):
        if axis != dim % table.ndim and size != table.shape[axis]:
            table = aten.slice(table, axis, 0, size)
    return aten.gather(table, dim, index)


def _index(table: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """Neighbouring dimensions are looked up as one."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    first, last = min(given), max(given)
    if last - first >= len(given) or any(index.dtype not in (torch.int32, torch.int64) for index in given.values()):
        return NotImplemented
    if first == last:
        return rows_at(table, first, given[first], wraps=True)
    flat: Any = None
    is_valid: Any = None
    for dim, index in given.items():
        size, wide = table.shape[dim], index.long()
        place, fits = torch.where(wide < 0, wide + size, wide), (wide >= -size) & (wide < size)
        flat, is_valid = (place, fits) if dim == first else (flat * size + place, is_valid & fits)
    merged = table.view(*table.shape[:first], -1, *table.shape[last + 1 :])  # it fails if that would be a copy
    return rows_at(merged, first, torch.where(is_valid, flat, -1))


def _resampled(x: Tensor, shape: Sequence[int], sources: dict[int, Callable[[Tensor], Tensor]]) -> Tensor:
    """`sources` map a position in the result to one in `x`, by dimension. A second lookup would be a second kernel."""
    first, last = min(sources), max(sources)
    positions = prims.iota(
        math.prod(shape[first : last + 1]), start=0, step=1, dtype=torch.int64, device=x.device, requires_grad=False
    )
    flat: Any = None
    for dim in range(first, last + 1):
        place = positions if dim == last else prims.div(positions, math.prod(shape[dim + 1 : last + 1]))
        place = place if dim == first else prims.fmod(place, shape[dim])
        place = sources[dim](place) if dim in sources else place
        flat = place if dim == first else flat * x.shape[dim] + place
    merged = x if first == last else x.view(*x.shape[:first], -1, *x.shape[last + 1 :])
    return _shaped(UNCHECKED_INDEX(merged, [*[None] * first, flat]), shape)


def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    flipped = {dim % x.ndim for dim in dims if x.ndim and x.shape[dim] > 1}
    if not flipped:
        return x.clone()
    return _resampled(x, x.shape, {dim: partial(prims.sub, x.shape[dim] - 1) for dim in flipped})


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    if not x.numel() or not x.ndim:
        return x.clone()
    if not dims:
        return _roll(x.reshape(-1), shifts, [0]).reshape(x.shape)
    totals = [0] * x.ndim
    for shift, dim in zip(shifts, dims, strict=True):
        totals[dim] += shift
    cuts = [(dim, cut) for dim, total in enumerate(totals) if (cut := -total % x.shape[dim])]
    if len(cuts) > MAX_ROLLED_DIMS:
        raise NotImplementedError  # returning NotImplemented would let torch's decomposition take over
    return _swapped(x, cuts)


def _swapped(x: Tensor, cuts: Sequence[tuple[int, int]]) -> Tensor:
    """All the slices come before any cat, so that those of an input cost nothing."""
    if not cuts:
        return x
    (dim, cut), *rest = cuts
    return torch.cat([_swapped(aten.slice(x, dim, cut), rest), _swapped(aten.slice(x, dim, 0, cut), rest)], dim)


def _nearest(offset: float, step: float, size: int, place: Tensor) -> Tensor:
    """In float32, as in eager, whose rounding decides some positions."""
    return ((place.float() + offset) * step).long().clamp(max=size - 1)


def _sources(
    offset: float, before: Sequence[int], after: Sequence[int], scales: Sequence[float | None]
) -> dict[int, Callable[[Tensor], Tensor]]:
    sources: dict[int, Callable[[Tensor], Tensor]] = {}
    for dim, scale in zip(range(2, len(before)), [*scales, None, None, None], strict=False):
        step = held_as(1 / scale if scale and scale > 0 else before[dim] / after[dim], torch.float32)
        sources[dim] = partial(_nearest, offset, step, before[dim])
    return sources


def _repeats(source: Callable[[Tensor], Tensor], before: int, after: int) -> bool:
    """Whether each element is just repeated. Rounding, or a scale such as 2.1, can spoil that for a whole factor."""
    with no_modes():
        places = torch.arange(after, device="cpu")
        return not after % before and torch.equal(source(places), places // (after // before))


def _split_by_factors(before: Sequence[int], after: Sequence[int]) -> tuple[list[int], list[int]]:
    """`after` with each factor as a dimension of its own, and which dimensions those are."""
    shape: list[int] = []
    factors = []
    for small, large in zip(before, after, strict=True):
        shape.append(small)
        if large != small:
            factors.append(len(shape))
            shape.append(large // small)
    return shape, factors


def _upsample(offset: float, x: Tensor, sizes: Sequence[int], *scales: float | None) -> Any:
    after = (*x.shape[:2], *sizes)
    sources = _sources(offset, x.shape, after, scales)
    uneven = [dim for dim, source in sources.items() if not _repeats(source, x.shape[dim], after[dim])]
    if not uneven:
        shape, factors = _split_by_factors(x.shape, after)
        kept = [dim for dim in range(len(shape)) if dim not in factors]
        return prims.broadcast_in_dim(x, shape, kept).clone().reshape(after)
    # Here eager's kernels differ among themselves: some ignore the scale, and some work in float64.
    if x.dtype == torch.float64 or any(after[dim] in (x.shape[dim], 2 * x.shape[dim]) for dim in uneven):
        raise NotImplementedError
    return _resampled(x, after, sources)


def _upsample_backward(offset: float, grad: Tensor, _: Any, before: Sequence[int], *scales: float | None) -> Any:
    sources = _sources(offset, before, grad.shape, scales)
    if not all(_repeats(source, before[dim], grad.shape[dim]) for dim, source in sources.items()):
        return NotImplemented
    shape, factors = _split_by_factors(before, grad.shape)
    return widened(grad).reshape(shape).sum(factors).to(grad.dtype) if factors else grad.clone()


INDEXING: dict[Any, Callable[..., Any]] = {
    aten.embedding.default: _embedding,
    aten.index_select.default: _index_select,
    aten.gather.default: _gather,
    aten.index.Tensor: _index,
    aten.flip.default: _flip,
    aten.roll.default: _roll,
}
# In more dimensions it keeps its library kernel: nvFuser takes seconds to cut a bilinear one into six.
INDEXING[aten.upsample_linear1d.default] = decomposition_table[aten.upsample_linear1d.default]
for _name in NEAREST_UPSAMPLING:
    _offset = 0.5 if "exact" in _name else 0.0
    INDEXING[getattr(aten, _name).default] = partial(_upsample, _offset)
    INDEXING[getattr(aten, f"{_name}_backward").default] = partial(_upsample_backward, _offset)
