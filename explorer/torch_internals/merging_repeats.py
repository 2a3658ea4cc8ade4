"""Lets torch merge a joint graph's repeated ops without loading Inductor, which is a sixth of a first capture."""

from __future__ import annotations

import builtins
import operator
import types
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch._functorch import partitioners
from torch._functorch.compile_utils import fx_graph_cse

from explorer.torch_internals.fake_cuda import in_this_thread

# All that torch's pass takes from Inductor, as it answers for a graph in which nothing is written to.
_ONE_REGION = {"compute_mutation_region_ids": lambda graph: None, "same_mutation_regions": lambda a, b: True}


def inductor_left_unloaded() -> AbstractContextManager[None]:
    """Inside, this thread's splits of graphs with no writes do not import Inductor's pattern matcher."""
    names = fx_graph_cse.__globals__ | {"__builtins__": vars(builtins) | {"__import__": _import}}
    without_inductor = types.FunctionType(fx_graph_cse.__code__, names, argdefs=fx_graph_cse.__defaults__)
    without_inductor.__kwdefaults__ = fx_graph_cse.__kwdefaults__

    def merged(graph: fx.Graph, **options: Any) -> Any:
        is_pure = all(_writes_nothing(node.target) for node in graph.nodes if node.op == "call_function")
        return (without_inductor if is_pure else fx_graph_cse)(graph, **options)

    return in_this_thread(partitioners, "fx_graph_cse", merged)


def _writes_nothing(target: Any) -> bool:
    return target is operator.getitem or (type(target) is torch._ops.OpOverload and not target._schema.is_mutable)


def _import(name: str, names: Any = None, own_names: Any = None, wanted: Any = (), level: int = 0) -> Any:
    if wanted and _ONE_REGION.keys() >= set(wanted):
        return types.SimpleNamespace(**_ONE_REGION)
    return builtins.__import__(name, names, own_names, wanted, level)
