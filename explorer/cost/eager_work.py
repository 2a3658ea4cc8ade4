"""The work of eager's own kernels. They mostly wait for memory, and how well depends on the layout and the rows."""

from __future__ import annotations

import math
import re

import torch

from explorer.cost.op_call import OpCall
from explorer.cost.work import CLOCK, Work, inner_dim, is_channels_last, is_dense, reduces_inner
from explorer.graph.cards import Card
from explorer.graph.spec import TensorSpec
from explorer.torch_internals import pytree

_FAMILIES = {
    "foreach": "(amp_)?foreach.*|fused_(adam|sgd|adagrad).*",
    "fill": "(new_)?(zeros|ones|full)(_like)?|fill|zero|scalar_tensor|arange",
    "pointwise": "to_copy|clone|copy|masked_fill|where|.*(silu|gelu|threshold|tanh|sigmoid|swish|elu|dropout)_backward",
    "reduction": "sum|mean|a?max|a?min|argm..|var|std|var_mean|prod|any|all|linalg_vector_norm",
    "batch_norm": ".*batch_norm.*",
    "rows": ".*(softmax|layer_norm|rms_norm|group_norm).*|cum.*|topk|sort",
    "lookup": "embedding|index|index_select|unsafe_index",
    "bags": "embedding_bag.*",
    "window": ".*pool.*|upsample.*",
}
_CHUNK, _TENSORS_IN_A_LAUNCH = 65536, 128
_SPLIT = 160  # a longer reduction is shared among more blocks
_VOCABULARY = 12288  # a longer row does not fit in a block's shared memory, so softmax reads it again
_SORTED_LOOKUPS = 3072  # above this many indices, an embedding's backward sorts them


def eager_work(call: OpCall, card: Card) -> Work:
    name = call.name.strip("_")
    family = next((family for family, pattern in _FAMILIES.items() if re.fullmatch(pattern, name)), None)
    family = family or ("pointwise" if torch.Tag.pointwise in getattr(call.overload, "tags", ()) else "other")
    specs = call.results if family in ("lookup", "fill") else [*call.operands, *call.results]
    specs = call.operands[1:] if name.startswith(("scatter", "index_")) and family == "other" else specs
    specs = call.operands if name == "embedding_dense_backward" else specs
    specs = call.results if name in ("gather", "take") else specs
    elements = max((spec.numel for spec in specs), default=0)
    words, rows, length = _shape_of(call, family, name, elements) if elements and call.overload else ([], 0, 0)
    if family == "foreach":
        elements = sum(spec.numel for spec in pytree.tree_leaves(call.args[0]) if isinstance(spec, TensorSpec))
    elif family == "bags" and call.overload:
        elements = _looked_up(call)
    elif "nll" in name:
        elements = 0
    terms = (
        _bytes_of(call, family, name) / card.bandwidth,
        elements / card.float_flops,
        rows / card.sms / CLOCK,
        length / CLOCK,
    )
    return Work.of(["eager", family, *words], *terms)


def _bytes_of(call: OpCall, family: str, name: str) -> float:
    """What its kernels move, where that is not each operand and result once."""
    if name == "safe_softmax":  # it then looks for rows that are wholly masked
        return 3 * call.bytes
    if name.startswith("nll_loss") and "backward" in name:  # it fills its result, and reads only the shape of its input
        return call.results[0].nbytes
    if family == "bags" and call.overload:
        return call.results[0].nbytes + _looked_up(call) * call.operands[0].dtype.itemsize
    if family == "foreach" and call.name.endswith("_"):
        lists = [
            sum(spec.nbytes for spec in arg if isinstance(spec, TensorSpec))
            for arg in call.args
            if isinstance(arg, list)
        ]
        written = sum(lists) - lists[1] if name.startswith("fused") else lists[0]  # all but the gradients
        return sum(lists) + written
    return call.bytes


def _looked_up(call: OpCall) -> int:
    """The elements that bags of embeddings gather, or that their gradient scatters."""
    return call.named["indices"].numel * call.operands[0].shape[-1]  # type: ignore[no-any-return]


def _shape_of(call: OpCall, family: str, name: str, elements: int) -> tuple[list[str], float, float]:
    """Its classes, how many blocks of threads it takes, and how much one block goes through."""
    x, named = [*call.operands, *call.results][0], call.named
    layout = "last" if is_channels_last(x) else "first"
    if family == "pointwise":
        return [_access(call), _width(call.results[0] if call.results else x), name], 0, 0
    if family == "reduction":
        rows = max(call.results[0].numel, 1)
        side = "whole" if rows == 1 else "inner" if reduces_inner(x, named.get("dim")) else "outer"
        how = "cast" if call.results[0].dtype != x.dtype and name in ("sum", "mean") else "plain"
        return [side, how, name], rows, min(math.sqrt(elements / rows), _SPLIT)
    if family == "batch_norm":
        channels = x.shape[1]
        layout = "last" if inner_dim(x) == 1 - len(x.shape) else "first"
        is_training = named.get("training", named.get("train", "no_training" not in name))
        side = "backward" if "backward" in name else "forward" if is_training else "eval"
        library = {torch.float32: "cudnn", torch.float16: "cudnn_half"}.get(x.dtype, "native")
        return [layout, side, library], channels, elements / channels * (layout == "first" and side != "eval")
    if family == "rows":
        length, is_inner = _row_length(x, named)
        size = "outer" if not is_inner else "short" if length <= 128 else "medium" if length <= 2048 else "long"
        size = "long vocabulary" if size == "long" and length > _VOCABULARY and "softmax" in name else size
        width = [_width(x)] if "softmax" in name or "norm" in name else []  # too few of the others are timed
        return [name.replace("safe_", ""), *size.split(), *width], elements / max(length, 1), length
    if family == "lookup":
        indices = max(spec.numel for spec in call.operands[1:] or [x])
        return ["few" if indices <= 16 else "many"], indices, 0
    if family == "foreach":  # a block takes one chunk of one tensor, and a launch only so many tensors
        return [name], 0, math.ceil(len(call.operands) / _TENSORS_IN_A_LAUNCH) * min(elements, _CHUNK) / 16
    if family == "bags":
        return ["backward" if "backward" in name else "forward"], named["indices"].numel, 0
    if family == "window":
        is_atomic = name.startswith("adaptive") and "backward" in name and x.numel > call.results[0].numel
        return ["atomic" if is_atomic and layout == "first" else name, layout], 0, math.prod(x.shape[:2])
    if name.startswith("nll_loss"):
        return [name], 0, named["target"].numel
    if name == "embedding_dense_backward":
        indices = named["indices"].numel
        return [name, "sorted" if indices > _SORTED_LOOKUPS else "few"], indices, indices
    if name == "index_put" and not named.get("accumulate"):  # one kernel, where adding up must first sort the indices
        return ["index_copy"], 0, 0
    if name in ("cat", "stack"):
        is_fine = name == "stack" and named.get("dim", 0) in (-1, len(x.shape))
        return ["cat", "interleaved" if is_fine else "dense" if all(map(is_dense, call.operands)) else "strided"], 0, 0
    return [name], 0, 0


def _width(x: TensorSpec) -> str:
    return f"{8 * x.dtype.itemsize}bit"


def _row_length(x: TensorSpec, named: dict) -> tuple[int, bool]:
    if "normalized_shape" in named:
        return math.prod(named["normalized_shape"]), True
    if "group" in named:
        return named["C"] * named["HxW"] // named["group"], True
    dim = named.get("dim", -1)
    return (x.shape[dim], dim in (-1, len(x.shape) - 1)) if x.shape else (1, True)


def _access(call: OpCall) -> str:
    """Only operands that are all laid out alike get the vectorised kernel."""
    specs = [spec for spec in (*call.results, *call.operands[call.name == "copy_" :]) if spec.numel > 1]
    large = [spec for spec in specs if 4 * spec.span >= specs[0].numel]
    if len({inner_dim(spec) for spec in large}) > 1:
        return "transposed"
    if any(_layout(spec) != _layout(specs[0]) or not is_dense(spec) for spec in specs):
        return "strided"
    if len({spec.dtype for spec in specs} - {torch.bool}) < 2:
        return "dense"
    return (
        "narrowing"
        if call.name in ("_to_copy", "copy_") and specs[0].dtype.itemsize < specs[1].dtype.itemsize
        else "cast"
    )


def _layout(spec: TensorSpec) -> list[tuple[int, int]]:
    return [(size, step) for size, step in zip(spec.shape, spec.stride, strict=True) if size > 1]
