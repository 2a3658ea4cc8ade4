"""Builds a partition's default kernels, and searches for faster ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from typing import Any

import torch

from explorer.execute.kernel import COMPILE_ERRORS, Kernel, Options, Trial
from explorer.execute.layout import conforming
from explorer.execute.nvfuser.compiled_fusion import CompiledFusion, Scheduled
from explorer.execute.nvfuser.fusion import Fusion
from explorer.execute.nvfuser.rewrites.arrangements import arrangements, is_large, last_resorts
from explorer.execute.nvfuser.schedules.candidates import Variation, known_to_win, variations
from explorer.execute.nvfuser.source import Arrangement
from explorer.execute.recipes.algebra import simplified
from explorer.execute.tuning.checking import check_values
from explorer.execute.tuning.race import MIN_GAIN
from explorer.graph.recipe import Recipe

_RESCUES = 2
_Compiled = Sequence[CompiledFusion | Scheduled]


def build(recipe: Recipe, inputs: Sequence[torch.Tensor], options: Options) -> Kernel:
    def attempt(kernel: Kernel, compiled: _Compiled) -> None:
        conforming(kernel.run, inputs, recipe.output_specs)  # it runs once, and refuses an output of another shape
        check_values(recipe, list(inputs), kernel.run)

    return first_that_compiles(recipe, options, attempt)


def first_that_compiles(recipe: Recipe, options: Options, attempt: Callable[[Kernel, _Compiled], object]) -> Kernel:
    """The first arrangement that `attempt` can run. If there is none, the default's error is raised."""
    errors = []
    for arrangement, compiled in _defaults(simplified(recipe), options):
        try:
            kernel = assembled(arrangement, made := compiled(), "the default")
            attempt(kernel, made)
            return kernel
        except torch.OutOfMemoryError:
            raise
        except COMPILE_ERRORS as error:
            errors.append(error.with_traceback(None))  # its frames would keep the inputs until the next collection
    raise errors[0]


def _defaults(recipe: Recipe, options: Options) -> Iterator[tuple[Arrangement, Callable[[], _Compiled]]]:
    """Each arrangement with our own schedules where they are known to win, and then with nvFuser's."""
    for arrangement in chain(arrangements(recipe), last_resorts(recipe)):
        has_ours = any(known_to_win(fusion, options.fast_math) for fusion in arrangement.fusions)
        for ours in dict.fromkeys((has_ours, False)):
            yield arrangement, partial(_compiled, arrangement, options, ours=ours)


def _compiled(arrangement: Arrangement, options: Options, *, ours: bool) -> _Compiled:
    def compiled(fusion: Fusion) -> CompiledFusion | Scheduled:
        own = known_to_win(fusion, options.fast_math) if ours else None
        return (own and own.make()) or CompiledFusion(fusion, options.fast_math)

    return list(map(compiled, arrangement.fusions))


def _with_ours(arrangement: Arrangement, options: Options) -> Kernel:
    return assembled(arrangement, _compiled(arrangement, options, ours=True), arrangement.label)


def search(recipe: Recipe, inputs: Sequence[torch.Tensor], options: Options, trial: Trial) -> None:
    """Every arrangement under nvFuser's own schedules. Then, in the fastest, other schedules one fusion at a time."""
    if not is_large(recipe):
        return  # the launch sets the pace, and no schedule shortens it
    tried = []
    for arrangement in arrangements(simplified(recipe)):
        if any(fusion.loops for fusion in arrangement.fusions):
            trial(partial(_with_ours, arrangement, options))
            continue
        label = f"nvFuser's schedule for {arrangement.label}"
        usual = [
            Variation("", fusion, cache(partial(CompiledFusion, fusion, options.fast_math)))
            for fusion in arrangement.fusions
        ]
        tried.append((trial(partial(_varied, arrangement, usual, label)), arrangement, usual))
    fastest = min(entry[0] for entry in tried)
    best_time, arrangement, best = next(entry for entry in tried if entry[0] <= fastest * MIN_GAIN)
    for at, fusion in enumerate(arrangement.fusions):
        for variation in variations(fusion, options.fast_math) if is_large(fusion.recipe) else ():
            chosen = [*best[:at], replace(variation, make=cache(variation.make)), *best[at + 1 :]]
            label = " and ".join(each.label for each in chosen if each.label)
            if (seconds := trial(partial(_varied, arrangement, chosen, label))) < best_time:
                best_time, best = seconds, chosen


def rescue(recipe: Recipe, inputs: Sequence[torch.Tensor], options: Options, trial: Trial) -> None:
    """The few that would have been tried next, had the default failed."""
    for arrangement, compiled in islice(_defaults(simplified(recipe), options), 1, 1 + _RESCUES):
        trial(lambda: assembled(arrangement, compiled(), arrangement.label))  # noqa: B023


def assembled(arrangement: Arrangement, compiled: _Compiled, label: str) -> Kernel:
    namespace: dict[str, Any] = {"torch": torch}
    exec(arrangement.source(), namespace)
    run = namespace["run"]

    def cuda_source(inputs: Sequence[torch.Tensor]) -> str:
        sources = []

        def noting(each: CompiledFusion | Scheduled, given: Sequence[torch.Tensor]) -> Any:
            outputs = each.run(given)
            sources.append(each.cuda_source(given))
            return outputs

        run([partial(noting, each) for each in compiled], inputs)
        return "\n".join(sources)

    is_bridged = any(isinstance(each, Scheduled) and each.is_bridged for each in compiled)
    return Kernel(partial(run, [each.run for each in compiled]), label, cuda_source, is_bridged)


def _varied(arrangement: Arrangement, chosen: Sequence[Variation], label: str) -> Kernel:
    compiled: list[Any] = [variation.make() for variation in chosen]
    return assembled(replace(arrangement, fusions=[variation.fusion for variation in chosen]), compiled, label)
