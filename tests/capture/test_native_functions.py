"""A pybind11 function is judged by its package, whichever way the program holds it."""

import pytest
import torch
from matplotlib._path import is_sorted_and_has_non_nan

import explorer

X = torch.linspace(-1, 1, 8)
IS_TRACING = torch._C._is_tracing


def in_closure(function, *args):
    return lambda x: x + function(*args)


def in_list(function, *args):
    held = [function]
    return lambda x: x + held[0](*args)


@pytest.mark.parametrize("hold", [in_closure, in_list])
def test_one_of_torchs_runs(hold):
    fn = hold(IS_TRACING)
    assert torch.equal(explorer.capture(fn, X).partition().compile("aten")(X), fn(X))


@pytest.mark.parametrize(
    "fn",
    [
        in_closure(is_sorted_and_has_non_nan, (1.0, 2.0)),
        in_list(is_sorted_and_has_non_nan, (1.0, 2.0)),
        lambda x: x + sum(map(is_sorted_and_has_non_nan, [(1.0, 2.0)])),
    ],
    ids=["closure", "list", "map"],
)
def test_one_of_another_package_is_refused(fn):
    with pytest.warns(explorer.ExplorerWarning, match=r"calls native code \(matplotlib"):
        plan = explorer.capture(fn, X).partition()
    with pytest.raises(explorer.ExplorerError, match=r"calls native code \(matplotlib"):
        plan.compile("aten")
