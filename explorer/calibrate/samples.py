"""Raw measurements as gzipped JSON lines, so that the model can be fitted again with no GPU."""

from __future__ import annotations

import gzip
import json
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from explorer.errors import ExplorerError
from explorer.graph.recipe import Recipe, Ref
from explorer.graph.spec import TensorSpec, dtype_name

Sample = dict[str, Any]


def append(path: Path, samples: Iterable[Sample]) -> None:
    """In one write, so that an interrupted run leaves a file that can be read."""
    lines = "".join(json.dumps(plain(sample), separators=(",", ":")) + "\n" for sample in samples)
    with path.open("ab") as file:
        file.write(gzip.compress(lines.encode()))


def load(path: Path) -> list[Sample]:
    try:
        with gzip.open(path, "rt") as lines:
            return [json.loads(line, object_hook=_restored) for line in lines]
    except (OSError, EOFError, ValueError, TypeError, AttributeError, zlib.error) as error:
        raise ExplorerError(f"Cannot read samples from {path}: {error}.") from None


def plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = TensorSpec.of(value)
    if isinstance(value, TensorSpec):
        return {"$tensor": [value.shape, value.stride, dtype_name(value.dtype), value.device.type]}
    if isinstance(value, Recipe):
        steps = [(step.primitive, step.args, step.spec) for step in value.steps]
        return plain({"inputs": value.inputs, "steps": steps, "outputs": value.outputs})
    if isinstance(value, Ref):
        return {"$ref": int(value)}
    if isinstance(value, (torch.dtype, torch.memory_format, torch.layout)):
        return {"$torch": str(value).removeprefix("torch.")}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    return value if value is None or isinstance(value, (int, float, str)) else str(value)


def _restored(found: dict[str, Any]) -> Any:
    match found:
        case {"$tensor": [shape, stride, dtype, device]}:
            return TensorSpec(tuple(shape), tuple(stride), getattr(torch, dtype), torch.device(device))
        case {"$ref": number}:
            return Ref(number)
        case {"$torch": name}:
            return getattr(torch, name)
    return found
