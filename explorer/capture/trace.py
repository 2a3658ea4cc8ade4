"""Traces a call through AOT Autograd, and leaves the user's tensors and state as they were."""

from __future__ import annotations

import contextlib
import operator
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from explorer.capture.aot import AotTrace
from explorer.capture.call import Call, callable_name, name_and_place
from explorer.capture.graph import Graph
from explorer.capture.outputs import Outputs
from explorer.capture.refusals import Refusal, failure
from explorer.capture.runtime import Runtime
from explorer.capture.state import is_plain_value
from explorer.capture.tracer import MAX_OPS, Retrace, Tracer, too_many_ops
from explorer.errors import ExplorerError, warn
from explorer.torch_internals import Boxed, pytree
from explorer.torch_internals.dynamo import pretend_compiling

_MAX_ATTEMPTS = 8


@dataclass(frozen=True, eq=False)
class Capture:
    graphs: Mapping[str, Graph]
    outputs: Outputs
    strays: list[torch.Tensor]
    runtime: Runtime

    @property
    def has_effects(self) -> bool:
        return self.runtime.has_effects

    def run(self, call: Call, runners: Mapping[str, Boxed]) -> Any:
        return self.outputs.deliver(call, self.runtime.run(call.tensors + self.strays, runners))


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
            raise refusal.error from None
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
        self.outputs: Outputs

    def run(self) -> Capture:
        aot = AotTrace(self.tensors, self.names, self.call.arguments(), self.tracer.origins, self.recompute)
        try:
            with self._random_state_kept():
                aot.run(self.flat_fn, self.backward)
        finally:
            self.call.state.restore()
        runtime = aot.runtime(self.outputs.count)
        if sum(len(graph.ops) for graph in runtime.graphs.values()) > MAX_OPS:
            raise Refusal(ExplorerError(too_many_ops()))
        return Capture(runtime.graphs, self.outputs, self.strays, runtime)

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
                raise Refusal(ExplorerError(_opaque_output(self.call.fn, leaf)))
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


def _opaque_output(fn: Any, leaf: object) -> str:
    way_out = "Pass use_cache=False." if "Cache" in type(leaf).__name__ else "Return them in a tuple, list or dict."
    return f"{name_and_place(fn)} returns a {type(leaf).__name__}, which cannot be taken apart into tensors. {way_out}"
