"""Runs the ops of a dry run: the host's for real, and the card's on shapes alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from explorer.capture.dry import contents
from explorer.capture.dry.collectives import run_collective
from explorer.capture.dry.cuda_ops import RESULTS
from explorer.capture.dry.mixing import check_devices
from explorer.capture.dry.reads import StandIn, stand_ins_here
from explorer.torch_internals import decomposition_table, private_ops, pytree
from explorer.torch_internals.dispatch import (
    PlainOps,
    flat_tensors,
    named_arguments,
    op_name,
    running_node,
    written_arguments,
)
from explorer.torch_internals.dry.leaving import LARGE
from explorer.torch_internals.dry.moves import note_card
from explorer.torch_internals.dry.placement import CardMemory, is_on_card, is_valueless, storage_of, truthfully
from explorer.torch_internals.dry.process_group import is_in_ddp
from explorer.torch_internals.dry.tensors import pinned
from explorer.torch_internals.dry.weights import Weights
from explorer.torch_internals.fake_cuda import META

aten = torch.ops.aten
_IN_PLACE_ON_LISTS = ("_foreach_", "_fused_", "_amp_foreach_")
_SHAPED_BY_DATA = (aten.bincount.default, aten.unique_consecutive.default)  # besides those that torch tags so
_NEEDS_DATA = "data-dependent shape"  # in torch's refusal of a library's op that has no such tag, as nms has none


class AbsentCard(PlainOps):
    """`stand_ins` grows with each read of a made-up value."""

    def __init__(self, memory: CardMemory, weights: Weights) -> None:
        super().__init__()
        self.memory, self._weights, self.is_there = memory, weights, True
        self.stand_ins: list[StandIn] = []

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.is_there:
            return op(*args, **kwargs)
        if getattr(op, "namespace", None) == "c10d":
            with self:
                return run_collective(op, args, kwargs)
        if kwargs.get("pin_memory"):
            return pinned(self.run(op, args, {**kwargs, "pin_memory": False}))
        operands, kind = flat_tensors(args, kwargs), getattr(kwargs.get("device"), "type", None)
        valueless = list(filter(is_valueless, operands))
        if not valueless and (kind not in ("cuda", "meta") or any(each.is_cuda for each in operands)):
            return op(*args, **kwargs)
        # C++ names the meta device for the card. Outside backward, a script may mean the meta device itself.
        is_upload = op is private_ops.to_copy.default and not valueless
        is_for_card = kind == "cuda" or is_upload or running_node() is not None or any(map(is_on_card, valueless))
        is_for_card = is_for_card or is_in_ddp()
        with truthfully():
            if kind == "cuda":
                note_card(kwargs["device"].index)
                kwargs = {**kwargs, "device": META}
            result = self._on_card(op, args, kwargs, operands) if is_for_card or not valueless else op(*args, **kwargs)
            results = flat_tensors([result], {})
            self._weights.follow(operands, results)
            if is_for_card and not getattr(op, "is_view", False):
                for tensor in (*valueless, *filter(is_valueless, results)):
                    self.memory.place(storage_of(tensor))
        return result

    def _on_card(self, op: Any, args: Any, kwargs: dict[str, Any], operands: Sequence[Tensor]) -> Any:
        tags = getattr(op, "tags", None)
        if tags is None or op.is_view or torch.Tag.inplace_view in tags or op is private_ops.unsafe_view.default:
            return op(*args, **kwargs)
        check_devices(op, args, kwargs, operands)
        written = flat_tensors([], written_arguments(op, args, kwargs))
        if op is aten.copy_.default and not is_valueless(args[0]):
            self._weights.note_download(args[1], args[0])
            return args[0].copy_(self._read(args[1]))
        if getattr(kwargs.get("device"), "type", None) == "cpu":
            return self._download(op, args, kwargs)
        if torch.Tag.data_dependent_output in tags:
            self._note_read(operands)
            return contents.run_on_host(op, args, kwargs)
        if torch.Tag.dynamic_output_shape in tags or op in _SHAPED_BY_DATA:
            return self._shaped_by_data(op, args, kwargs, operands)
        if op_name(op).startswith(_IN_PLACE_ON_LISTS) and op_name(op).endswith("_"):
            for tensor in written:
                contents.mark_made_up(tensor)
            return None
        try:
            result = self._shapes(op, args, kwargs)
        except RuntimeError as error:
            if _NEEDS_DATA not in str(error):
                raise
            return self._shaped_by_data(op, args, kwargs, operands)
        old = set(map(storage_of, operands))
        new = [each for each in flat_tensors([result], {}) if is_valueless(each) and storage_of(each) not in old]
        contents.follow(op, args, kwargs, operands, new, written)
        return result

    def _shapes(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op in RESULTS:
            return RESULTS[op](**named_arguments(op, args, kwargs))
        if op is private_ops.update_scale.default:
            return args[0]
        try:
            return op(*args, **kwargs)
        except NotImplementedError:  # it has no meta kernel
            if op in decomposition_table:
                return decomposition_table[op](*args, **kwargs)
            if written_arguments(op, args, kwargs):
                raise
            return _uploaded(contents.run_on_host(op, args, kwargs), made_up=True)

    def _shaped_by_data(self, op: Any, args: Any, kwargs: dict[str, Any], operands: Sequence[Tensor]) -> Any:
        """A mask that is only a stand-in keeps everything, which is the most that it could cost."""
        deciding = [each for each in operands if each.dtype == torch.bool] if op is aten.index.Tensor else operands
        if op is aten.masked_select.default:
            deciding = operands[1:]
        self._note_read(deciding, "shape")
        if op is aten.index.Tensor:
            indices = [each for index in args[1] for each in _without_mask(index)]
            result = op(args[0], indices)
            contents.follow(op, (args[0], indices), {}, flat_tensors([args[0], indices], {}), [result], [])
            return result
        if op is aten.masked_select.default:
            return args[0].new_empty(int(_kept(args[1]).expand(torch.broadcast_shapes(*map(_shape, args))).sum()))
        made_up = any(map(contents.is_made_up, operands))
        if op is aten.nonzero.default:
            return _uploaded(_kept(args[0]).nonzero(), made_up=made_up)
        return _uploaded(contents.run_on_host(op, args, kwargs), made_up=made_up)

    def _download(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        like = op(*args, **kwargs | {"device": META})
        if op is not private_ops.to_copy.default:
            return contents.run_on_host(op, args, kwargs)
        values = self._read(args[0])
        # The system gives zeros without using memory, so a checkpoint of a large model takes none.
        zeros = torch.from_numpy(numpy.zeros(like.nbytes, numpy.uint8)).untyped_storage()
        result = torch.empty(0, dtype=like.dtype, device="cpu").set_(zeros, 0, like.shape, like.stride())
        self._weights.note_download(args[0], result)
        return result.copy_(values) if contents.is_followed(args[0]) or result.numel() < LARGE else result

    def _read(self, tensor: Tensor) -> Tensor:
        self._note_read([tensor])
        if tensor.numel() > 1 and contents.is_made_up(tensor):
            self._weights.note_leaving()  # a saved result could pass for a real one, as weights could
        return contents.on_host(tensor)

    def _note_read(self, tensors: Sequence[Tensor], use: str | None = None) -> None:
        if any(map(contents.is_made_up, tensors)):
            self.stand_ins += stand_ins_here(use)


def _shape(tensor: Tensor) -> torch.Size:
    return tensor.shape


def _kept(mask: Tensor) -> Tensor:
    """A mask's values on the host."""
    is_unknown = contents.is_made_up(mask) and not contents.contents_of(mask).values.ndim
    return torch.ones((), dtype=torch.bool, device="cpu").expand(mask.shape) if is_unknown else contents.on_host(mask)


def _without_mask(index: Tensor | None) -> Sequence[Tensor | None]:
    if index is None or index.dtype != torch.bool:
        return [index]
    return _uploaded(_kept(index).nonzero(), made_up=contents.is_made_up(index)).unbind(1)  # type: ignore[no-any-return]


def _uploaded(results: Any, *, made_up: bool) -> Any:
    def upload(values: Tensor) -> Tensor:
        tensor = torch.empty(values.shape, dtype=values.dtype, device=META)
        contents.store(tensor, values, made_up=made_up)
        return tensor

    return pytree.tree_map_only(Tensor, upload, results)
