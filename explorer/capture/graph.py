"""A captured aten graph, and what is known about its nodes."""

from __future__ import annotations

import hashlib
import linecache
import math
import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePath
from typing import Any

import torch
from torch import fx

_TORCH = f"{PurePath(torch.__file__).parent}{os.sep}"
_SHORT_DTYPES = {"bfloat": "bf", "float": "f", "complex": "c", "uint": "u", "int": "i"}


def dtypes_of(graphs: Iterable[Graph]) -> set[torch.dtype]:
    return {spec.dtype for graph in graphs for node in graph.nodes for spec in specs_of(node)}


def digest(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def is_torchs(file: str) -> bool:
    return file.startswith(_TORCH)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """Everything about a tensor but its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorSpec:
        return cls(tuple(tensor.shape), tuple(tensor.stride()), tensor.dtype, tensor.device)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Bytes in memory: an expanded dimension counts once."""
        stored = math.prod(size if step else min(size, 1) for size, step in zip(self.shape, self.stride, strict=True))
        return stored * self.dtype.itemsize

    @property
    def span(self) -> int:
        """Elements from its first to its last in memory, gaps included."""
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))

    def packed(self) -> TensorSpec:
        """This spec with no gaps or overlap, in the same dimension order."""
        like = torch.empty_like(torch.empty_strided(self.shape, self.stride, device="meta"))
        return replace(self, stride=like.stride())

    def changed(self, *, shape: tuple[int, ...] | None = None, dtype: torch.dtype | None = None) -> TensorSpec:
        """With another shape, it is contiguous."""
        stride = self.stride if shape is None else tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return TensorSpec(self.shape if shape is None else shape, stride, dtype or self.dtype, self.device)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)

    def __str__(self) -> str:
        name = dtype_name(self.dtype)
        for long, short in _SHORT_DTYPES.items():
            name = name.replace(long, short)
        return f"{name}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True, slots=True)
class Origin:
    """Where an op was called. `title` is the file's base name, or the notebook cell."""

    file: str
    line: int
    title: str
    module: str = ""

    @classmethod
    def at(cls, file: str, line: int, module: str = "") -> Origin:
        path = PurePath(file)
        in_cell = path.parent.name.startswith("ipykernel_") or file.startswith("<ipython-input")
        return cls(file, line, _cell_title(file) if in_cell else path.name, module)

    def file_lines(self) -> list[str]:
        # All code from eval and exec has this one name, under which Python 3.13.0 keeps the command of `python -c`.
        return [] if self.file == "<string>" else linecache.getlines(self.file)

    def text(self) -> str:
        lines = self.file_lines()
        return lines[self.line - 1].strip() if 0 < self.line <= len(lines) else ""

    def quoted(self) -> str:
        """The place and, if it can be read, the line itself."""
        text = self.text()
        return f"{self} (`{text}`)" if text else str(self)

    def __str__(self) -> str:
        return f"{self.title}:{self.line}"


def _cell_title(file: str) -> str:
    from IPython import get_ipython

    shell = get_ipython()
    label = hasattr(getattr(shell, "compile", None), "format_code_name") and shell.compile.format_code_name(file)
    return label[1] if label else "cell"


@dataclass(frozen=True, eq=False)
class Graph:
    """One functional aten graph. The mappings are keyed by node name."""

    name: str
    module: fx.GraphModule
    input_labels: Mapping[str, str]
    state_inputs: frozenset[str]  # parameters, buffers and closed-over tensors
    origins: Mapping[str, Origin]
    forward_ops: Mapping[str, str] = field(default_factory=dict)  # the forward op that a backward op came from
    saved: tuple[fx.Node, ...] = ()  # what forward keeps for backward
    calls: int = 1  # how often a recorded program ran it

    @property
    def is_backward(self) -> bool:
        return self.name.startswith("backward")

    @property
    def forward_name(self) -> str:
        """Its own name, or for `backward_1` that of the graph that it differentiates: `forward_1`."""
        return self.name.replace("backward", "forward")

    @cached_property
    def nodes(self) -> tuple[fx.Node, ...]:
        return tuple(self.module.graph.nodes)

    @cached_property
    def ops(self) -> tuple[fx.Node, ...]:
        return tuple(node for node in self.nodes if is_op(node))

    @cached_property
    def inputs(self) -> tuple[fx.Node, ...]:
        return tuple(node for node in self.nodes if node.op == "placeholder")

    @property
    def outputs(self) -> tuple[Any, ...]:
        return tuple(self.nodes[-1].args[0])  # type: ignore[arg-type]

    @cached_property
    def device(self) -> torch.device:
        """The accelerator that the graph uses, or else the CPU."""
        devices = (spec.device for node in self.nodes for spec in specs_of(node))
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def is_getitem(node: fx.Node) -> bool:
    return node.target is operator.getitem


def is_op(node: fx.Node) -> bool:
    return node.op == "call_function" and not is_getitem(node)


def producer(node: fx.Node) -> fx.Node:
    """The op or input behind a value, looking through `getitem`."""
    while is_getitem(node):
        node = node.all_input_nodes[0]
    return node


def target_name(node: fx.Node) -> str:
    """`aten.silu.default`"""
    return str(node.target) if hasattr(node.target, "overloadpacket") else getattr(node.target, "__name__", node.name)


def kind_name(node: fx.Node) -> str:
    """`aten.silu`"""
    return str(getattr(node.target, "overloadpacket", None) or target_name(node))


def is_view(node: fx.Node) -> bool:
    """Whether eager runs the op without touching the data."""
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


def specs_of(node: fx.Node) -> list[TensorSpec]:
    """The specs of the strided tensors that a node yields."""
    value = node.meta.get("val")
    values = value if isinstance(value, (tuple, list)) else [value]
    return [TensorSpec.of(item) for item in values if isinstance(item, torch.Tensor) and item.layout == torch.strided]
