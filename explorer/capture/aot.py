"""A function of flat tensors to functional forward and backward graphs, through AOT Autograd."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import traceback as fx_traceback

from explorer.capture.graph import Graph, Origin, is_op, producer
from explorer.capture.plain import Plain
from explorer.capture.relu_masks import save_less_for_relu
from explorer.capture.runtime import Runtime, Switch
from explorer.torch_internals import Boxed
from explorer.torch_internals.autograd import aot_trace, input_position, meta_gradients


class AotTrace:
    """`arguments` are the ids of the tensors that were passed. Nodes are stamped with an index into `origins`."""

    def __init__(
        self,
        tensors: list[torch.Tensor],
        names: list[str],
        arguments: Container[int],
        origins: Sequence[Origin],
        recompute: bool,
    ) -> None:
        self.tensors, self.names, self.arguments = tensors, names, arguments
        self.origins, self.recompute = origins, recompute
        self.modules: dict[str, fx.GraphModule] = {}
        self.returned: int | None = None  # forward outputs that are not saved for backward
        self.forward_by_number: dict[int, str] = {}
        self._switch = Switch()

    def run(self, flat_fn: Callable[..., list[torch.Tensor]], backward: bool) -> None:
        """`flat_fn` is called more than once."""

        def keep(name: str, module: fx.GraphModule, run: Boxed) -> Boxed:
            self.modules[name] = module
            return lambda inputs: run(inputs)

        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(backward),
            torch.compiler.set_stance("force_eager"),
            fx_traceback.preserve_node_meta(),
            meta_gradients() if any(tensor.is_meta for tensor in self.tensors) else contextlib.nullcontext(),
        ):
            self._wrapped = aot_trace(
                flat_fn,
                self.tensors,
                on_forward=lambda module: keep("forward", module, self._switch.forward),
                on_backward=lambda module: keep("backward", module, self._switch.backward),
                on_joint=self._on_joint,
                recompute=self.recompute,
            )

    def runtime(self, output_count: int) -> Runtime:
        """`output_count` is how many tensors `flat_fn` returned."""
        graphs = self._graphs()
        forward = graphs["forward"]
        returned = len(forward.outputs) if self.returned is None else self.returned
        has_effects = returned != output_count or len(forward.inputs) != len(self.tensors)
        plain = None if has_effects else Plain.of(graphs, returned)
        return Runtime(graphs, has_effects, plain, self._wrapped, self._switch)

    def _on_joint(self, joint: fx.GraphModule, returned: int) -> None:
        self.returned = returned
        for node in list(joint.graph.nodes):
            # Autograd wraps what it saves in no-ops. They are not the user's, and would cut partitions.
            is_no_op = node.target in (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
            if is_no_op and all(user.op != "output" for user in node.users):
                node.replace_all_uses_with(node.args[0])
                joint.graph.erase_node(node)
            elif is_op(node) and "seq_nr" in node.meta and node.meta.get("partitioner_tag") != "is_backward":
                self.forward_by_number.setdefault(node.meta["seq_nr"], node.name)
        if self.recompute:
            save_less_for_relu(joint.graph)
        joint.recompile()

    def _graphs(self) -> dict[str, Graph]:
        module = self.modules["forward"]
        labels, state_inputs = {}, set()
        for node in module.graph.find_nodes(op="placeholder"):
            position = input_position(node)
            labels[node.name] = node.name if position is None else self.names[position]
            if position is not None and id(self.tensors[position]) not in self.arguments:
                state_inputs.add(node.name)
        origins = self._origins(module)
        if "backward" not in self.modules:
            return {"forward": Graph("forward", module, labels, frozenset(state_inputs), origins)}

        outputs: Any = module.graph.output_node().args[0]
        saved = tuple(outputs[self.returned :])
        forward = Graph("forward", module, labels, frozenset(state_inputs), origins, saved=saved)
        module = self.modules["backward"]
        module.graph.eliminate_dead_code()
        inputs = module.graph.find_nodes(op="placeholder")
        labels = {node.name: node.name.replace("tangents_", "grad_output") for node in inputs}
        for node, kept in zip(inputs, saved, strict=False):
            labels[node.name] = forward.input_labels.get(kept.name, producer(kept).name)
        forward_ops = {
            node.name: self.forward_by_number[node.meta["seq_nr"]]
            if node.meta.get("partitioner_tag") == "is_backward"
            else node.name  # recomputed
            for node in module.graph.nodes
            if is_op(node) and node.meta.get("seq_nr") in self.forward_by_number
        }
        backward = Graph("backward", module, labels, forward.state_inputs, self._origins(module), forward_ops, saved)
        return {"forward": forward, "backward": backward}

    def _origins(self, module: fx.GraphModule) -> dict[str, Origin]:
        origins = {}
        for node in module.graph.nodes:
            stamp = node.meta.get("custom", {}).get("origin")
            if stamp is not None:
                origins[node.name] = self.origins[stamp]
            elif inherited := [origins[arg.name] for arg in node.all_input_nodes if arg.name in origins]:
                origins[node.name] = inherited[-1]  # gradient sums and replayed views have no call of their own
        return origins
