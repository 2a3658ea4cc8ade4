"""Runs torch's own OpInfo samples through an executor, and compares each with eager."""

import types
import warnings
from pathlib import Path

import torch
from comparing import tensors_in
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import explorer
from explorer.graph.spec import dtype_name

DTYPES = (torch.float32, torch.bfloat16, torch.int64)
# Their values are arbitrary, or their samples are written for one kernel and not for a graph.
_NOT_COMPARABLE = ("empty", "new_empty", "resize", "jiterator", "as_strided", "_refs", "item", "to_sparse")
OPS = {op.full_name: op for op in op_db if not op.name.startswith(_NOT_COMPARABLE)}
RULES = explorer.Rules(single_op=True, views="compute")
SAMPLES = 4  # for each op and dtype, spread over all that torch has
EXTENTS = ("none", "part", "whole")  # how much of a sample fuses
# For each op and dtype, the most that fuses of any sample on a CPU. write_coverage.py writes it.
FUSING = Path(__file__).with_name("reference") / "opinfo_fusing.json"


def samples(name, dtype, device, most):
    op = OPS[name]
    if dtype not in op.supported_dtypes(device):
        return []
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        every = list(op.sample_inputs(device, dtype))
    if len(every) <= most:
        return every
    return [every[round(at * (len(every) - 1) / (most - 1))] for at in range(most)]


def as_program(name, sample):
    """A function of the sample's tensors, and those tensors."""
    leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    function = _without_seeding(getattr(OPS[name].op, "__wrapped__", OPS[name].op))

    def fn(*given, wide=False):
        remaining = iter(given)
        filled = [next(remaining) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        args, kwargs = structure.unflatten(
            [torch.float64 if wide and leaf is torch.bfloat16 else leaf for leaf in filled]
        )
        result = function(*args, **kwargs)
        # A view that leaves a partition is made by torch, so something must follow it into the kernel.
        return [t.clone() if t._is_view() else t for t in tensors_in(result)]

    return fn, [leaf for leaf in leaves if torch.is_tensor(leaf)]


def _without_seeding(function):
    """OpInfo calls a random op through `wrapper_set_seed`, and a program that seeds torch may not run."""
    if not isinstance(function, types.FunctionType) or "wrapper_set_seed" not in function.__code__.co_names:
        return function
    names = function.__globals__ | {"wrapper_set_seed": lambda op, *args, **kwargs: op(*args, **kwargs)}
    return types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)


def partitioned(name, sample, device):
    """How much of the sample fuses, with its plan and eager's results if any does."""
    fn, tensors = as_program(name, sample)
    with warnings.catch_warnings(action="ignore"):
        try:
            plan = explorer.capture(fn, *tensors).partition(RULES)
            if not plan.traffic().partitions:
                return "none", None, None  # before eager runs, which on CUDA compiles many such ops
            expected = fn(*(tensor.clone() for tensor in tensors))
        except (explorer.ExplorerError, RuntimeError):
            return "none", None, None  # refused with a message, or not valid in eager
    if plan.grouping.graphs["forward"].graph.device.type != device:
        return "none", None, None  # some factories' samples name no device
    ops = plan.to_dict()["graphs"]["forward"]["ops"]
    fused = {op["target"] for op in ops if op["partitions"]}
    if not fused or (fused == {"aten.clone.default"} and name != "clone"):
        return "none", None, None
    return "whole" if all(op["partitions"] for op in ops) else "part", plan, expected


def fusing(name, device, extent_of):
    """By dtype, the most that `extent_of` gives for any of the op's samples. A dtype with none is left out."""
    most = {}
    for dtype in DTYPES:
        extents = {extent_of(sample) for sample in samples(name, dtype, device, SAMPLES)} - {"none"}
        if extents:
            most[dtype_name(dtype)] = max(extents, key=EXTENTS.index)
    return most


def check(name, sample, executor, device):
    """Raises if the sample differs from eager. Returns how much of it fused."""
    extent, plan, expected = partitioned(name, sample, device)
    if extent == "none":
        return extent
    fn, tensors = as_program(name, sample)
    ops = plan.grouping.graphs["forward"].graph.ops
    got = plan.compile(executor, strict=True)(*tensors)
    is_random = any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in ops)
    assert [(t.shape, t.dtype) for t in got] == [(t.shape, t.dtype) for t in expected]
    for position, (ours, theirs) in enumerate([] if is_random else zip(got, expected, strict=True)):
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True)
        except AssertionError:
            wide = [t.double() if t.is_floating_point() else t.clone() for t in tensors]
            if not _as_accurate(ours, theirs, fn(*wide, wide=True)[position]):
                raise
    return extent


def _as_accurate(ours, theirs, exact):
    """Where sums cancel, eager's own rounding shows. Then ours must be about as near to float64's answer as eager."""
    if not ours.is_floating_point() or not torch.equal(ours.isfinite(), theirs.isfinite()):
        return False
    finite = theirs.isfinite()
    error, eager_error = ((t.double() - exact)[finite].abs().max() for t in (ours, theirs))
    return error <= max(2 * eager_error, torch.finfo(ours.dtype).eps * exact[finite].abs().max())
