"""Traces and replays loop bodies without the bookkeeping that torch.fx keeps for a model's graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import fx
from torch._inductor.loop_body import InterpreterShim, LightTracer
from torch._inductor.virtualized import V

from explorer.torch_internals.fake_cuda import in_this_thread


@contextlib.contextmanager
def loop_bodies_bare() -> Iterator[None]:
    """A body's nodes get no stack trace, module path or sequence number. Inductor reads none of them."""
    with in_this_thread(LightTracer, "create_node", _create_node), in_this_thread(InterpreterShim, "run", _replay):
        yield


def _create_node(tracer: LightTracer, kind: str, target: Any, args: Any, kwargs: Any, *more: Any) -> fx.Node:
    """The arguments are set afterwards, or the graph would search them for symbolic sizes to warn of."""
    node = tracer.graph.create_node(kind, target, (), {}, *more)
    node._update_args_kwargs(args, kwargs)
    return node


def _replay(interpreter: Any, handler: Any, initial_env: dict[fx.Node, Any] | None = None) -> Any:
    """Makes each of a body's calls on `handler`, which is its one input. `initial_env` has values that are known."""
    values = interpreter.env = {} if initial_env is None else initial_env
    with V.set_interpreter_handler(interpreter):
        for node in interpreter.graph.nodes:
            if node in values:
                continue
            interpreter.current_node = node
            if node.op == "placeholder":
                values[node] = handler
            else:
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = getattr(interpreter, node.op)(node.target, args, kwargs)
    return values[node]
