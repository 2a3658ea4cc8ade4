"""Keeps what torch changes in order to trace from the threads that are not tracing."""

from __future__ import annotations

import contextlib
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo import eval_frame
from torch._dynamo.convert_frame import compile_lock
from torch._functorch import aot_autograd
from torch.autograd.function import _SingleLevelFunction
from torch.fx import _symbolic_trace

from explorer.torch_internals.fake_cuda import in_this_thread

_TRACE = inspect.unwrap(_symbolic_trace.Tracer.trace)


@contextlib.contextmanager
def tracing_alone() -> Iterator[None]:
    """Waits for any other trace. This one leaves modules and random numbers as other threads know them."""
    with (
        compile_lock,
        in_this_thread(_symbolic_trace.Tracer, "trace", _trace_without_patches()),
        random_state_never_set(),
        in_this_thread(torch, "set_rng_state", _do_nothing),  # a checkpoint's
        # AOT Autograd would turn `torch.cuda.set_rng_state` off for every thread.
        in_this_thread(aot_autograd, "patch", lambda *_: contextlib.nullcontext()),
    ):
        yield


@contextlib.contextmanager
def random_state_never_set() -> Iterator[None]:
    """Torch puts its generators back after a trace, which drew nothing. Other threads would repeat their draws."""
    with (
        in_this_thread(torch.random, "set_rng_state", _do_nothing),
        in_this_thread(torch.cuda, "set_rng_state", _do_nothing),
    ):
        yield


def compiled_functions_eager() -> contextlib.AbstractContextManager[Any]:
    """`torch.compiler.set_stance("force_eager")`, for this thread only."""
    return mock.patch.object(eval_frame, "_stance", _EagerInThisThread(eval_frame._stance))


def around_backward(context: Callable[[], contextlib.AbstractContextManager[Any]]) -> Any:
    """Runs this thread's backward passes in `context()`. A torch function mode entered any earlier is off there."""
    run = torch.autograd._engine_run_backward

    def run_inside(*args: Any, **kwargs: Any) -> Any:
        with context():
            return run(*args, **kwargs)

    return in_this_thread(torch.autograd, "_engine_run_backward", run_inside)


@contextlib.contextmanager
def function_inputs_mapped(replace: Callable[[Any], Any]) -> Iterator[None]:
    """Gives this thread's autograd functions `replace(input)`. No torch function mode sees their inputs."""
    thread: int | None = threading.get_ident()
    # Where `Function.apply` is Python, it calls its base's, even if it was bound to a name before this patch.
    is_python = isinstance(vars(torch.autograd.Function).get("apply"), classmethod)
    owner = _SingleLevelFunction if is_python else torch.autograd.Function
    original = inspect.getattr_static(owner, "apply")

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = map(replace, args) if threading.get_ident() == thread else args
        return original.__get__(None, cls)(*inputs, **kwargs)

    try:
        with mock.patch.object(owner, "apply", classmethod(apply)):
            yield
    finally:
        thread = None  # AOT Autograd keeps the `apply` of the function that it makes


def _trace_without_patches() -> Callable[..., Any]:
    """torch.fx's `trace` with globals of its own, so that it neither patches `nn.Module` nor raises its flag.

    The patches serve symbolic tracing alone, and the flag makes other threads' compiled functions raise.
    """
    patcher = types.SimpleNamespace(patch=_do_nothing, patch_method=_do_nothing, visit_once=_do_nothing)
    names = _TRACE.__globals__ | {"_new_patcher": lambda: contextlib.nullcontext(patcher)}
    return types.FunctionType(_TRACE.__code__, names, argdefs=_TRACE.__defaults__)


def _do_nothing(*_args: Any, **_kwargs: Any) -> None:
    pass


class _EagerInThisThread:
    def __init__(self, others: Any) -> None:
        self._thread, self._own, self._others = threading.get_ident(), eval_frame.DynamoStance("force_eager"), others

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own if threading.get_ident() == self._thread else self._others, name)
