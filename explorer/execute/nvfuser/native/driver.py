"""The few calls of the CUDA driver's API that read the launches out of a CUDA graph, and make them again."""

from __future__ import annotations

import ctypes
import functools
import itertools
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import torch

_KERNEL_NODE, _MEMSET_NODE = 0, 2
_COOPERATIVE, _CLUSTER_DIMENSION = 2, 4
_MEMORY_TYPE = 2
_LIMITS = (8, 14)  # a function's attributes that nvFuser may raise: its dynamic shared memory, and large clusters
_FILL = ("vectorized_elementwise_kernel", "FillFunctor")  # its arguments are a count, a value and an address


class Unsupported(RuntimeError):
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
    """What the driver needs in order to launch one kernel again, as plain values that can be pickled."""

    name: str
    function: int  # its handle when it was recorded
    words: list[int]  # a copy of the arguments, each starting a new 64-bit word
    starts: list[int]  # the first word of each argument
    sizes: tuple[int, ...] = ()  # the grid, the block and the bytes of shared memory
    attributes: tuple[bytes, ...] = ()
    limits: tuple[int, ...] = ()  # the value of each of `_LIMITS`

    def config(self) -> Config:
        attributes = (_Attribute * len(self.attributes))(*map(_Attribute.from_buffer_copy, self.attributes))
        return Config(self.sizes, None, attributes, len(attributes))

    def loaded(self, image: bytes, device: int) -> c_void_p:
        """Gives its function from the cubin `image`, on `device`, which must be the current one."""
        return _loaded(image, self.name, self.limits, device)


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


@functools.cache
def _loaded(image: bytes, name: str, limits: tuple[int, ...], _device: int) -> c_void_p:
    """It is never unloaded, since a CUDA graph of the user's may still launch it."""
    torch.cuda.current_stream().query()  # on a new thread, the driver has no context until the runtime is called
    _call("cuModuleLoadData", byref(module := c_void_p()), image)
    _call("cuModuleGetFunction", byref(function := c_void_p()), module, name.encode())
    for which, value in zip(_LIMITS, limits, strict=True):
        if value != _limit(function, which):
            _call("cuFuncSetAttribute", function, which, value)
    return function


def _limit(function: c_void_p, which: int) -> int:
    library().cuFuncGetAttribute(byref(value := c_int()), which, function)
    return value.value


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


def _launch_of(node: c_void_p) -> KernelLaunch | Zeroing:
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
    text = (name.value or b"").decode()
    if all(part in text for part in _FILL) and len(words) == 3 and not words[1]:
        return Zeroing(words[2], words[0] * sizes[1])  # no other process could load torch's kernel
    attributes = []
    for which, default in ((_COOPERATIVE, 0), (_CLUSTER_DIMENSION, 1)):
        attribute = _Attribute(which)
        _call("cuGraphKernelNodeGetAttribute", node, which, attribute.value)
        if attribute.value[0] > default:
            attributes.append(bytes(attribute))
    limits = tuple(_limit(function, which) for which in _LIMITS)
    return KernelLaunch(text, kernel.function, list(words), starts, tuple(kernel.sizes), tuple(attributes), limits)


def _call(name: str, *args: Any) -> None:
    if not hasattr(library(), "cuFuncGetParamInfo"):
        raise Unsupported("the driver is older than CUDA 12.4")
    if error := getattr(library(), name)(*args):
        raise Unsupported(f"{name} gave error {error}")
