"""A function of flat tensors to functional forward and backward graphs, through AOT Autograd."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn
from torch.fx import traceback as fx_traceback

from explorer.capture.runtime.calling import Aliasing, Runtime, Switch, WriteBack
from explorer.capture.runtime.overlaps import Merger, overlapping_groups
from explorer.capture.runtime.plain import PlainOutputs
from explorer.capture.runtime.slice_copies import pack_slice_copies
from explorer.capture.runtime.writes import copy_marks, mark_copied_when_saved, mark_in_place
from explorer.capture.tracing.as_eager import is_run_by_eager, rewrite_as_eager
from explorer.capture.tracing.joint import is_autograd_no_op, is_gradient_op
from explorer.capture.tracing.on_card import pretending
from explorer.capture.tracing.recompute import is_saved_anyway, save_less, untie
from explorer.graph.cards import Card
from explorer.graph.ops import Graph, is_op, producer
from explorer.graph.origin import Origin
from explorer.torch_internals import Boxed
from explorer.torch_internals.autograd import (
    Halves,
    aot_trace,
    input_position,
    is_restrided,
    is_written,
    meta_gradients,
    tangent_places,
    written_inputs,
)
from explorer.torch_internals.checkpoints import checkpoints_marked
from explorer.torch_internals.fake_cuda import retarget
from explorer.torch_internals.flex import flex_attention_traced
from explorer.torch_internals.graph_text import no_python_written
from explorer.torch_internals.merging_repeats import inductor_left_unloaded
from explorer.torch_internals.split_shortcuts import split_shortcuts
from explorer.torch_internals.threads import compiled_functions_eager
from explorer.torch_internals.triton_kernels import name_after_kernels, triton_launches_as_ops

FlatFn = Callable[..., list[torch.Tensor]]


class _Overlap(Exception):
    """The program writes to inputs that share memory, so the trace starts again with those merged."""

    def __init__(self, groups: list[list[int]]) -> None:
        self.groups = groups


@dataclass(frozen=True)
class _Effects:
    """What a program does to its inputs and to the grad mode, which its graphs do not show."""

    need_grad: set[int]  # the inputs that do when it ends
    restrides: bool
    returns_written: bool  # an output shares the memory of an input that is written
    inputs_returned: dict[int, int]
    views_returned: dict[int, int]
    leaves_grad: bool | None

    @classmethod
    def of(
        cls,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        written: set[int],
        merged: dict[int, int],
        leaves_grad: bool | None,
    ) -> _Effects:
        """Reads them from the traced tensors. `merged` gives the position of each merged tensor, by its id."""
        storages = {tensor.untyped_storage(): at for at, tensor in enumerate(inputs)}
        under = {n: storages[t.untyped_storage()] for n, t in enumerate(outputs) if t.untyped_storage() in storages}
        return cls(
            {at for at, tensor in enumerate(inputs) if tensor.requires_grad},
            any(map(is_restrided, inputs)),
            not written.isdisjoint(under.values()),
            {n: merged[id(t)] for n, t in enumerate(outputs) if id(t) in merged},
            {n: at for n, at in under.items() if outputs[n] is not inputs[at] and outputs[n].grad_fn is not None},
            leaves_grad,
        )


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride()


class AotTrace:
    """Traces a function of flat tensors. A subclass overrides `_hand_over` to trace it with something else.

    `arguments` are the ids of the tensors that were passed, and `card` is one to pretend. Nodes are stamped with an
    index into `origins`.
    """

    def __init__(
        self,
        tensors: list[torch.Tensor],
        names: list[str],
        arguments: Container[int],
        origins: Sequence[Origin],
        recompute: bool,
        card: Card | None = None,
    ) -> None:
        self.card = card
        self.tensors, self.names, self.arguments = tensors, names, arguments
        self.origins, self.recompute = origins, recompute
        self.modules: dict[str, fx.GraphModule] = {}
        self.returned: int | None = None  # forward outputs that are not saved for backward
        self.forward_by_number: dict[int, str] = {}
        self._as_eager: Halves | None = None
        self._switch = Switch()
        self._merger: Merger | None = None
        self._read_by_gradients: set[str] = set()

    def run(self, flat_fn: FlatFn, backward: bool, *, grad_enabled: bool) -> None:
        """Traces `flat_fn`, which is called more than once, each time starting in the grad mode `grad_enabled`."""
        self._backward, self._grad_enabled = backward, grad_enabled
        try:
            self._trace(flat_fn)
        except _Overlap as overlap:
            self._merger = Merger(self.tensors, self.names, overlap.groups, backward)
            self._trace(flat_fn)

    def runtime(self, output_count: int) -> Runtime:
        """What calls the traced graphs. `output_count` is how many tensors `flat_fn` returned."""
        graphs = self._graphs()
        forward, effects = graphs["forward"], self._effects
        returned = len(forward.outputs) if self.returned is None else self.returned
        has_tokens = len(forward.inputs) != len(self._positions)
        has_effects = returned != output_count or has_tokens

        written = written_inputs(forward.module.graph)
        inputs = {input_position(node): node for node in forward.inputs}
        in_place = set()
        if not (has_tokens or effects.restrides):
            for at, updated in zip(written, forward.outputs, strict=False):
                is_tracked = "backward" in graphs and at in effects.need_grad
                if not is_tracked and mark_in_place(inputs[at], updated, forward.saved):
                    in_place.add(at)
        if forward.eager:
            copy_marks(forward, forward.eager)
        write_back = None
        if "backward" in graphs:
            self._switch.tangents = tangent_places(forward.module.graph, graphs["backward"].module.graph)
            changing = {inputs[at] for at in written} | (self._buffers(forward) - self._saved_by_eager(forward))
            mark_copied_when_saved(forward.module.graph, returned, changing)
        is_simple = not (has_tokens or effects.restrides or effects.returns_written)
        if written and is_simple and ("backward" not in graphs or effects.need_grad.isdisjoint(written)):
            write_back = WriteBack(forward, written, in_place)
        only_writes = write_back and returned == output_count + len(written)
        plain = PlainOutputs.of(graphs, len(written), returned) if only_writes or not has_effects else None

        views = effects.views_returned if self._backward and "backward" not in graphs else {}
        aliasing = Aliasing(self._merger, effects.inputs_returned, views) if self._merger or views else None
        unread = () if has_tokens else self._unread(graphs, written)
        untracked = None if self._backward else tuple(self._positions[at] for at in written)
        return Runtime(
            graphs,
            has_effects,
            plain,
            write_back,
            aliasing,
            effects.leaves_grad,
            unread,
            untracked,
            self._wrapped,
            self._switch,
        )

    def _unread(self, graphs: dict[str, Graph], written: Container[int]) -> tuple[int, ...]:
        """The inputs that need a gradient and play no part.

        Pruning leaves one: the last call's weight, which a hook replaces before it is used.
        """
        if "backward" not in graphs or self._merger:
            return ()
        inputs = enumerate(zip(graphs["forward"].inputs, graphs["backward"].outputs, strict=False))
        idle = (at for at, (node, gradient) in inputs if not node.users and gradient is None and at not in written)
        return tuple(at for at in idle if self.tensors[at].requires_grad)

    @property
    def _positions(self) -> Sequence[int]:
        """For each input of the graph, its position among `tensors`."""
        return self._merger.kept if self._merger else range(len(self.tensors))

    def _trace(self, flat_fn: FlatFn) -> None:
        tensors = self._merger.merged(self.tensors) if self._merger else self.tensors
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(self._backward),
            compiled_functions_eager(),
            fx_traceback.preserve_node_meta(),
            meta_gradients() if any(tensor.is_meta for tensor in self.tensors) else contextlib.nullcontext(),
            pretending(self.card),
            checkpoints_marked(),
            triton_launches_as_ops(),
        ):
            self._hand_over(functools.partial(self._run_pass, flat_fn), tensors)

    def _hand_over(self, flat_fn: FlatFn, tensors: Sequence[torch.Tensor]) -> None:
        def keep(name: str, module: fx.GraphModule, run: Boxed) -> Boxed:
            untie(module)
            if self.returned is None:  # there was no joint graph
                pack_slice_copies(module.graph)
                name_after_kernels(module.graph)
            self.modules[name] = module
            if self.card:
                retarget(module.graph)
            return lambda inputs: run(inputs)

        with no_python_written(), split_shortcuts(), inductor_left_unloaded():
            self._wrapped = aot_trace(
                flat_fn,
                tensors,
                on_forward=lambda module: keep("forward", module, self._switch.forward),
                on_backward=lambda module: keep("backward", module, self._switch.backward),
                on_joint=self._on_joint,
                recompute=self.recompute,
            )

    def _run_pass(self, flat_fn: FlatFn, *given: torch.Tensor) -> list[torch.Tensor]:
        """Runs one pass of the program. The first also notes its effects, since later ones may be given clones."""
        traced = self._merger.split(given) if self._merger else given
        before = list(map(_geometry, traced))
        real = dict(zip(map(id, traced), self.tensors, strict=True))
        with torch.set_grad_enabled(self._grad_enabled), flex_attention_traced(real):
            outputs = flat_fn(*traced)
            leaves_grad = None if torch.is_grad_enabled() == self._grad_enabled else not self._grad_enabled
        if not hasattr(self, "_effects"):
            written = {at for at, tensor in enumerate(given) if is_written(tensor)}
            if not self._merger and (groups := overlapping_groups(self.tensors, written)):
                raise _Overlap(groups)
            merged = {id(t): at for at, t in enumerate(traced) if self._merger and self._merger.is_merged(at)}
            for at in merged.values():
                if self._merger and _geometry(traced[at]) != before[at]:
                    raise self._merger.refusal(at, "it changes the shape or strides of one in place")
            self._effects = _Effects.of(given, outputs, written, merged, leaves_grad)
        return outputs

    def _buffers(self, forward: Graph) -> set[fx.Node]:
        """The inputs that are buffers. One may change before backward, and through `.data` autograd misses that."""
        tensors = {
            node: self.tensors[self._positions[input_position(node) or 0]]
            for node in forward.inputs
            if node.name in forward.state_inputs
        }
        return {node for node, t in tensors.items() if not (t.requires_grad or isinstance(t, nn.Parameter))}

    def _saved_by_eager(self, forward: Graph) -> set[fx.Node]:
        return {node for node in forward.inputs if node.name in self._read_by_gradients}

    def _on_joint(self, joint: fx.GraphModule, returned: int, split_as_eager: Callable[[], Halves]) -> None:
        self.returned = returned
        name_after_kernels(joint.graph)
        if self.card:
            retarget(joint.graph)
        for node in list(joint.graph.nodes):
            if is_autograd_no_op(node):  # it would cut partitions
                node.replace_all_uses_with(node.args[0])
                joint.graph.erase_node(node)
            elif is_op(node) and "seq_nr" in node.meta and not is_gradient_op(node):
                self.forward_by_number.setdefault(node.meta["seq_nr"], node.name)
        pack_slice_copies(joint.graph)
        inputs = joint.graph.find_nodes(op="placeholder")
        self._read_by_gradients = {node.name for node in inputs if is_saved_anyway(node)}
        self._as_eager = split_as_eager()
        rewrite_as_eager(self._as_eager[0].graph, self._as_eager[1].graph, returned)
        if self.recompute:
            save_less(joint.graph)
        joint.recompile()

    def _graphs(self) -> dict[str, Graph]:
        graphs = self._graphs_of(self.modules["forward"], self.modules.get("backward"))
        if not (self._as_eager and "backward" in graphs):
            return graphs
        return {name: replace(graphs[name], eager=eager) for name, eager in self._graphs_of(*self._as_eager).items()}

    def _graphs_of(self, module: fx.GraphModule, backward_module: fx.GraphModule | None) -> dict[str, Graph]:
        labels, state_inputs = self._inputs(module.graph)
        origins = self._origins(module.graph)
        written = len(written_inputs(module.graph))
        forward = Graph("forward", module, labels, frozenset(state_inputs), origins, written=written)
        if backward_module is None:
            return {"forward": forward}

        outputs: Any = module.graph.output_node().args[0]
        saved = tuple(outputs[self.returned :])
        forward = replace(forward, saved=saved)
        module = backward_module
        # A plain split leaves an unused copy of each of forward's random ops here, attention among them.
        module.graph.eliminate_dead_code(
            lambda node: bool(node.users) or is_run_by_eager(node) or node.is_impure(impure_random=is_gradient_op(node))
        )
        inputs = module.graph.find_nodes(op="placeholder")
        labels = {node.name: node.name.replace("tangents_", "grad_output") for node in inputs}
        for node, kept in zip(inputs, saved, strict=False):
            labels[node.name] = forward.input_labels.get(kept.name, producer(kept).name)
        forward_ops = {}
        for node in filter(is_op, module.graph.nodes):
            if node.meta.get("seq_nr") in self.forward_by_number:
                is_recomputed = not is_gradient_op(node)
                forward_ops[node.name] = node.name if is_recomputed else self.forward_by_number[node.meta["seq_nr"]]
        backward = Graph(
            "backward", module, labels, forward.state_inputs, self._origins(module.graph), forward_ops, saved
        )
        return {"forward": forward, "backward": backward}

    def _inputs(self, graph: fx.Graph) -> tuple[dict[str, str], set[str]]:
        """What the user calls each of a graph's inputs, and which of them are state."""
        labels, state_inputs = {}, set()
        for node in graph.find_nodes(op="placeholder"):
            position = input_position(node)
            position = None if position is None else self._positions[position]
            labels[node.name] = node.name if position is None else self.names[position]
            if position is not None and id(self.tensors[position]) not in self.arguments:
                state_inputs.add(node.name)
        return labels, state_inputs

    def _origins(self, graph: fx.Graph) -> dict[str, Origin]:
        origins = {}
        for node in graph.nodes:
            stamp = node.meta.get("custom", {}).get("origin")
            if stamp is not None:
                origins[node.name] = self.origins[stamp]
            elif inherited := [origins[arg.name] for arg in node.all_input_nodes if arg.name in origins]:
                origins[node.name] = inherited[-1]  # gradient sums and replayed views have no call of their own
        return origins
