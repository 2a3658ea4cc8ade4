"""Inductor, the back end of torch.compile."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from explorer.torch_internals.dynamo import compile_lock

# With CUDA installed and no GPU, Inductor's first CPU kernel would log this in red, though it needs no CUDA.
logging.getLogger("torch.utils.cpp_extension").addFilter(
    lambda record: not str(record.msg).startswith("No CUDA runtime is found")
)


def inductor_compile(fn: Callable[..., Any], inputs: Sequence[torch.Tensor], options: dict[str, Any]) -> Any:
    import torch._inductor.config

    from explorer.torch_internals.inductor_fixes import eager_values

    def compile_it() -> Any:
        with torch._inductor.config.patch(options), eager_values(), torch.no_grad():  # type: ignore[attr-defined]
            tensors: list[Any] = [tensor.detach() for tensor in inputs]
            return torch._inductor.compile(make_fx(fn, tracing_mode="fake")(*tensors), tensors)

    # A partition compiles in the middle of an autograd call, whose thread-local modes break Inductor's tracing.
    with compile_lock, ThreadPoolExecutor(1) as fresh:
        return fresh.submit(compile_it).result()


def inductor_cpp_compilers() -> list[str]:
    import torch._inductor.config

    if sys.platform == "win32":  # there Inductor ignores its own setting
        return [os.environ.get("CXX", "cl")]
    return [name for name in torch._inductor.config.cpp.cxx if name]


def without_cuda_graphs(device: torch.device) -> AbstractContextManager[Any]:
    """What is compiled to use CUDA graphs runs plainly in here, and takes no pool of memory."""
    import torch._inductor.config
    from torch._inductor.cudagraph_trees import get_manager

    if device.type == "cuda":
        get_manager(device.index)  # a backward that cannot be recorded expects forward to have made it
    return torch._inductor.config.patch({"triton.cudagraph_capture_sizes": ()})  # type: ignore[attr-defined,no-any-return]


def inductor_cache_folders() -> list[str]:
    """Its precompiled headers stay in the default one, wherever the rest goes."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    return [cache_dir(), default_cache_dir()]
