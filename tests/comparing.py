"""What it means for a compiled callable to match eager."""

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import explorer

# Inductor takes seconds for each partition, so most of its cases are slow.
BACKENDS = [
    pytest.param("aten", "cpu", id="aten-cpu"),
    pytest.param("inductor", "cpu", id="inductor-cpu", marks=pytest.mark.slow),
    pytest.param("aten", "cuda", id="aten-cuda", marks=pytest.mark.gpu),
    pytest.param("inductor", "cuda", id="inductor-cuda", marks=[pytest.mark.gpu, pytest.mark.slow]),
    pytest.param("nvfuser", "cuda", id="nvfuser-cuda", marks=pytest.mark.gpu),
]


def compiled(fn, *args, executor="aten", rules=None, backward=False, kwargs=None, **options):
    plan = explorer.capture(fn, *args, kwargs=kwargs, backward=backward).partition(rules)
    return plan.compile(executor, **options)


def tensors_in(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def state_of(fn):
    """The parameters, buffers and closed-over tensors."""
    held = [fn] if isinstance(fn, nn.Module) else [cell.cell_contents for cell in fn.__closure__ or ()]
    modules = [item for item in held if isinstance(item, nn.Module)]
    return [t for m in modules for t in (*m.parameters(), *m.buffers())] + [t for t in held if torch.is_tensor(t)]


def sharing(tensors):
    """For each tensor, the first that is the same object, and the first that has the same memory."""
    objects, storages = [id(t) for t in tensors], [t.untyped_storage() for t in tensors]
    return [(objects.index(id(t)), [id(s) for s in storages].index(id(t.untyped_storage()))) for t in tensors]


def assert_same(got, expected, *, exact=False, values=True):
    got_leaves, got_structure = pytree.tree_flatten(got)
    leaves, structure = pytree.tree_flatten(expected)
    assert got_structure == structure
    for ours, theirs in zip(got_leaves, leaves, strict=True):
        if not torch.is_tensor(theirs):
            assert ours == theirs
            continue
        assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device)
        assert ours.stride() == theirs.stride() or not theirs.numel()
        if values:
            torch.testing.assert_close(ours, theirs, equal_nan=True, **({"rtol": 0, "atol": 0} if exact else {}))


def backpropagate(result):
    """With uneven weights, since a plain sum has no gradient through a softmax or a norm."""
    outputs = [t for t in tensors_in(result) if t.requires_grad]
    weights = [torch.arange(t.numel(), device=t.device).cos().view(t.shape).to(t.dtype) for t in outputs]
    torch.autograd.backward(outputs, weights)


def relative_error(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()
