"""Launches a partition's compiled kernels through the driver, as nvFuser did on the first call.

nvFuser works out the same sizes and arguments on every call, which takes ten times as long as the launch.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from explorer.execute.kernel import Kernel
from explorer.execute.layout import Run
from explorer.execute.nvfuser.native.bridge import is_native_off
from explorer.execute.nvfuser.native.driver import Unsupported, Zeroing, library
from explorer.execute.nvfuser.native.recording import LaunchRecording, Place, recorded
from explorer.execute.nvfuser.native.targets import widest_vector_bytes
from explorer.execute.tuning.race import random_state_kept
from explorer.graph.spec import TensorSpec
from explorer.torch_internals.cuda import quickest_calls


def launched_directly(kernel: Kernel, inputs: Sequence[torch.Tensor], device: torch.device) -> Kernel:
    """The kernel as it is, with the reason, unless the direct launches give the very same bytes."""
    try:
        with torch.cuda.device(device):
            return replace(kernel, run=_checked(kernel.run, inputs, device), launch="direct")
    except (Unsupported, RuntimeError) as error:
        return replace(kernel, launch=f"through nvFuser ({str(error).partition(chr(10))[0]})")


def _checked(run: Run, inputs: Sequence[torch.Tensor], device: torch.device) -> Run:
    if is_native_off():
        raise Unsupported("native code is turned off")
    if any(tensor.data_ptr() % widest_vector_bytes(device) for tensor in inputs):
        raise Unsupported("an input is not aligned")
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    with random_state_kept(device):
        start = generator.get_offset()
        expected = run(inputs)
        drawn = generator.get_offset() - start
    with random_state_kept(device):
        recording = recorded(run, inputs)
    if any(command.random is not None for command in recording.commands) != bool(drawn):
        raise Unsupported("its random state was not found")
    source, namespace = _source(recording, [*map(TensorSpec.of, inputs)], [*map(TensorSpec.of, expected)], drawn)
    namespace |= quickest_calls() | {"generator": generator, "lock": threading.Lock(), "otherwise": _refuse}
    exec(compile(source, "<launches>", "exec"), namespace)
    with random_state_kept(device):
        if not all(map(_same_bytes, namespace["run"](inputs), expected)):
            raise Unsupported("direct launches gave other values")
    namespace["otherwise"] = run  # it also keeps the kernels loaded
    return namespace.pop("run")  # type: ignore[no-any-return]


def _source(
    recording: LaunchRecording, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], drawn: int
) -> tuple[str, dict[str, Any]]:
    """A partition writes only new tensors, so at any point `otherwise` can start again."""
    device = torch.cuda.current_device()
    names: dict[str, Any] = {"launch": library().cuLaunchKernelEx, "zero": library().cuMemsetD8Async, "torch": torch}
    given, made = range(len(inputs)), range(len(inputs), len(inputs) + len(outputs))
    lines = [f"[{', '.join(f't{at}' for at in given)}] = inputs", *(f"p{at} = t{at}.data_ptr()" for at in given)]
    alignment = widest_vector_bytes(torch.device("cuda", device))
    misfits = [f"current_device() != {device}", f"({' | '.join(f'p{at}' for at in given) or 0}) % {alignment}"]
    misfits += [f"t{at}.stride() != {spec.stride}" for at, spec in enumerate(inputs) if spec.shape]
    if drawn:
        misfits.append("is_capturing()")
    lines.append(f"if {' or '.join(misfits)}: return otherwise(inputs)")
    empties = [(spec.shape, spec.stride, spec.dtype) for spec in outputs]
    if recording.workspace_bytes:
        empties.append(((recording.workspace_bytes,), (1,), torch.uint8))
    for at, empty in enumerate(empties, len(inputs)):
        lines += [f"t{at} = empty{empty}", f"p{at} = t{at}.data_ptr()"]
    lines += [f"stream = current_stream({device})", "with lock:"]
    if drawn:
        lines += ["    seed, offset = generator.initial_seed(), generator.get_offset()"]
        lines += [f"    generator.set_offset(offset + {drawn})"]
    for number, command in enumerate(recording.commands):
        if isinstance(work := command.work, Zeroing):
            call = f"zero({_address(command.places[0])}, 0, {work.nbytes}, stream)"
        else:
            names[f"words{number}"] = words = memoryview(work.words).cast("B").cast("Q")
            names[f"config{number}"] = work.config
            names[f"call{number}"] = ctypes.byref(work.config), work.function, work.arguments(), None
            lines += (f"    words{number}[{at}] = {_address(place)}" for at, place in command.places.items())
            if command.random is not None:
                at = command.random
                words[at] = words[at + 2] = 0
                lines.append(f"    words{number}[{at + 1}], words{number}[{at + 3}] = seed, offset + {words[at + 3]}")
            lines.append(f"    config{number}.stream = stream")
            call = f"launch(*call{number})"
        lines.append(f"    if {call}: return otherwise(inputs)")
    lines.append(f"return [{', '.join(f't{at}' for at in made)}]")
    return "\n    ".join(["def run(inputs):", *lines]), names


def _address(place: Place) -> str:
    return f"p{place.tensor} + {place.offset}".removesuffix(" + 0")


def _refuse(inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    raise Unsupported("a direct launch failed")


def _same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    """So that NaN equals NaN."""
    a, b = (torch.view_as_real(t) if t.is_complex() else t for t in (a, b))
    whole = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.itemsize]
    return torch.equal(a.view(whole), b.view(whole))
