"""Inductor under one set of options, as a `Fuser`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from explorer.cost.pricing import Pricing
from explorer.cost.traffic import eager_bytes, total
from explorer.errors import ExplorerError
from explorer.execute.kernel import Options
from explorer.execute.peer import torch_compiled
from explorer.fusers.inductor import apart, reasons
from explorer.fusers.inductor.code import KernelCode, kernel_code, kernel_view
from explorer.fusers.inductor.parts import Parts
from explorer.fusers.inductor.reasons import log_of
from explorer.fusers.inductor.remedy import OptionSearch
from explorer.fusers.inductor.scheduling import scheduled
from explorer.fusers.inductor.settings import REPLAYS, TOGGLES, Settings, checked_settings
from explorer.graph.ops import kind_name
from explorer.graph.spec import TensorSpec
from explorer.measure.benchmark import PeerPlan
from explorer.measure.experiments import Experiment, time_peer
from explorer.partition.fuser import CodeView, Labels
from explorer.partition.grouping import Fuser, GroupedGraph, Grouping, Search
from explorer.partition.launch import Launch
from explorer.primitives.support import GENERATED, LIBRARY, NO_KERNEL
from explorer.progress import Progress
from explorer.results.timings import Timings
from explorer.step.step import Step
from explorer.trace.expected import expected_of
from explorer.wording import as_arguments, counted, listed, tallied

_MAX_LINES = 16


@dataclass(frozen=True)
class Inductor(Fuser):
    """`settings` are those of `toggles`. `others` are the rest of what a script passed to torch.compile."""

    settings: Settings = ()
    others: tuple[tuple[str, Any], ...] = ()

    name = "inductor"
    is_torch_compile = True
    labels = Labels(
        title="Inductor",
        help="torch.compile's own decisions.",
        group="kernel",
        outside="library",
        leftover="",
        supports={GENERATED: "generated", LIBRARY: "library call", NO_KERNEL: "no kernel"},
        setting="setting",
    )
    toggles = TOGGLES
    is_slow = True
    repeats_views = True

    @property
    def options(self) -> dict[str, bool | int]:
        return dict(self.settings)

    def with_options(self, options: Mapping[str, Any]) -> Inductor:
        return Inductor(checked_settings(options), self.others)

    @property
    def replays(self) -> bool:
        return bool(dict(self.others).get(REPLAYS))

    def launch_seconds(self, eager_op: float, partition: float) -> float:
        return eager_op

    def takes(self, option: str) -> bool:
        return option in ("cuda_graph", "in_process")

    @property
    def expression(self) -> str:
        return f"program.inductor({as_arguments(self.options)})"

    def title(self, step: Step) -> str:
        device = step.device.type
        target = f"the {step.card}" if step.card else "the CPU" if device == "cpu" else device
        options = f", with {as_arguments(given)}" if (given := self.options | dict(self.others)) else ""
        return f"by Inductor {torch.__version__} for {target}{options}"

    def described(self) -> dict[str, Any]:
        return {"inductor": self.options}

    def digest_lines(self) -> list[str]:
        return [repr(self.settings)]

    def group(self, step: Step, earlier: Sequence[Grouping] = (), progress: Progress | None = None) -> Grouping:
        return Grouping(
            step, self, scheduled(step, self, self.options | dict(self.others) | {REPLAYS: False}, progress)
        )

    def launches(self, p: GroupedGraph) -> Sequence[Launch]:
        return log_of(p).launches

    def kernel_name(self, p: GroupedGraph, partition: int) -> str:
        """With no Triton to write its source, a kernel has no name, and gets one of the same form."""
        launch = log_of(p).launch_of(partition)
        loop = {"pointwise": "poi", "foreach": "for"}.get(launch.kind, "red")
        ops = sorted({kind_name(op).rpartition(".")[2] for op in p.partition_ops[partition]})
        return launch.name or "_".join(["triton", loop, "fused", *ops])

    def moved_bytes(self, p: GroupedGraph) -> tuple[int, dict[int, tuple[int, int]]]:
        """Inductor has counted its own bytes. An op that is in several launches shares out its bytes in eager."""
        launches, op_bytes = self.launches(p), {op.name: nbytes for op, nbytes in eager_bytes(p).items()}
        ops = [[op.name for op in p.ops_in(launch.numbers)] for launch in launches]
        shares = Counter(name for names in ops for name in names)
        return sum(launch.bytes for launch in launches), {
            launch.partition: (sum(op_bytes.get(name, 0) // shares[name] for name in names), launch.bytes)
            for launch, names in zip(launches, ops, strict=True)
            if launch.partition is not None
        }

    def reason_for(self, p: GroupedGraph, op: fx.Node) -> str:
        return reasons.reason_for(p, op)

    def cut_reason(self, p: GroupedGraph, source: int, user: int) -> str:
        return reasons.edge_reason(p, source, user)

    def why_apart(self, p: GroupedGraph, first: fx.Node, last: fx.Node) -> tuple[list[str], list[fx.Node]]:
        return apart.why_apart(p, first, last)

    def buffers_between(self, p: GroupedGraph, source: int, user: int) -> Mapping[str, TensorSpec]:
        assert isinstance(p.primitives, Parts)
        return p.primitives.buffers_between(source, user)

    def shares_call(self, p: GroupedGraph, first: fx.Node, last: fx.Node) -> bool:
        return apart.shares_call(p, first, last)

    def side_by_side(self, p: GroupedGraph, first: fx.Node, last: fx.Node) -> str:
        return apart.side_by_side(p, first, last)

    def remedies(self, p: GroupedGraph, search: Search) -> OptionSearch:
        return OptionSearch(p, search)

    def counts(self, p: GroupedGraph) -> str:
        calls = len(self.launches(p)) - len(p.partitions)
        return f"{counted(len(p.partitions), 'kernel')} + {counted(calls, 'library call')}"

    def outline(self, p: GroupedGraph) -> list[str]:
        log, lines = log_of(p), []
        for launch in log.launches[:_MAX_LINES]:
            name = "library" if launch.partition is None else f"P{launch.partition}, {launch.shape}"
            role = f" ({launch.role})" if launch.role else ""
            lines.append(f"{name}: {listed(op.name for op in p.ops_in(launch.numbers))}{role}")
        if len(log.launches) > _MAX_LINES:
            lines.append(f"and {len(log.launches) - _MAX_LINES:,} more")
        early = [op.name for op, stage in log.removed.items() if stage == "forward"]
        others = {"computed in forward": early, "removed": [op.name for op in log.removed if op.name not in early]}
        return lines + [f"{title}: {listed(names)}" for title, names in others.items() if names]

    def primitive_names(self, p: GroupedGraph, op: fx.Node) -> list[str]:
        nodes = (p.primitives.nodes[number] for number in p.primitives.members[op])
        return list(dict.fromkeys(node.step.primitive for node in nodes if node.step and not node.is_view))

    def saving_note(self, step: Step) -> str:
        return "Inductor chose them, and backward recomputes the rest."

    def facts(self, p: GroupedGraph, partition: int) -> dict[str, str]:
        kernel, shape = kernel_code(p, partition), log_of(p).launch_of(partition).shape
        return {"Kind": shape, "Lines": listed(kernel.lines), "Computes": tallied(kernel.primitives)}

    def partition_entries(self, p: GroupedGraph, partition: int) -> dict[str, Any]:
        launch = log_of(p).launch_of(partition)
        return {"name": launch.name, "kind": launch.kind, "sizes": list(launch.sizes)}

    def view_names(self, p: GroupedGraph, partition: int) -> list[str]:
        return [log_of(p).launch_of(partition).language]

    def code_views(
        self, grouping: Grouping, graph: str, partition: int, timings: Timings | None
    ) -> dict[str, CodeView]:
        p = grouping.graphs[graph]
        return {self.view_names(p, partition)[0]: kernel_view(p, partition, grouping.title)}

    def inspect(self, grouping: Grouping, graph: str, partition: int) -> KernelCode:
        return kernel_code(grouping.graphs[graph], partition)

    def compile(self, grouping: Grouping, options: Options) -> Callable[..., Any]:
        grouping.step.check_not_pretended()
        return torch_compiled(grouping.step.subject.fn, self.options, options)

    def timing(self, grouping: Grouping) -> Experiment:
        launches = expected_of(grouping, Pricing.of(grouping))
        return partial(time_peer, PeerPlan(self.options, grouping.digest, total(grouping), launches))

    def check_sweep(self) -> None:
        raise ExplorerError(
            "Inductor's plan has no size sweep. Sweep a plan of our partitioner, with torch_compile=True."
        )
