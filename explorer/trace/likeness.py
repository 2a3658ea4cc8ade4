"""How well a call in a trace fits each launch that a plan expects, by names, shapes and time."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from explorer.trace.alignment import NEVER, Row
from explorer.trace.calls import Call
from explorer.trace.events import Shapes
from explorer.trace.expected import Expected
from explorer.trace.names import COMMUNICATION, is_inductors, kind_by_name, plain_name, short_name

NAMED = 3.0  # the score of a call that has the launch's name. Equal sizes add to it, and others take from it
_SAME_SIZES, _OTHER_SIZES = 2.0, -1.5
_POSSIBLE = 0.6
_TIME_WEIGHT, _MOST_FOR_TIME, _SHORTEST = 0.4, 1.0, 2e-6
_LISTS = re.compile(r"foreach|fused_(adam|sgd|adagrad)")
# By an op's plain name, the kernels that do not carry that name.
_KERNELS_OF_OPS = {
    r"batch_norm_kernel": r"bn_fw|batchnorm_fw|batch_norm_(?!backward)|batchnormfw",
    r"batch_norm_kernel_backward": r"bn_bw|batchnorm_bw|batch_norm_backward",
    r"native_layer_norm|fused_rms_norm": r"layer_?norm_?(kernel|forward)|rowwisemoments",
    r"native_layer_norm_backward|fused_rms_norm_backward": r"layer_norm_grad|gammabeta|grad(input|gamma)",
    r"native_group_norm": r"rowwisemoments|computefusedparams|groupnorm",
    r"native_group_norm_backward": r"internalgradients|backwardfusedparams|gammabeta|groupnorm",
    r"(log_|safe_)?softmax": r"softmax.*forward",
    r"(log_)?softmax_backward_data": r"softmax.*backward",
    r"embedding|index_select|gather": r"gather|indexselect",
    r"embedding_dense_backward": r"embedding|device(radix|scan|unique|compact)|segment|grad_weight|sum_and_scatter",
    r"relu|hardtanh|clamp.*": r"clamp",
    r"threshold_backward": r"threshold",
    r"r?sub": r"^add",
    r"div|native_dropout_backward": r"^mul|masked_scale",
    r"native_dropout": r"dropout",
    r"softmax_backward_data": r"^mul",
    r"safe_softmax": r"where|isneginf|^and|compare",
    r"copy|cat|stack|repeat|constant_pad_nd|masked_fill|.*_scatter|(slice|select)_backward": r"copy|memcpy",
    r"fill|constant_pad_nd|(slice|select|nll_loss|max_pool\w+|embedding_dense)_backward": r"^fill",
    r"max_pool.d_with_indices": r"max_pool.*forward",
    r"max_pool.d_with_indices_backward": r"max_pool.*backward",
    r"linalg_vector_norm": r"^norm",
    r"eq|ne|lt|le|gt|ge": r"compare",
    r"rand.*|normal|uniform|bernoulli|exponential": r"distribution|normal|uniform",
    r"arange": r"with_index|arange",
}


class Fit(NamedTuple):
    """A call's score as the start of a launch and as more of it. `same_sizes` is None where that cannot be told."""

    start: float = NEVER
    rest: float = NEVER
    same_sizes: bool | None = None


class Likeness:
    """Scores calls against one sequence of launches. Each distinct pair is looked at once."""

    def __init__(self, expected: Sequence[Expected]) -> None:
        distinct: dict[Hashable, tuple[int, Expected]] = {}
        keys = [(each.name, each.shapes, each.loop_size, each.kernels > 1) for each in expected]
        for key, each in zip(keys, expected, strict=True):
            distinct.setdefault(key, (len(distinct), each))
        self._distinct_of = np.array([distinct[key][0] for key in keys])
        self._count = len(distinct)
        self._by_name: dict[str, list[tuple[int, Expected]]] = defaultdict(list)
        for place, each in distinct.values():
            self._by_name[plain_name(each.name)].append((place, each))
        self._log_seconds = np.log(np.array([each.seconds for each in expected]) + _SHORTEST)
        self._is_one_kernel = np.array([each.kernels == 1 for each in expected])
        self._is_priced = np.array([each.seconds > 0 for each in expected])
        self._fits: dict[Hashable, tuple[Row, Row]] = {}

    @property
    def names(self) -> set[str]:
        return set(self._by_name)

    def scores(self, call: Call, before: Call | None = None) -> tuple[Row, Row | None]:
        """As `alignment.Scores` gives them. `before` is the call before it."""
        repeats = bool(before and not call.op and before.main.name == call.main.name)
        key = (call.op.name, call.op.shapes) if call.op else (call.main.name, _loop_sizes(call), repeats)
        if key not in self._fits:
            start, rest = self._fits[key] = np.full(self._count, NEVER), np.full(self._count, NEVER)
            names = _names_like(call.op.name) if call.op else list(self._by_name)
            for place, each in (pair for name in names for pair in self._by_name.get(name, ())):
                start[place], rest[place], _ = fit_of(call, each, repeats)
        start, rest = self._fits[key]
        longer = _TIME_WEIGHT * (math.log(call.seconds + _SHORTEST) - self._log_seconds) * self._is_priced
        too_long = longer.clip(0, _MOST_FOR_TIME)
        if call.op:
            return start[self._distinct_of] - np.minimum(abs(longer), _MOST_FOR_TIME), None
        too_short = (-longer).clip(0, _MOST_FOR_TIME) * self._is_one_kernel
        return start[self._distinct_of] - too_long - too_short, rest[self._distinct_of] - too_long


def fit_of(call: Call, launch: Expected, repeats: bool = False) -> Fit:
    """`repeats`: the call before it ran the same kernel."""
    if call.op:
        same = _same_shapes(call.op.shapes, launch.shapes)
        is_named = plain_name(call.op.name) == plain_name(launch.name)
        return Fit((NAMED if is_named else NAMED / 2) + _for_sizes(same), NEVER, same)
    if launch.kind == "fused":
        return _as_generated(call, launch) if is_inductors(call.main.name) else Fit()
    return _by_kernel_name(call.main.name, plain_name(launch.name), launch.kind, launch.kernels > 1, repeats)


def _names_like(op: str) -> list[str]:
    """Its plain name, and those under which a traced graph may have the same work."""
    name = plain_name(op)
    others = {
        "copy": ["slice_scatter", "select_scatter"],
        "mm": ["addmm"],
        "addmm": ["mm"],
        "index_put_impl": ["index_put"],
    }
    return [name, *others.get(name, [])]


def _for_sizes(same: bool | None) -> float:
    return 0.0 if same is None else _SAME_SIZES if same else _OTHER_SIZES


def _same_shapes(ran: Shapes | None, planned: Shapes) -> bool | None:
    """One side may have further tensors, such as where the result goes, or statistics that another library keeps."""
    if not (ran and planned):
        return None if ran is None or bool(ran) != bool(planned) else True
    fewer, more = sorted((set(ran), set(planned)), key=len)
    return fewer <= more or ran[:3] == planned[:3]


def _loop_sizes(call: Call) -> tuple[int, ...]:
    """How many values a generated kernel goes through if it has one loop, two, and so on."""
    op = call.main.call and call.main.call.parent
    return tuple(itertools.accumulate(reversed(op.numbers), operator.mul)) if op else ()


def _as_generated(call: Call, launch: Expected) -> Fit:
    """Inductor names a kernel for its loop and its ops. Another version may number it, or split it, otherwise."""
    sizes = _loop_sizes(call)
    same = launch.loop_size in sizes if sizes and (launch.loop_size or 0) > 1 else None
    (loop, ops), (planned_loop, planned_ops) = _parts(call.main.name), _parts(launch.name)
    shared = len(ops & planned_ops) / max(len(ops | planned_ops), 1)
    if ops and not shared:
        return Fit(_POSSIBLE if same else NEVER, NEVER, same)
    score = 1 + (NAMED - 1.5) * shared + 0.5 * (call.main.name == launch.name) - (loop != planned_loop)
    return Fit(score + (_SAME_SIZES if same else -0.5 if same is False else 0), _POSSIBLE * shared, same)


@functools.lru_cache(maxsize=4096)
def _parts(name: str) -> tuple[str, frozenset[str]]:
    _, loop, *words = [*name.split("_"), ""]
    ops = {word for word in words if word and not word.isdecimal()} - {"fused", "view", "unsafe", "t", "transpose"}
    return "red" if loop == "per" else loop, frozenset(ops)


@functools.lru_cache(maxsize=1 << 16)
def _by_kernel_name(kernel: str, op: str, kind: str, has_several: bool, repeats: bool) -> Fit:
    own = kind_by_name(kernel)
    if "multi_tensor_apply" in kernel:  # a long list takes several launches of one kernel
        return Fit(NAMED - 1, NAMED - 1.2 if repeats else NEVER) if _LISTS.search(op) else Fit()
    if kernel.strip("_") == op:  # one of the user's own
        return Fit(NAMED)
    if own != "eager":
        if own != kind and (own, kind) != ("matmul", "convolution"):
            return Fit()
        start = NAMED - 0.5 * (own != kind)
        if "rnn" in op:  # it launches some for each step of the sequence
            return Fit(start, start)
        return Fit(start, start - 0.5 if has_several or kind in ("convolution", "attention") else NAMED / 2)
    name = short_name(kernel)
    if _carries_name((kernel if name.endswith("elementwise_kernel") else name).lower(), op):
        return Fit(NAMED, NAMED - 0.5 if has_several else _POSSIBLE)
    if kind == COMMUNICATION:
        return Fit()
    return Fit(_POSSIBLE, _POSSIBLE / 2 if has_several or kind != "eager" else NEVER)


def _carries_name(kernel: str, op: str) -> bool:
    if any(re.fullmatch(ops, op) and re.search(kernels, kernel) for ops, kernels in _KERNELS_OF_OPS.items()):
        return True
    return kernel.replace("_", "").startswith(op.replace("_", "")) and ("backward" in kernel) == ("backward" in op)
