"""Names each nn.Module that a walk meets by its path in the user's model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn


class ModuleName(NamedTuple):
    """A helper is part of no model and holds nothing, so it is only a function written as a module."""

    path: str
    is_helper: bool = False


class _Module(NamedTuple):
    reached_by: str
    children: dict[str, int]  # their ids
    is_empty: bool


class ModuleNames:
    """Gives the paths of `named_modules()`, after the name by which the program reaches the model.

    The walk's own path will not do, since a closure or a hook may lead it to a submodule first.
    """

    def __init__(self) -> None:
        self._modules: dict[int, _Module] = {}
        self._names: dict[int, ModuleName] = {}

    def add(self, module: object, reached_by: str, members: Mapping[str, Any]) -> None:
        """Notes a module, whose `members` are its parameters, buffers and submodules."""
        children = {name: id(member) for name, member in members.items() if issubclass(type(member), nn.Module)}
        self._modules[id(module)] = _Module(reached_by, children, not members)
        self._names.clear()

    def of(self, module: object) -> ModuleName | None:
        """The module's name, or None if the walk has not met it."""
        if not self._names:
            self._name_all()
        return self._names.get(id(module))

    def _name_all(self) -> None:
        children = {child for module in self._modules.values() for child in module.children.values()}
        # What the user handed over has the empty path, and is a model even if it is also part of a larger one.
        models_first = sorted(self._modules, key=lambda key: (self._modules[key].reached_by != "", key in children))
        for key in models_first:
            module = self._modules[key]
            self._name(key, ModuleName(module.reached_by, is_helper=module.is_empty))

    def _name(self, key: int, name: ModuleName) -> None:
        if key in self._names or key not in self._modules:
            return
        self._names[key] = name
        for attribute, child in self._modules[key].children.items():
            self._name(child, ModuleName(f"{name.path}.{attribute}".lstrip(".")))
