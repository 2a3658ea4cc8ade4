"""Runs a callable under Dynamo, and hands each of its graphs and breaks to whoever made the call."""

from __future__ import annotations

import itertools
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from explorer.capture.dynamo.breaks import Break
from explorer.capture.dynamo.graph import DynamoGraph
from explorer.torch_internals.dynamo import Stack, is_scaffolding, under_dynamo

RunGraph = Callable[[DynamoGraph, tuple[Any, ...]], Any]


class Splitter:
    """Every plan of a recorded program shares one, so Dynamo traces the program once."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._calling = threading.local()
        self._numbers = itertools.count()
        self._latest_break: Break | None = None
        self._compiled = under_dynamo(fn, self._backend, self._on_break)

    def call(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        run_graph: RunGraph,
        note_break: Callable[[Break], None] = lambda found: None,
    ) -> Any:
        """Call the function. `note_break` is called while Dynamo compiles, so before the graph that it ends has run."""
        self._calling.run_graph, self._calling.note_break = run_graph, note_break
        try:
            return self._compiled(*args, **kwargs)
        finally:
            self._calling.run_graph = self._calling.note_break = None

    def _backend(self, module: fx.GraphModule, _example_inputs: Sequence[Any]) -> Callable[..., Any]:
        graph = DynamoGraph(module, f"graph{next(self._numbers)}")
        graph.ending = graph.ending and self._latest_break  # which knows the callers too
        return graph.for_dynamo(lambda *inputs: self._calling.run_graph(graph, inputs))

    def _on_break(self, message: str, stack: Stack, abandoned: str | None) -> None:
        """Dynamo's stack starts at the frame that it compiles, which may be torch's."""
        inside = itertools.takewhile(lambda entry: entry[0].f_code is not _CALL, traceback.walk_stack(None))
        callers = [traceback.FrameSummary(frame.f_code.co_filename, line, "") for frame, line in inside]
        frames = [f for f in (*reversed(callers), *stack) if f.filename != __file__ and not is_scaffolding(f.filename)]
        if frames:
            self._latest_break = Break.of(message, frames, abandoned)
            self._calling.note_break(self._latest_break)


_CALL = Splitter.call.__code__
