"""The user's program at other sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch

from explorer.capture.call import Autocast, Call, checked_callable
from explorer.errors import Advised, ExplorerError
from explorer.graph.ops import is_view, specs_of
from explorer.measure.recapture import capture_again, check_runnable
from explorer.primitives.lowered import Subject

Inputs = Callable[[int], Any]
Resized = Callable[[int], Subject]

MAX_SIZES = 64
DEFAULT_SIZES = 8
_LARGEST_BYTES = {"cuda": 2 << 30, "cpu": 128 << 20}  # of all the tensors that eager makes
_MAX_DOUBLINGS = 26
_ODD_SIZES = (7, 11)  # unlikely to equal another dimension by chance
_HOW_TO_RESIZE = "Say how to make them: plan.sweep(lambda n: (torch.randn(n, 1024),), sizes=[16, 256, 4096])."


def checked_sizes(sizes: Any) -> tuple[int, ...]:
    items = list(itertools.islice(sizes, MAX_SIZES + 1)) if isinstance(sizes, Iterable) else []
    if not items or not all(isinstance(size, Integral) and int(size) > 0 for size in items):
        raise ExplorerError(f"sizes must be a list of positive whole numbers, not {sizes!r}.")
    if len(items) > MAX_SIZES:
        raise ExplorerError(f"A sweep takes at most {MAX_SIZES} sizes, since each is compiled and timed.")
    return tuple(sorted(set(map(int, items))))


def with_inputs(subject: Subject, inputs: Inputs) -> Resized:
    """`inputs(size)` gives one argument, a tuple of them, or a dict of keyword arguments."""

    def resized(size: int) -> Subject:
        try:
            with torch.enable_grad():
                made = inputs(size)
        except Exception as error:
            raise ExplorerError(f"inputs({size}) raised {type(error).__name__}: {error}") from error
        args, kwargs = (tuple(made) if isinstance(made, (tuple, list)) else (made,)), subject.kwargs
        if isinstance(made, Mapping):
            args, kwargs = (), {**kwargs, **made}
        checked_callable(subject.fn, args, kwargs)
        return replace(subject, args=args, kwargs=kwargs)

    return resized


def leading_dimension(subject: Subject, autocast: Autocast) -> Resized:
    """Resizes the first set of arguments, sharing a leading dimension, that the program accepts at another size."""
    call = Call(subject.fn, subject.args, subject.kwargs)
    for chosen in _candidates([leaf for leaf in call.leaves if isinstance(leaf, torch.Tensor)]):

        def resized(size: int, chosen: list[torch.Tensor] = chosen) -> Subject:
            try:
                args, kwargs = call.rebuild({id(tensor): _with_rows(tensor, size) for tensor in chosen})
            except RuntimeError as error:
                raise ExplorerError(f"Its inputs cannot be made: {error}") from error
            return replace(subject, args=args, kwargs=kwargs)

        try:
            capture_again(resized(next(size for size in _ODD_SIZES if size != len(chosen[0]))), autocast)
        except ExplorerError:
            continue
        return resized
    raise Advised("This program does not accept inputs with another leading dimension.", "inputs", _HOW_TO_RESIZE)


def default_sizes(resized: Resized, autocast: Autocast) -> tuple[int, ...]:
    """Powers of two, evenly spaced, up to a size that is well past the cache and still fits in memory."""
    _, at_8 = _bytes_made(resized(8), autocast)
    device, at_16 = _bytes_made(resized(16), autocast)
    # Bytes may grow with the square of the size, and a fixed part (the weights) does not grow at all.
    power = max(1, math.ceil(math.log2(at_16 / at_8) - 0.01))
    doublings = math.log2(_LARGEST_BYTES[device] / max(1, 2 * (at_16 - at_8))) / power
    top = min(max(4 + math.floor(doublings), 2), _MAX_DOUBLINGS)
    return tuple(sorted({1 << round(top * step / (DEFAULT_SIZES - 1)) for step in range(DEFAULT_SIZES)}))


def _bytes_made(subject: Subject, autocast: Autocast) -> tuple[str, int]:
    step = capture_again(subject, autocast)
    check_runnable(step)
    nodes = [node for graph in step.graphs.values() for node in graph.nodes if not is_view(node)]
    return step.device.type, max(1, sum(spec.nbytes for node in nodes for spec in specs_of(node)))


def _candidates(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """A bias or a square weight can have the batch's length by chance, so there are several guesses."""
    tensors = [tensor for tensor in tensors if tensor.ndim and len(tensor)]
    guesses = []
    for lead in sorted(tensors, key=lambda tensor: tensor.ndim < 2)[:3]:
        as_long = [tensor for tensor in tensors if len(tensor) == len(lead)]
        guesses += [[tensor for tensor in as_long if tensor.ndim == lead.ndim], as_long, [lead]]
    return iter({tuple(map(id, guess)): guess for guess in guesses}.values())


def _with_rows(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """The tensor's own rows, repeated, so that indices and masks stay valid. The layout is kept."""
    rows = tensor.detach()[torch.arange(size, device=tensor.device) % len(tensor)]
    laid_out = torch.empty_permuted(rows.shape, tensor.dim_order(), dtype=tensor.dtype, device=tensor.device)
    return laid_out.copy_(rows).requires_grad_(tensor.requires_grad)
