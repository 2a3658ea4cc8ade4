"""Stops AOT Autograd from writing out graphs as Python, which a capture neither runs nor reads."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from torch import fx
from torch._functorch import aot_autograd, partitioners
from torch.fx._lazy_graph_module import _make_graph_module, _use_lazy_graph_module

from explorer.torch_internals.fake_cuda import in_this_thread


@contextlib.contextmanager
def no_python_written() -> Iterator[None]:
    """A graph module that is made inside writes its Python only if it is asked for it, and none is logged."""
    reorder = partitioners.reordering_to_mimic_autograd_engine

    def reorder_lazily(module: fx.GraphModule) -> fx.GraphModule:  # this one pass ignores the lazy setting
        with in_this_thread(fx.GraphModule, "recompile", lambda _: None):
            reordered = reorder(module)
        return _make_graph_module(reordered, reordered.graph)

    with (
        _use_lazy_graph_module(True),
        in_this_thread(partitioners, "reordering_to_mimic_autograd_engine", reorder_lazily),
        in_this_thread(aot_autograd, "AOTConfig", functools.partial(aot_autograd.AOTConfig, enable_log=False)),
    ):
        yield
