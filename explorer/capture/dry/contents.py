"""What a script finds when it reads from the card.

Masks, indices and single numbers decide what a script does next, so they are followed on the host. So is a little
data from the host, such as boxes or a schedule, until it meets a weight. All else has a stand-in, and what comes from
a stand-in is marked as made up.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from explorer.torch_internals import pytree
from explorer.torch_internals.dispatch import named_arguments, op_name
from explorer.torch_internals.dry.placement import is_valueless, storage_of

MOST_FOLLOWED = 2**25  # elements of a tensor
MOST_FLOATS = 2**12  # of a tensor that is followed since it is data from the host
_HOST = torch.device("cpu")
_CHOOSE = frozenset({"topk", "sort", "argmax", "argmin", "max", "min", "multinomial", "kthvalue", "median"})
# Where all of its operands' elements are alike, such an op gives what it gives for one.
_AS_FOR_ONE = frozenset({"any", "all", "max", "min", "amax", "amin", "mean", "_to_copy", "clone", "masked_fill"})


@dataclass(eq=False)
class Contents:
    """A storage's values on the host: one for each element, or with no dimension if all are alike."""

    values: Tensor
    is_made_up: bool


def is_followed(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or (storage := storage_of(tensor)) is None or tensor.is_complex():
        return False
    if not tensor.is_floating_point():
        return storage.nbytes() <= tensor.itemsize * MOST_FOLLOWED
    return storage.nbytes() <= tensor.itemsize or bool(hasattr(storage, "contents") and contents_of(tensor).values.ndim)


def contents_of(tensor: Tensor) -> Contents:
    """Numbers stand in as 1, which is finite and can be divided by. Integers stand in as 0, which is an index."""
    known: Contents | None = getattr(storage_of(tensor), "contents", None)
    if known and known.values.dtype == tensor.dtype:
        return known
    return Contents(torch.full((), tensor.is_floating_point(), dtype=tensor.dtype, device=_HOST), is_made_up=True)


def is_made_up(tensor: Tensor) -> bool:
    return is_valueless(tensor) and contents_of(tensor).is_made_up


def on_host(tensor: Tensor) -> Tensor:
    """A view of its values. A tensor that has values of its own is itself."""
    if not is_valueless(tensor):
        return tensor
    values = contents_of(tensor).values
    if not values.ndim:
        return values.expand(tensor.shape)
    return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def run_on_host(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = pytree.tree_map_only(Tensor, on_host, (args, kwargs))
    if op is torch.ops.aten.histc.default:  # only CUDA counts integers
        return op(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    return op(*args, **kwargs | ({"device": _HOST} if "device" in kwargs else {}))


def store(tensor: Tensor, values: Tensor, *, made_up: bool) -> None:
    """Give a new tensor its values."""
    if values.numel() == 1:
        vars(storage_of(tensor))["contents"] = Contents(values.reshape(()).to(tensor.dtype, copy=True), made_up)
    elif is_followed(tensor):
        _spread(tensor).is_made_up = made_up
        on_host(tensor).copy_(values)


def follow(
    op: Any,
    args: Any,
    kwargs: dict[str, Any],
    operands: Sequence[Tensor],
    new: Sequence[Tensor],
    written: Sequence[Tensor],
) -> None:
    """Work out the contents of what an op has made and written to."""
    changed = [*new, *written]
    name, is_random = op_name(op).removesuffix("_"), torch.Tag.nondeterministic_seeded in op.tags
    if "batch_norm" in name:  # its schema may not say that it writes the running statistics
        for tensor in operands[1:]:
            mark_made_up(tensor)
    elif _is_on_small_data(operands, changed) and "empty" not in name and not is_random:
        with contextlib.suppress(RuntimeError, IndexError):
            _run_whole(op, args, kwargs, new, written, made_up=False, keeps_floats=True)
            return
    if all(each.is_floating_point() and not is_followed(each) for each in changed):
        return
    are_all_followed = all(is_followed(each) or not is_valueless(each) for each in (*operands, *changed))
    gives_only_shape = name.endswith("_like") or name.startswith("new_")
    made_up = is_random or (not gives_only_shape and any(map(is_made_up, operands)))
    # A made-up index may be out of range, and an op may have no kernel for the host.
    with contextlib.suppress(RuntimeError, IndexError):
        indices = [each for each in new if not each.is_floating_point() and is_followed(each)]
        chooses = name in _CHOOSE and operands[0].is_floating_point() and operands[0].numel() > 1
        if indices and (chooses or name in ("randint", "randperm")):
            _choose_evenly(indices[0], name, named_arguments(op, args, kwargs), operands)
            return
        if "empty" not in name and not is_random and (are_all_followed or name == "copy"):
            _run_whole(op, args, kwargs, new, written, made_up)
            return
        is_uniform = torch.Tag.pointwise in op.tags or name in _AS_FOR_ONE or gives_only_shape
        if is_uniform and len(new) == 1 and not written and "empty" not in name and not is_random:
            args, kwargs = pytree.tree_map_only(Tensor, _one_element, (args, kwargs))
            store(new[0], run_on_host(op, args, kwargs), made_up=made_up or not gives_only_shape)
            return
    for tensor in written:
        mark_made_up(tensor)


def mark_made_up(tensor: Tensor) -> None:
    """It was written to in a way that is not followed, so its old values stand in."""
    if known := getattr(storage_of(tensor), "contents", None):
        known.is_made_up = True


def _is_on_small_data(operands: Sequence[Tensor], changed: Sequence[Tensor]) -> bool:
    """Whether an op has true values for all of its operands, some floats among them, and no weight."""

    def is_small(tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.numel() <= MOST_FLOATS and not tensor.is_complex()

    def is_known(tensor: Tensor) -> bool:
        return not is_valueless(tensor) or (is_followed(tensor) and not is_made_up(tensor))

    is_data = all(is_small(each) and not each.requires_grad and type(each) is Tensor for each in operands)
    has_floats = is_data and any(each.is_floating_point() and each.numel() > 1 for each in operands)
    return has_floats and all(map(is_small, changed)) and all(map(is_known, operands))


def _run_whole(
    op: Any,
    args: Any,
    kwargs: dict[str, Any],
    new: Sequence[Tensor],
    written: Sequence[Tensor],
    made_up: bool,
    keeps_floats: bool = False,
) -> None:
    for tensor in filter(is_followed, written):
        contents = _spread(tensor)
        is_replaced = op_name(op) in ("copy_", "fill_", "zero_") and tensor.numel() == contents.values.numel()
        contents.is_made_up = any(map(is_made_up, filter(torch.is_tensor, args[1:]))) if is_replaced else made_up
    results = pytree.tree_leaves(run_on_host(op, args, kwargs))
    for tensor, values in zip(new, () if written else filter(torch.is_tensor, results), strict=False):
        if keeps_floats:
            _spread(tensor)
        store(tensor, values, made_up=made_up)


def _spread(tensor: Tensor) -> Contents:
    """Its storage's contents, with a value for each element so that a part can be written."""
    contents, storage = contents_of(tensor), storage_of(tensor)
    assert storage is not None
    count = storage.nbytes() // tensor.itemsize
    if contents.values.shape != (count,):
        contents.values = contents.values.reshape(-1)[:1].repeat(count)
    vars(storage)["contents"] = contents
    return contents


def _one_element(tensor: Tensor) -> Tensor:
    return on_host(tensor)[(slice(1),) * tensor.ndim]


def _choose_evenly(indices: Tensor, name: str, named: dict[str, Any], operands: Sequence[Tensor]) -> None:
    """Indices go round all that there is to choose from, so each expert of a mixture gets an equal share.

    They start in the middle, since a vocabulary's special tokens, which end a generation, are at its ends.
    """
    low = named.get("low", 0)
    dim = named.get("dim", -1 if name in ("topk", "sort", "multinomial") else None)
    if operands:
        count = operands[0].numel() if dim is None or not operands[0].ndim else operands[0].shape[dim]
    else:
        count = named.get("high", named.get("n", 1)) - low
    chosen = low + (torch.arange(indices.numel(), device=_HOST) + count // 2) % count
    last = dim if dim is not None and operands and indices.ndim == operands[0].ndim > 0 else None
    order = indices if last is None else indices.movedim(last, -1)
    chosen = chosen.view(order.shape)
    store(indices, chosen if last is None else chosen.movedim(-1, last), made_up=True)
