"""Replays a graph's kernels as one CUDA graph, which saves launching them one by one.

A recording reads and writes fixed addresses. Inputs that stay where they are, such as weights, are read
in place, and others are copied in. Outputs are handed out without a copy, so a recording is replayed only
once the caller has let go of its last outputs. Until then another one serves, or the plain function.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from explorer.execute.launching.stream_capture import capturing, replay
from explorer.graph.spec import TensorSpec
from explorer.torch_internals import Boxed, storage_users, version_of

MAX_RECORDINGS = 3  # each holds the memory of one whole run

_Places = tuple[int | None, ...]  # the address that each input is read at, or None if it is copied in


class Replayer:
    """Runs a graph's function by recording it as a CUDA graph, and replaying that.

    A backward graph names its `forward`, and reads in place what that one's recordings saved.
    """

    def __init__(self, run: Boxed, device: torch.device, forward: Replayer | None = None) -> None:
        self._run, self._device, self._forward = run, device, forward
        self._addresses: list[int] | None = None
        self._moving: set[int] = set()
        self._places: _Places | None = None
        self._recordings: list[_Recording] = []
        self.held: set[int] = set()  # the addresses of the recordings' outputs

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        addresses = [tensor.data_ptr() for tensor in inputs]
        if self._addresses is None:  # kernels compile in this call, which a recording cannot contain
            self._addresses = addresses
            return self._run(inputs)
        if addresses != self._addresses or self._places is None:
            self._places = self._placed(addresses, self._addresses)
            self._addresses = addresses
        for recording in self._recordings:
            if recording.places == self._places and recording.is_free():
                return recording.replay(inputs)
        if self._forward:
            held = self._forward.held
            self._recordings = [recording for recording in self._recordings if recording.borrowed <= held]
        if len(self._recordings) == MAX_RECORDINGS:
            return self._run(inputs)
        recording = _Recording(self._run, inputs, self._places, self._borrowed(addresses), self._device)
        self._recordings.append(recording)
        self.held |= recording.output_addresses
        return recording.replay(inputs)

    def _borrowed(self, addresses: list[int]) -> set[int]:
        return self._forward.held.intersection(addresses) if self._forward else set()

    def _placed(self, addresses: list[int], before: list[int]) -> _Places:
        borrowed = self._borrowed(addresses)
        moved = {at for at, address in enumerate(addresses) if address != before[at] and address not in borrowed}
        if not moved <= self._moving:
            self._moving |= moved
            self._recordings.clear()
            self.held.clear()
        return tuple(
            None if at in self._moving and address not in borrowed else address for at, address in enumerate(addresses)
        )


class _Recording:
    """One CUDA graph, with the memory that it reads its copied inputs from and writes its outputs to."""

    def __init__(
        self, run: Boxed, inputs: list[Any], places: _Places, borrowed: set[int], device: torch.device
    ) -> None:
        self.places, self.borrowed = places, borrowed
        with torch.inference_mode(False), torch.no_grad():
            self._buffers = {at: _buffer_for(inputs[at]) for at, place in enumerate(places) if place is None}
            given = [self._buffers.get(at, tensor) for at, tensor in enumerate(inputs)]
            versions = {at: version_of(buffer) for at, buffer in self._buffers.items()}
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.device(device):
                torch.cuda.synchronize()
                torch.cuda.empty_cache()  # a capture cannot use cached memory, or give any back
                with torch.cuda.stream(torch.cuda.Stream()), capturing(self._graph, "thread_local"):
                    outputs = list(run(list(given)))
        self._written = [(at, given[at]) for at, version in versions.items() if version_of(given[at]) != version]
        distinct = {id(output): output for output in outputs}
        self._order = list(map(list(distinct).index, map(id, outputs))) if len(distinct) < len(outputs) else None
        self._sources = [_source_of(output, given) for output in distinct.values()]
        self._buffers = {at: _stored_part(buffer) for at, buffer in self._buffers.items()}
        own = [t for t in distinct.values() if isinstance(t, torch.Tensor) and _input_under(t, given) is None]
        self.output_addresses = {output.data_ptr() for output in own}
        self._storages = [output.untyped_storage() for output in own]
        self._own_users = list(map(storage_users, self._storages))

    def is_free(self) -> bool:
        """Whether the caller has let go of all outputs of the last replay."""
        return list(map(storage_users, self._storages)) == self._own_users

    def replay(self, inputs: list[Any]) -> list[Any]:
        for at, buffer in self._buffers.items():
            buffer.copy_(inputs[at] if buffer.shape == inputs[at].shape else _stored_part(inputs[at]))
        replay(self._graph)
        for at, buffer in self._written:
            inputs[at].copy_(buffer)
        outputs = [source(inputs) for source in self._sources]
        inputs.clear()
        return [outputs[at] for at in self._order] if self._order else outputs


def _buffer_for(tensor: torch.Tensor) -> torch.Tensor:
    """Makes the memory that an input is copied into. A constant on the CPU keeps its values, which recording reads."""
    return tensor.clone() if tensor.is_cpu else TensorSpec.of(tensor).empty()


def _source_of(output: Any, given: list[Any]) -> Callable[[list[Any]], Any]:
    """Gives the function with which a replay finds an output, from the inputs of its own call."""
    if not isinstance(output, torch.Tensor):
        return lambda _: output
    at = _input_under(output, given)
    if at is None:
        return lambda _: output.data  # a new user of the memory, which `is_free` counts
    if output is given[at]:
        return operator.itemgetter(at)
    shape, stride, offset = output.shape, output.stride(), output.storage_offset() - given[at].storage_offset()
    return lambda inputs: inputs[at].as_strided(shape, stride, inputs[at].storage_offset() + offset)


def _input_under(output: torch.Tensor, given: list[Any]) -> int | None:
    """Finds the input that `output` is, or else the first that it shares memory with."""
    sharing = [at for at, tensor in enumerate(given) if output.untyped_storage() is tensor.untyped_storage()]
    return next((at for at in sharing if output is given[at]), sharing[0] if sharing else None)


def _stored_part(tensor: torch.Tensor) -> torch.Tensor:
    """Views the tensor without the repeats of its expanded dimensions, which cannot be written to."""
    shape = [size if step else min(size, 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(shape, tensor.stride())
