"""nvFuser's library, as it lies in this process's memory."""

from __future__ import annotations

import ctypes
import re
import struct
from pathlib import Path

_PT_LOAD, _PT_GNU_RELRO, _PF_W = 1, 0x6474E552, 2
_AN_EXPORT = "_ZN7nvfuser5debugEv"


def nvfuser_library() -> Path:
    import nvfuser_common

    return Path(nvfuser_common.__file__).with_name("lib") / "libnvfuser_codegen.so"


def words_holding(value: int) -> list[int]:
    """The addresses of the library's writable 64-bit words that have this value."""
    pattern = re.compile(re.escape(struct.pack("Q", value)))
    places = [
        start + found.start()
        for start, end in _writable_ranges()
        for found in pattern.finditer(ctypes.string_at(start, end - start))
    ]
    return [place for place in places if place % 8 == 0]


def _writable_ranges() -> list[tuple[int, int]]:
    """Where its data lies, by its ELF program headers, without the part that is sealed after linking."""
    symbol = (ctypes.c_uint64 * 4)()  # a Dl_info, whose second field is where the library starts
    ctypes.CDLL(None).dladdr(ctypes.CDLL(str(nvfuser_library()))[_AN_EXPORT], symbol)
    base = symbol[1]
    first, size, count = struct.unpack("32xQ14xHH", ctypes.string_at(base, 58))
    headers = [struct.unpack("II8xQ16xQ", ctypes.string_at(base + first + at * size, 48)) for at in range(count)]
    sealed = {start: start + nbytes for kind, _, start, nbytes in headers if kind == _PT_GNU_RELRO}
    return [
        (base + sealed.get(start, start), base + start + nbytes)
        for kind, flags, start, nbytes in headers
        if kind == _PT_LOAD and flags & _PF_W
    ]
