"""Has an executor build all of a program's partitions before its first call, if it can do that in parallel."""

from __future__ import annotations

from collections.abc import Sequence

from explorer.execute.building.compiled_partition import CompiledPartition, Setting
from explorer.execute.kernel import Built, NativeExecutor
from explorer.graph.recipe import Recipe
from explorer.progress import Progress
from explorer.wording import listed


def build_ahead(partitions: Sequence[CompiledPartition], setting: Setting, progress: Progress | None) -> None:
    """Builds each distinct recipe that has no kernel yet, and leaves the kernels in `setting.built_ahead`."""
    executor = setting.executor
    if not isinstance(executor, NativeExecutor):
        return
    left: dict[str, CompiledPartition] = {}
    for partition in partitions:
        if partition.is_unbuilt:
            left.setdefault(partition.piece.recipe.key, partition)
    recipes = [partition.piece.recipe for partition in left.values()]

    def announce() -> None:
        if progress and left:
            names = listed(f"{partition.graph} P{partition.id}" for partition in left.values())
            progress(len(recipes) - len(left), len(recipes), f"Compiling {names} with {executor.name}")

    def done(recipe: Recipe, built: Built | None) -> None:
        if built:
            setting.built_ahead[recipe.key] = built
        del left[recipe.key]
        announce()

    announce()
    executor.build_together(recipes, setting.options, done)
