"""One partition of a compiled callable: it compiles on its first call, and runs eagerly if that fails."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch

from explorer.errors import ExplorerError, warn
from explorer.execute.building.kept import Kept, KeptOutcomes
from explorer.execute.kernel import COMPILE_ERRORS, Built, Executor, Kernel, NativeExecutor, Options
from explorer.execute.launching.codegen import eager_function
from explorer.execute.launching.host_constants import on_device
from explorer.execute.layout import Run, conform, conforming
from explorer.execute.nvfuser.repro import repro_script
from explorer.execute.recipes.extract import extract
from explorer.execute.tuning.checking import check_values
from explorer.execute.tuning.race import Contest, is_slow, random_state_kept
from explorer.graph.recipe import Recipe
from explorer.partition.grouping import GroupedGraph
from explorer.wording import listed

MAX_CACHED_KERNELS = 1024
_HEADLINE_LENGTH = 300


@dataclass
class _Outcome:
    """What became of one recipe. Identical partitions share it, within a plan and between plans."""

    kernel: Kernel | None = None
    error: str | None = None
    tuning: str | None = None


_outcomes: OrderedDict[Hashable, _Outcome] = OrderedDict()


@dataclass(frozen=True)
class Setting:
    """What the partitions of one compiled callable share."""

    executor: Executor
    options: Options
    before_compiling: Callable[[CompiledPartition], None]
    warned: set[Hashable]
    built_ahead: dict[str, Built] = field(default_factory=dict)  # by the recipe's key, until a partition takes it


class CompiledPartition:
    """Runs one partition, and says what became of it.

    `status` is "waiting" until its first call. Then it is "fused", "fallback" after a failure, or "eager" by choice.
    """

    def __init__(self, grouped: GroupedGraph, number: int, setting: Setting) -> None:
        members = grouped.partitions[number]
        self.graph, self.id = grouped.graph.name, number
        self.ops = tuple(op.name for op in grouped.ops_in(members))
        self.piece = extract(grouped.primitives, members)
        self.status = "waiting" if self.piece.outputs else "eager"  # views alone need no kernel
        self.compile_seconds = 0.0
        self._primitives, self._setting = grouped.primitives, setting
        self._recipe = self.piece.recipe
        self._kept = KeptOutcomes(setting.executor, setting.options)
        self._outcome = _Outcome()
        self._run: Run | None = None

    @property
    def error(self) -> str | None:
        return self._outcome.error

    @property
    def tuning(self) -> str | None:
        return self._outcome.tuning

    @property
    def launch(self) -> str | None:
        return self._outcome.kernel.launch if self._outcome.kernel else None

    @property
    def is_bridged(self) -> bool:
        return bool(self._outcome.kernel and self._outcome.kernel.is_bridged)

    @property
    def nbytes(self) -> int:
        return self._recipe.moved_bytes

    @property
    def is_unbuilt(self) -> bool:
        """Whether its first call would have to compile."""
        if self.status != "waiting" or self._key() in _outcomes or self._recipe.key in self._setting.built_ahead:
            return False
        return not self._kept.spares_building(self._recipe)

    @functools.cached_property
    def eager(self) -> Callable[..., Sequence[torch.Tensor]]:
        return eager_function(self._primitives, self.piece)

    def repro(self) -> str:
        """Writes a script that runs this partition alone, and needs nothing of this package."""
        return repro_script(self._recipe, self._setting.executor.name, self._setting.options.fast_math)

    def cuda_source(self) -> str | None:
        kernel = self._outcome.kernel
        if self.status != "fused" or not (kernel and kernel.source):
            return None
        return kernel.source([spec.empty() for spec in self._recipe.inputs])

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        if self.status == "waiting":
            self._prepare(inputs)
        if self._run is None:
            return self._run_eagerly(inputs)
        try:
            return self._run(inputs)
        except torch.OutOfMemoryError:
            raise  # no fault of the kernel's, and eager needs more memory still
        except Exception as error:
            outputs = self._run_eagerly(inputs)  # if this fails too, the error is the program's own
            self._outcome.error = _described(error)
            self._fall_back()
            return outputs

    def __repr__(self) -> str:
        detail = self.tuning or (self.error and _headline(self.error))
        return f"<{self.graph} P{self.id}, {len(self.ops)} ops: {self.status}{f'. {detail}' if detail else ''}>"

    def _run_eagerly(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Runs the original ops, and gives their outputs the traced strides, as a kernel's have."""
        return list(map(conform, self.eager(*inputs), self._recipe.output_specs))

    def _prepare(self, inputs: Sequence[torch.Tensor]) -> None:
        device = self._primitives.graph.device
        moved = [on_device(tensor, device) for tensor in inputs]
        self._recipe = self._recipe.given(moved)  # an eager op's real strides can differ from the traced ones
        self._outcome = _outcomes.get(self._key()) or self._restored() or self._compile(moved)
        _outcomes[self._key()] = self._outcome
        _outcomes.move_to_end(self._key())
        if len(_outcomes) > MAX_CACHED_KERNELS:
            _outcomes.popitem(last=False)
        if self.error:
            self._fall_back()
        elif self._outcome.kernel is None:
            self.status = "eager"
        else:
            self._run = run = self._outcome.kernel.run
            if any(tensor.device != device for tensor in inputs):  # a scalar on the CPU
                self._run = lambda tensors: run([on_device(tensor, device) for tensor in tensors])
            self.status = "fused"

    def _restored(self) -> _Outcome | None:
        """Gives the outcome that an earlier process kept, if there is one and it loads."""
        executor, recipe, options = self._setting.executor, self._recipe, self._setting.options
        if not (isinstance(executor, NativeExecutor) and (kept := self._kept.get(recipe))):
            return None
        tuning = kept.tuning and f"{kept.tuning} That was recorded when it was first compiled."
        if kept.portable is None:
            return _Outcome(tuning=tuning)
        try:
            kernel = executor.restored(kept.portable, recipe.device, _built_when_needed(executor, recipe, options))
        except RuntimeError:
            return None
        return _Outcome(replace(kernel, is_bridged=kept.is_bridged), tuning=tuning)

    def _compile(self, inputs: Sequence[torch.Tensor]) -> _Outcome:
        """Builds and tunes the kernel. A failure is not kept on disk, since its cause may pass."""
        self._setting.before_compiling(self)
        start = time.perf_counter()
        ahead = self._setting.built_ahead.pop(self._recipe.key, None)
        try:
            outcome = self._tuned(self._default_kernel(inputs, ahead), inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            with random_state_kept(self._recipe.device):
                self.eager(*inputs)  # if this fails too, the error is the program's own
            outcome = _Outcome(error=_described(error))
        self.compile_seconds = time.perf_counter() - start + (ahead.seconds if ahead else 0)
        if not outcome.error and ((kernel := outcome.kernel) is None or kernel.portable):
            kept = Kept(kernel and kernel.portable, bool(kernel and kernel.is_bridged), outcome.tuning)
            self._kept.put(self._recipe, kept, self.piece.recipe)
        return outcome

    def _default_kernel(self, inputs: Sequence[torch.Tensor], ahead: Built | None) -> Kernel:
        if ahead:
            # It was built without its real inputs. If it fails on them, `build` tries the other arrangements.
            with contextlib.suppress(*COMPILE_ERRORS):
                check_values(self._recipe, list(inputs), ahead.kernel.run)
                return self._finished(ahead.kernel, inputs)
        with random_state_kept(self._recipe.device):
            return self._finished(self._setting.executor.build(self._recipe, inputs, self._setting.options), inputs)

    def _finished(self, kernel: Kernel, inputs: Sequence[torch.Tensor]) -> Kernel:
        """Runs a new kernel once, to give it eager's strides and the executor's quickest launch."""
        executor, recipe = self._setting.executor, self._recipe
        with random_state_kept(recipe.device):
            kernel = replace(kernel, run=conforming(kernel.run, inputs, recipe.output_specs))
        return executor.quickened(kernel, inputs, recipe.device) if isinstance(executor, NativeExecutor) else kernel

    def _tuned(self, default: Kernel, inputs: Sequence[torch.Tensor]) -> _Outcome:
        """Races other kernels and eager against the default, if that was asked for or the default is slow."""
        executor, options, recipe = self._setting.executor, self._setting.options, self._recipe
        rescue = executor.rescue if isinstance(executor, NativeExecutor) else None
        if options.tune:
            search = executor.search
        elif rescue and is_slow(recipe, inputs, default, self._run_eagerly):
            search = rescue
        else:
            return _Outcome(default)
        finish = functools.partial(self._finished, inputs=inputs)
        contest = Contest(recipe, inputs, default, finish, is_rescue=not options.tune)
        if search:
            search(recipe, inputs, options, contest.trial)
        kernel, tuning = contest.winner(self._run_eagerly)
        return _Outcome(kernel, tuning=tuning)

    def _key(self) -> Hashable:
        options = self._setting.options
        return self._setting.executor.build, options.fast_math, options.tune, self._recipe.key

    def _fall_back(self) -> None:
        executor, options = self._setting.executor, self._setting.options
        what = f"{self.graph} partition P{self.id} ({listed(self.ops)}) failed on {executor.name}"
        if options.strict:
            raise ExplorerError(f"The {what}: {self.error}")
        self.status, self._run = "fallback", None
        if self._key() not in self._setting.warned:
            self._setting.warned.add(self._key())
            warn(
                f"The {what}, and runs eagerly from now on: {_headline(self.error or '')} The compiled callable's "
                "`partitions` give the whole error and a repro script; strict=True raises instead.",
            )


def _built_when_needed(executor: Executor, recipe: Recipe, options: Options) -> Run:
    """Stands in for the kernel that a restored one was made from, which few calls need."""

    @functools.cache
    def built() -> Run:
        zeros = [spec.zeros() for spec in recipe.inputs]
        with random_state_kept(recipe.device):
            return conforming(executor.build(recipe, zeros, options).run, zeros, recipe.output_specs)

    return lambda inputs: built()(inputs)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip()


def _headline(error: str) -> str:
    return " ".join(error.split("Exception raised from")[0].split())[:_HEADLINE_LENGTH].rstrip(".") + "."
