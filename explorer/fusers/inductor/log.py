"""What is written down of Inductor's work on one graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import fx

from explorer.partition.launch import Launch
from explorer.wording import tallied


class Piece(NamedTuple):
    """One of the independent kernels that a combo launches at once."""

    shape: str
    ops: frozenset[fx.Node]


def shape_in_words(kind: str, sizes: tuple[int, ...]) -> str:
    """`pointwise over 4,096`, or `reduction of 64 × 512`."""
    text = " × ".join(f"{size:,}" for size in sizes)
    return f"{kind} {'over' if kind == 'pointwise' else 'of'} {text}" if sizes else kind


@dataclass(frozen=True, eq=False, kw_only=True)
class InductorLaunch(Launch):
    """A launch, with all that Inductor's scheduler knows of it.

    kind: "pointwise", "reduction", "scan", "sort", "foreach", "combo" or "library".
    sizes: how many results it loops over, and for a reduction how many values go into each.
    has_lowering: if not, the library call is the only way that Inductor knows.
    """

    kind: str
    sizes: tuple[int, ...]
    has_lowering: bool
    language: str
    source: str | None
    pieces: tuple[Piece, ...]

    @property
    def shape(self) -> str:
        if self.pieces:
            return f"combo of {tallied(piece.shape for piece in self.pieces)}"
        return shape_in_words(self.kind, self.sizes)


@dataclass(frozen=True, eq=False)
class InductorLog:
    """Launches are given by their positions, and nodes by their numbers."""

    launches: tuple[InductorLaunch, ...]
    places: tuple[int | None, ...]  # each node's launch
    refusals: Mapping[tuple[int, int], str]  # the scheduler's last word on each pair that it looked at
    buffers: tuple[frozenset[str], ...]  # what each launch reads and writes
    stored: Mapping[int, str]  # the check that gave a node's value a buffer
    removed: Mapping[fx.Node, str]  # "decomposition", "rewrite", "split", or "forward" for an op that runs there
    guessed_padding: frozenset[str]
    no_source: str | None

    def launch_of(self, partition: int) -> InductorLaunch:
        return next(launch for launch in self.launches if launch.partition == partition)
