"""Finds the line and the module that an op was called from."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from types import FrameType

import torch
from torch import fx
from torch.fx import traceback as fx_traceback

from explorer.capture.dynamo.enclosing import Enclosing, enclosing_now, lines_on_stack
from explorer.capture.dynamo.graph import dynamo_origin
from explorer.capture.state.module_names import ModuleName
from explorer.graph.origin import Origin, is_torchs
from explorer.torch_internals import MODULE_CALL_CODE
from explorer.torch_internals.dynamo import is_scaffolding

_TORCH_LAYERS = str(Path(torch.nn.modules.__file__).parent)
_CAPTURE, _INTERNALS = str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / "torch_internals")
# These come between a line and its ops: they stand in for a card's kernels, or hear a script's calls.
_ON_THE_WAY = ("explorer.capture.card_ops", "explorer.capture.dry.", "explorer.script.")


def origin_on_stack(frame: FrameType | None, name_of: Callable[[object], ModuleName | None]) -> Origin | None:
    """The innermost line outside torch, or else the line in torch's own layer, and the innermost module.

    The search starts past our own frames, and ends at those that called the program.
    """
    user = layer = other = replayed = None
    module: ModuleName | None = None
    kind: type = object
    while frame and frame.f_code.co_filename.startswith((_CAPTURE, _INTERNALS)):
        frame = frame.f_back
    callers = lines_on_stack(frame)[:-1]
    while frame and not frame.f_code.co_filename.startswith(_CAPTURE):
        file = frame.f_code.co_filename
        is_module = frame.f_code is MODULE_CALL_CODE or frame.f_code.co_name == "forward"  # as a checkpoint calls it
        if is_module and (module is None or module.is_helper):  # a helper's ops are its caller's
            called = frame.f_locals.get("self")
            if name := name_of(called):
                module, kind = name, type(called)
        if frame.f_code is fx.Interpreter.run.__code__:
            replayed = frame.f_locals["self"].module
        elif frame.f_code is MODULE_CALL_CODE or is_scaffolding(file):
            pass
        elif not is_torchs(file):
            user = user or (file, frame.f_lineno)
        elif file.startswith(_TORCH_LAYERS):
            layer = layer or (file, frame.f_lineno)
        elif file != fx.interpreter.__file__:  # it replays a graph whose line Dynamo did not keep
            other = other or (file, frame.f_lineno)
        frame = _caller_of(frame)
    enclosing = _enclosing_of(replayed) if isinstance(replayed, fx.GraphModule) else None
    if from_dynamo := dynamo_origin(fx_traceback.get_current_meta(), enclosing):
        return from_dynamo
    place = user or layer or other
    return Origin.at(*place, module.path if module else "", callers, kind) if place else None


def _caller_of(frame: FrameType) -> FrameType | None:
    caller = frame.f_back
    while caller and str(caller.f_globals.get("__name__")).startswith(_ON_THE_WAY):
        caller = caller.f_back
    return caller


def _enclosing_of(graph: fx.GraphModule) -> Enclosing:
    """Where a graph ran when it was first traced. Inductor traces it again after the call has ended."""
    if "enclosing" not in graph.meta:
        graph.meta["enclosing"] = enclosing_now()
    return graph.meta["enclosing"]  # type: ignore[no-any-return]
