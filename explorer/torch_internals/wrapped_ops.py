"""Names what torch's higher-order ops run: a user's Triton kernel, or an op that writes, draws or has effects."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

TRITON = "triton"  # the namespace in which a kernel's launch is an op
# Where each has the op that it runs. That op's own arguments follow.
_WRAPS_AT = {
    "auto_functionalized": 0,
    "auto_functionalized_v2": 0,
    "with_effects": 1,
    "run_and_save_rng_state": 0,
    "run_with_rng_state": 1,
    "graphsafe_run_with_rng_state": 0,
}


def wrapped_name(node: fx.Node) -> str | None:
    """`triton.my_kernel.default` or `my_library.my_op.default`, and None for a node that wraps neither."""
    if not isinstance(node.target, torch._ops.HigherOrderOperator):
        return None
    if node.target.name().startswith("triton_kernel_wrapper"):
        return f"{TRITON}.{kernel_name(kernel_side_table.get_kernel(node.kwargs['kernel_idx']))}.default"  # type: ignore[arg-type]
    at = _WRAPS_AT.get(node.target.name())
    return str(node.args[at]) if at is not None and isinstance(node.args[at], torch._ops.OpOverload) else None


def wrapped_call(node: fx.Node) -> tuple[Any, dict[str, Any], Any]:
    """The arguments, keywords and value of a node, or those of the op that it wraps."""
    args, kwargs, value = node.args, dict(node.kwargs), node.meta.get("val")
    name = node.target.name() if isinstance(node.target, torch._ops.HigherOrderOperator) else ""
    if name not in _WRAPS_AT:
        return args, kwargs, value
    kwargs.pop("rng_state", None)
    if "_all_bases" in kwargs:  # it gives each tensor that it writes as a place in this list
        bases: Any = kwargs.pop("_all_bases")
        written = {key[1:].removesuffix("_base_index"): at for key, at in kwargs.items() if key.endswith("_base_index")}
        kwargs = {key: each for key, each in kwargs.items() if not key.startswith("_")}
        kwargs |= {key: None if at is None else bases[at] for key, at in written.items()}
    return args[_WRAPS_AT[name] + 1 :], kwargs, value[1] if name == "run_and_save_rng_state" and value else value


def kernel_name(kernel: object) -> str:
    """That of the function under Triton's decorators."""
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel.__name__  # type: ignore[attr-defined, no-any-return]
