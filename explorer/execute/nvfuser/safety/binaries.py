"""The machine code of the kernels that nvFuser has loaded, by the driver's handle."""

from __future__ import annotations

import ctypes
import struct
from dataclasses import dataclass
from weakref import WeakValueDictionary

_ELF_MAGIC = b"\x7fELF"
_ELF_TABLES = struct.Struct("32xQQ6x4H")  # where the program and section headers lie, and their sizes and counts


@dataclass(frozen=True)
class Binary:
    """One kernel. `image` is its module's cubin, or empty if it was loaded in another form."""

    source: str
    index_bytes: int
    image: bytes


loaded_binaries: WeakValueDictionary[int, Binary] = WeakValueDictionary()  # each lasts as long as its gate


def cubin_at(address: int) -> bytes:
    """The driver is given no length, but a cubin ends with its tables of headers."""
    if ctypes.string_at(address, len(_ELF_MAGIC)) != _ELF_MAGIC:
        return b""
    programs, sections, *sizes = _ELF_TABLES.unpack(ctypes.string_at(address, _ELF_TABLES.size))
    return ctypes.string_at(address, max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]))
