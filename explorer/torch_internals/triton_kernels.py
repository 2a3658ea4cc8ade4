"""Makes the launch of a user's Triton kernel one op, which needs no driver where its tensors have no values."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._higher_order_ops import triton_kernel_wrap
from torch._library.triton import set_wrap_triton_enabled
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from explorer.torch_internals import has_no_values, is_traced
from explorer.torch_internals.wrapped_ops import TRITON, kernel_name, wrapped_name

_HAS_TRITON = importlib.util.find_spec("triton") is not None
_DYNAMOS_BUILDER = "torch._dynamo.variables.builder"
_WRITTEN: dict[tuple[Any, ...], list[str]] = {}  # by the id of a kernel, which torch's table keeps, and its arguments
_patches, _entries, _lock = contextlib.ExitStack(), [0], threading.Lock()


@contextlib.contextmanager
def triton_launches_as_ops() -> Iterator[None]:
    """Inside it, in any thread, `kernel[grid](...)` passes through torch's dispatcher.

    A trace gets torch's own op for a launch. Any other dispatch mode hears `triton.<name>(read, written)`, which has
    two lists of tensors. The kernel itself runs only on tensors that have values.
    """
    with _lock:
        _entries[0] += 1
        if _HAS_TRITON and _entries[0] == 1:
            _patch_triton()
    try:
        yield
    finally:
        with _lock:
            _entries[0] -= 1
            if not _entries[0]:
                _patches.close()


def name_after_kernels(graph: fx.Graph) -> None:
    """Gives each node that wraps a kernel or a custom op the name of that."""
    for node in graph.nodes:
        if wrapped := wrapped_name(node):
            node._rename(wrapped.split(".")[1])


def written_by_kernel(node: fx.Node) -> list[fx.Node]:
    """The operands that a node writes in place, if it launches a kernel."""
    if node.target is not triton_kernel_wrap.triton_kernel_wrapper_mutation:
        return []
    given: Any = node.kwargs
    table, values = triton_kernel_wrap.kernel_side_table, fx.map_arg(given["kwargs"], lambda each: each.meta["val"])
    with triton_launches_as_ops():
        names = _written(
            table.get_kernel(given["kernel_idx"]), values | table.get_constant_args(given["constant_args_idx"])
        )
    return [given["kwargs"][name] for name in names]


def _patch_triton() -> None:
    from triton.runtime import Autotuner, JITFunction

    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        (JITFunction, "run", _launch),
        (Autotuner, "run", _launch_tuned),
        (Autotuner, "_bench", _unheard),
        (triton_kernel_wrap, "generate_ttir", _without_driver),
    ]
    for owner, name, wrapper in wrappers:
        _patches.enter_context(mock.patch.object(owner, name, _given(wrapper, getattr(owner, name))))
    has_triton = torch.utils._triton.has_triton

    def has_triton_for_dynamo(*args: Any, **kwargs: Any) -> bool:
        """With no driver Dynamo would not know a kernel when it met one, and would break the graph there."""
        return sys._getframe(1).f_globals["__name__"] == _DYNAMOS_BUILDER or has_triton(*args, **kwargs)

    _patches.enter_context(mock.patch.object(torch.utils._triton, "has_triton", has_triton_for_dynamo))


def _given(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(lambda *args, **kwargs: wrapper(original, *args, **kwargs))  # type: ignore[no-any-return]


def _tensors(*arguments: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]


def _launch(run: Callable[..., Any], kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    tensors, compiled = _tensors(args, kwargs), None
    if not any(map(has_no_values, tensors)):
        compiled = run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
    if warmup:
        return compiled
    if any(map(is_traced, tensors)):
        kwargs.pop("num_ctas", None)  # torch takes that only in an autotuner's config
        with set_wrap_triton_enabled(True):
            torch.library.wrap_triton(kernel)[grid](*args, **kwargs)
    elif torch._C._len_torch_dispatch_stack():
        _announce(kernel, dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
    return compiled


def _launch_tuned(run: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With no values there is nothing to time. It takes the config that last won, or else the first."""
    if not any(map(has_no_values, _tensors(args, kwargs))):
        return run(tuner, *args, **kwargs)
    named = dict(zip(tuner.arg_names, args, strict=False))
    with mock.patch.object(tuner, "nargs", named, create=True):
        configs = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
    config: Any = next((each for each in configs if each is getattr(tuner, "best_config", None)), configs[0])
    if config.pre_hook:
        config.pre_hook(named | kwargs | config.all_kwargs())
    return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


def _unheard(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _disable_current_modes():
        return run(*args, **kwargs)


def _without_driver(generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Torch finds what a kernel writes in Triton's first IR, which is the same for every card."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    absent = types.SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
    real, thread = type(driver).active, threading.get_ident()
    active = property(lambda self: absent if threading.get_ident() == thread else real.__get__(self))
    with mock.patch.object(type(driver), "active", active):
        return generate(*args, **kwargs)


def _announce(kernel: Any, named: dict[str, Any]) -> None:
    tensors = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
    written = _written(kernel, named)
    read = [tensor for name, tensor in tensors.items() if name not in written]
    with torch.no_grad():
        _op_named(kernel_name(kernel))(read, [tensors[name] for name in written])


def _written(kernel: Any, named: dict[str, Any]) -> list[str]:
    """The names of the tensors that a kernel stores to."""
    params = _parameters(kernel)
    named = {each.name: each.default for each in params if each.has_default} | named
    named = {name: named[name] for name in kernel.arg_names if name in named}
    constants = {each.name for each in params if each.is_constexpr}
    types_ = (
        repr(value) if name in constants else getattr(value, "dtype", type(value)) for name, value in named.items()
    )
    if (key := (id(kernel), *named, *types_)) not in _WRITTEN:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            small = {
                name: torch.empty(2, dtype=value.dtype) if isinstance(value, torch.Tensor) else value
                for name, value in named.items()
            }
            table = triton_kernel_wrap.kernel_side_table
            numbers = table.add_kernel(kernel), table.add_constant_args({})
            _WRITTEN[key] = triton_kernel_wrap.get_mutated_tensors(*numbers, small, {})
    return _WRITTEN[key]


def _parameters(kernel: Any) -> Any:
    return kernel.params if hasattr(kernel, "params") else _parameters(kernel.fn)


@functools.cache
def _op_named(name: str) -> Any:
    """An op that does nothing but say what it reads and writes."""
    namespace = getattr(torch.ops, TRITON)
    names = (f"{name}_{number}" if number else name for number in itertools.count())
    name = next(each for each in names if not hasattr(namespace, each))
    torch.library.define(f"{TRITON}::{name}", "(Tensor[] read, Tensor(a!)[] written) -> ()")
    torch.library.impl(f"{TRITON}::{name}", "default", lambda read, written: None)
    return getattr(namespace, name).default
