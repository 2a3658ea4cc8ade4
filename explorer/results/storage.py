"""Results as JSON files. Loading checks every field against its annotation, and runs no code."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import types
import typing
from pathlib import Path
from typing import Any, Self

from explorer.errors import ExplorerError
from explorer.files import PathLike, as_path, write_text
from explorer.results.migration import with_added_fields

FORMAT = 1
_MAX_DEPTH = 32


class Stored:
    """The files of a dataclass. Timings anywhere in what is loaded count as recorded."""

    def to_dict(self: Any) -> dict[str, Any]:
        try:
            fields = json.loads(json.dumps(dataclasses.asdict(self)))  # tuples become lists
        except TypeError as error:
            raise ExplorerError(f"This {type(self).__name__} cannot be written as JSON: {error}.") from None
        return {"format": FORMAT, "kind": type(self).__name__, **fields}

    def save(self, path: PathLike) -> Path:
        data = self.to_dict()
        try:
            _check_plain(data, data["kind"].lower())
        except ValueError as error:
            raise ExplorerError(f"This {data['kind']} cannot be written as JSON: {error}.") from None
        return write_text(path, json.dumps(data) + "\n")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        source = as_path(path)
        try:
            data = json.loads(source.read_bytes())
        except OSError as error:
            raise ExplorerError(f"Cannot read {source}: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise ExplorerError(f"{source} is damaged, or is not JSON: {error}.") from None
        version = data.get("format") if isinstance(data, dict) else None
        if type(version) is int and version > FORMAT:
            raise ExplorerError(
                f"{source} has format {version}, newer than this package reads. Upgrade fusion-explorer."
            )
        if version != FORMAT or data.get("kind") != cls.__name__:
            found = f": it holds a {data['kind']}" if version == FORMAT and "kind" in data else ""
            raise ExplorerError(f"{source} was not written by {cls.__name__}.save{found}.")
        try:
            return _checked(cls, data, cls.__name__.lower())  # type: ignore[no-any-return]
        except (ValueError, OverflowError, RecursionError) as error:
            raise ExplorerError(f"{source} is damaged: {error}.") from None


_annotations: Any = functools.cache(typing.get_type_hints)


def _checked(kind: Any, value: Any, where: str) -> Any:
    """`value` as an instance of the annotation `kind`."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if value is None else _checked(parts[0], value, where)
    if origin is tuple and isinstance(value, list):
        return tuple(_checked(parts[0], item, f"{where}[{index}]") for index, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _checked(parts[1], item, f"{where}.{key}") for key, item in value.items()}
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        fields, saved = _annotations(kind), with_added_fields(kind.__name__, value)  # type: ignore[union-attr]
        for field in dataclasses.fields(kind):
            if field.name not in saved:
                raise ValueError(f"{where}.{field.name} is missing")
        given = {name: _checked(part, saved[name], f"{where}.{name}") for name, part in fields.items() if name in saved}
        if "provenance" in given:
            given["provenance"] = "recorded"
        return kind(**given)  # type: ignore[operator]
    if kind in (int, float):
        if type(value) in (int, kind) and 0 <= float(value) < math.inf:
            return kind(value)
    elif kind is Any or type(value) is kind or (origin is typing.Literal and value in parts):
        _check_plain(value, where)
        return value
    raise ValueError(f"{where} cannot be {value!r:.40}")


def _check_plain(value: Any, where: str, depth: int = 0) -> None:
    """Python reads NaN and infinity from JSON, which has neither, and reads deeper than it can copy."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"{where:.60} is nested too deeply")
    if isinstance(value, dict):
        for key, item in value.items():
            _check_plain(item, f"{where}.{key}", depth + 1)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            _check_plain(item, f"{where}[{index}]", depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{where} cannot be {value}")
