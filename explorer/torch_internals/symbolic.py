"""Fake tensors whose leading dimension is a symbol, and what a program assumes about that symbol."""

from __future__ import annotations

import builtins
import contextlib
import logging
from collections.abc import Iterator
from typing import Any
from unittest import mock

import sympy
import torch
import torch.nn.functional as F
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

from explorer.torch_internals import TorchDispatchMode, pytree

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SMOOTH = (functions.ToFloat, functions.IntTrueDiv, functions.FloatTrueDiv, functions.FloatPow, functions.PowByNatural)
_EXTREMES = (functions.Min, functions.Max, sympy.Min, sympy.Max)
# These choose a library by the batch size, which changes no value.
_CHOOSE_A_LIBRARY = (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)
_CHOOSE_CUDNN = (F.batch_norm, torch.batch_norm, F.instance_norm, torch.instance_norm)  # before any op is dispatched


class _AnyLibrary(TorchFunctionMode):
    def __init__(self, env: ShapeEnv) -> None:
        super().__init__()
        self._env = env

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._env.suppress_guards() if func in _CHOOSE_CUDNN else contextlib.nullcontext():
            return func(*args, **(kwargs or {}))


class SymbolicBatch(TorchDispatchMode):
    """A batch of 2 or more, which takes each branch as one of `size` does."""

    def __init__(self, size: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._env, source = ShapeEnv(), ConstantSource("batch")
        self._symbol = self._env.create_symbol(size, source, DimDynamic.DYNAMIC)
        self._batch = self._env.create_symintnode(self._symbol, hint=size, source=source)
        self._mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=self._env, static_shapes=True)
        self._size = size
        self._used: dict[Any, None] = {}  # the expressions that ops took or gave, in order

    def fake(self, tensor: torch.Tensor, *, has_batch: bool) -> torch.Tensor:
        """One that `has_batch` must be dense."""
        if not has_batch:
            return self._mode.from_tensor(tensor, static_shapes=True)
        shape: list[Any] = [self._batch, *tensor.shape[1:]]
        with self.tracing():
            made = torch.empty_permuted(shape, tensor.dim_order(), dtype=tensor.dtype, device=tensor.device)
            return made.requires_grad_(tensor.requires_grad)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with (
            mock.patch.object(logging.getLogger(FakeTensor.__module__), "disabled", True),  # it logs what it raises
            torch.autograd.set_multithreading_enabled(False),
            enable_python_dispatcher(),
            _AnyLibrary(self._env),
            self._mode,
            self,
        ):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._env.suppress_guards() if func in _CHOOSE_A_LIBRARY else contextlib.nullcontext():
            result = func(*args, **(kwargs or {}))
        sizes = [leaf.shape for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        for value in pytree.tree_leaves((args, kwargs, list(map(list, sizes)))):
            if isinstance(value, _SYMBOLIC):
                self._used[value.node.expr] = None
        return result

    def conditions(self) -> tuple[str, ...] | None:
        """Python expressions of `batch`, which may use `math` and `torch`. None if only `size` will do."""
        if self._env.replace(self._symbol).is_number:
            return None
        found = [guard.expr for guard in self._env.guards]
        found += [condition for expression in self._used for condition in self._on_one_piece(expression)]
        batch = sympy.Symbol("batch", integer=True, positive=True)
        named = (each.xreplace({self._symbol: batch}) for each in found)
        return tuple(dict.fromkeys(PythonPrinter().doprint(each) for each in named if each is not sympy.true))

    def _on_one_piece(self, expression: Any) -> Iterator[Any]:
        """A number such as `batch // 1000` jumps or bends with no branch, so torch has no guard for it."""
        at_size = {self._symbol: sympy.Integer(self._size)}
        for part in sympy.preorder_traversal(expression):
            if part.is_Relational:
                yield part if part.xreplace(at_size) else ~part
            elif isinstance(part, _EXTREMES):
                yield sympy.Eq(part, next(a for a in part.args if a.xreplace(at_size) == part.xreplace(at_size)))
            elif part.is_Function and not part.is_Boolean and not isinstance(part, _SMOOTH):
                yield sympy.Eq(part, part.xreplace(at_size))


@contextlib.contextmanager
def symbolic_len() -> Iterator[None]:
    """Python's `len` makes a plain number of a symbol. This one differs only for a fake tensor."""
    plain = len

    def length(value: Any, /) -> Any:
        return value.__len__() if type(value) is FakeTensor else plain(value)

    with mock.patch.object(builtins, "len", length):
        yield
