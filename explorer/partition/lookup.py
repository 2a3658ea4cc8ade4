"""From what a user types to the ops that it means."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from torch import fx

from explorer.capture.graph import Graph, is_getitem, producer
from explorer.errors import ExplorerError, choice, did_you_mean
from explorer.partition.rules import SELECTORS, Rules, as_selector, names_for
from explorer.partition.wording import label, listed


def graph_named(graphs: Collection[str], name: object) -> str:
    name = choice("graph", name, ("forward", "backward"))
    if name not in graphs:
        raise ExplorerError(
            "This program has no backward graph. Capture it with backward=True, and an input that requires grad."
        )
    return name


def find_ops(graphs: Mapping[str, Graph], words: Collection[object], graph: str | None) -> tuple[str, list[fx.Node]]:
    """The first graph that holds all of `words`, and the op that each means there.

    A word is an op's name, or else a kind or a `file:line` that only one op has.
    """
    names = list(graphs) if graph is None else [graph_named(graphs, graph)]
    found = [_matches({name: graphs[name] for name in names}, word) for word in words]
    shared = [name for name in names if all(name in matches for matches in found)]
    if not shared:
        places = listed(f"{word!r} is in {next(iter(matches))}" for word, matches in zip(words, found, strict=True))
        raise ExplorerError(f"{places}. The two graphs run at different times, so their ops never fuse.")
    name = shared[0]
    for word, matches in zip(words, found, strict=True):
        if len(matches[name]) > 1:
            options = listed(label(graphs[name], op) for op in matches[name])
            raise ExplorerError(f"{str(word)!r} fits {len(matches[name])} ops: {options}. Name one of them.")
    return name, [matches[name][0] for matches in found]


def check_selectors(graphs: Mapping[str, Graph], rules: Rules, accepted: Collection[str] = ()) -> None:
    """A selector that picks nothing is a slip, and would leave the plan as it was without a word."""
    given = [(setting, word) for setting in SELECTORS for word in getattr(rules, setting) if word not in accepted]
    known = _selectors_in(graphs) if given else {}
    for setting, word in given:
        if word not in known:
            raise ExplorerError(f"{setting}=[{word!r}] names no op of this program.{_hint(word, known)}")


def _matches(graphs: Mapping[str, Graph], word: object) -> dict[str, list[fx.Node]]:
    text = as_selector(word)
    for match in (_by_name, _by_kind, _by_line):
        if found := {name: ops for name, graph in graphs.items() if (ops := match(graph, text))}:
            return found
    for graph in graphs.values():
        for node in graph.inputs:
            if text in (node.name, graph.input_labels[node.name].lower()):
                readers = listed(user.name for user in node.users if user.op != "output") or "no op"
                raise ExplorerError(f"{word!r} is an input, not an op. It is read by {readers}.")
    place = f"the {next(iter(graphs))} graph" if len(graphs) == 1 else "either graph"
    lines = dict.fromkeys(str(origin) for graph in graphs.values() for origin in graph.origins.values())
    hint = _hint(text, lines if ":" in text else _selectors_in(graphs))
    raise ExplorerError(f"There is no op {word!r} in {place}.{hint}")


def _by_name(graph: Graph, text: str) -> list[fx.Node]:
    named = (node for node in graph.nodes if node.name.lower() == text)
    return [producer(node) for node in named if is_getitem(node) or node in graph.ops]


def _by_kind(graph: Graph, text: str) -> list[fx.Node]:
    bare = text.removeprefix("torch.").removeprefix("aten.")
    kinds = {text, f"aten.{bare}", f"aten._{bare}", f"aten.native_{bare}"}
    return [op for op in graph.ops if not kinds.isdisjoint(names_for(op))]


def _by_line(graph: Graph, text: str) -> list[fx.Node]:
    place = re.fullmatch(r"(?:.*[/\\])?(.+?)\s*:\s*(\d+)", text)
    wanted = f"{place[1]}:{place[2]}" if place else None
    return [op for op in graph.ops if op.name in graph.origins and str(graph.origins[op.name]).lower() == wanted]


def _selectors_in(graphs: Mapping[str, Graph]) -> dict[str, None]:
    ops = [op for graph in graphs.values() for op in graph.ops]
    return dict.fromkeys(names_for(op)[which] for which in range(3) for op in ops)


def _hint(word: str, known: Collection[str]) -> str:
    return did_you_mean(word, known) or (f" It has {listed(known)}." if known else "")
