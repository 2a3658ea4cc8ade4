"""Takes a function through `compile_fx`, as torch.compile does with a graph of Dynamo's. Nothing is built or run."""

from __future__ import annotations

import contextlib
import copy
import logging
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch._dynamo.repro.after_aot
from torch import fx, nn
from torch._dynamo.backends import common
from torch._dynamo.utils import counters
from torch._inductor import compile_fx, config, metrics
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.fx_passes import joint_graph
from torch._inductor.graph import GraphLowering
from torch.fx import traceback as fx_traceback

from explorer.torch_internals.fake_cuda import retarget
from explorer.torch_internals.flex import flex_attention_as_one_call
from explorer.torch_internals.graph_text import no_python_written
from explorer.torch_internals.mode_shortcuts import Shortcuts
from explorer.torch_internals.scheduler.absent_card import absent_card
from explorer.torch_internals.scheduler.schedule import Compilation, Schedule, stamps_in
from explorer.torch_internals.scheduler.shortcuts.taken import shortcuts_taken
from explorer.torch_internals.scheduler.stamps import decompose, rewrites_stamped
from explorer.torch_internals.scheduler.watcher import SchedulerWatcher

_NO_CACHES = {"fx_graph_cache": False, "fx_graph_remote_cache": False, "compile_threads": 1}
_AOT = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False, "force_non_lazy_backward_lowering": True}


class _Done(BaseException):
    pass


def load_patterns() -> None:
    """Inductor registers its rewrites once for the process, so that must not happen while a card is pretended."""
    joint_graph.lazy_init()


def compile_without_building(
    flat_fn: Callable[..., list[torch.Tensor]],
    tensors: Sequence[torch.Tensor],
    *,
    static: list[int],
    card: Any,
    options: Mapping[str, Any],
    report: Callable[[str], None],
) -> Compilation:
    """`static` are the positions of parameters and buffers. `card` is given only where it is pretended."""
    found, watcher, outputs = Compilation(), SchedulerWatcher(), [0]

    class Flat(nn.Module):
        def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
            mode_shortcuts.add_to_active_modes()
            results = flat_fn(*inputs)
            outputs[0] = len(results)
            return results

        __call__ = forward

    def note_lost(stage: str, *graphs: fx.Graph) -> None:
        alive = set().union(*map(stamps_in, graphs))
        found.lost = {node.name: stage for node in found.traced.nodes if node.name not in alive} | found.lost

    def decomposed(module: fx.GraphModule, table: Any) -> None:
        report("Decomposing the ops")
        found.traced = module.graph
        decompose(module, table)
        if card:
            retarget(found.traced)
            retarget(module.graph)
        note_lost("decomposition", module.graph)
        report("Rewriting the graph")

    def joint_passes(
        module: fx.GraphModule, *args: Any, run: Any = compile_fx._recursive_joint_graph_passes, **kwargs: Any
    ) -> Any:
        result = run(module, *args, **kwargs)
        if stamps_in(module.graph):  # a subgraph has none
            note_lost("rewrite", module.graph)
        return result

    def aot(*args: Any, run: Any = common.aot_module_simplified, **settings: Any) -> Any:
        table, partition, inference = (
            settings.pop(key) for key in ("decompositions", "partition_fn", "inference_compiler")
        )

        def split(joint: fx.GraphModule, inputs: Any, **how: Any) -> Any:
            decomposed(joint, table)
            found.returned = how["num_fwd_outputs"]
            halves = partition(joint, inputs, **how | {"static_lifetime_input_indices": static})
            note_lost("split", *(half.graph for half in halves))
            return halves

        def infer(module: fx.GraphModule, inputs: Any) -> Any:
            decomposed(module, table)
            return inference(module, inputs)

        with fx_traceback.preserve_node_meta():
            run(*args, **settings, partition_fn=split, inference_compiler=infer)
        raise _Done

    def inner(module: fx.GraphModule, inputs: Any, **how: Any) -> Any:
        # A graph with no calls is passed through, and never reaches `build`.
        found.schedules["backward" if how.get("is_backward") else "forward"] = Schedule(module.graph)
        return compile_fx.compile_fx_inner(module, inputs, **how)

    def lower(graph: GraphLowering, *inputs: Any, run: Any = GraphLowering.run) -> Any:
        report(f"Lowering {_name_of(graph)}")
        return run(graph, *inputs)

    def build(graph: GraphLowering) -> Any:
        name = _name_of(graph)
        report(f"Scheduling {name}")
        found.schedules[name] = watcher.schedule(graph, lambda: report(f"Generating the source of {name}"))
        if graph.is_backward or found.returned is None:
            raise _Done
        graph.cache_key = ""
        return types.SimpleNamespace(call=lambda _: None)

    with (
        _unnoticed(),
        config.patch({**options, **_NO_CACHES}),
        torch._functorch.config.patch(_AOT),  # type: ignore[attr-defined]
        absent_card(card, found.guessed_padding) if card else contextlib.nullcontext(),
        Shortcuts() as mode_shortcuts,
        no_python_written(),
        shortcuts_taken(),
        watcher.watching(),
        rewrites_stamped(),
        flex_attention_as_one_call(),
        mock.patch.object(common, "aot_module_simplified", aot),
        mock.patch.object(compile_fx, "_recursive_joint_graph_passes", joint_passes),
        mock.patch.object(compile_fx, "get_num_model_outputs", lambda _: outputs[0]),
        mock.patch.object(GraphLowering, "run", lower),
        mock.patch.object(GraphLowering, "compile_to_module", build),
        contextlib.suppress(_Done),
    ):
        compile_fx.compile_fx(Flat(), list(tensors), inner)  # type: ignore[arg-type]
    note_lost("rewrite", *(schedule.graph for schedule in found.schedules.values()))
    return found


def _name_of(graph: GraphLowering) -> str:
    return "backward" if graph.is_backward else "forward"


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    """Torch's tallies stay as they were, no workers start, and no time goes into logs that nobody reads."""
    tallies = {name: copy.copy(value) for name, value in vars(metrics).items() if type(value) in (int, list)}
    with (
        mock.patch.dict(counters, copy.deepcopy(counters)),
        mock.patch.multiple(metrics, **tallies),
        mock.patch.object(AsyncCompile, "wakeup", lambda: None),
        mock.patch.object(torch._dynamo.repro.after_aot, "save_graph_repro", lambda *_, **__: None),
        mock.patch.object(fx.GraphModule, "print_readable", lambda *_, **__: ""),
        mock.patch.object(compile_fx, "_warn_tf32_disabled", lambda: None),
        mock.patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True),
        torch._dynamo.config.patch(error_on_nested_fx_trace=False),
        warnings.catch_warnings(action="ignore"),
    ):
        yield
