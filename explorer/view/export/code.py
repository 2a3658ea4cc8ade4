"""The partitions' code in a saved page. It is slow to write, so in a large program alike ones share it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable

from explorer.cost.traffic import traffic
from explorer.execute.recipes.extract import extract
from explorer.view.data.code import code_views
from explorer.view.data.overview import Json
from explorer.view.export.pool import Pool
from explorer.view.export.settings import Setting
from explorer.view.graph.shown import ShownGraph

MAX_RECIPES = 12  # in one plan of a large program
MAX_PARTITIONS = 200  # in one graph, where they do not share their code


class StoredCode:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._drawn: dict[str, str | None] = {}
        self._written: dict[Hashable, Json] = {}

    def under(self, setting: Setting) -> dict[str, dict[int, Json]]:
        """By graph and id: the `views` of a partition's code, and the graph and id that they are `of`."""
        stored: dict[str, dict[int, Json]] = {name: {} for name in setting.graphs}
        if not setting.limits.has_code:
            return stored
        is_shared = setting.limits.is_large and setting.grouping.fuser.rules  # only our partitions are recipes
        for alike in _alike(setting.graphs.values())[:MAX_RECIPES] if is_shared else ():
            code = self._code(*alike[0], colours_files=False)
            for shown, id_ in alike:
                stored[shown.name][id_] = code
        for name, shown in setting.graphs.items():
            ids = range(len(shown.partitioning.partitions))
            for id_ in list(filter(shown.fell_back, ids) if is_shared else ids)[:MAX_PARTITIONS]:
                stored[name][id_] = self._code(shown, id_)
        return stored

    def _code(self, shown: ShownGraph, id_: int, *, colours_files: bool = True) -> Json:
        p = shown.partitioning
        key = p.primitives, p.partitions[id_], id_, shown.row and shown.grouping.digest
        if key not in self._written:
            views = code_views(shown, id_, self._drawn, colours_files=colours_files)
            positions = {name: self._pool.add(view) for name, view in views.items()}
            self._written[key] = {"views": positions, "of": [shown.name, id_]}
        return self._written[key]


def _alike(graphs: Iterable[ShownGraph]) -> list[list[tuple[ShownGraph, int]]]:
    """The partitions of each recipe, starting with the recipe that moves most bytes in all."""
    by_recipe = defaultdict(list)
    for shown in graphs:
        for id_, members in enumerate(shown.partitioning.partitions):
            by_recipe[extract(shown.partitioning.primitives, members).recipe.key].append((shown, id_))

    def moved(alike: list[tuple[ShownGraph, int]]) -> int:
        return sum(traffic(shown.partitioning).partitions[id_][1] for shown, id_ in alike)

    return sorted(by_recipe.values(), key=moved, reverse=True)
