"""Launches a partition's compiled kernels through the driver, as nvFuser did on the first call.

nvFuser works out the same sizes and arguments on every call, which takes ten times as long as the launch.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from explorer.execute.kernel import Kernel
from explorer.execute.layout import Run
from explorer.execute.nvfuser.native.bridge import is_native_off
from explorer.execute.nvfuser.native.driver import KernelLaunch, Unsupported, Zeroing, library
from explorer.execute.nvfuser.native.recording import LaunchRecording, Place, recorded
from explorer.execute.nvfuser.native.targets import widest_vector_bytes
from explorer.execute.nvfuser.safety.binaries import Binary, loaded_binaries
from explorer.execute.tuning.race import random_state_kept
from explorer.graph.spec import TensorSpec
from explorer.torch_internals import nvfuser_version
from explorer.torch_internals.cuda import quickest_calls


@dataclass(frozen=True)
class Launches:
    """All that it takes to run a partition without nvFuser, in this process or another.

    binaries: by the `function` of each launch. drawn: how far a call moves the random generator's offset.
    """

    recording: LaunchRecording
    binaries: Mapping[int, Binary]
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    drawn: int

    def cuda_source(self, _inputs: object) -> str:
        return "\n".join(self.binaries[launch.function].source for launch in _kernel_launches(self.recording))


def launched_directly(kernel: Kernel, inputs: Sequence[torch.Tensor], device: torch.device) -> Kernel:
    """The kernel as it is, with the reason, unless the direct launches give the very same bytes."""
    try:
        with torch.cuda.device(device):
            direct = restored(_checked_launches(kernel.run, inputs, device), device, kernel.run)
    except RuntimeError as error:
        return replace(kernel, launch=f"through nvFuser ({str(error).partition(chr(10))[0]})")
    return replace(direct, label=kernel.label, is_bridged=kernel.is_bridged)


def restored(launches: Launches, device: torch.device, otherwise: Run) -> Kernel:
    """Loads the kernels. `otherwise` takes the calls whose inputs lie differently in memory."""
    with torch.cuda.device(device):
        source, namespace = _source(launches)
    namespace |= quickest_calls() | {"lock": threading.Lock(), "otherwise": otherwise}
    exec(compile(source, "<launches>", "exec"), namespace)
    return Kernel(namespace.pop("run"), source=launches.cuda_source, launch="direct", portable=launches)


def toolchain(device: torch.device) -> str | None:
    """All beside a recipe that decides its launches, or None if there are to be no direct ones."""
    if is_native_off():
        return None
    card = torch.cuda.get_device_properties(device)
    sizes = card.major, card.minor, card.multi_processor_count, card.L2_cache_size
    variables = sorted(item for item in os.environ.items() if "NVFUSER" in item[0])
    return repr((card.name, sizes, nvfuser_version(), torch.version.cuda, variables))


def _checked_launches(run: Run, inputs: Sequence[torch.Tensor], device: torch.device) -> Launches:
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
    binaries = {launch.function: _binary_of(launch) for launch in _kernel_launches(recording)}
    launches = Launches(recording, binaries, [*map(TensorSpec.of, inputs)], [*map(TensorSpec.of, expected)], drawn)
    with random_state_kept(device):
        if not all(map(_same_bytes, restored(launches, device, _refuse).run(inputs), expected)):
            raise Unsupported("direct launches gave other values")
    return launches


def _kernel_launches(recording: LaunchRecording) -> list[KernelLaunch]:
    return [command.work for command in recording.commands if isinstance(command.work, KernelLaunch)]


def _binary_of(launch: KernelLaunch) -> Binary:
    binary = loaded_binaries.get(launch.function)
    if not (binary and binary.image):
        raise Unsupported("its machine code was not seen")
    return binary


def _source(launches: Launches) -> tuple[str, dict[str, Any]]:
    """A partition writes only new tensors, so at any point `otherwise` can start again."""
    recording, inputs, outputs = launches.recording, launches.inputs, launches.outputs
    device = torch.cuda.current_device()
    names: dict[str, Any] = {"launch": library().cuLaunchKernelEx, "zero": library().cuMemsetD8Async, "torch": torch}
    given, made = range(len(inputs)), range(len(inputs), len(inputs) + len(outputs))
    lines = [f"[{', '.join(f't{at}' for at in given)}] = inputs", *(f"p{at} = t{at}.data_ptr()" for at in given)]
    alignment = widest_vector_bytes(torch.device("cuda", device))
    misfits = [f"current_device() != {device}", f"({' | '.join(f'p{at}' for at in given) or 0}) % {alignment}"]
    misfits += [f"t{at}.stride() != {spec.stride}" for at, spec in enumerate(inputs) if spec.shape]
    lines.append(f"if {' or '.join(misfits)}: return otherwise(inputs)")
    empties = [(spec.shape, spec.stride, spec.dtype) for spec in outputs]
    if recording.workspace_bytes:
        empties.append(((recording.workspace_bytes,), (1,), torch.uint8))
    for at, empty in enumerate(empties, len(inputs)):
        lines += [f"t{at} = empty{empty}", f"p{at} = t{at}.data_ptr()"]
    lines += [f"stream = current_stream({device})", "with lock:"]
    if launches.drawn:
        names["generator"] = torch.cuda.default_generators[device]
        lines += [
            "    if is_capturing():",  # each replay needs a new seed, which only the GPU can draw
            "        seed_on_gpu = empty((1,), (1,), torch.int64).random_()",
            "        pointer, seed, offset = seed_on_gpu.data_ptr(), 0, 0",
            "    else:",
            "        pointer, seed, offset = 0, generator.initial_seed(), generator.get_offset()",
            f"        generator.set_offset(offset + {launches.drawn})",
        ]
    for number, command in enumerate(recording.commands):
        if isinstance(work := command.work, Zeroing):
            call = f"zero({_address(command.places[0])}, 0, {work.nbytes}, stream)"
        else:
            words, config = (ctypes.c_uint64 * len(work.words))(*work.words), work.config()
            function = work.loaded(launches.binaries[work.function].image, device)
            arguments = (ctypes.c_void_p * len(work.starts))(*(ctypes.addressof(words) + 8 * at for at in work.starts))
            names[f"words{number}"], names[f"config{number}"] = memoryview(words).cast("B").cast("Q"), config
            names[f"call{number}"] = ctypes.byref(config), function, arguments, None
            lines += (f"    words{number}[{at}] = {_address(place)}" for at, place in command.places.items())
            if (first := command.random) is not None:
                state = "pointer", "seed", 0, f"offset + {words[first + 3]}"
                lines += (f"    words{number}[{word}] = {value}" for word, value in enumerate(state, first))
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
