"""Leaves out work of Inductor's whose result no plan reads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.dtype_propagation import DtypePropagationOpsHandler
from torch._inductor.ir import ExternKernel
from torch._inductor.scheduler import Scheduler
from torch.utils._ordered_set import OrderedSet

from explorer.torch_internals.fake_cuda import in_this_thread


@contextlib.contextmanager
def unread_work_skipped() -> Iterator[None]:
    """Most of it is for the wrapper, the Python that calls the kernels."""
    DtypePropagationOpsHandler()  # a singleton, which would fill in its rules again at each use
    with (
        in_this_thread(DtypePropagationOpsHandler, "__init__", lambda _: None),
        in_this_thread(TritonScheduling, "codegen_comment", lambda *_, **__: None),
        in_this_thread(ExternKernel, "codegen_comment", lambda *_, **__: None),
        # These are the arguments of a CUDA graph's function.
        in_this_thread(Scheduler, "get_graph_partition_symbol_inputs", lambda *_, **__: OrderedSet()),
    ):
        yield
