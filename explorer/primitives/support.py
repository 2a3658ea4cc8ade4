"""Each aten op's verdict: lowered only if it decomposes wholly into primitives of the table."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from explorer.capture.call import autocast_state
from explorer.capture.runtime.writes import in_place
from explorer.graph.cards import Card
from explorer.graph.ops import (
    Graph,
    is_attention,
    is_getitem,
    is_view,
    kind_name,
    specs_of,
    target_name,
    triton_kernel_of,
)
from explorer.graph.recipe import LOOKUPS, Cast, Recipe, Ref
from explorer.graph.spec import TensorSpec
from explorer.primitives.advice import REWRITE, clause_about, complex_clause
from explorer.primitives.definition import HALVES
from explorer.primitives.division import divisor_of
from explorer.primitives.float8 import FLOAT8
from explorer.primitives.foreach import arguments_at, for_one_tensor, is_foreach, side_by_side
from explorer.primitives.indexing import INDEXING
from explorer.primitives.losses import LOSSES, loss_by_lookup
from explorer.primitives.recorder import NotFunctionalError, Recorder
from explorer.primitives.table import COMPARISONS, NVFUSER, NVPRIMS, PRIMITIVES, objection
from explorer.stack_room import with_stack_room
from explorer.torch_internals import FakeTensorMode, pytree, switches
from explorer.torch_internals.mode_shortcuts import Shortcuts

# An op's `support`, beside the table's two op sets.
NONE = "none"
UNCOMPILED = "uncompiled"  # no fuser is given it
GENERATED, LIBRARY, NO_KERNEL = "generated", "library", "free"  # what a fuser that takes every op made of it
_VERDICTS_KEPT = 5000


def _kinds(names: str) -> frozenset[str]:
    return frozenset(f"aten.{name}" for name in names.split())


_LIBRARY_KERNELS = {
    "a matrix product": _kinds("mm addmm bmm baddbmm addbmm mv addmv dot vdot _addmm_activation _int_mm _scaled_mm"),
    "a convolution": _kinds("convolution _convolution convolution_backward"),
    "a scan": _kinds("cumsum cumprod cummax cummin logcumsumexp"),
}
_UNINITIALIZED = _kinds("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_SKIPPED_BY_NVPRIMS = _kinds("_log_softmax _log_softmax_backward_data expand")
# These reach only nvprims here, but did not in PyTorch 2.0.
_NOT_LOWERED_BY_NVPRIMS = _kinds(
    "round detach full full_like ones_like zeros_like fill scalar_tensor lift_fresh_copy rand max min copy floor_divide"
)
# Their results jump, so a rounding error upstream can change them by a whole step.
_DISCONTINUOUS = _kinds(
    "floor ceil round trunc frac sign sgn fmod remainder floor_divide amax amin max min heaviside threshold"
)
# Any other op jumps at a comparison that it makes. The two sides of these meet there.
_CONTINUOUS = _kinds(
    "relu leaky_relu elu celu _prelu_kernel clamp clamp_min clamp_max hardtanh hardsigmoid hardswish mish lerp"
)


@dataclass(frozen=True)
class Verdict:
    """`reason` is a clause about the op, such as "it needs the primitive digamma, which neither op set has; ..."."""

    support: str
    reason: str
    recipe: Recipe | None = None
    positions: tuple[int | None, ...] = ()  # for each recipe output, its index in the op's tuple of results

    def lowered_under(self, op_set: str) -> bool:
        return self.support in (NVPRIMS, op_set)


@with_stack_room
def verdicts_of(graph: Graph, pretended: Card | None = None) -> dict[fx.Node, Verdict]:
    """Each distinct call is judged once, for every layer, graph and capture that has it."""
    known = _known_verdicts(pretended, graph.device, autocast_state(), switches(), torch.is_inference_mode_enabled())
    fake_mode, verdicts = FakeTensorMode(), {}
    with Shortcuts() as shortcuts:
        shortcuts.add_to_fake_mode(fake_mode)
        fake_mode.cache_enabled = False  # most calls here are new, and a miss in torch's cache is slow
        for op in graph.ops:
            inputs = {node: Ref(number) for number, node in enumerate(op.all_input_nodes)}
            arguments = fx.node.map_arg((op.args, op.kwargs), inputs.__getitem__)
            values = [(tuple(specs_of(node)), _is_lazy(node)) for node in (op, *inputs)]
            setting = bool(in_place(op)), bool(loss_by_lookup(op))
            key = target_name(op), repr(arguments), *values, _used_positions(op), setting  # `==` takes 1 for 1.0
            if (verdict := known.get(key)) is None:
                reason = _plain_objection(op, graph.device)
                verdict = known[key] = Verdict(NONE, reason) if reason else _try_decomposing(op, arguments, fake_mode)
            verdicts[op] = verdict
    if len(known) > _VERDICTS_KEPT:
        known.clear()
    return verdicts


@functools.lru_cache(maxsize=8)
def _known_verdicts(*_settings: Hashable) -> dict[Hashable, Verdict]:
    """The verdicts so far, under the settings that can change a decomposition."""
    return {}


def _used_positions(op: fx.Node) -> tuple[int | None, ...]:
    if isinstance(op.meta.get("val"), torch.Tensor):
        return (None,)
    return tuple(sorted({user.args[1] for user in op.users if is_getitem(user)}))  # type: ignore[type-var, arg-type]


def _is_lazy(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and (value.is_conj() or value.is_neg())


def _plain_objection(op: fx.Node, device: torch.device) -> str | None:
    """What rules an op out before any decomposition is tried."""
    kind = kind_name(op)
    for what, kinds in _LIBRARY_KERNELS.items():
        if kind in kinds:
            return f"it is {what}, which keeps its library kernel in both op sets"
    if is_attention(kind):
        return "it is attention, which keeps its library kernel in both op sets"
    if kernel := triton_kernel_of(kind):
        return f"it is the Triton kernel {kernel}, which nothing joins; the same work in torch's own ops could fuse"
    if in_place(op):
        return "it writes part of an input in place, where a kernel would write all of it"
    if kind in _UNINITIALIZED:
        return "it only allocates memory, so there is no work to fuse"
    if not kind.startswith(("aten.", "prims.")):
        return "it is not an aten op, so its inside is hidden; the same work written in torch's own ops could fuse"
    if not specs_of(op) or not _used_positions(op):
        return "it gives no dense tensor, and only those fuse"
    if op.kwargs.get("generator") is not None:
        return "it draws from a generator of its own; without generator= it could fuse"
    if any(map(_is_lazy, (op, *op.all_input_nodes))):
        return (
            "it has a lazily conjugated or negated view of complex numbers; real arithmetic on their parts would fuse"
        )
    for node in op.all_input_nodes:
        if not (isinstance(node.meta.get("val"), torch.Tensor) and specs_of(node)):
            return "one of its operands is not a dense tensor, and only those fuse"
    if divisor_of(op) == 0:
        return "it divides a whole number by zero, for which eager's kernel raises"
    if op.target is torch.ops.aten.clamp.default and any(bound != bound for bound in op.args[1:]):
        return "its bound is NaN, which some releases of torch ignore; a bound of None or a number would fuse"
    if is_foreach(op) and not for_one_tensor(op):
        return "it is not pointwise arithmetic, and keeps its one kernel for many tensors in both op sets"
    for own in {spec.device for spec in specs_of(op)[: None if is_foreach(op) else 1]} - {device}:
        return f"its result is on {own}, and the partitions run on {device}; keep the work on one device"
    for spec in (spec for node in op.all_input_nodes for spec in specs_of(node)):
        if spec.device != device and (spec.shape or spec.device.type != "cpu"):
            return f"it reads from {spec.device}, and the partitions run on {device}; move that tensor beforehand"
    return None


def _try_decomposing(op: fx.Node, arguments: Any, fake_mode: FakeTensorMode) -> Verdict:
    try:
        with fake_mode, warnings.catch_warnings(action="ignore"), torch.no_grad():
            recipe = _decompose(op, arguments)
    except NotFunctionalError:
        return _refused(op, "its decomposition writes in place or holds a constant tensor")
    except Exception as error:
        return _refused(op, f"its decomposition fails for these operands ({type(error).__name__})")

    if missing := [step.primitive for step in recipe.steps if step.primitive not in PRIMITIVES]:
        if missing[0] == kind_name(op):
            return _refused(op, "it has no decomposition into primitives")
        what = "" if "." in missing[0] else "the primitive "
        return _refused(op, f"it needs {what}{missing[0]}, which neither op set has", missing)
    # Other decompositions take several lookups to do the work of one library kernel.
    if any(step.primitive in LOOKUPS for step in recipe.steps) and not (op.target in INDEXING or op.target in LOSSES):
        return _refused(op, "its decomposition looks up its operands by index", ["take"])
    for step in recipe.steps:
        if reason := objection(step, recipe.specs):
            # An empty tensor that only the decomposition has would mean nothing to the user.
            is_internal = not step.spec.numel and all(spec.numel for spec in recipe.boundary_specs)
            return Verdict(NONE, (clause_about(op) if is_internal else complex_clause(op)) or reason)
    largest = max(spec.numel for spec in (*recipe.inputs, *specs_of(op)))
    if any(step.spec.numel > largest for step in recipe.steps) and not _may_grow(op):
        return _refused(op, "its decomposition works on a larger tensor than the op reads or writes")
    names = ", ".join(step.primitive for step in recipe.steps if step.primitive != "getitem")
    newer = _why_not_nvprims(op, recipe)
    return Verdict(NVFUSER if newer else NVPRIMS, newer or f"it becomes {names}", recipe, _used_positions(op))


def _refused(op: fx.Node, cause: str, missing: Iterable[str] = ()) -> Verdict:
    return Verdict(NONE, clause_about(op, missing) or f"{cause}; {REWRITE}")


def _may_grow(op: fx.Node) -> bool:
    """Losses broadcast their operands and then reduce, in eager too. A slice's gradient pads by less than one step."""
    return kind_name(op).endswith(("_loss", ".slice_backward"))


def _why_not_nvprims(op: fx.Node, recipe: Recipe) -> str | None:
    for step in recipe.steps:
        if PRIMITIVES[step.primitive].op_set == NVFUSER:
            return f"it needs the primitive {step.primitive}, which nvprims lacked"
    kind = kind_name(op)
    if kind in _SKIPPED_BY_NVPRIMS:
        return "it was on nvprims' list of ops to skip"
    if kind in _NOT_LOWERED_BY_NVPRIMS or op.target in INDEXING or is_foreach(op):
        return "PyTorch 2.0 had no decomposition of it into nvprims"
    if kind == "aten.var_mean" and recipe.inputs[0].dtype in HALVES:
        return "nvprims did not lower the casts of a half-precision var_mean"
    return None


def _decompose(op: fx.Node, arguments: Any) -> Recipe:
    device = specs_of(op)[0].device
    # A 0-dim CPU operand is moved to the device when the partition runs.
    specs = tuple(replace(specs_of(node)[0], device=device) for node in op.all_input_nodes)
    value = op.meta["val"]
    wanted = {at: TensorSpec.of(value if at is None else value[at]) for at in _used_positions(op)}
    if not is_foreach(op):
        return _recorded(op, loss_by_lookup(op), arguments, specs, wanted)
    known: dict[str, Recipe] = {}  # many parameters have one shape
    parts = []
    for position, spec in wanted.items():
        assert position is not None
        operands, args = arguments_at(position, arguments[0])
        own = tuple(specs[ref] for ref in operands)
        if (key := repr((args, own, spec))) not in known:
            known[key] = _recorded(op, for_one_tensor(op), (args, arguments[1]), own, {None: spec})
        parts.append((operands, known[key]))
    return side_by_side(specs, parts)


def _recorded(
    op: fx.Node,
    instead: Callable[..., Any] | None,
    arguments: Any,
    specs: tuple[TensorSpec, ...],
    wanted: Mapping[int | None, TensorSpec],
) -> Recipe:
    """The primitives of `op`, or of what is called `instead`. `wanted` has eager's results, by position."""
    first = wanted[None] if None in wanted else specs_of(op)[0]
    inputs = [spec.empty() for spec in specs]
    args, kwargs = pytree.tree_map(lambda arg: inputs[arg] if type(arg) is Ref else arg, arguments)
    recorder = Recorder(inputs, first.device, _cast_reason(op, specs, first))
    if instead:
        with recorder:
            result = instead(*args, **kwargs)
    else:
        result = recorder.__torch_dispatch__(op.target, (), args, dict(kwargs))

    outputs: list[Ref] = []
    for position, spec in wanted.items():
        value = result if position is None else result[position]
        ref = recorder.ref(value)
        if tuple(value.shape) != spec.shape:
            raise ValueError
        if value.dtype != spec.dtype:
            ref = recorder.add("convert_element_type", (ref, Cast.PROMOTION), spec)
        # Each result needs a step of its own, and only a view may share its operand's memory.
        shares = ref in outputs or _is_view_of_input(recorder, ref, len(inputs))
        if ref < len(inputs) or ref in outputs or (shares and not is_view(op)):
            ref = recorder.add("view_of" if is_view(op) else "clone", (ref,), spec)
        # Later ops rely on eager's strides, not on those of the primitives.
        recorder.steps[ref - len(inputs)] = replace(recorder.steps[ref - len(inputs)], spec=spec)
        outputs.append(ref)
    recipe = Recipe(specs, tuple(recorder.steps), tuple(outputs)).pruned()
    return recipe if _pointwise_kind(op) in _CONTINUOUS else _with_exact_comparisons(recipe)


def _with_exact_comparisons(recipe: Recipe) -> Recipe:
    """What is compared must be rounded as in eager, or it could fall on the other side of a bound."""
    compared = recipe.needed_by(ref for ref, step in recipe.numbered() if step.primitive in COMPARISONS)
    steps = []
    for ref, step in recipe.numbered():
        widens = step.primitive == "convert_element_type" and recipe.specs[step.args[0]].dtype in HALVES
        steps.append(replace(step, args=(step.args[0], Cast.EXACT)) if widens and ref in compared else step)
    return replace(recipe, steps=tuple(steps))


def _pointwise_kind(op: fx.Node) -> str:
    return kind_name(op).replace("_foreach_", "")


def _is_view_of_input(recorder: Recorder, ref: Ref, input_count: int) -> bool:
    while ref >= input_count:
        step = recorder.steps[ref - input_count]
        if step.primitive not in PRIMITIVES or not PRIMITIVES[step.primitive].is_view:
            return False
        ref = step.refs[0]
    return True


def _cast_reason(op: fx.Node, operands: tuple[TensorSpec, ...], result: TensorSpec) -> Cast:
    kind = _pointwise_kind(op)
    leaves_floats = not result.dtype.is_floating_point and any(spec.dtype in HALVES for spec in operands)
    if leaves_floats or result.dtype in FLOAT8 or kind in _DISCONTINUOUS or op.kwargs.get("rounding_mode"):
        return Cast.EXACT
    return Cast.USER if kind in ("aten._to_copy", "aten.copy") or op.kwargs.get("dtype") else Cast.PROMOTION
