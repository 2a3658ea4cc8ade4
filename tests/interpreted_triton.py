"""Makes Inductor write Triton for CPU tensors, as it does for a GPU, and runs that in Triton's interpreter."""

import contextlib
import re
import types
from unittest import mock

import numpy as np
import torch
from torch._inductor import config, scheduler
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.runtime import triton_helpers

from explorer.primitives import table

_BLOCK = 256
_LIBDEVICE = {"copysign": np.copysign, "fmod": np.fmod, "nearbyint": np.rint, "trunc": np.trunc}
_LIBDEVICE |= {"floor": np.floor, "ceil": np.ceil, "isinf": np.isinf, "isnan": np.isnan}


@contextlib.contextmanager
def interpreted_triton(folder):
    """Only for pointwise kernels of one dimension. The interpreter does not round to bfloat16 as a GPU does."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction, TensorHandle

    def in_numpy(function):
        def call(*operands):
            operands = tl.broadcast(*operands) if len(operands) == 2 else operands
            values = function(*(each.handle.data for each in operands))
            dtype = tl.int1 if values.dtype == bool else operands[0].dtype
            shape = list(operands[0].shape)
            return tl.tensor(TensorHandle(values, dtype), tl.block_type(dtype, shape) if shape else dtype)

        return call

    def load(_, name, source, device_str=None):
        path = folder / f"kernel_{len(list(folder.iterdir()))}.py"
        path.write_text(source[source.index(f"def {name}(") :])  # the interpreter reads the source back
        libdevice = types.SimpleNamespace(**{key: in_numpy(function) for key, function in _LIBDEVICE.items()})
        names = {"tl": tl, "tl_math": tl.math, "libdevice": libdevice, "triton_helpers": triton_helpers}
        exec(compile(path.read_text(), path, "exec"), names)
        assert not re.search("YBLOCK|R0_BLOCK", path.read_text())

        def run(*args, stream):
            with np.errstate(all="ignore"):
                InterpretedFunction(names[name])[(-(-args[-1] // _BLOCK),)](*args, XBLOCK=_BLOCK)

        return types.SimpleNamespace(run=run)

    with contextlib.ExitStack() as stack:
        for name, helper in vars(triton_helpers).items():
            if type(helper).__name__ == "JITFunction":
                stack.enter_context(mock.patch.object(triton_helpers, name, InterpretedFunction(helper.fn)))
        stack.enter_context(mock.patch.object(AsyncCompile, "triton", load))
        stack.enter_context(mock.patch.object(scheduler, "has_triton", lambda: True))
        stack.enter_context(mock.patch.object(torch.utils._triton, "triton_hash_with_backend", lambda: ""))
        stack.enter_context(config.patch(cpu_backend="triton", force_disable_caches=True, compile_threads=1))
        stack.enter_context(mock.patch.object(table, "without_zeros", lambda divisor: divisor))  # as on a GPU
        yield
