"""Inductor's decompositions and rewrites rename everything, so each node carries the names of the ops behind it."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._inductor import pattern_matcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils import _pytree as pytree

from explorer.torch_internals.scheduler.schedule import OPS
from explorer.torch_internals.scheduler.shortcuts.fakes import RepeatedCalls

aten = torch.ops.aten


def decompose(module: fx.GraphModule, table: Mapping[Any, Callable[..., Any]]) -> None:
    """Gives `module` the graph that tracing with `table` would have given. Repeated calls are traced once."""
    graph, values = fx.Graph(), dict[fx.Node, Any]()
    graph.set_codegen(module.graph._codegen)
    bodies: dict[Hashable, tuple[fx.GraphModule, pytree.TreeSpec]] = {}
    mode = detect_fake_mode([node.meta.get("val") for node in module.graph.nodes])
    assert mode is not None
    calls = RepeatedCalls(mode)

    def call(op: fx.Node, target: Any, args: Any, kwargs: Any) -> fx.Node:
        operands, settings = fx.map_arg((args, kwargs), lambda node: node.meta["val"])
        try:
            [value] = calls.results(target, operands, settings, lambda: target(*operands, **settings))
        except (RuntimeError, ValueError):
            if target not in (aten.view.default, aten._unsafe_view.default):
                raise
            # A decomposition gave other strides than its op. Inductor turns every view into a reshape in any case.
            target, value = aten.reshape.default, aten.reshape.default(*operands)
        name = getattr(target, "overloadpacket", target).__name__  # as the tracer names it
        node = graph.create_node("call_function", target, tuple(args), dict(kwargs), name)
        node.meta = {**op.meta, "val": value, OPS: _names(op)}
        node.meta.pop("tensor_meta", None)
        if isinstance(value, FakeTensor):
            node.meta["tensor_meta"] = _extract_tensor_metadata(value)
        return node

    def inline(op: fx.Node, args: Any, kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        operands = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, fx.Node)))
        described = (operands.index(leaf) if isinstance(leaf, fx.Node) else repr(leaf) for leaf in leaves)
        key = op.target, structure, *described, *(_geometry(node.meta["val"]) for node in operands)
        if key not in bodies:
            bodies[key] = _traced(op.target, args, kwargs, operands, table)
        body, results = bodies[key]
        inner: dict[fx.Node, Any] = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
        for node in body.graph.nodes:
            if node.op == "call_function":
                inner[node] = call(op, node.target, *fx.map_arg((node.args, node.kwargs), inner.__getitem__))
            elif node.op == "get_attr":
                name = f"_constant_of_{op.name}{node.name}"
                setattr(module, name, getattr(body, node.target))
                inner[node] = graph.get_attr(name)
                inner[node].meta = dict(node.meta)
        outputs: Any = fx.map_arg(body.graph.output_node().args[0], inner.__getitem__)
        return pytree.tree_unflatten(outputs, results)

    with mode, torch.no_grad(), torch._C._DisableAutocast():
        for op in module.graph.nodes:
            args, kwargs = fx.map_arg((op.args, op.kwargs), values.__getitem__)
            if op.target is operator.getitem and not isinstance(args[0], fx.Node):
                values[op] = args[0][args[1]]
            elif op.target in table and not _is_symbolic(op):
                values[op], wanted = inline(op, args, kwargs), op.meta.get("val")
                # That of `bernoulli_` gives bools, which torch casts as it writes them in place.
                if isinstance(wanted, torch.Tensor) and values[op].meta["val"].dtype != wanted.dtype:
                    values[op] = call(op, torch.ops.prims.convert_element_type.default, (values[op], wanted.dtype), {})
            elif _can_run(op):
                values[op] = call(op, op.target, args, kwargs)
            else:
                values[op] = graph.node_copy(op, values.__getitem__)
                values[op].meta |= {OPS: _names(op)} if op.op == "call_function" else {}
    module.graph = graph
    graph.eliminate_dead_code()
    module.recompile()


def _names(node: fx.Node) -> tuple[str, ...]:
    while node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return (node.name,)


def _is_symbolic(op: fx.Node) -> bool:
    return not all(isinstance(node.meta.get("val"), torch.Tensor) for node in op.all_input_nodes)


def _can_run(op: fx.Node) -> bool:
    is_plain = isinstance(op.target, torch._ops.OpOverload) and not op.target._schema.is_mutable
    is_getitem = op.target is operator.getitem and "val" in op.all_input_nodes[0].meta
    return is_getitem or (is_plain and not _is_symbolic(op) and "unbacked_bindings" not in op.meta)


def _geometry(value: torch.Tensor) -> Hashable:
    return str((value.shape, value.stride(), value.dtype, value.device, value.is_conj()))


def _traced(target: Any, args: Any, kwargs: Any, operands: list[fx.Node], table: Any) -> tuple[fx.GraphModule, Any]:
    structures = []

    def call(*tensors: torch.Tensor) -> list[Any]:
        given, settings = fx.map_arg((args, kwargs), lambda node: tensors[operands.index(node)])
        leaves, structure = pytree.tree_flatten(target(*given, **settings))
        structures.append(structure)
        return leaves

    # Two operands may be one fake tensor, which the tracer would take for one input.
    return make_fx(call, table)(*(node.meta["val"].detach() for node in operands)), structures[0]


@contextlib.contextmanager
def rewrites_stamped() -> Iterator[None]:
    """The nodes that replace a pattern stand for all the ops that it took away."""

    def stamping(apply: Callable[..., None]) -> Callable[..., None]:
        def applied(entry: Any, match: Any, graph: fx.Graph, node: fx.Node) -> None:
            made, create = [], graph.create_node

            def created(*args: Any, **kwargs: Any) -> fx.Node:
                made.append(create(*args, **kwargs))
                return made[-1]

            with mock.patch.object(graph, "create_node", created):
                apply(entry, match, graph, node)
            gone = [old for old in match.nodes if old is node or old._erased or not old.users]
            for new in made:
                new.meta[OPS] = tuple(dict.fromkeys(name for old in gone for name in old.meta.get(OPS, ())))

        return applied

    def replaced(
        old: fx.Node, new: fx.Node, *args: Any, replace: Any = fx.Node.replace_all_uses_with, **kwargs: Any
    ) -> Any:
        users = replace(old, new, *args, **kwargs)
        if isinstance(new, fx.Node) and new.op == "call_function" and OPS in old.meta:
            new.meta.setdefault(OPS, old.meta[OPS])
        return users

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(fx.Node, "replace_all_uses_with", replaced))
        for kind in ("Lowering", "Graph", "Replacement"):
            entry = getattr(pattern_matcher, f"{kind}PatternEntry")
            stack.enter_context(mock.patch.object(entry, "apply", stamping(entry.apply)))
        yield
