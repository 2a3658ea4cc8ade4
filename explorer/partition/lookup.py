"""From what a user types to the ops that it means."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torch import fx

from explorer.errors import ExplorerError, did_you_mean
from explorer.graph.ops import Graph, is_getitem, label, producer
from explorer.partition.places import at_line, in_module
from explorer.partition.rules import SELECTORS, Rules, as_selector, names_for
from explorer.wording import listed


class Found(NamedTuple):
    """The ops that a word means in one graph. `place` is the line or the module, if the word names one."""

    graph: Graph
    ops: list[fx.Node]
    place: str = ""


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


def find_ops(graphs: Mapping[str, Graph], words: Sequence[object], graph: str | None) -> list[Found]:
    """What each word means in the first graph that holds them all, or else on its own side of a graph break.

    A word is an op's name, a kind that only one op has, a `file:line` or a module. `forward_1:mul` names its graph too.
    """
    names = _forward_first(graphs) if graph is None else [graph_named(graphs, graph)]
    matches = [_matches(graphs, names, word) for word in words]
    firsts = [next(iter(each.values())) for each in matches]
    shared = [name for name in names if all(name in each for each in matches)]
    # A backward graph reuses the names of forward ops, so it counts only where a word needs it.
    needs_backward = any(each.graph.is_backward for each in firsts)
    is_apart = not any(needs_backward or not graphs[name].is_backward for name in shared)
    if is_apart and len({each.graph.forward_name for each in firsts}) > 1:
        return list(map(_checked, words, firsts))
    if not shared:
        places = listed(f"{word!r} is in {each.graph.name}" for word, each in zip(words, firsts, strict=True))
        raise ExplorerError(f"{places}. The two graphs run at different times, so their ops never fuse.")
    return [_checked(word, each[shared[0]]) for word, each in zip(words, matches, strict=True)]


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


def _checked(word: object, found: Found) -> Found:
    if not found.place and len(found.ops) > 1:
        options = listed(label(found.graph, op) for op in found.ops)
        raise ExplorerError(f"{str(word)!r} fits {len(found.ops)} ops: {options}. Name one of them.")
    return found


def _matches(graphs: Mapping[str, Graph], names: list[str], word: object) -> dict[str, Found]:
    text = as_selector(word)
    if prefix := re.fullmatch(r"((?:for|back)ward(?:_\d+)?)\s*:\s*(\D.*)", text):
        name, text = graph_named(graphs, prefix[1]), as_selector(prefix[2])
        if name not in names:
            raise ExplorerError(f"{word!r} names {name}, and graph= names {names[0]}. Leave one of them out.")
        names = [name]
    graphs = {name: graphs[name] for name in names}
    if found := _found(graphs, text, str(word)):
        return found
    for graph in graphs.values():
        for node in graph.inputs:
            if text in (node.name, graph.input_labels[node.name].lower()):
                readers = listed(user.name for user in node.users if user.op != "output") or "no op"
                raise ExplorerError(f"{word!r} is an input, not an op. It is read by {readers}.")
    place = (
        f"the {next(iter(graphs))} graph" if len(graphs) == 1 else "either graph" if len(graphs) == 2 else "any graph"
    )
    raise ExplorerError(f"There is no op {word!r} in {place}.{_place_hint(graphs, text)}")


def _found(graphs: Mapping[str, Graph], text: str, typed: str) -> dict[str, Found]:
    """An op comes before a module of the same name, unless the name is a kind that several ops have."""
    ops: dict[str, list[fx.Node]] = {}
    for match in (_by_name, _by_kind):
        ops = ops or {name: own for name, graph in graphs.items() if (own := match(graph, text))}
    is_one_op = len(next(iter(ops.values()), ())) == 1
    if not is_one_op and (found := at_line(graphs, text) or in_module(graphs, text)):
        place = re.sub(r".*[/\\]", "", typed).strip()
        return {name: Found(graphs[name], own, place) for name, own in found.items()}
    return {name: Found(graphs[name], own) for name, own in ops.items()}


def _by_name(graph: Graph, text: str) -> list[fx.Node]:
    named = (node for node in graph.nodes if node.name.lower() == text)
    return [producer(node) for node in named if is_getitem(node) or node in graph.ops]


def _by_kind(graph: Graph, text: str) -> list[fx.Node]:
    bare = text.removeprefix("torch.").removeprefix("aten.")
    kinds = {text, f"aten.{bare}", f"aten._{bare}", f"aten.native_{bare}"}
    return [op for op in graph.ops if not kinds.isdisjoint(names_for(op))]


def _place_hint(graphs: Mapping[str, Graph], text: str) -> str:
    """The lines with ops that are nearest a line, or the names that are most like a word."""
    origins = [origin for graph in graphs.values() for origin in graph.origins.values()]
    if ":" not in text:
        paths = {origin.module for origin in origins if origin.module}
        endings = {path.split(".", depth)[-1] for path in paths for depth in range(path.count(".") + 1)}
        return _hint(text, _selectors_in(graphs) | dict.fromkeys(sorted(endings)))
    file, _, line = re.sub(r".*[/\\]", "", text).rpartition(":")
    numbers = {origin.line: origin for origin in origins if origin.title.lower() == file}
    if not (numbers and line.isdecimal()):
        return _hint(text, dict.fromkeys(map(str, origins)))
    nearest = sorted(sorted(numbers, key=lambda number: abs(number - int(line)))[:2])
    return f" The nearest with ops: {listed(numbers[number].quoted() for number in nearest)}."


def _selectors_in(graphs: Mapping[str, Graph]) -> dict[str, None]:
    ops = [op for graph in graphs.values() for op in graph.ops]
    return dict.fromkeys(names_for(op)[which] for which in range(3) for op in ops)


def _hint(word: str, known: Collection[str]) -> str:
    """Every kind starts with "aten.", so that is no likeness."""
    bare = [name.removeprefix("aten.") for name in known if name.startswith("aten.") == word.startswith("aten.")]
    close = difflib.get_close_matches(word.removeprefix("aten."), bare)
    alike = [name for name in known if name.removeprefix("aten.") in close]
    return did_you_mean(word, alike) or (f" It has {listed(known)}." if known else "")
