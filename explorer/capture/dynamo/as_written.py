"""Watches a script's own `torch.compile`. Dynamo runs as the script asks, and its graphs run in eager."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import fx

from explorer.capture.dynamo.breaks import Break
from explorer.capture.dynamo.graph import DynamoGraph
from explorer.capture.dynamo.recompiles import Recompiles
from explorer.capture.dynamo.splitter import RunGraph
from explorer.torch_internals.dynamo import Stack, in_place_of_inductor, is_scaffolding
from explorer.torch_internals.recompiles import recompiles_heard


class OwnCompiles:
    """While it is entered, no kernel is built. `OwnCompiles.current` is the one that is entered, if any.

    run_graph: whoever is recording sets it, to be handed each graph as it is reached.
    options: Inductor's settings, those of the `mode` among them, for the largest graph. None if there has been none.
    """

    current: ClassVar[OwnCompiles | None] = None

    def __init__(self) -> None:
        self.run_graph: RunGraph | None = None
        self.options: Mapping[str, Any] | None = None
        self._most_nodes = 0
        self.breaks: list[Break] = []
        self.recompiles = Recompiles()
        self._numbers = itertools.count()
        self._changes = contextlib.ExitStack()

    def __enter__(self) -> OwnCompiles:
        self._changes.enter_context(in_place_of_inductor(self._backend, self._on_break))
        self._changes.enter_context(recompiles_heard(self.recompiles.add))
        self._outer, OwnCompiles.current = OwnCompiles.current, self
        return self

    def __exit__(self, *_error: object) -> None:
        OwnCompiles.current = self._outer
        self._changes.close()

    def _backend(self, module: fx.GraphModule, options: Mapping[str, Any]) -> Callable[..., Any]:
        if len(module.graph.nodes) > self._most_nodes:
            self.options, self._most_nodes = options, len(module.graph.nodes)
        graph = DynamoGraph(module, f"graph{next(self._numbers)}")
        return graph.for_dynamo(lambda *inputs: self._run(graph, inputs))

    def _run(self, graph: DynamoGraph, inputs: tuple[Any, ...]) -> Any:
        return self.run_graph(graph, inputs) if self.run_graph else graph(*inputs)

    def _on_break(self, message: str, stack: Stack, abandoned: str | None) -> None:
        if frames := [frame for frame in stack if not is_scaffolding(frame.filename)]:
            self.breaks.append(Break.of(message, frames, abandoned))
