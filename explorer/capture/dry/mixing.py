"""Refuses an op whose tensors are on different devices, as CUDA would. Few meta kernels check that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from explorer.errors import ExplorerError
from explorer.torch_internals.dispatch import flat_tensors, op_name, written_arguments
from explorer.torch_internals.dry.placement import is_valueless
from explorer.torch_internals.fake_cuda import CUDA

_COPIES = ("copy", "_foreach_copy")
_TAKE_HOST_INDICES = ("index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put")
# Some of their arguments, such as lengths or a seed, belong on the host.
_TAKE_HOST_ARGUMENTS = ("_ctc_loss", "_pack_padded", "_nested", "_foreach_addc", "_fused_", "_scaled_dot_product")


def check_devices(op: Any, args: Any, kwargs: dict[str, Any], operands: Sequence[Tensor]) -> None:
    """For an op that has a tensor on the card. A single number may come from anywhere."""
    others = [each for each in operands if not is_valueless(each)]
    if not others or len(others) == len(operands):
        return
    name = op_name(op).removesuffix("_")
    written = [each for each in flat_tensors([], written_arguments(op, args, kwargs)) if not is_valueless(each)]
    strays = written if name in _COPIES else [*written, *(each for each in others if each.ndim)]
    if name.startswith("_fused_"):  # Dynamo may have made an optimizer's counters on a real GPU
        strays = [each for each in strays if each.ndim]
    if any(each.is_cuda for each in strays):
        raise ExplorerError(
            f"{name} mixes a tensor on the real GPU with one of the dry run's, which has no values. "
            "Make the model and its inputs inside the dry run, or copy them to the CPU first."
        )
    if name in _TAKE_HOST_INDICES:
        strays = [each for each in strays if each is args[0]]
    if strays and op.namespace == "aten" and name not in _COPIES and not name.startswith(_TAKE_HOST_ARGUMENTS):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found at least two devices, {CUDA} and "
            f"{strays[0].device}, in {name}."
        )
