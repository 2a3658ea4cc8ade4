"""Watches one graph being lowered, scheduled and turned into source. It asks nothing, so it changes no decision."""

from __future__ import annotations

import contextlib
import math
import operator
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch._inductor import dependencies, ir, lowering, scheduler
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V
from torch.utils import _pytree as pytree

from explorer.torch_internals.scheduler.combos import Combos, as_one, pieces_of
from explorer.torch_internals.scheduler.schedule import Buffer, Schedule, ScheduledCall
from explorer.torch_internals.wrapped_ops import wrapped_name

_CHECKS = ("mark_reuse", "realize_hint", "mark_buffer_mutated", "realize_input", "run_node")
_NO_KERNEL = (ir.MultiOutput, ir.AssertScalar, ir.DynamicScalar, ir.SetSourceTensorKernel)
_WRONG_WAY_ROUND = "node1 must go before node2"
_LOOPS = ((ir.Scan, "scan"), (ir.Sort, "sort"), (ir.Reduction, "reduction"))
_LOOP_IN_ONE_BLOCK = "range(0, r0_numel"  # in Triton source. Blocks that share a reduction each start further on
_ALONG_A_ROW, _DOWN_A_COLUMN = 2048, 64  # the values of one result that a block takes in each turn of that loop


class SchedulerWatcher:
    """Inductor's own `origins` leak into neighbouring kernels, so each loop body is made to say whose it is."""

    def __init__(self) -> None:
        self._computing: list[fx.Node] | None = None  # while a loop body is being read
        self._made_by: dict[str, fx.Node] = {}  # by an operation's name
        self._stored: dict[fx.Node, str] = {}
        self._said: list[tuple[str, tuple[Any, ...]]] = []
        self._verdicts: dict[tuple[Any, Any], tuple[str, tuple[Any, ...]]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            _wrapped(ir.Loops, "__post_init__", self._sign),
            _wrapped(GraphLowering, "register_operation", self._note_operation),
            _wrapped(ir.StorageBox, "realize", self._note_store),
            _wrapped(scheduler.Scheduler, "can_fuse", self._note_verdict),
            _wrapped(scheduler.WhyNoFuse, "__init__", self._note_pair),
            _wrapped(scheduler.WhyNoFuse, "__call__", self._note_refusal),
        ):
            yield

    def schedule(self, graph: Any, on_scheduled: Callable[[], None]) -> Schedule:
        """Call it in place of `compile_to_module`."""
        found, launches = Schedule(graph.module.graph), dict[Any, list[ScheduledCall]]()
        is_scheduled, combos = False, Combos()

        def read(update: Callable[..., None]) -> None:
            nonlocal is_scheduled
            update()
            for node in (piece for whole in graph.scheduler.nodes for piece in pieces_of(whole)):
                if launch := self._launch(node):
                    launches[node] = [launch, *_finishing(node)]
            found.names = self._buffer_names(graph)
            is_scheduled = True
            on_scheduled()
            _note_sources(graph, {node: own[0] for node, own in launches.items()}, combos)
            _note_partial_sums(graph, launches)
            _note_in_place(graph, found.in_place)

        try:
            with _wrapped(graph, "_update_scheduler", read), combos.watching():
                graph.codegen()
        except Exception as error:
            if not is_scheduled:
                raise
            found.no_source = f"{type(error).__name__}: {error}".partition("\n")[0]
        position: dict[Any, int] = {}
        for nodes in combos.launched(graph.scheduler.nodes):
            own = [launch for node in nodes for launch in launches.get(node, ())]
            if own and (own[0].name or found.no_source):  # the generator drops the second half of some split reductions
                position |= dict.fromkeys(nodes, len(found.launches))
                found.launches += [as_one(own)] if len(nodes) > 1 else own
        for pair, (text, values) in self._verdicts.items():
            if pair[0] in position and pair[1] in position and text != _WRONG_WAY_ROUND:
                first, second = sorted(map(position.__getitem__, pair))
                if first != second:
                    found.refusals[first, second] = text % values
        found.stored, self._stored, self._verdicts = self._stored, {}, {}
        return found

    def _sign(self, post_init: Callable[..., None], loops: Any) -> None:
        post_init(loops)
        node, body = _call_behind(getattr(V.graph, "current_node", None)), loops.inner_fn

        def signed(*args: Any, **kwargs: Any) -> Any:
            if self._computing is not None and node is not None:
                self._computing.append(node)
            return body(*args, **kwargs)

        signed.node = node  # type: ignore[attr-defined]
        object.__setattr__(loops, "inner_fn", signed)

    def _note_operation(self, register: Callable[..., str], graph: GraphLowering, operation: Any) -> str:
        name = register(graph, operation)
        self._made_by[name] = _call_behind(graph.current_node)
        return name

    def _note_store(self, realize: Callable[..., Any], box: Any) -> Any:
        if isinstance(box.data, ir.Pointwise) and (node := getattr(box.data.inner_fn, "node", None)):
            callers = [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe(2))][:6]
            self._stored.setdefault(node, next((name for name in callers if name in _CHECKS), callers[0]))
        return realize(box)

    def _note_verdict(
        self, can_fuse: Callable[..., bool], owner: Any, a: Any, b: Any, *args: Any, **kwargs: Any
    ) -> bool:
        self._said = []
        said = self._said
        allowed = can_fuse(owner, a, b, *args, **kwargs)
        self._verdicts[a, b] = said[-1] if said and not allowed else ("", ())
        return allowed

    def _note_pair(self, initialize: Callable[..., None], why: Any, a: Any, b: Any) -> None:
        initialize(why, a, b)
        self._pair = a, b

    def _note_refusal(self, say: Callable[..., None], why: Any, text: str, *values: Any) -> None:
        self._said.append((text, values))
        if text == "will create cycle":  # found after `can_fuse` has said yes
            self._verdicts[self._pair] = text, values

    def _buffer_names(self, graph: Any) -> dict[fx.Node, set[str]]:
        names = {node: {node.name} for node in graph.module.graph.find_nodes(op="placeholder")}
        for operation in graph.scheduler.nodes:
            for buffer in (each for each in operation.get_outputs() if not isinstance(each.node, ir.MutationOutput)):
                names.setdefault(self._owner(buffer.node), set()).update([buffer.get_name(), *buffer.get_aliases()])
        return names

    def _launch(self, node: Any) -> ScheduledCall | None:
        buffers = frozenset(node.used_buffer_names())
        if node.is_extern():
            return self._library_call(node.node, buffers)
        if isinstance(node, scheduler.NopKernelSchedulerNode):
            return None
        parts = [part.node for part in node.get_nodes()]
        loops = [getattr(part, "data", None) for part in parts]
        kind = next((name for cls, name in _LOOPS if any(isinstance(each, cls) for each in loops)), "pointwise")
        main = max(node.get_nodes(), key=lambda part: part.is_reduction())
        return ScheduledCall(
            "foreach" if node.is_foreach() else kind,
            sizes=() if node.is_foreach() else tuple(map(_number, _sizes(main, kind))),
            bytes=_bytes(node),
            nodes=list(dict.fromkeys(each for part in parts for each in self._computed_by(part))),
            results=[self._owner(part) for part in parts],
            buffers=buffers,
            stores=[_buffer(part, self._owner(part)) for part in parts if _is_stored(part.get_name(), node)],
            language="C++" if node.get_device().type == "cpu" else "Triton",
        )

    def _library_call(self, call: Any, buffers: frozenset[str]) -> ScheduledCall | None:
        op = call.op_overload
        name = str(op or call.python_kernel_name or type(call).__name__)
        if isinstance(call, _NO_KERNEL) or getattr(op, "is_view", False) or "empty" in name:
            return None
        node = self._made_by[call.get_operation_name()]
        name = wrapped_name(node) or name
        has_lowering = not (isinstance(call, ir.FallbackKernel) and node.target in lowering.fallbacks)
        launch = ScheduledCall(
            "library", name, nodes=[node], results=[node], buffers=buffers, has_lowering=has_lowering
        )
        launch.role = "draws the seeds for all the graph's random numbers" * isinstance(call, ir.RandomSeeds)
        results = pytree.tree_leaves(getattr(call, "outputs", None) or call)
        launch.stores = [_buffer(each, node) for each in results if _is_tensor(each)]
        if "convolution" in name:
            strides = (each.get_stride() for each in call.inputs[:2])
            launch.is_channels_last = any(len(steps) == 4 and steps[1] == 1 != steps[3] for steps in strides)
        return launch

    def _owner(self, buffer: Any) -> fx.Node:
        body = getattr(getattr(buffer, "data", None), "inner_fn", None)
        return getattr(body, "node", None) or self._made_by[buffer.get_operation_name()]

    def _computed_by(self, buffer: Any) -> list[fx.Node]:
        self._computing = computing = [self._owner(buffer)]
        if isinstance(buffer, ir.ComputedBuffer):
            loops: Any = buffer.data
            dependencies.extract_free_symbols(loops.inner_fn, *loops.inner_fn_args())
        self._computing = None
        return computing


def _call_behind(node: Any) -> Any:
    """A copy of an input, an output or one of a call's results counts as the work of the call that it is for."""
    if node and node.op != "call_function":
        calls = [each for each in (*node.users, *node.all_input_nodes) if each.op == "call_function"]
        node = next(
            (each for each in calls if each.target in lowering.needs_realized_inputs), calls[0] if calls else node
        )
    while node and node.target is operator.getitem:
        node = node.args[0]
    return node


def _buffer(buffer: Any, node: fx.Node) -> Buffer:
    return Buffer(buffer.get_name(), node, tuple(map(_number, buffer.get_size())), buffer.get_dtype())


def _is_tensor(result: Any) -> bool:
    return isinstance(result, ir.Buffer) and result.has_tensor_output()


def _is_stored(name: str, kernel: Any) -> bool:
    return not kernel.scheduler.can_buffer_be_removed_through_fusion(name, kernel.get_operation_names())


def _bytes(node: Any) -> int:
    """Each access moves what its loop covers, and all of a buffer's accesses together no more than the buffer."""
    own = node.get_buffer_names()
    reads = {dep for part in node.get_nodes() for dep in part.read_writes.reads if dep.name not in own}
    writes = {dep for part in node.get_nodes() for dep in part.read_writes.writes}
    writes = {dep for dep in writes if _is_stored(dep.name, node)}
    touched: Counter[str] = Counter()
    for dep in (*reads, *writes):
        if isinstance(dep, dependencies.MemoryDep):
            sizes = (
                size for symbol, size in dep.ranges.items() if dep.is_indirect() or symbol in dep.index.free_symbols
            )
            touched[dep.name] += _number(sympy_product(sizes))
    limits = {name: _number(V.graph.get_numel(name)) for name in touched}
    return sum(min(count, limits[name]) * V.graph.get_dtype(name).itemsize for name, count in touched.items())


def _number(size: Any) -> int:
    """A size that depends on data counts as none."""
    size = V.graph.sizevars.simplify(sympy.sympify(size))
    return int(size) if size.is_number else 0


def _sizes(part: Any, kind: str) -> list[Any]:
    outer, inner = (sympy_product(ranges) for ranges in part.get_ranges())
    return [outer] if kind == "pointwise" else [outer, inner]


def _finishing(node: Any) -> list[ScheduledCall]:
    """A kernel that reduces along both rows and columns leaves partial sums, which the wrapper adds up with aten."""
    if type(node) is not scheduler.FusedMixOrderReductions:
        return []
    count, length = scheduler.MixOrderReduction.get_numel_rnumel(node.node1)
    is_swapped = torch.__version__ < "2.11" and count <= length  # later versions sort the halves themselves
    columns: Any = node.node1 if is_swapped else node.node2
    reductions = [part.node.data.inner_fn.node for part in columns.get_nodes() if part.is_reduction()]
    return [
        ScheduledCall("library", "aten.sum.dim_IntList", nodes=[each], role="adds up its partial sums")
        for each in reductions
    ]


def _note_partial_sums(graph: GraphLowering, launches: dict[Any, list[ScheduledCall]]) -> None:
    """The partial sums that `_finishing` adds up lie in a workspace, whose size the code generator chooses."""
    allocate = graph.wrapper_code.generate_workspace_allocation

    def allocated(workspace: Any) -> None:
        allocate(workspace)
        kernel, *finishing = launches.get(graph.scheduler.current_node) or [ScheduledCall("")]
        summed = [launch.nodes[0] for launch in finishing]
        kernel.stores = [buffer for buffer in kernel.stores if buffer.node not in summed]
        for at, launch in enumerate(finishing):
            node, name = launch.nodes[0], f"{workspace.outer_name}[{at}]"
            width = node.meta["val"].numel()
            shape = _number(workspace.count) // len(finishing) // width, width
            kernel.stores.append(Buffer(name, node, shape, workspace.dtype))
            launch.buffers = frozenset([name])

    graph.wrapper_code.generate_workspace_allocation = allocated  # type: ignore[method-assign, assignment]


def _note_in_place(graph: GraphLowering, names: set[str]) -> None:
    reuse = graph.wrapper_code.codegen_inplace_reuse

    def reused(read: Any, written: Any) -> None:
        reuse(read, written)
        names.add(written.get_name())

    graph.wrapper_code.codegen_inplace_reuse = reused  # type: ignore[method-assign, assignment]


def _note_sources(graph: GraphLowering, launches: dict[Any, ScheduledCall], combos: Combos) -> None:
    """A Triton kernel is called as its node is reached. One C++ function holds the loops since the last call."""
    wrapper, sources = graph.wrapper_code, {}
    define, call = wrapper.define_kernel, wrapper.generate_kernel_call

    def defined(kernel_name: str, kernel_body: str, *args: Any, **kwargs: Any) -> None:
        quoted = kernel_body.partition("'''")[2].rpartition("'''")[0]  # torch 2.16 leaves Triton unquoted
        sources[kernel_name] = (quoted or kernel_body).strip() + "\n"
        define(kernel_name, kernel_body, *args, **kwargs)

    def called(kernel_name: str, *args: Any, **kwargs: Any) -> None:
        done, current = graph.scheduler.completed_operations, graph.scheduler.current_node
        if kernel_name.startswith("cpp_"):
            waiting = (node for node, launch in launches.items() if launch.language == "C++" and not launch.name)
            nodes = [node for node in waiting if node.get_operation_names() <= done]
        else:
            nodes = combos.next_called(current)
        nodes, source = (
            [node for node in nodes if node in launches and launches[node].language],
            sources.get(kernel_name),
        )
        # The pieces of a combo are taken to have equal shares of its loops.
        loops = math.ceil((source or "").count(_LOOP_IN_ONE_BLOCK) / max(len(nodes), 1))
        for node in nodes:
            launch = launches[node]
            launch.name, launch.source, launch.turns = kernel_name, source, loops * _turns_of_a_loop(node, launch)
        call(kernel_name, *args, **kwargs)

    wrapper.define_kernel, wrapper.generate_kernel_call = defined, called  # type: ignore[method-assign, assignment]


def _turns_of_a_loop(node: Any, launch: ScheduledCall) -> int:
    if len(launch.sizes) < 2:
        return 0
    hints = {getattr(part.node.data, "reduction_hint", None) for part in node.get_nodes() if part.is_reduction()}
    return math.ceil(launch.sizes[1] / (_DOWN_A_COLUMN if hints == {ReductionHint.OUTER} else _ALONG_A_ROW))


def _wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """`wrapper` is given the original first."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
