"""Why a program cannot be captured, and the way out."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from explorer.errors import ExplorerError
from explorer.graph.origin import Origin, is_torchs
from explorer.torch_internals import DataDependentOutputException, DynamicOutputShapeException

_USE_RECORD = (
    "use explorer.record(fn, *inputs), which runs the program once and splits the graph there, "
    'as torch.compile(fn, backend="nvprims_nvfuser") does.'
)
_OURS = (str(Path(__file__).parent), str(Path(__file__).parents[1] / "torch_internals"), "<frozen")
_MAX_CAUSES = 3
NEEDS_DATA: dict[type[Exception], str] = {
    DataDependentOutputException: "turns tensor data into a Python value",
    DynamicOutputShapeException: "makes a tensor whose shape depends on data",
}


class Refusal(BaseException):
    """Carries an error out through the user's code, which must not be able to catch it."""

    def __init__(self, error: ExplorerError, *, reads_data: bool = False) -> None:
        self.error, self.reads_data = error, reads_data


class NotOneGraph(ExplorerError):
    """The line at `origin` needs a real run. `cause` completes "It ..."."""

    def __init__(self, origin: Origin, cause: str, other_way: str = "") -> None:
        self.origin, self.cause = origin, cause
        ways_out = f"{other_way}, or {_USE_RECORD}" if other_way else f"To see it, {_USE_RECORD}"
        super().__init__(f"{origin.quoted()} {cause}, so the program is not one graph. {ways_out}")

    def __reduce__(self) -> tuple[Any, ...]:
        return ExplorerError, (str(self),)


def would_go_stale(unwatched: Mapping[str, Origin]) -> str:
    """Why a capture may be shown and not run. Each cause completes "It ..."."""
    causes = "; ".join(f"{origin.quoted()} {cause}" for cause, origin in list(unwatched.items())[:_MAX_CAUSES])
    return (
        f"{causes}. That is frozen at capture, so the plan can be shown and cannot run. Do it outside the function and "
        "pass the value in, keep it in a tensor or a buffer, or use explorer.record(fn, *inputs), which runs the "
        "Python on every call. If only a first call does it, make that call before the capture."
    )


def failure(error: Exception, args: tuple[Any, ...], tensors: list[torch.Tensor], names: list[str]) -> ExplorerError:
    """An error from the user's code or from torch, with the user's line and, where it is clear, the way out."""
    origin = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        if not (is_torchs(file) or file.startswith(_OURS)):
            origin = Origin.at(file, line)
    if origin and type(error) in NEEDS_DATA:  # in backward, where the tracer does not listen
        return NotOneGraph(origin, NEEDS_DATA[type(error)])
    place = f" at {origin.quoted()}" if origin else ""
    examples = {str(t.device): name for t, name in reversed(list(zip(tensors, names, strict=True))) if t.ndim}
    if len(examples) > 1 and "device" in str(error).lower():
        listed = ", ".join(f"`{name}` is on {device}" for device, name in examples.items())
        return ExplorerError(f"Tensors on different devices meet{place}: {listed}. Move them to one with .to(device).")
    # With no line of the user's to blame, it is the tracing that fails, as it does for vmap and flex attention.
    way_out = "" if place and not isinstance(error, AssertionError) else f"\nIf it runs in eager, {_USE_RECORD}"
    if isinstance(error, (TypeError, AttributeError)) and len(args) == 1 and isinstance(args[0], (tuple, list)):
        way_out = f"\nIf the {type(args[0]).__name__} holds the inputs, unpack it: explore(fn, *inputs)."
    return ExplorerError(f"Capture failed{place}: {type(error).__name__}: {error}{way_out}")
