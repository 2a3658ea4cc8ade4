"""From what a user types to the ops that it means."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torch import fx

from explorer.errors import ExplorerError, did_you_mean
from explorer.graph.ops import Graph, is_getitem, label, producer
from explorer.partition.rules import SELECTORS, Rules, as_selector, names_for
from explorer.wording import listed


class Found(NamedTuple):
    graph: Graph
    op: fx.Node


def graph_named(graphs: Collection[str], name: object) -> str:
    word = str(name).strip().lower()
    if word in graphs:
        return word
    forward = word.replace("backward", "forward")
    if forward in graphs and len(graphs) == 1:
        raise ExplorerError(
            "This program has no backward graph. Capture it with backward=True, and an input that requires grad."
        )
    if forward in graphs:
        raise ExplorerError(f"This program has no {word}, since nothing in {forward} needs a gradient.")
    raise ExplorerError(f"graph={name!r} is not one of this program's: {listed(graphs)}.{did_you_mean(word, graphs)}")


def find_ops(graphs: Mapping[str, Graph], words: Collection[object], graph: str | None) -> tuple[str, list[fx.Node]]:
    """The first graph that holds all of `words`, forward graphs first, and the op that each means there.

    A word is an op's name, or else a kind or a `file:line` that only one op has. `forward_1:mul` names its graph too.
    """
    names = _forward_first(graphs) if graph is None else [graph_named(graphs, graph)]
    found = [_matches(graphs, names, word) for word in words]
    shared = [name for name in names if all(name in matches for matches in found)]
    if not shared:
        places = listed(f"{word!r} is in {next(iter(matches))}" for word, matches in zip(words, found, strict=True))
        raise ExplorerError(f"{places}. The two graphs run at different times, so their ops never fuse.")
    name = shared[0]
    return name, [_only(graphs[name], word, matches[name]) for word, matches in zip(words, found, strict=True)]


def ops_across_graphs(graphs: Mapping[str, Graph], words: Sequence[object]) -> list[Found] | None:
    """The two ops, if `words` mean ops on different sides of a graph break."""
    if len(words) != 2:
        return None
    found = [_matches(graphs, _forward_first(graphs), word) for word in words]
    first, second = (graphs[next(iter(matches))] for matches in found)
    # A backward graph reuses the names of forward ops, so it counts only where a word needs it.
    needs_backward = first.is_backward or second.is_backward
    shared = [name for name in found[0] if name in found[1] and (needs_backward or not graphs[name].is_backward)]
    if shared or first.forward_name == second.forward_name:
        return None
    sides = zip((first, second), words, found, strict=True)
    return [Found(graph, _only(graph, word, matches[graph.name])) for graph, word, matches in sides]


def names_repeat(graphs: Collection[str]) -> bool:
    """Whether an op's name may mean another op in another graph. Names start again in each forward graph."""
    return len({name.replace("backward", "forward") for name in graphs}) > 1


def check_selectors(graphs: Mapping[str, Graph], rules: Rules, accepted: Collection[str] = ()) -> None:
    """A selector that picks nothing is a slip, and would leave the plan as it was without a word."""
    given = [(setting, word) for setting in SELECTORS for word in getattr(rules, setting) if word not in accepted]
    known = _selectors_in(graphs) if given else {}
    in_one_graph = dict.fromkeys(names_for(op)[3] for graph in graphs.values() for op in graph.ops) if given else {}
    for setting, word in given:
        if word not in known and word not in in_one_graph:
            hint = _hint(word, in_one_graph if ":" in word else known)
            raise ExplorerError(f"{setting}=[{word!r}] names no op of this program.{hint}")


def _forward_first(graphs: Mapping[str, Graph]) -> list[str]:
    return sorted(graphs, key=lambda name: graphs[name].is_backward)


def _only(graph: Graph, word: object, ops: list[fx.Node]) -> fx.Node:
    if len(ops) > 1:
        options = listed(label(graph, op) for op in ops)
        raise ExplorerError(f"{str(word)!r} fits {len(ops)} ops: {options}. Name one of them.")
    return ops[0]


def _matches(graphs: Mapping[str, Graph], names: list[str], word: object) -> dict[str, list[fx.Node]]:
    text = as_selector(word)
    if prefix := re.fullmatch(r"((?:for|back)ward(?:_\d+)?)\s*:\s*(\D.*)", text):
        name, text = graph_named(graphs, prefix[1]), as_selector(prefix[2])
        if name not in names:
            raise ExplorerError(f"{word!r} names {name}, and graph= names {names[0]}. Leave one of them out.")
        names = [name]
    graphs = {name: graphs[name] for name in names}
    for match in (_by_name, _by_kind, _by_line):
        if found := {name: ops for name, graph in graphs.items() if (ops := match(graph, text))}:
            return found
    for graph in graphs.values():
        for node in graph.inputs:
            if text in (node.name, graph.input_labels[node.name].lower()):
                readers = listed(user.name for user in node.users if user.op != "output") or "no op"
                raise ExplorerError(f"{word!r} is an input, not an op. It is read by {readers}.")
    place = (
        f"the {next(iter(graphs))} graph" if len(graphs) == 1 else "either graph" if len(graphs) == 2 else "any graph"
    )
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
    """Every kind starts with "aten.", so that is no likeness."""
    bare = [name.removeprefix("aten.") for name in known if name.startswith("aten.") == word.startswith("aten.")]
    close = difflib.get_close_matches(word.removeprefix("aten."), bare)
    alike = [name for name in known if name.removeprefix("aten.") in close]
    return did_you_mean(word, alike) or (f" It has {listed(known)}." if known else "")
