"""A call through torch.compile's own back end, in place of our split into forward and backward."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from explorer.capture.call import Call
from explorer.capture.dry.run import outside_dry_run
from explorer.capture.refusals import Refusal
from explorer.capture.tracing.aot import AotTrace, FlatFn
from explorer.capture.tracing.trace import trace_as_compiled
from explorer.errors import ExplorerError
from explorer.graph.cards import Card
from explorer.graph.origin import Origin
from explorer.torch_internals.scheduler.schedule import Compilation


@dataclass(frozen=True, eq=False)
class Traced:
    """What Inductor made of a call. The mappings are keyed by the names in `compilation.traced`."""

    compilation: Compilation
    input_labels: Mapping[str, str]
    state_inputs: frozenset[str]
    origins: Mapping[str, Origin]


def through_inductor(
    call: Call, *, backward: bool, card: Card | None, options: Mapping[str, Any], report: Callable[[str], None]
) -> Traced:
    """Traces a call, and has Inductor schedule it. `card` is one to pretend."""
    try:
        # A torch that has moved one of its private names must break this and nothing else.
        from explorer.torch_internals.scheduler.compile import compile_without_building, load_patterns

        with outside_dry_run():
            load_patterns()
    except Exception as error:
        raise _failure(error) from error
    report("Tracing the program")
    compile_it = functools.partial(compile_without_building, card=card, options=options, report=report)
    make = functools.partial(_InductorTrace, compile_it, card)
    trace = trace_as_compiled(call, make, backward=backward, card=card)
    assert isinstance(trace, _InductorTrace)
    return trace.traced


class _InductorTrace(AotTrace):
    """Hands the function to Inductor's `compile_fx`."""

    def __init__(self, compile_it: Callable[..., Compilation], card: Card | None, *traced: Any) -> None:
        super().__init__(*traced, recompute=False, card=card)  # type: ignore[misc]
        self._compile = compile_it

    def _hand_over(self, flat_fn: FlatFn, tensors: Sequence[torch.Tensor]) -> None:
        raised: list[Exception] = []

        def watched(*inputs: torch.Tensor) -> list[torch.Tensor]:
            try:
                return flat_fn(*inputs)
            except Exception as error:
                raised.append(error)
                raise

        static = [at for at, t in enumerate(tensors) if isinstance(t, nn.Parameter) or id(t) not in self.arguments]
        try:
            compilation = self._compile(watched, tensors, static=static)
        except Exception as error:
            if error in raised:  # the program's own
                raise
            raise Refusal(_failure(error)) from error
        labels, state = self._inputs(compilation.traced)
        self.traced = Traced(compilation, labels, frozenset(state), self._origins(compilation.traced))


def _failure(error: Exception) -> ExplorerError:
    cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
    if "BF16 is not supported" in cause:
        return ExplorerError(
            "This card has no bfloat16, so torch.compile skips the program and it runs in eager. Use float16."
        )
    failure = ExplorerError(
        f"Inductor's plan could not be read from torch {torch.__version__} ({cause}). That takes torch's private "
        "names, and is tested with torch 2.10 to 2.13. If torch.compile takes this program, try one of those. "
        "program.partition() and the rest still work."
    )
    failure.add_note("".join(traceback.format_exception(error)))
    return failure
