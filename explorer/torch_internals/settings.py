"""Which of torch's native functions read a setting, and which read or change what no check can follow."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

_GETTER = re.compile(r"_?(get|is)_|_cuda_getDevice(Count)?$")
# Tracing sets these itself, or a call's key holds them.
_MODES = re.compile(r"grad|inference_mode|torch_function|tracing|dispatch|autocast_enabled|graph_task|_stream|_tls")
_ARGUMENTS: dict[str, list[tuple[str, ...]]] = {
    "get_autocast_dtype": [("cuda",), ("cpu",)],
    "_get_fp32_precision_getter": [
        ("generic", "all"),
        *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
    ],
}
_KEEP_SETTINGS = ("torch.backends.mha", "torch.distributed.distributed_c10d", "torch.__future__")
_MEASURES = re.compile(r"[mM]emoryStats|MemGetInfo|getMemoryInfo|getDeviceStats|memorySnapshot|elapsed_time|^query$")
_RUNS_IN_BACKWARD = {"apply", "register_hook", "register_prehook", "_push_saved_tensors_default_hooks"}

# What only the real tensor knows, and a call can ask of it again.
REAL_QUESTIONS = frozenset(("is_leaf", "retains_grad", "is_inference", "is_shared", "is_pinned", "_is_view"))
PRESENCE_QUESTIONS = frozenset(("_base", "grad_fn"))  # they give an object or None
# What a trace knows of a tensor that it made.
BASE, VERSION = "_base", "_version"
HISTORY_QUESTIONS = frozenset(("is_leaf", "grad_fn", "retains_grad", "_backward_hooks"))
VIEW_QUESTIONS = frozenset((BASE, VERSION, "_is_view", "is_inference"))
# These give or compare addresses.
UNANSWERED_QUESTIONS = frozenset(("_cdata", "untyped_storage", "storage", "is_set_to", "const_data_ptr"))


def ways_to_read(function: Any) -> list[Callable[[], Any]]:
    """Calls that read the setting which this native function of torch's reads. There are none if it reads none."""
    name = function.__name__
    is_top_level = function is getattr(torch._C, name, None)
    if not (is_top_level and _GETTER.match(name)) or _MODES.search(name):
        return []
    return [functools.partial(function, *arguments) for arguments in _ARGUMENTS.get(name, [()])]


def setting_in_python(names: dict[str, Any], function: str) -> Any:
    """The function of this name among a torch module's `names`, if it reads a setting that Python code keeps."""
    if _GETTER.match(function) and names.get("__name__", "").startswith(_KEEP_SETTINGS):
        return names.get(function)
    return None


def getter_of(function: Any) -> Any:
    """The native function that reads what this one sets, if it is a setter."""
    name = function.__name__
    if not re.match(r"_?set_", name) or _MODES.search(name):
        return None
    names = (name.replace("set_", "get_", 1), name.lstrip("_").replace("set_", "get_", 1))
    return next(filter(None, (getattr(torch._C, each, None) for each in names)), None)


def is_measurement(function: Any) -> bool:
    """Whether it reads the card's memory use or its clock."""
    return bool(_MEASURES.search(function.__name__))


def adds_python_to_backward(function: Any) -> bool:
    return function.__name__ in _RUNS_IN_BACKWARD
