"""Hears a script's outermost calls of models, its backward passes and its optimizers' updates."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol
from unittest import mock

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import get_worker_info

from explorer.capture.call import whole_state
from explorer.capture.recording.allocations import dense_tensors
from explorer.capture.state.code import is_users
from explorer.graph.origin import Origin
from explorer.script.model_call import ModelCall, is_torchs_own, traceable_forward
from explorer.torch_internals import is_traced
from explorer.torch_internals.dispatch import backward_pass_number
from explorer.torch_internals.dynamo import never_compile, uncompiled

_MODULE_CALL = nn.Module.__call__


class Hearer(Protocol):
    """`on_model` and `on_backward` make the call that they are told of."""

    def on_model(self, call: ModelCall) -> Any: ...
    def on_backward(self, run: Callable[[], Any], roots: Any) -> Any: ...
    def on_update(self, optimizer: torch.optim.Optimizer) -> None: ...


class Hooks:
    """Between `start` and `stop`, it tells `hearer` what the script's own thread does.

    running: the model or compiled function that is being called.
    calls_inductor: whether the script has called something that it compiled for Inductor, which may not have run yet.
    has_closure: whether an optimizer has been given a function that runs the model.
    """

    def __init__(self, hearer: Hearer) -> None:
        self._hearer = hearer
        self.running: Callable[..., Any] | None = None
        self.has_optimizer = self.has_closure = self.calls_inductor = self._has_stepped = self._is_started = False
        self._for_inductor: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by id
        self._torch_modules: dict[nn.Module, Origin] = {}  # those that the script calls itself, and where
        self._optimizers: set[torch.optim.Optimizer] = set()  # those that have stepped
        self.made_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._changes = contextlib.ExitStack()
        self._owner = os.getpid(), threading.main_thread().ident
        os.register_at_fork(after_in_child=self._on_fork)

    def start(self) -> None:
        self._wrap(nn.Module, "__call__", self._on_module)
        self._wrap(torch.autograd, "backward", functools.partial(self._on_backward, is_plain=True))
        self._wrap(torch.autograd, "grad", functools.partial(self._on_backward, is_plain=False))
        self._wrap(torch.optim.Optimizer, "__init__", self._on_optimizer)
        self._wrap(torch, "compile", self._on_compile)
        self._changes.callback(register_optimizer_step_post_hook(torch.compiler.disable(self._on_update)).remove)
        self._changes.enter_context(mock.patch.object(self, "_is_started", True))

    def stop(self) -> None:
        self._changes.close()

    def is_script(self) -> bool:
        """Whether this is the thread that takes the steps."""
        return self._owner == (os.getpid(), threading.get_ident()) and get_worker_info() is None

    def note_step(self) -> None:
        """From here on the steps are this process's, and no child's."""
        self._has_stepped = True

    @contextlib.contextmanager
    def torch_modules_traceable(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for module, caller in self._torch_modules.items():
                undo.enter_context(mock.patch.object(module, "forward", traceable_forward(module, caller)))
            yield

    @contextlib.contextmanager
    def updates_in_eager(self) -> Iterator[None]:
        """Keeps Dynamo from the optimizers that have stepped, as `torch.compile(model)` does."""
        with contextlib.ExitStack() as undo:
            for optimizer in self._optimizers:
                undo.enter_context(mock.patch.object(optimizer, "step", _in_eager(optimizer.step)))
            yield

    @contextlib.contextmanager
    def _modules_unwatched(self) -> Iterator[None]:
        watching, nn.Module.__call__ = nn.Module.__call__, _MODULE_CALL  # type: ignore[method-assign]
        try:
            yield
        finally:
            if self._is_started:  # it may have been stopped meanwhile
                nn.Module.__call__ = watching  # type: ignore[method-assign]

    def _wrap(self, owner: Any, name: str, hook: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return hook(original, args, kwargs) if self._is_started and self.is_script() else original(*args, **kwargs)

        never_compile(wrapper)
        self._changes.enter_context(mock.patch.object(owner, name, wrapper))

    def _on_fork(self) -> None:
        if not self._has_stepped:
            self._owner = os.getpid(), threading.get_ident()

    def _on_optimizer(self, original: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.has_optimizer = True
        original(*args, **kwargs)
        self.made_optimizers.add(args[0])

    def _on_compile(self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A compiled function counts as a model, since Dynamo must not meet our hook on the modules that it calls."""
        if args and isinstance(args[0], types.MethodType) and args[0].__func__ is nn.Module.__call__:
            args = (types.MethodType(_MODULE_CALL, args[0].__self__), *args[1:])  # as generate() compiles a model
        with self._modules_unwatched():
            compiled = original(*args, **kwargs)
        if not args or compiled is args[0]:
            return compiled
        if kwargs.get("backend") in (None, "inductor"):
            self._for_inductor[id(compiled)] = compiled
        if isinstance(compiled, nn.Module):
            return compiled
        weights: list[list[torch.Tensor]] = []  # those that its first call can reach

        @functools.wraps(compiled)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or self.running or not (self._is_started and self.is_script()):
                return compiled(*args, **kwargs)
            if not weights:
                reached = whole_state(uncompiled(compiled), args, kwargs).tensors
                weights.append([each for each in reached if isinstance(each, nn.Parameter)])
            return self._on_model(ModelCall.of(compiled, args, kwargs, weights[0]))

        return watched

    def _on_module(self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, caller = args[0], sys._getframe(2)
        if is_torchs_own(module) and is_users(caller):
            self._torch_modules.setdefault(module, Origin.at(caller.f_code.co_filename, caller.f_lineno))
        call = ModelCall.of(module, args[1:], kwargs, list(module.parameters()))
        return self._on_model(call) if call.weights or uncompiled(module) is not module else original(*args, **kwargs)

    def _on_model(self, call: ModelCall) -> Any:
        self.calls_inductor |= id(call.model) in self._for_inductor
        with self._modules_unwatched(), mock.patch.object(self, "running", call.model):
            return self._hearer.on_model(call)

    @torch.compiler.disable
    def _on_backward(
        self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, is_plain: bool
    ) -> Any:
        """A model that takes gradients inside itself, as one of forces does, is not trained by that."""
        is_inner = backward_pass_number() >= 0 or (isinstance(self.running, nn.Module) and not self.has_optimizer)
        is_inner |= any(map(is_traced, dense_tensors((args, kwargs))))  # a compiler's, and not the script's
        run = functools.partial(original, *args, **kwargs)
        with self._modules_unwatched():  # a checkpoint calls them again
            if is_inner:
                return run()
            return self._hearer.on_backward(run, args[0] if is_plain and args and not kwargs.get("inputs") else None)

    def _on_update(self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.is_script():
            self.has_closure |= any(map(callable, (*args[1:], *kwargs.values())))
            self._optimizers.add(optimizer)
            self._hearer.on_update(optimizer)


def _in_eager(step: Callable[..., Any]) -> Any:
    def update_in_eager(*args: Any, **kwargs: Any) -> Any:  # a break is known for routine by this name
        return step(*args, **kwargs)

    vars(update_in_eager).update((name, value) for name, value in vars(step).items() if name != "__wrapped__")
    return torch.compiler.disable(update_in_eager)
