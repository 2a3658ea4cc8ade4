"""The GPUs that nvFuser can compile for."""

from __future__ import annotations

import ctypes
import functools

import torch

OLDEST = 70
OLDEST_WITH_BFLOAT16 = 80
_OLDEST_WITH_WIDE_VECTORS = 100


def architecture(device: torch.device) -> int:
    """90 for sm_90."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def widest_vector_bytes(device: torch.device) -> int:
    """The most that one of nvFuser's threads loads at once on this GPU."""
    return 32 if architecture(device) >= _OLDEST_WITH_WIDE_VECTORS else 16


@functools.cache
def nvrtc_architectures() -> tuple[int, ...]:
    """nvFuser asks its own copy of NVRTC for exactly the GPU's architecture, and never for an older one's PTX."""
    import nvfuser_direct

    library, count = ctypes.CDLL(nvfuser_direct._C_DIRECT.__file__), ctypes.c_int()
    library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    known = (ctypes.c_int * count.value)()
    library.nvrtcGetSupportedArchs(known)
    return tuple(known)
