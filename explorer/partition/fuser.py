"""The interface of a fuser: what groups a step's ops, and answers every question about its groupings."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

from torch import fx

from explorer.errors import ExplorerError
from explorer.graph.ops import Graph
from explorer.graph.recipe import Recipe
from explorer.graph.spec import TensorSpec
from explorer.partition.launch import Launch
from explorer.partition.rules import Rules
from explorer.primitives.support import Verdict
from explorer.progress import Progress
from explorer.step.step import Step

# These are grouping.py's `GroupedGraph` and `Grouping`, which hold their fuser and so cannot be imported here.
Grouped = TypeVar("Grouped")
Whole = TypeVar("Whole")


class Labels(NamedTuple):
    """A fuser's words.

    group: what it calls the ops that share a kernel. outside: what it calls an op that launches by itself.
    leftover: the tag of an op that is in no group, unless its colour says that.
    supports: the legend, by an op's `support`. setting: what a person changes to get another plan.
    """

    title: str
    help: str
    group: str
    outside: str
    leftover: str
    supports: Mapping[str, str]
    setting: str


class Toggle(NamedTuple):
    """One of a fuser's options. `flipped` is the value that its control, and a search for a remedy, try."""

    flipped: bool | int
    label: str
    help: str


class Remedy(NamedTuple):
    """The outcome of a search for a setting that fuses some ops. `sentence` claims no more than was tried or proved.

    If one was found, `fuser` has it, and `change` is the difference in words.
    """

    sentence: str
    fuser: Fuser[Any, Any] | None = None
    change: str | None = None


class Payoff(NamedTuple):
    """What another setting does to the whole step's predicted time. `figures` says it in words."""

    is_faster: bool
    is_slower: bool
    figures: str


Pays = Callable[["Fuser[Any, Any]"], bool]
Payoffs = Callable[["Fuser[Any, Any]"], Payoff]


class Remedies(Protocol):
    def find(self, ops: Sequence[fx.Node], pays: Pays = ...) -> Remedy:
        """Search for a setting that fuses one or two ops, which are in graph order. One that `pays` comes first."""


@dataclass(frozen=True)
class Search(Generic[Grouped]):
    """What a search for remedies in one graph may use.

    under: gives that graph under another fuser, by grouping the whole step.
    known: that graph under other fusers. A search may add to it.
    is_thorough: whether to make tries that take long.
    """

    under: Callable[[Fuser[Any, Any]], Grouped]
    known: dict[Fuser[Any, Any], Grouped] = field(default_factory=dict)
    is_thorough: bool = True


class CodeView(NamedTuple):
    """One level of a group's code. `language` is a name that Pygments knows, and a `recipe` is drawn."""

    note: str = ""
    text: str | None = None
    language: str = "python"
    file: str | None = None
    recipe: Recipe | None = None


class Fuser(ABC, Generic[Grouped, Whole]):
    """A fuser with its settings. It is a value: equal ones give equal groupings, and it can be pickled."""

    name: ClassVar[str]
    labels: ClassVar[Labels]
    toggles: ClassVar[Mapping[str, Toggle]] = {}
    is_slow: ClassVar[bool] = False  # a grouping takes seconds, so it is made in the background and kept
    is_torch_compile: ClassVar[bool] = False  # its plan is what torch.compile runs
    has_replay: ClassVar[bool] = False
    repeats_views: ClassVar[bool] = False  # each kernel that reads through a view has the view to itself
    interleaving_passes: ClassVar[float] = 0  # extra trips through memory to take pairs apart and stack them again

    # Settings

    @property
    def rules(self) -> Rules | None:
        """The partitioner's rules, if this fuser follows them."""
        return None

    @property
    def options(self) -> dict[str, bool | int]:
        """Those of `toggles` that were set."""
        return {}

    def with_rules(self, rules: Rules) -> Self:
        """This fuser under other rules, if it follows any."""
        return self

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """This fuser with these `toggles` set, and no others."""
        return self

    @property
    def replays(self) -> bool:
        """Whether each of its graphs is replayed as a CUDA graph."""
        return False

    def launch_seconds(self, eager_op: float, partition: float) -> float:
        """The host's time to launch one of its kernels, given that for an eager op and for one of our partitions."""
        return partition

    def takes(self, option: str) -> bool:
        """Whether an option of `Plan.benchmark` applies to its plans."""
        return True

    def variants(self) -> list[Self]:
        """The settings that are quick enough to work out ahead. This one comes first, and then the nearest."""
        return [self]

    @property
    @abstractmethod
    def expression(self) -> str:
        """Its settings in Python."""

    @abstractmethod
    def title(self, step: Step) -> str:
        """Who groups `step`, and how, in words that follow "Plan for f"."""

    @abstractmethod
    def described(self) -> dict[str, Any]:
        """Its entries in `Plan.to_dict`."""

    def digest_lines(self) -> list[str]:
        """What makes two groupings with the same partitions run differently."""
        return []

    # Groupings

    @abstractmethod
    def group(self, step: Step, earlier: Sequence[Whole] = (), progress: Progress | None = None) -> Whole:
        """Group every graph of a step. Work may be reused from its `earlier` groupings."""

    def group_graph(
        self, graph: Graph, verdicts: Mapping[fx.Node, Verdict], earlier: Iterable[Grouped] = ()
    ) -> Grouped:
        """Group one graph alone, as a compiled callable must when it meets a new one."""
        raise NotImplementedError(f"{self.labels.title} groups only whole steps.")

    @abstractmethod
    def launches(self, p: Grouped) -> Sequence[Launch]:
        """What runs the graph's ops, in order."""

    def side_launches(self, p: Grouped) -> Sequence[Launch]:
        """What runs beside those, and is no op of the program's."""
        return ()

    def kernel_name(self, p: Grouped, partition: int) -> str:
        """The name that a profiler would show for a partition's kernel, or "" if that is not known ahead."""
        return ""

    @abstractmethod
    def moved_bytes(self, p: Grouped) -> tuple[int, dict[int, tuple[int, int]]]:
        """The graph's traffic, and for each partition the bytes of its ops in eager and its own."""

    # Reasons and remedies

    @abstractmethod
    def reason_for(self, p: Grouped, op: fx.Node) -> str:
        """Why `op` runs where it does."""

    @abstractmethod
    def cut_reason(self, p: Grouped, source: int, user: int) -> str:
        """Why the value of node `source` goes through memory on its way to node `user`."""

    @abstractmethod
    def why_apart(self, p: Grouped, first: fx.Node, last: fx.Node) -> tuple[list[str], list[fx.Node]]:
        """Sentences that say why two ops share no kernel, and the ops that keep them apart."""

    def buffers_between(self, p: Grouped, source: int, user: int) -> Mapping[str, TensorSpec]:
        """The buffers that carry a node's value to its user, by name, where they are not simply that value."""
        return {}

    def shares_call(self, p: Grouped, first: fx.Node, last: fx.Node) -> bool:
        """Whether it rewrote both ops into one library call."""
        return False

    def side_by_side(self, p: Grouped, first: fx.Node, last: fx.Node) -> str:
        """For two ops of one partition that share its launch and nothing more, sentences that say so."""
        return ""

    @abstractmethod
    def remedies(self, p: Grouped, search: Search[Grouped]) -> Remedies:
        """The search for settings that fuse ops of this graph."""

    def replay(self, p: Grouped) -> list[Any]:
        """Its decisions one at a time, if it `has_replay`."""
        raise ExplorerError(
            f"Only our partitioner has a replay. For {self.labels.title}'s refusals, use why() and cuts()."
        )

    # Labels

    @abstractmethod
    def counts(self, p: Grouped) -> str:
        """What the graph's ops became: `3 partitions + 2 eager`."""

    @abstractmethod
    def outline(self, p: Grouped) -> list[str]:
        """The first few groups, one to a line."""

    @abstractmethod
    def primitive_names(self, p: Grouped, op: fx.Node) -> list[str]:
        """What `op` decomposes into."""

    def saving_note(self, step: Step) -> str:
        """Who chose what forward keeps for backward."""
        return ""

    # Code, and running it. The types come from the folders above this one.

    def facts(self, p: Grouped, partition: int) -> dict[str, str]:
        """What a partition's card says of it beyond its ops and bytes, by heading."""
        return {}

    def partition_entries(self, p: Grouped, partition: int) -> dict[str, Any]:
        """A partition's further entries in `Plan.to_dict`."""
        return {}

    def view_names(self, p: Grouped, partition: int) -> list[str]:
        """The keys of `code_views`, which is slower."""
        return []

    def code_views(self, grouping: Whole, graph: str, partition: int, timings: Any) -> dict[str, CodeView]:
        """A partition's code at each level. `timings` has the row of this grouping as its fused one, or is None."""
        return {}

    def inspect(self, grouping: Whole, graph: str, partition: int) -> Any:
        """What `Plan.inspect` gives."""
        raise NotImplementedError

    def compile(self, grouping: Whole, options: Any) -> Callable[..., Any]:
        """The callable that runs a grouping, under the `Options` of `Plan.compile`."""
        raise NotImplementedError

    def timing(self, grouping: Whole) -> Callable[..., Any]:
        """The experiment that a benchmark of this grouping sends to the worker."""
        raise NotImplementedError

    def check_sweep(self) -> None:
        """Raise if its plans cannot be timed at other sizes."""
