"""Records what one call of a partition launches, and which tensor each address among the arguments belongs to.

The call is captured in a CUDA graph, which runs nothing. The graph is only read, and never replayed.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from explorer.execute.launching.stream_capture import capturing
from explorer.execute.layout import Run
from explorer.execute.nvfuser.native.driver import KernelLaunch, Unsupported, Zeroing, is_device_address, work_in
from explorer.graph.spec import TensorSpec
from explorer.torch_internals.cuda import allocations_traced

_ALIGNMENT = 512  # that of torch's allocator


class Place(NamedTuple):
    """`offset` bytes into an input, an output or the workspace, which are numbered in that order."""

    tensor: int
    offset: int


@dataclass
class Command:
    """One launch or zeroing on the stream, and the tensors whose addresses it takes."""

    work: KernelLaunch | Zeroing
    places: dict[int, Place] = field(default_factory=dict)  # by the word of the arguments that holds the address
    random: int | None = None  # the word where the generator's state starts: pointer, seed, pointer, offset


@dataclass(frozen=True)
class LaunchRecording:
    commands: list[Command]
    workspace_bytes: int


class Block(NamedTuple):
    address: int
    nbytes: int
    place: Place

    def holds(self, address: int) -> bool:
        return 0 <= address - self.address < self.nbytes


def recorded(run: Run, inputs: Sequence[torch.Tensor]) -> LaunchRecording:
    inputs = _apart(inputs)
    graph, stream = torch.cuda.CUDAGraph(keep_graph=True), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())  # a capture resets the random state that graphs share
    given = [Block(t.data_ptr(), _span_bytes(t), Place(at, 0)) for at, t in enumerate(inputs)]
    results: list[torch.Tensor] = []
    try:
        with torch.cuda.stream(stream), capturing(graph, "relaxed"), allocations_traced() as events:
            results.extend(run(inputs))
        if not events:
            raise Unsupported("torch's caching allocator is off")
        # While the graph lives, since the random state that it points to goes with it.
        return placed(work_in(graph.raw_cuda_graph()), given, [tensor.data_ptr() for tensor in results], events)
    finally:
        del graph, results
        torch.cuda.empty_cache()  # nothing else can use what the capture allocated


def placed(
    work: Sequence[KernelLaunch | Zeroing],
    given: Sequence[Block],
    outputs: Sequence[int],
    events: Sequence[tuple[int, int]],
) -> LaunchRecording:
    """`events` are (address, bytes) for an allocation, and (address, 0) where one is freed.

    Freed memory is used again, so an address alone does not name a tensor. But nvFuser allocates just before a launch
    and frees just after it. So launches belong to one run of allocations until they have used all of them.
    """
    last = {address: at for at, (address, nbytes) in enumerate(events) if nbytes}
    if not last.keys() >= set(outputs):
        raise Unsupported("an output is not new memory")
    results = {last[address]: len(given) + at for at, address in enumerate(outputs)}
    live = {block.address: block for block in given}
    commands, waiting, workspace = [], iter(work), 0
    for is_allocation, run in itertools.groupby(enumerate(events), key=lambda event: event[1][1] > 0):
        unused = set()
        for at, (address, nbytes) in run:
            if not is_allocation:
                live.pop(address, None)
                continue
            place = Place(results[at], 0) if at in results else Place(len(given) + len(outputs), workspace)
            workspace += 0 if at in results else -(-nbytes // _ALIGNMENT) * _ALIGNMENT
            live[address] = Block(address, nbytes, place)
            unused.add(live[address])
        while unused:
            if (each := next(waiting, None)) is None:
                raise Unsupported("it allocates memory that no kernel uses")
            commands.append(_command(each, list(live.values()), unused))
    return LaunchRecording(commands + [_command(each, list(live.values()), set()) for each in waiting], workspace)


def _command(work: KernelLaunch | Zeroing, live: Sequence[Block], unused: set[Block]) -> Command:
    """Each argument of a kernel of nvFuser's has at most one address, at its start."""
    is_nvfusers = isinstance(work, KernelLaunch)
    if isinstance(work, KernelLaunch) and "nvfuser_" not in work.name:
        raise Unsupported("it has one of torch's kernels")
    words = {0: work.address} if isinstance(work, Zeroing) else {at: work.words[at] for at in work.starts}
    command, others = Command(work), []
    for at, word in words.items():
        if block := next((block for block in live if block.holds(word)), None):
            command.places[at] = Place(block.place.tensor, block.place.offset + word - block.address)
            if is_nvfusers:
                unused.discard(block)
        elif is_device_address(word):
            others.append(at)
    if len(others) == 2 and others[1] == others[0] + 2 and is_nvfusers:  # under capture that state is on the GPU
        command.random = others[0]
    elif others:
        raise Unsupported("it uses memory of nvFuser's own")
    return command


def _span_bytes(tensor: torch.Tensor) -> int:
    return TensorSpec.of(tensor).span * tensor.itemsize


def _apart(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """With a stand-in for each that shares memory with an earlier one, which on a later call it may not."""
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [t if storages.index(storages[at]) == at else TensorSpec.of(t).empty() for at, t in enumerate(tensors)]
