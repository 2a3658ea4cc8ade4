"""A picture before layout: nodes, the boxes round them and the edges between them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

MAX_LABEL = 44  # characters


@dataclass(eq=False)
class Node:
    """`kind` is "op", "end", "connector", or that of a closed group."""

    key: str
    kind: str
    title: str
    note: str = ""  # beside the title
    detail: str = ""  # a second line
    hint: str = ""
    classes: tuple[str, ...] = ()
    support: str | None = None
    mix: dict[str, int] = field(default_factory=dict)  # how many ops of each support a closed group has
    ops: list[str] = field(default_factory=list)
    partition: int | None = None
    partitions: list[int] = field(default_factory=list)  # those that a closed group hides
    far: str | None = None  # the node at the other end of a connector


@dataclass(eq=False)
class Box:
    key: str
    kind: str
    title: str = ""
    classes: tuple[str, ...] = ()
    children: list[Node | Box] = field(default_factory=list)
    partition: int | None = None

    def walk(self) -> Iterator[Node | Box]:
        for child in self.children:
            yield child
            if isinstance(child, Box):
                yield from child.walk()


@dataclass(eq=False)
class Edge:
    source: Node
    target: Node
    label: str = ""
    hint: str = ""
    classes: tuple[str, ...] = ()
    cut: tuple[str, str] | None = None  # the ops at the ends of its costliest cut
    nbytes: int = 0  # of its cuts
    points_up: bool = False  # closed modules can feed each other


@dataclass(eq=False)
class Diagram:
    root: Box
    edges: list[Edge]

    @property
    def nodes(self) -> list[Node]:
        return [item for item in self.root.walk() if isinstance(item, Node)]

    @property
    def boxes(self) -> list[Box]:
        return [item for item in self.root.walk() if isinstance(item, Box)]


def shortened(text: str, limit: int = MAX_LABEL) -> str:
    """One line that keeps both ends, since names differ at the end as often as at the start."""
    text = printable(text)
    head = (limit - 1) // 3
    return text if len(text) <= limit else f"{text[:head]}…{text[head + 1 - limit :]}"


def printable(text: str) -> str:
    """XML cannot hold most control characters."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
