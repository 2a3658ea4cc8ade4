"""What a partition is made of, at each level down to nvFuser's definition."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from explorer.errors import ExplorerError
from explorer.execute.building.executors import choose
from explorer.execute.export.checked import with_checks
from explorer.execute.export.module import ONLY_ONE, Names, fixed_module, module_source
from explorer.execute.nvfuser.repro import repro_script
from explorer.execute.nvfuser.rewrites.arrangements import arrangements
from explorer.execute.recipes.algebra import simplified
from explorer.execute.recipes.extract import Piece, extract
from explorer.files import PathLike, as_path, write_text
from explorer.graph.ops import is_view, kind_name
from explorer.graph.recipe import Recipe
from explorer.partition.grouping import GroupedGraph, Grouping

_ONLY_VIEWS = "# This partition holds only views. They move no data, so nothing is compiled.\n"


@dataclass(frozen=True)
class Batches:
    """One program's grouping at several batch sizes, of which `captured` is the user's."""

    captured: int
    groupings: Mapping[int, Grouping]
    condition: str  # Python that holds of each `batch` above 1 at which it takes the same steps. Empty if all do


@dataclass(frozen=True, repr=False)
class PartitionCode:
    """`recipe` is what is compiled: the primitives, after needless casts and copies have gone."""

    ops: tuple[str, ...]
    recipe: Recipe
    _module: Callable[[], str] = field(compare=False)

    @property
    def primitives(self) -> str:
        return str(self.recipe) if self.recipe.outputs else _ONLY_VIEWS

    @property
    def definition(self) -> str:
        return next(arrangements(self.recipe)).source() if self.recipe.outputs else _ONLY_VIEWS

    @property
    def repro(self) -> str:
        """A standalone script, for the executor that "auto" takes here."""
        if not self.recipe.outputs:
            return _ONLY_VIEWS
        device = self.recipe.device
        if device.type == "cuda" and not torch.cuda.is_available():  # traced for a card that is not here
            return repro_script(self.recipe, "nvfuser")
        return repro_script(self.recipe, "aten" if device.type == "meta" else choose("auto", device).name)

    def save(self, path: PathLike) -> Path:
        """Write a module that needs only torch and nvFuser. Its `run` takes other batch sizes where it can."""
        if (target := as_path(path)).suffix != ".py":
            raise ExplorerError(f"Python imports a module from a file that ends in .py, and {target} does not.")
        if not self.recipe.outputs:
            raise ExplorerError("This partition holds only views. They move no data, so there is no kernel to export.")
        if any(spec.numel == 0 for spec in self.recipe.specs):
            raise ExplorerError('This partition has an empty tensor that only a CPU makes. Capture with gpu="H100".')
        return write_text(target, self._module())

    def __repr__(self) -> str:
        return self.primitives


def code_of(
    grouped: GroupedGraph, id_: int, batches: Callable[[], Batches | str] = lambda: "No other size was traced."
) -> PartitionCode:
    """The code of one partition. `batches` is called only for an export, and may say why there are no others."""
    ops = tuple(op.name for op in grouped.ops_in(grouped.partitions[id_]))
    recipe = extract(grouped.primitives, grouped.partitions[id_]).recipe
    return PartitionCode(ops, simplified(recipe), lambda: _exported(grouped, id_, ops, batches()))


def _exported(grouped: GroupedGraph, id_: int, ops: tuple[str, ...], batches: Batches | str) -> str:
    piece, nodes, labels = _piece(grouped, id_), grouped.primitives.nodes, grouped.graph.input_labels
    inputs = tuple(labels.get(nodes[number].op.name, nodes[number].op.name) for number in piece.inputs)
    names = Names(ops, inputs, tuple(nodes[number].op.name for number in piece.outputs))
    own = with_checks(grouped.primitives, piece)
    if isinstance(batches, str):
        return fixed_module(names, own, batches)
    others = {batch: grouping.graphs.get(grouped.graph.name) for batch, grouping in batches.groupings.items()}
    traced = {
        batch: with_checks(other.primitives, _piece(other, id_))
        for batch, other in others.items()
        if other and id_ < len(other.partitions) and _role(other, id_) == _role(grouped, id_)
    }
    if others.keys() - traced.keys() - {1}:
        reason = ONLY_ONE if batches.captured == 1 else "At other batch sizes the program has other partitions."
        return fixed_module(names, own, reason)
    return module_source(names, traced, batches.captured, batches.condition)


def _piece(grouped: GroupedGraph, id_: int) -> Piece:
    """With its inputs in the graph's order, which for a whole function is that of its arguments."""
    piece = extract(grouped.primitives, grouped.partitions[id_], gives_checked=False)
    recipe, inputs = piece.recipe, tuple(sorted(piece.inputs))
    place = {old: inputs.index(number) for old, number in enumerate(piece.inputs)}
    specs = tuple(recipe.inputs[piece.inputs.index(number)] for number in inputs)
    steps = tuple(step.renumbered(lambda ref: place.get(ref, ref)) for step in recipe.steps)
    return replace(piece, recipe=Recipe(specs, steps, recipe.outputs), inputs=inputs)


def _role(grouped: GroupedGraph, id_: int) -> Hashable:
    """What a partition does, and to what. A batch of 1 needs fewer copies, which renumbers the ops."""
    piece, origins = _piece(grouped, id_), grouped.graph.origins
    work = [op for op in grouped.partition_ops[id_] if not is_view(op) and "clone" not in kind_name(op)]
    edges = [grouped.primitives.nodes[number].op for number in (*piece.inputs, *piece.outputs)]
    return (
        tuple((kind_name(op), origins.get(op.name)) for op in work),
        tuple(origins.get(op.name) or re.sub(r"_\d+$", "", op.name) for op in edges),
        tuple(spec.dtype for spec in piece.recipe.boundary_specs),
    )
