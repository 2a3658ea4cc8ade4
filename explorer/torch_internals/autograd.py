"""AOT Autograd, and the autograd engine."""

from __future__ import annotations

import contextlib
import logging
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._functorch.config
from torch import fx, nn
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._functorch import partitioners
from torch._functorch._aot_autograd import functional_utils, graph_compile
from torch._functorch._aot_autograd.descriptors import ForwardTokenAOTOutput, InputMutationAOTOutput, TangentAOTInput
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
from torch._subclasses.fake_tensor import (
    FakeTensor,
)
from torch.fx._lazy_graph_module import _make_graph_module
from torch.utils.checkpoint import CheckpointPolicy

from explorer.torch_internals import NEAREST_UPSAMPLING, SMOOTH_UPSAMPLING, Boxed, is_negative_zero, pytree
from explorer.torch_internals.mode_shortcuts import Shortcuts

next_autograd_number = torch.autograd._get_sequence_nr
copy_each = torch._foreach_copy_
add_each: Any = torch._foreach_add


def running_autograd_number() -> int:
    """During backward: the sequence number of the autograd node that is running."""
    return torch._C._current_autograd_node()._sequence_nr()  # type: ignore[no-any-return]


def fastest_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


@contextlib.contextmanager
def meta_gradients() -> Iterator[None]:
    """Under tracing, a composite op with a Python meta kernel, such as nll_loss, loses its gradient on meta tensors."""
    key = torch._C.DispatchKey
    packets = [getattr(torch.ops.aten, name) for name in list(torch.ops.aten)]
    composite = [
        op
        for op in {getattr(packet, overload) for packet in packets for overload in list(packet)}
        if isinstance(op, torch._ops.OpOverload) and key.Meta in op.py_kernels and key.AutogradMeta not in op.py_kernels
        if torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(key.CompositeImplicitAutograd)
    ]
    for op in composite:
        op.py_impl(key.AutogradMeta)(op.decompose)
    try:
        yield
    finally:
        for op in composite:
            del op.py_kernels[key.AutogradMeta]
            op._dispatch_cache.clear()


@contextlib.contextmanager
def _kept_whole() -> Iterator[None]:
    """Tracing would spell these ops out.

    Upsampling would become indexing and its gradient a scatter, and a shrink would round its bound unlike eager.
    """
    keys = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd
    packets = [getattr(torch.ops.aten, name) for name in (*NEAREST_UPSAMPLING, *SMOOTH_UPSAMPLING)]
    ops = [op for packet in packets for op in (packet.default, packet.vec)]
    ops += [torch.ops.aten.hardshrink.default, torch.ops.aten.softshrink.default]
    places = [(op, key) for op in ops for key in keys]
    places += [(packet.default, torch._C.DispatchKey.AutogradMeta) for packet in packets]  # from `meta_gradients`
    removed = [(op, key, op.py_kernels.pop(key)) for op, key in places if key in op.py_kernels]
    for op in ops:
        op._dispatch_cache.clear()
    try:
        yield
    finally:
        for op, key, kernel in removed:
            op.py_impl(key)(kernel)


def _one_hot(index: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    if index.dtype != torch.int64:
        raise RuntimeError("one_hot is only applicable to index tensor of type LongTensor.")
    classes = torch.arange(int(index.max()) + 1 if num_classes == -1 else num_classes, device=index.device)
    return (classes.index_select(0, index.reshape(-1)).view(*index.shape, 1) == classes).long()


@contextlib.contextmanager
def _errors_kept() -> Iterator[None]:
    """Tracing would drop a program's own assertion, and give zeros for a class that `one_hot` does not have."""
    assertion, impure = torch.ops.aten._assert_async.default, fx.node._side_effectful_functions
    with (
        mock.patch.object(fx.node, "_side_effectful_functions", impure | {assertion}),
        overridden(torch._C.DispatchKey.CompositeImplicitAutograd, {torch.ops.aten.one_hot.default: _one_hot}),
    ):
        yield


@contextlib.contextmanager
def overridden(key: Any, kernels: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Gives each op that kernel for a dispatch key. Only tracing sees it."""
    with contextlib.ExitStack() as stack:
        for op, kernel in kernels.items():
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels, {key: kernel}))
            op._dispatch_cache.clear()
        yield


Halves = tuple[fx.GraphModule, fx.GraphModule]


def _split_as_eager(joint: fx.GraphModule, inputs: Any, settings: dict[str, Any]) -> Halves:
    """A copy, cut so that backward computes nothing again. It is never run."""
    graph, copies = fx.Graph(), {}  # type: ignore[var-annotated]
    for node in joint.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta.pop("recompute", None)
    return default_partition(_make_graph_module(joint, graph), inputs, **settings)


def _keep_draws(joint: fx.Graph) -> None:
    """Save what a random op in a checkpoint gives. To draw it again, torch would wrap it in ops that no fuser takes."""
    for node in filter(partitioners.must_recompute, joint.nodes):
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            named = dict(zip((each.name for each in node.target._schema.arguments), node.args, strict=False))
            is_attention = any(each.name == "dropout_p" for each in node.target._schema.arguments)
            if not is_attention or (named | node.kwargs).get("dropout_p"):
                for kept in (node, *(user for user in node.users if user.target is operator.getitem)):
                    kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _keep_operands(joint: fx.Graph) -> None:
    """Save what goes into a checkpoint, as eager does."""
    for node in joint.nodes:
        if "checkpoint" in node.meta:
            for operand in node.all_input_nodes:
                if operand.op == "call_function" and "checkpoint" not in operand.meta:
                    operand.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def aot_trace(
    flat_fn: Callable[..., list[torch.Tensor]],
    tensors: Sequence[torch.Tensor],
    *,
    on_forward: Callable[[fx.GraphModule], Boxed],
    on_backward: Callable[[fx.GraphModule], Boxed],
    on_joint: Callable[[fx.GraphModule, int, Callable[[], Halves]], None],
    recompute: bool,
) -> Callable[..., Sequence[torch.Tensor]]:
    """Trace without running. The result applies input mutations, restores aliasing and hooks into autograd."""

    class Flat(nn.Module):
        def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
            shortcuts.add_to_active_modes()
            return flat_fn(*inputs)

        __call__ = forward  # or the hooks that a user has put on every module would run on this one

    def compiler(receive: Callable[[fx.GraphModule], Boxed]) -> Any:
        def compile_graph(module: fx.GraphModule, _inputs: Any) -> Boxed:
            run = receive(module)
            run._boxed_call = True  # type: ignore[attr-defined]
            return run

        return compile_graph

    def split(joint: fx.GraphModule, inputs: Any, **settings: Any) -> Any:
        on_joint(joint, settings["num_fwd_outputs"], lambda: _split_as_eager(joint, inputs, settings))
        _keep_draws(joint.graph)
        _keep_operands(joint.graph)
        # The search for repeated ops would take -0.0 for 0.0.
        arguments = pytree.tree_leaves([(node.args, node.kwargs) for node in joint.graph.nodes])
        merges_repeats = torch._functorch.config.cse and not any(map(is_negative_zero, arguments))
        with torch._functorch.config.patch(cse=merges_repeats):  # type: ignore[attr-defined]
            return (min_cut_rematerialization_partition if recompute else default_partition)(joint, inputs, **settings)

    settings = {"force_non_lazy_backward_lowering": True, "donated_buffer": True, "backward_pass_autocast": "off"}
    with (
        Shortcuts() as shortcuts,
        _kept_whole(),
        _errors_kept(),
        mock.patch.object(partitioners, "has_recomputable_rng_ops", lambda _: False),  # see `_keep_draws`
        torch._functorch.config.patch(settings),  # type: ignore[attr-defined]
        torch._dynamo.config.patch(error_on_nested_fx_trace=False),  # compiled parts are traced through
        # With the setting off, torch leaves the list unset, and backward then refuses retain_graph=True.
        mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: []),
        # torch logs a shape error in full before it raises it.
        mock.patch.object(logging.getLogger(FakeTensor.__module__), "disabled", True),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Error detected in ")  # forward's whole stack, before an error in backward
        return aot_module_simplified(Flat(), tensors, compiler(on_forward), compiler(on_backward), split)  # type: ignore


def input_position(placeholder: fx.Node) -> int | None:
    """Which of the traced tensors a placeholder stands for. An effect's token stands for none."""
    return getattr(placeholder.meta.get("desc"), "idx", None)


def output_position(tangent: fx.Node) -> int | None:
    """Which output a placeholder of the backward graph is the gradient of."""
    return getattr(getattr(tangent.meta.get("desc"), "output", None), "idx", None)


def tangent_places(forward: fx.Graph, backward: fx.Graph) -> dict[int, int]:
    """For each gradient among backward's inputs, which output of AOT Autograd's own function it belongs to."""
    outputs = [desc for desc in forward.output_node().meta["desc"] if not isinstance(desc, ForwardTokenAOTOutput)]
    inputs = (node.meta.get("desc") for node in backward.find_nodes(op="placeholder"))
    return {at: outputs.index(desc.output) for at, desc in enumerate(inputs) if isinstance(desc, TangentAOTInput)}


def formula_of(node: fx.Node) -> int | None:
    """The autograd node whose backward an op is part of. None between those, where gradients add up and hooks run."""
    return None if node.meta.get("is_gradient_acc") else node.meta.get("seq_nr")


def compiled_node(tensors: Iterable[Any], since: int) -> Any:
    """AOT Autograd's node in these tensors' histories, among those from the sequence number `since` on. Or None."""
    waiting = [tensor.grad_fn for tensor in tensors if isinstance(tensor, torch.Tensor)]
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node._sequence_nr() >= since:
            if node.name() == "CompiledFunctionBackward":
                return node
            waiting += (earlier for earlier, _ in node.next_functions)
    return None


def written_inputs(forward: fx.Graph) -> list[int]:
    """The traced tensors whose new values a forward graph returns, in the order of its outputs."""
    outputs = forward.output_node().meta["desc"]
    return [output.mutated_input.idx for output in outputs if isinstance(output, InputMutationAOTOutput)]  # type: ignore[attr-defined]


def returned_values(graph: fx.Graph) -> set[fx.Node]:
    """The outputs of a whole or joint graph, but for the new values of the inputs that it writes to."""
    output = graph.output_node()
    values, descs = pytree.tree_leaves(output.args), pytree.tree_leaves(output.meta["desc"])
    pairs = zip(values, descs, strict=True)
    return set(values) - {value for value, desc in pairs if isinstance(desc, InputMutationAOTOutput)}


def is_written(traced: torch.Tensor) -> bool:
    """While tracing: whether the program has written to this input's memory."""
    return functional_utils.has_data_mutation(traced)


def is_restrided(traced: torch.Tensor) -> bool:
    """While tracing: whether the program has changed this input's shape or strides, as `t_()` does."""
    return torch._functionalize_has_metadata_mutation(traced.elem)  # type: ignore[attr-defined, no-any-return]


def overlapping(tensors: list[torch.Tensor]) -> bool:
    """For tensors of one storage: whether AOT Autograd takes any two to share an element."""
    return len(compute_overlapping_tensors(tensors, symbolic=False)) > 1


def view_again(view: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    """The same view of `base`, which autograd knows to be one."""
    return functional_utils.gen_alias_from_base(base, view, True, replay_views=False)
