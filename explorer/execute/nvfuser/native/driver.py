"""The few calls of the CUDA driver's API that read the launches out of a CUDA graph, and make them again."""

from __future__ import annotations

import ctypes
import functools
import itertools
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

_KERNEL_NODE, _MEMSET_NODE = 0, 2
_COOPERATIVE, _CLUSTER_DIMENSION = 2, 4
_MEMORY_TYPE = 2


class Unsupported(Exception):
    """These launches cannot be repeated without nvFuser."""


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class Config(ctypes.Structure):
    _fields_ = (("sizes", c_uint * 7), ("stream", c_void_p), ("attributes", POINTER(_Attribute)), ("count", c_uint))


class _KernelNode(ctypes.Structure):
    """`sizes` are the grid, the block and the bytes of shared memory."""

    _fields_ = (
        ("function", c_void_p),
        ("sizes", c_uint * 7),
        ("arguments", POINTER(c_void_p)),
        ("others", c_void_p * 3),
    )


class _MemsetNode(ctypes.Structure):
    _fields_ = (
        ("address", c_uint64),
        ("pitch", c_size_t),
        ("value", c_uint),
        ("itemsize", c_uint),
        ("width", c_size_t),
        ("height", c_size_t),
    )


@dataclass(frozen=True)
class KernelLaunch:
    """What the driver needs in order to launch one kernel again."""

    name: str
    function: c_void_p
    config: Config
    words: Any  # a copy of the arguments, each starting a new 64-bit word
    starts: list[int]  # the first word of each argument

    def arguments(self) -> Any:
        return (c_void_p * len(self.starts))(*(ctypes.addressof(self.words) + 8 * at for at in self.starts))


@dataclass(frozen=True)
class Zeroing:
    address: int
    nbytes: int


@functools.cache
def library() -> ctypes.CDLL:
    """Its calls keep the GIL, which costs less than letting go of it."""
    cuda = ctypes.PyDLL("libcuda.so.1")
    cuda.cuMemsetD8Async.argtypes = c_uint64, ctypes.c_ubyte, c_size_t, c_void_p
    return cuda


def is_device_address(word: int) -> bool:
    return word >= 2**32 and not library().cuPointerGetAttribute(byref(c_uint()), _MEMORY_TYPE, c_uint64(word))


def work_in(graph: int) -> list[KernelLaunch | Zeroing]:
    """What a graph that was captured from one stream does, in order."""
    count = c_size_t()
    _call("cuGraphGetNodes", c_void_p(graph), None, byref(count))
    nodes = (c_void_p * count.value)()
    _call("cuGraphGetNodes", c_void_p(graph), nodes, byref(count))
    return [_work_of(c_void_p(node)) for node in nodes]


def _work_of(node: c_void_p) -> KernelLaunch | Zeroing:
    kind = c_int()
    _call("cuGraphNodeGetType", node, byref(kind))
    if kind.value == _KERNEL_NODE:
        return _launch_of(node)
    if kind.value == _MEMSET_NODE:
        _call("cuGraphMemsetNodeGetParams", node, byref(memset := _MemsetNode()))
        if not memset.value and memset.height == 1:
            return Zeroing(memset.address, memset.width * memset.itemsize)
    raise Unsupported("it copies memory")


def _launch_of(node: c_void_p) -> KernelLaunch:
    _call("cuGraphKernelNodeGetParams_v2", node, byref(kernel := _KernelNode()))
    function, name, size = c_void_p(kernel.function), c_char_p(), c_size_t()
    _call("cuFuncGetName", byref(name), function)
    sizes: list[int] = []
    while not library().cuFuncGetParamInfo(function, c_size_t(len(sizes)), byref(c_size_t()), byref(size)):
        sizes.append(size.value)
    *starts, total = itertools.accumulate((-(-nbytes // 8) for nbytes in sizes), initial=0)
    words = (c_uint64 * total)()
    for number, (at, nbytes) in enumerate(zip(starts, sizes, strict=True)):
        ctypes.memmove(ctypes.addressof(words) + 8 * at, kernel.arguments[number], nbytes)
    attributes = []
    for which, default in ((_COOPERATIVE, 0), (_CLUSTER_DIMENSION, 1)):
        attribute = _Attribute(which)
        _call("cuGraphKernelNodeGetAttribute", node, which, attribute.value)
        if attribute.value[0] > default:
            attributes.append(attribute)
    config = Config(kernel.sizes, None, (_Attribute * len(attributes))(*attributes), len(attributes))
    return KernelLaunch((name.value or b"").decode(), function, config, words, starts)


def _call(name: str, *args: Any) -> None:
    if not hasattr(library(), "cuFuncGetParamInfo"):
        raise Unsupported("the driver is older than CUDA 12.4")
    if error := getattr(library(), name)(*args):
        raise Unsupported(f"{name} gave error {error}")
