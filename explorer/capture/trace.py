"""Traces a call through AOT Autograd, and leaves the user's tensors and state as they were."""

from __future__ import annotations

import contextlib
import operator
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import fx
from torch.fx import traceback as fx_traceback

from explorer.capture.call import Call, callable_name, name_and_place
from explorer.capture.graph import Graph, Origin, is_op, producer
from explorer.capture.plain import Plain
from explorer.capture.relu_masks import save_less_for_relu
from explorer.capture.runtime import Capture, Outputs, Switch
from explorer.capture.state import is_plain_value
from explorer.capture.tracer import MAX_OPS, Refusal, Retrace, Tracer, failure, too_many_ops
from explorer.errors import ExplorerError, warn
from explorer.torch_internals import Boxed, aot_trace, input_position, meta_gradients, pretend_compiling, pytree

_MAX_ATTEMPTS = 8


def trace(call: Call, *, backward: bool, recompute: bool = True) -> Capture:
    call.check_tensors()
    tracer = Tracer(call.state.module_paths)
    as_compiled = False
    for _ in range(_MAX_ATTEMPTS):
        attempt = _Attempt(call, tracer, backward, recompute)
        try:
            with pretend_compiling() if as_compiled else contextlib.nullcontext():
                capture = attempt.run()
        except Retrace:
            continue
        except Refusal as refusal:
            # Libraries often check their inputs' values in eager only. The eager path goes first, being the truth.
            if refusal.reads_data and not as_compiled:
                as_compiled = True
                continue
            raise ExplorerError(str(refusal)) from None
        except Exception as error:
            raise failure(error, call.args, attempt.tensors, attempt.names) from error
        if attempt.frozen:
            warn(
                f"{callable_name(call.fn)} changes Python state when it runs: {', '.join(attempt.frozen)}. "
                "That state is frozen at capture, and the compiled callable will not change it. "
                "Keep it in a tensor or a buffer, or update it outside the function.",
            )
        return capture
    raise ExplorerError(
        f"{callable_name(call.fn)} uses a tensor that is made anew on each call, outside torch's view "
        "(torch.from_numpy does this). Pass it as an input, or make it with torch.tensor(...)."
    )


class _Attempt:
    """One run of AOT Autograd, which calls `flat_fn` more than once."""

    def __init__(self, call: Call, tracer: Tracer, backward: bool, recompute: bool) -> None:
        self.call, self.tracer, self.backward, self.recompute = call, tracer, backward, recompute
        self.strays = list(tracer.strays.values())
        self.tensors = call.tensors + self.strays
        self.names = call.tensor_names() + [f"constant{index}" for index in range(len(self.strays))]
        self.frozen: dict[str, None] = {}
        self.modules: dict[str, fx.GraphModule] = {}
        self.returned: int | None = None  # forward outputs that are not saved for backward
        self.forward_by_number: dict[int, str] = {}
        self.outputs: Outputs

    def run(self) -> Capture:
        switch = Switch()

        def keep(name: str, module: fx.GraphModule, run: Boxed) -> Boxed:
            self.modules[name] = module
            return lambda inputs: run(inputs)

        try:
            with (
                self._random_state_kept(),
                torch.inference_mode(False),
                torch.set_grad_enabled(self.backward),
                torch.compiler.set_stance("force_eager"),
                fx_traceback.preserve_node_meta(),
                meta_gradients() if any(tensor.is_meta for tensor in self.tensors) else contextlib.nullcontext(),
            ):
                runtime = aot_trace(
                    self.flat_fn,
                    self.tensors,
                    on_forward=lambda module: keep("forward", module, switch.forward),
                    on_backward=lambda module: keep("backward", module, switch.backward),
                    on_joint=self._on_joint,
                    recompute=self.recompute,
                )
        finally:
            self.call.state.restore()
        graphs = self._graphs()
        if sum(len(graph.ops) for graph in graphs.values()) > MAX_OPS:
            raise Refusal(too_many_ops())
        forward = graphs["forward"]
        returned = len(forward.outputs) if self.returned is None else self.returned
        has_effects = returned != self.outputs.count or len(forward.inputs) != len(self.tensors)
        plain = None if has_effects else Plain.of(graphs, returned)
        return Capture(graphs, self.outputs, self.strays, has_effects, plain, runtime, switch)

    def flat_fn(self, *traced: torch.Tensor) -> list[torch.Tensor]:
        state = self.call.state
        stand_ins = dict(zip(map(id, self.tensors), traced, strict=True))
        # The stand-ins stay after this returns: checkpointing and custom backwards run user code later.
        state.restore()
        state.install(stand_ins)
        args, kwargs = self.call.rebuild(stand_ins)
        passed = pytree.tree_leaves((args, kwargs))
        self.tracer.begin(stand_ins)
        try:
            with self.tracer, torch.set_grad_enabled(self.backward or self.tracer.needs_grad):
                result = self.call.fn(*args, **kwargs)
            leaves, structure = pytree.tree_flatten(result, is_leaf=lambda value: isinstance(value, torch.Size))
            assigned, changed = state.changes(stand_ins)
            tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)] + list(assigned.values())
            tensors = [self.tracer.traced(tensor) for tensor in tensors]
        except Exception:
            self.tracer.finish()  # a pass that is no trace may fail for that reason alone
            raise
        self.tracer.finish()

        for leaf in leaves:
            if not (isinstance(leaf, (torch.Tensor, torch.Size)) or is_plain_value(leaf)):
                raise Refusal(_opaque_output(self.call.fn, leaf))
        after = pytree.tree_leaves((args, kwargs))
        if len(after) != len(passed) or not all(map(operator.is_, after, passed)):
            changed.append("a list or dict among its arguments")
        self.frozen.update(dict.fromkeys(changed))
        self.outputs = Outputs.of(leaves, structure, list(assigned))
        if self.backward:
            return tensors
        inputs = set(map(id, traced))
        return [
            t.detach() if t.grad_fn is not None and id(t) not in inputs and not t._is_view() else t for t in tensors
        ]

    @contextlib.contextmanager
    def _random_state_kept(self) -> Iterator[None]:
        python, array = random.getstate(), numpy.random.get_state()
        cards = sorted({tensor.device.index for tensor in self.tensors if tensor.is_cuda and torch.cuda.is_available()})
        seed = torch.initial_seed()
        try:
            with torch.random.fork_rng(cards, device_type="cuda"):
                yield
                if torch.initial_seed() != seed:
                    self.frozen["torch's seed"] = None
            if random.getstate() != python or not all(map(numpy.array_equal, numpy.random.get_state(), array)):
                self.frozen["the random numbers of Python or NumPy"] = None
        finally:
            random.setstate(python)
            numpy.random.set_state(array)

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
        arguments = set(map(id, self.call.leaves))
        labels, state_inputs = {}, set()
        for node in module.graph.find_nodes(op="placeholder"):
            position = input_position(node)
            labels[node.name] = node.name if position is None else self.names[position]
            if position is not None and id(self.tensors[position]) not in arguments:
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
                origins[node.name] = self.tracer.origins[stamp]
            elif inherited := [origins[arg.name] for arg in node.all_input_nodes if arg.name in origins]:
                origins[node.name] = inherited[-1]  # gradient sums and replayed views have no call of their own
        return origins


def _opaque_output(fn: Any, leaf: object) -> str:
    way_out = "Pass use_cache=False." if "Cache" in type(leaf).__name__ else "Return them in a tuple, list or dict."
    return f"{name_and_place(fn)} returns a {type(leaf).__name__}, which cannot be taken apart into tensors. {way_out}"
