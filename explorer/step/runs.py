"""Makes a step's runs, with the memory that is held around them, from a capture or from what a listener heard."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import fx, nn

from explorer.capture.call import Call
from explorer.capture.recording.allocations import Allocation
from explorer.capture.recording.listener import CallListener, GraphRun, Stretch
from explorer.capture.runtime.writes import memory_of
from explorer.capture.state.kept import kept_by
from explorer.graph.ops import Graph, is_op, producer, specs_of
from explorer.graph.runs import GRADIENTS, OTHER, WEIGHTS, Held, Run, results_of
from explorer.primitives.lowered import LoweredCapture, Subject
from explorer.primitives.memory import value_bytes
from explorer.torch_internals.autograd import input_position
from explorer.torch_internals.storages import allocated_bytes

_UNUSED = "not used by the step"


def captured_runs(subject: Subject, lowered: LoweredCapture) -> tuple[Run, ...]:
    """The caller holds the inputs throughout, and the results while backward runs."""
    forward, *backward = lowered.graphs.values()
    inputs = _captured_inputs(Call(subject.fn, subject.args, subject.kwargs, lowered.seen), forward)
    bases = [memory_of(value) if isinstance(value, fx.Node) else None for value in results_of(forward)]
    made = {base: Held(value_bytes(base), specs_of(base)[0], made=1) for base in bases if base and _is_made(base)}
    results = tuple(made.get(base) if base else None for base in bases)
    return (
        Run(forward.name, (0,), tuple(dict.fromkeys(inputs.values())), inputs, results),
        *(Run(graph.name, (1,), tuple(made.values()), {}, forward=0, is_assumed=True) for graph in backward),
    )


def _is_made(value: fx.Node) -> bool:
    return is_op(producer(value)) and bool(specs_of(value))


def _captured_inputs(call: Call, forward: Graph) -> dict[str, Held]:
    tensors = dict(zip(call.tensor_names(), call.tensors, strict=True))
    kinds = {id(each.tensor): each.kind for each in kept_by(call.state.objects)}
    by_place: dict[object, Held] = {}
    inputs = {}
    for node in filter(specs_of, forward.inputs):
        spec, name = specs_of(node)[0], forward.input_labels[node.name]
        if spec.device.type == "cpu" and forward.device.type != "cpu":
            continue
        tensor = tensors.get(name)
        is_trained = tensor is not None and tensor.requires_grad
        is_weight = isinstance(tensor, nn.Parameter) or (is_trained and node.name in forward.state_inputs)
        kind = kinds.get(id(tensor), WEIGHTS if is_weight else "")
        place = node if tensor is None else (tensor.untyped_storage(), tensor.storage_offset(), spec.nbytes)
        held = Held(value_bytes(node), spec, kind, name, is_trained=is_trained and kind == WEIGHTS)
        inputs[node.name] = by_place.setdefault(place, held)
    return inputs


def recorded_runs(
    listener: CallListener,
    timeline: Sequence[tuple[GraphRun | Stretch, Graph]],
    device: torch.device | None,
) -> tuple[Run, ...]:
    """What `timeline` has beyond the listener's own is assumed. With no `device`, all that was used is on one."""
    heard = set(listener.timeline)
    held = _held(listener, device, leaves_backward=any(item not in heard for item, _ in timeline))
    places = {item: at for at, (item, _) in enumerate(timeline)}
    runs = []
    for item, graph in timeline:
        if isinstance(item, Stretch) and item not in heard:
            runs.append(Run(graph.name, (item.start,) * len(graph.ops), (), {}, is_assumed=True))
        elif isinstance(item, Stretch):
            values = ((node.name, item.allocations[node.meta["value"]]) for node in graph.nodes if "value" in node.meta)
            memory = {name: held[allocation] for name, allocation in values if allocation in held}
            runs.append(Run(graph.name, tuple(item.ticks), (), memory, backward_ticks=frozenset(item.backward_ticks)))
        elif item.forward:
            runs.append(Run(graph.name, (item.start,), (), {}, (), places[item.forward], is_assumed=item not in heard))
        else:
            given = dict(enumerate(map(held.get, item.inputs)))
            memory = {node.name: found for node in graph.inputs if (found := given.get(input_position(node)))}  # type: ignore[arg-type]
            runs.append(Run(graph.name, (item.start,), (), memory, tuple(map(held.get, item.results))))
    return _with_held(runs, [*held.values(), *_unseen(listener, device)])


def _held(
    listener: CallListener, device: torch.device | None, *, leaves_backward: bool
) -> dict[Allocation | None, Held]:
    """All that is on a GPU counts. Elsewhere only the step's own does: what it used, and what is kept for that."""
    found: dict[Allocation | None, Held] = {}
    for each in listener.allocations.all:
        if device not in (None, each.device) or (each.maker is not None and each.freed is not None):
            continue
        if each.is_used or (each.weight and each.weight.is_used):
            if each.kind == GRADIENTS and leaves_backward and not each.is_used:
                continue  # the assumed backward pass makes it again
            name = each.weight.name if each.kind == GRADIENTS and each.weight else each.name
            found[each] = Held(each.nbytes, each.spec, each.kind, name, each.made, each.freed, each.is_trained)
        elif device in listener.owners.on_cards:
            found[each] = Held(each.nbytes, None if each.kind else each.spec, OTHER, _UNUSED, each.made, each.freed)
    return found


def _unseen(listener: CallListener, device: torch.device | None) -> list[Held]:
    """What a GPU's allocator had given out before the call, and no tensor that was seen accounts for."""
    if device not in listener.owners.on_cards:
        return []
    old = (each for each in listener.allocations.all if not each.made and each.device == device)
    rest = listener.owners.on_cards[device] - sum(allocated_bytes(each.nbytes) for each in old)
    return [Held(rest, None, OTHER, "workspaces and libraries' buffers")] if rest > 0 else []


def _with_held(runs: Sequence[Run], held: Sequence[Held]) -> tuple[Run, ...]:
    ends = list(itertools.accumulate((run.ticks[-1] for run in runs), max))
    by_run: Mapping[int, list[Held]] = {place: [] for place in range(len(runs) + 1)}
    for each in held:
        by_run[bisect.bisect_left(ends, each.made)].append(each)
    return tuple(run._replace(held=tuple(by_run[place])) for place, run in enumerate(runs))
