"""One of Dynamo's graphs, as a plain function of its inputs that can be captured."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch.fx import traceback as fx_traceback

from explorer.capture.dynamo.breaks import Break
from explorer.capture.dynamo.enclosing import Enclosing
from explorer.capture.refusals import NotOneGraph
from explorer.capture.runtime.calling import Switch
from explorer.capture.runtime.plain import PlainFunction
from explorer.errors import ExplorerError, warn
from explorer.graph.origin import Origin, is_torchs
from explorer.torch_internals import MODULE_TABLES, set_grad_enabled
from explorer.torch_internals.dynamo import (
    break_that_ends,
    final_grad_mode,
    input_name,
    is_scaffolding,
    is_wrapped_number,
    makes_history,
    never_compile,
    run_for_capture,
)

_SCAFFOLDING = {"L", "G", "self", *MODULE_TABLES, "__closure__", "cell_contents", "fn"}
_FRAME = re.compile(r'File "(.+)", line (\d+)')

# A program that calls backward() does so while Dynamo watches.
never_compile(PlainFunction.backward)
never_compile(Switch.backward)
never_compile(Switch.note_gradients)


class DynamoGraph:
    """Make it while Dynamo compiles, when the grad mode is the one that the graph starts in."""

    __slots__ = ("__name__", "_grad_modes", "_module", "_numbers", "ending", "input_names", "needs_backward")

    def __init__(self, module: fx.GraphModule, name: str) -> None:
        self._module, self.__name__ = module, name
        self._grad_modes = torch.is_grad_enabled(), final_grad_mode(module, torch.is_grad_enabled())
        self.needs_backward = makes_history(module)
        self.input_names = [_dotted(input_name(node)) for node in module.graph.find_nodes(op="placeholder")]
        self.ending = Break.of(*ending) if (ending := break_that_ends(module)) and ending[1] else None
        self._numbers = _unwrap_numbers(module)

    def __call__(self, *inputs: Any) -> Any:
        is_captured = fx_traceback.has_preserved_node_meta()  # the interpreter tells capture each node's source line
        with torch.set_grad_enabled(self._grad_modes[0]):
            return run_for_capture(self._module, inputs) if is_captured else self._module.forward(*inputs)

    def for_dynamo(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """What a backend returns, given a `run` that stands in for this function."""

        def as_dynamo_expects(*inputs: Any) -> Any:
            if self._numbers:
                inputs = tuple(value.item() if at in self._numbers else value for at, value in enumerate(inputs))
            set_grad_enabled(self.needs_backward)
            try:
                return run(*inputs)
            finally:
                set_grad_enabled(self._grad_modes[1])

        return as_dynamo_expects

    def uncaptured(self, error: ExplorerError) -> Break:
        """Why the graph runs in eager, at the line to blame or else at its first."""
        origins = (dynamo_origin(node.meta) for node in self._module.graph.nodes if node.op != "placeholder")
        origin, cause = next(filter(None, origins), Origin.at("<unknown>", 0)), str(error).partition("\n")[0]
        if isinstance(error, NotOneGraph):
            origin, cause = error.origin, f"It {error.cause}."
        return Break(
            str(origin), f"The graph around this line could not be captured, so it runs eagerly. {cause}", None, origin
        )

    def in_eager(self, error: ExplorerError, *, strict: bool) -> DynamoGraph:
        """Itself, as the way to run a graph that could not be captured."""
        if strict:
            raise ExplorerError(str(self.uncaptured(error))) from error
        warn(str(self.uncaptured(error)))
        return self


def dynamo_origin(meta: Mapping[str, Any], enclosing: Enclosing | None = None) -> Origin | None:
    """Where a node of one of Dynamo's graphs came from."""
    frames = _FRAME.findall(meta.get("stack_trace") or "")
    if not frames:
        return None
    own = [(file, int(line)) for file, line in frames if not (is_torchs(file) or is_scaffolding(file))]
    file, line = own[-1] if own else frames[-1]  # a module of torch's own, called directly
    enclosing = enclosing or Enclosing()
    outer = enclosing.lines[:-1] if own and own[0][0] == frames[0][0] else enclosing.lines
    modules = meta.get("nn_module_stack") or {}
    _, kind = next(reversed(modules.values()), ("", object))
    return Origin.at(file, int(line), _module_path(modules, enclosing), (*outer, *own[:-1]), kind)


def _module_path(stack: Mapping[str, tuple[str, type]], enclosing: Enclosing) -> str:
    """The path of the innermost module in Dynamo's stack that is part of a model. Its keys are `id` or `id@call`."""
    path, outer_sources = enclosing.path, list[str]()
    for key, (source, _) in stack.items():
        address = key.partition("@")[0]
        if address.isdecimal() and int(address) in enclosing.paths:
            path = enclosing.paths[int(address)]
        elif source.startswith("L['self']"):
            path = f"{enclosing.path}.{_dotted(source)}".strip(".")
        elif source.startswith(tuple(outer_sources)) or not (outer_sources or enclosing.paths):
            path = _dotted(source)
        outer_sources.append(source)
    return path


def _dotted(source: str) -> str:
    """`fc.weight` for Dynamo's `L['self']._modules['fc']._parameters['weight']`."""
    parts = re.findall(r"\w+", source)
    return ".".join(part for part in parts if part not in _SCAFFOLDING and not part.startswith("__import_"))


def _unwrap_numbers(module: fx.GraphModule) -> set[int]:
    """Make the graph take Python floats as they are, and return their positions."""
    positions = set()
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        if is_wrapped_number(node) and all(user.target == "item" for user in node.users):
            positions.add(position)
            for user in list(node.users):
                user.replace_all_uses_with(node)
                module.graph.erase_node(user)
    module.recompile()
    return positions
