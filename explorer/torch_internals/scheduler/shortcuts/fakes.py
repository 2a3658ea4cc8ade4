"""Gives a node the fake results of an earlier call like it, with no trip through the dispatcher."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from explorer.torch_internals.fake_cuda import in_this_thread
from explorer.torch_internals.fake_results import Results, call_of


class RepeatedCalls:
    """Serves one pass over a graph, during which the grad mode and autocast stay as they are."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._known: dict[Hashable, Results | None] = {}

    def results(self, op: Any, args: Any, kwargs: Any, run: Callable[[], Any], copies: int = 1) -> list[Any]:
        """What `run` gives, alone in a list. For a repeated call it is not run, and there are `copies` results."""
        call = call_of(self._mode, op, args, kwargs)
        if call and (known := self._known.get(call.key)):
            return list(map(known.packed, known.made(call, copies)))
        given = run()
        if call and call.key not in self._known:
            self._known[call.key] = Results.of(self._mode, op, call, given)
        return [given]


@contextlib.contextmanager
def propagation_repeated() -> Iterator[None]:
    """Inductor runs each graph on fake tensors once more before it lowers it."""
    initialize, run_node = FakeTensorProp.__init__, FakeTensorProp.run_node

    def initialized(interpreter: Any, *args: Any, **kwargs: Any) -> None:
        initialize(interpreter, *args, **kwargs)
        interpreter.repeated_calls = RepeatedCalls(interpreter._mode)

    def ran(interpreter: Any, node: fx.Node) -> Any:
        if node.op != "call_function":
            return run_node(interpreter, node)
        args, kwargs = interpreter.fetch_args_kwargs_from_env(node)
        calls = interpreter.repeated_calls
        result, *copy = calls.results(node.target, args, kwargs, lambda: run_node(interpreter, node), copies=2)
        if copy:  # a node's value must not follow a later `t_()`
            node.meta["val"] = copy[0]
        return result

    with in_this_thread(FakeTensorProp, "__init__", initialized), in_this_thread(FakeTensorProp, "run_node", ran):
        yield
