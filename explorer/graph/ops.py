"""A captured aten graph, and what is known about its nodes."""

from __future__ import annotations

import hashlib
import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import fx

from explorer.errors import ExplorerError
from explorer.graph.origin import Origin
from explorer.graph.spec import TensorSpec
from explorer.torch_internals import private_ops
from explorer.torch_internals.wrapped_ops import TRITON, wrapped_name

FLEX_ATTENTION = ("flex_attention", "flex_attention_backward")
GRADIENT_OF = "gradient_of"  # in the meta of an uncompiled gradient op: its forward op's name, if that is in the graph
STAYS_ON_HOST = "stays_on_host"  # an annotation of a number that a trace for a card shows on it
_ATTENTION = re.compile(r"aten\._?(scaled_dot_product|(flash|efficient|cudnn)_attention)\w*")
_GRAPH_NAMES: WeakKeyDictionary[fx.Graph, str] = WeakKeyDictionary()
_printed = cache(str)  # an operator is slow to print


def dtypes_of(graphs: Iterable[Graph]) -> set[torch.dtype]:
    return {spec.dtype for graph in graphs for node in graph.nodes for spec in specs_of(node)}


def digest(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class Graph:
    """One aten graph, which is functional if it is compiled. The mappings are keyed by node name."""

    name: str
    module: fx.GraphModule
    input_labels: Mapping[str, str]
    state_inputs: frozenset[str]  # parameters, buffers and closed-over tensors
    origins: Mapping[str, Origin]
    forward_ops: Mapping[str, str] = field(default_factory=dict)  # the forward op that a backward op came from
    saved: tuple[fx.Node, ...] = ()  # what forward keeps for backward
    calls: int = 1  # how often its step runs it
    eager: Graph | None = None  # the same half of the step as eager runs it, if this one may recompute or skip ops
    written: int = 0  # how many of its first outputs are the new values of inputs
    passing_inputs: frozenset[str] = frozenset()  # those that an earlier part of the step made
    is_compiled: bool = True  # if not, its ops ran outside Dynamo's graphs, and they may write in place
    has_gpu: bool = False  # another graph of its step uses one, even if this one does not

    def __post_init__(self) -> None:
        _GRAPH_NAMES[self.module.graph] = self.name

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        """Copies of the fake tensors' weak references would be freed twice, which ends the process."""
        raise ExplorerError(
            "A program, a plan or a compiled callable cannot be deep-copied. Copy the model, and capture the copy."
        )

    @property
    def is_backward(self) -> bool:
        return self.name.startswith("backward")

    @property
    def forward_name(self) -> str:
        """Its own name, or for `backward_1` that of the graph that it differentiates: `forward_1`."""
        return self.name.replace("backward", "forward")

    def named(self, name: str) -> Graph:
        return replace(self, name=name, eager=self.eager and self.eager.named(name))

    @cached_property
    def nodes(self) -> tuple[fx.Node, ...]:
        return tuple(self.module.graph.nodes)

    @cached_property
    def ops(self) -> tuple[fx.Node, ...]:
        return tuple(node for node in self.nodes if is_op(node))

    @cached_property
    def op_names(self) -> tuple[str, ...]:
        return tuple(op.name for op in self.ops)

    @cached_property
    def inputs(self) -> tuple[fx.Node, ...]:
        return tuple(node for node in self.nodes if node.op == "placeholder")

    @property
    def outputs(self) -> tuple[Any, ...]:
        return tuple(self.nodes[-1].args[0])  # type: ignore[arg-type]

    def described(self) -> Iterable[str]:
        return (_described(node) for node in self.nodes if node.op == "call_function")

    @cached_property
    def fingerprint(self) -> str:
        """Equal for graphs with the same ops, in any process."""
        return digest(self.described())

    @cached_property
    def device(self) -> torch.device:
        """The accelerator that the graph uses, or else the CPU."""
        return device_of(spec.device for node in self.nodes for spec in specs_of(node))


def device_of(devices: Iterable[torch.device]) -> torch.device:
    """The first accelerator, or else the CPU."""
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def backward_name(forward: str) -> str:
    """`backward_1` for `forward_1`."""
    return forward.replace("forward", "backward")


def graph_name(node: fx.Node) -> str:
    """The name of the `Graph` that a node is in."""
    return _GRAPH_NAMES.get(node.graph, "")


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
    """`aten.silu.default`. A wrapper of torch's goes by what it runs, such as `triton.my_kernel.default`."""
    if wrapped := wrapped_name(node):
        return wrapped
    return str(node.target) if hasattr(node.target, "overloadpacket") else getattr(node.target, "__name__", node.name)


def kind_name(node: fx.Node) -> str:
    """`aten.silu`"""
    if packet := getattr(node.target, "overloadpacket", None):
        return _printed(packet)
    if wrapped := wrapped_name(node):
        return wrapped.rpartition(".")[0]
    return target_name(node)


def is_attention(kind: str) -> bool:
    """Whether a kind of op is one of torch's attention kernels. A custom op may have any name."""
    return kind in FLEX_ATTENTION or bool(_ATTENTION.fullmatch(kind))


def triton_kernel_of(kind: str) -> str | None:
    """The name of the user's Triton kernel that a kind of op launches."""
    space, _, name = kind.partition(".")
    return name if space == TRITON else None


def is_view(node: fx.Node) -> bool:
    """Whether eager runs the op without touching the data."""
    return getattr(node.target, "is_view", False) or node.target is private_ops.unsafe_view.default


def is_literal_upload(op: fx.Node) -> bool:
    """Whether it stands for `torch.tensor(data, device="cuda")`, which eager copies from the host at every call."""
    is_literal = op.target is torch.ops.aten.lift_fresh_copy.default and not op.meta.get("custom", {}).get(
        STAYS_ON_HOST
    )
    return is_literal and specs_of(op)[0].device.type == "cuda"


def specs_of(node: fx.Node) -> list[TensorSpec]:
    """The specs of the strided tensors that a node yields."""
    value, known = node.meta.get("val"), vars(node).get("specs")
    if known is None or known[0] is not value:  # every stage asks, and a rewrite may give a node another value
        values = value if isinstance(value, (tuple, list)) else [value]
        tensors = (item for item in values if isinstance(item, torch.Tensor) and item.layout == torch.strided)
        known = vars(node)["specs"] = value, tuple(map(TensorSpec.of, tensors))
    return list(known[1])


def label(graph: Graph, node: fx.Node) -> str:
    """`silu (model.py:12)`, or the user's name for an input."""
    node = producer(node)
    if node.name in graph.input_labels:
        return f"the input {graph.input_labels[node.name]}"
    origin = graph.origins.get(node.name)
    return f"{node.name} ({origin})" if origin else node.name


def _described(op: fx.Node) -> str:
    def operand(node: fx.Node) -> str:
        return node.name if node.op == "call_function" else str([(str(s), s.stride) for s in specs_of(node)])

    arguments = fx.map_arg((op.args, dict(op.kwargs)), operand)
    return f"{op.name} {target_name(op)} {arguments} {[str(spec) for spec in specs_of(op)]}"
