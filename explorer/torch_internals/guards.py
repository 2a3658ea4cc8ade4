"""Guards that Dynamo leaves out: on environment variables, and on the order of keywords."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalSource, is_from_local_source
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables.builder import VariableBuilder

_READS_VARIABLE = type(os.environ).__getitem__.__code__


class _Reading:
    """A value that a guard can reach as an attribute."""

    def __init__(self, read: Callable[[], object]) -> None:
        self._read = read

    @property
    def text(self) -> str:
        return repr(self._read())


@contextlib.contextmanager
def missing_guards_added() -> Iterator[None]:
    """Use it while Dynamo compiles a frame."""
    inline, wrap = InliningInstructionTranslator.build_inline_tracer, VariableBuilder._wrap

    def inlining(parent: Any, function: Any, args: Any, *rest: Any, **options: Any) -> Any:
        tracer = inline(parent, function, args, *rest, **options)
        if tracer.f_code is _READS_VARIABLE and args[1].is_python_constant():
            _guard(parent.output, functools.partial(args[0].value.get, args[1].as_python_constant()))
        return tracer

    def wrapping(builder: VariableBuilder, value: Any) -> Any:
        # `**` passes a dict's order on, unseen. A module's tables, which are attributes, are never passed so.
        if type(value) is dict and is_from_local_source(builder.source) and "." not in builder.source.name:
            builder.tx.output.guard_on_key_order.add(builder.source)
        return wrap(builder, value)

    with (
        mock.patch.object(InliningInstructionTranslator, "build_inline_tracer", staticmethod(inlining)),
        mock.patch.object(VariableBuilder, "_wrap", wrapping),
    ):
        yield


def _guard(output: Any, read: Callable[[], object]) -> None:
    name = output.install_global("__reading", _Reading(read))
    install_guard(AttrSource(GlobalSource(name), "text").make_guard(GuardBuilder.CONSTANT_MATCH))
