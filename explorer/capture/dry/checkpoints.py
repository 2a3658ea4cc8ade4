"""Saves the card's tensors as a safetensors file with holes in their place, which takes no time and no disk."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from explorer.scratch.imports import AfterImport
from explorer.scratch.interception import swap_globals
from explorer.torch_internals.dry.leaving import LARGE
from explorer.torch_internals.dry.placement import is_on_card
from explorer.torch_internals.dry.weights import Weights

_LENGTH_BYTES = 8  # a file starts with the length of its header


@contextlib.contextmanager
def sparse_safetensors(weights: Weights) -> Iterator[None]:
    def is_hole(value: object) -> bool:
        return (
            isinstance(value, Tensor) and value.numel() >= LARGE and (is_on_card(value) or weights.is_host_copy(value))
        )

    def replace_in(library: ModuleType) -> None:
        original = library.save_file

        @functools.wraps(original)
        def save_file(tensors: Any, filename: Any, metadata: Any = None) -> None:
            holes = {name for name, value in tensors.items() if is_hole(value)} if isinstance(tensors, dict) else set()
            if not holes:
                return original(tensors, filename, metadata)  # type: ignore[no-any-return]
            weights.note_leaving()
            return _write(library, tensors, holes, filename, metadata)

        swap_globals({id(original): save_file})
        undo.callback(swap_globals, {id(save_file): original})

    with contextlib.ExitStack() as undo:
        undo.callback(AfterImport("safetensors.torch", replace_in).cancel)
        yield


def _write(library: ModuleType, tensors: Mapping[str, Tensor], holes: set[str], path: Any, metadata: Any) -> None:
    """The library writes the other tensors and describes these, as if they were empty. They then go at the end."""
    small = {name: torch.empty(0, dtype=tensors[name].dtype, device="cpu") for name in holes}
    saved = library.save({**tensors, **small}, metadata)
    start = _LENGTH_BYTES + int.from_bytes(saved[:_LENGTH_BYTES], "little")
    header, values = json.loads(saved[_LENGTH_BYTES:start]), saved[start:]
    end = len(values)
    for name in sorted(holes):
        header[name] |= {"shape": list(tensors[name].shape), "data_offsets": [end, end + tensors[name].nbytes]}
        end += tensors[name].nbytes
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + len(values)) % _LENGTH_BYTES)  # so that the holes are aligned
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text + values)
        file.truncate(_LENGTH_BYTES + len(text) + end)
