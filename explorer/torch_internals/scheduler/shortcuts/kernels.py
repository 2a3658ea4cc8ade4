"""Generates each distinct Triton kernel of a graph once.

Inductor writes the source of every kernel, and only then finds that it has the text already. Here a repeat is known
by what the text is made from: its loop bodies, and the facts about each buffer, with the buffers' names left out.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import sympy
from torch import fx
from torch._inductor import config, dependencies
from torch._inductor.codegen.common import Kernel, TensorArg
from torch._inductor.codegen.triton import TritonKernel, TritonScheduling
from torch._inductor.codegen.triton_utils import is_unaligned_buffer
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.loop_body import MemoryUsageType
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from explorer.torch_internals.fake_cuda import in_this_thread
from explorer.torch_internals.scheduler.shortcuts.arithmetic import has_fixed_sizes

_ACCESSES = ("load", "load_seed", "store", "store_reduction")  # the first operand of each is a buffer's name
_LOOP_SETTINGS = (
    "reduction_type",
    "reduction_hint",
    "src_dtype",
    "strict_reduction_multirow",
    "strict_reduction_rblock",
)


class _Generated(NamedTuple):
    """What generating a kernel decided. Its buffers are given by their numbers."""

    name: str
    removed: list[int]
    removed_in_place: list[int]


@contextlib.contextmanager
def kernels_generated_once() -> Iterator[None]:
    """The source of the wrapper, which calls the kernels, is not written. A repeat's call has no arguments."""
    generate, define = TritonScheduling.codegen_node, TritonScheduling.define_kernel
    write = PythonWrapperCodegen.generate
    known: dict[Hashable, _Generated] = {}
    defined: list[Any] = []

    def noted(backend: Any, source: str, nodes: Any, kernel: Any) -> Any:
        defined.append(kernel)
        return define(backend, source, nodes, kernel)

    def generated(backend: Any, node: Any) -> None:
        if not _stands_alone(node):
            generate(backend, node)
            return
        parts, stand_in = node.get_nodes(), Kernel[Any](increase_kernel_count=False)
        with V.set_kernel_handler(stand_in):
            for part in parts:
                part.decide_inplace_update()
        described = _Description(parts, stand_in.inplace_update_buffers)
        if earlier := known.get(described.key):
            _call_again(backend, parts, stand_in, earlier, list(described.buffers))
            return
        defined.clear()
        generate(backend, node)
        if len(defined) == 1 and type(kernel := defined[0]) is TritonKernel and not kernel.args.workspace_args:
            removed = (list(map(described.number, own)) for own in (kernel.removed_buffers, kernel.inplaced_to_remove))
            known[described.key] = _Generated(str(kernel.kernel_name), *removed)

    def written(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        return None if _is_unread(wrapper) else write(wrapper, *args, **kwargs)

    with (
        in_this_thread(PythonWrapperCodegen, "generate", written),
        in_this_thread(TritonScheduling, "codegen_node", generated),
        in_this_thread(TritonScheduling, "define_kernel", noted),
    ):
        yield


def _is_unread(wrapper: Any) -> bool:
    """The wrapper of a branch of `torch.cond` is a subclass, whose source Inductor copies into the outer one."""
    return type(wrapper) is PythonWrapperCodegen


def _stands_alone(node: Any) -> bool:
    """Whether a `_Description` holds all that the kernel is made from."""
    if not (_is_unread(V.graph.wrapper_code) and has_fixed_sizes(V.graph.sizevars)):
        return False
    if config.triton.enable_pdl or config.max_autotune or config.max_autotune_gemm:  # it may wait for the one before
        return False
    # A scan holds a Python function, and a search names buffers among its settings.
    return not any(
        part.get_name() in V.graph.scheduler.removed_ops or any(map(part._body.has_op, ("scan", "bucketize")))
        for part in node.get_nodes()
    )


def _call_again(backend: Any, parts: list[Any], kernel: Any, earlier: _Generated, names: list[str]) -> None:
    """Allocates and frees as for any kernel, since that decides what later ones may write over."""
    with V.set_kernel_handler(kernel):
        for part in parts:
            part.mark_run()
    V.graph.wrapper_code.generate_kernel_call(earlier.name, [])
    V.graph.removed_buffers.update(names[number] for number in earlier.removed)
    V.graph.inplaced_to_remove.update(names[number] for number in earlier.removed_in_place)
    backend.free_buffers_in_scheduler()


class _Description:
    """Kernels with the same `key` have the same source. `buffers` numbers the names in the order of their use."""

    def __init__(self, parts: list[Any], in_place: dict[str, str]) -> None:
        self.buffers: dict[str, int] = {}
        self._seeds: dict[int, int] = {}
        self._operations = OrderedSet(part.get_name() for part in parts)
        loops = tuple(map(self._loop, parts))
        overwritten = self._numbers(name for pair in in_place.items() for name in pair)
        self.key = V.graph, loops, overwritten, tuple(map(self._buffer, list(self.buffers)))

    def number(self, name: str) -> int:
        """A buffer's number, which is the next one if it has none yet."""
        return self.buffers.setdefault(name, len(self.buffers))

    def _numbers(self, names: Iterable[str]) -> tuple[int, ...]:
        return tuple(map(self.number, names))

    def _loop(self, part: Any) -> Hashable:
        body, accesses, loops = part._body, part.read_writes, part.node.data
        blocks = {"": body.root_block, **body.subblocks}
        shims = (getattr(getattr(shim, "clone", None), "keywords", {}) for shim in body.submodules.values())
        seeds = {entry.buffer_name for entry in body.memory_usage[MemoryUsageType.LOAD_SEED]}
        return (
            tuple((name, *self._calls(block.graph, body.indexing_exprs)) for name, block in blocks.items()),
            tuple(tuple(settings.items()) for settings in shims),
            tuple(body.var_ranges.items()),
            tuple(map(tuple, part.get_ranges())),
            part.group,
            tuple(self._access(each, seeds) for each in accesses.reads),
            tuple(self._access(each, seeds) for each in accesses.writes),
            frozenset(accesses.index_exprs),
            tuple(name in part.ancestors for name in self._operations),
            tuple(self._numbers([each.get_name(), *each.get_mutations()]) for each in part.get_outputs()),
            self._numbers(name for pair in part.mutation_renames.items() for name in pair),
            (type(loops).__name__, *(getattr(loops, name, None) for name in _LOOP_SETTINGS)),
            getattr(part.node, "_grid_split_factor", None),
            repr(getattr(part.node, "get_config_patches", dict)()),
        )

    def _calls(self, graph: fx.Graph, indices: dict[str, sympy.Expr]) -> Iterator[Hashable]:
        for node in graph.nodes:
            if node.target == "get_index":
                yield indices[node.args[0]]
            elif node.target == "load_seed":
                yield node.target, self.number(node.args[1]), self._seed(node.args[2])
            elif node.target in _ACCESSES:
                yield node.target, self.number(node.args[1]), repr((node.args[2:], node.kwargs))
            else:
                yield node.target, repr((node.args, node.kwargs))  # as text, 0.0 differs from -0.0 and from 0

    def _access(self, access: Any, seeds: set[str]) -> Hashable:
        number = self.number(access.name)
        if not isinstance(access, dependencies.MemoryDep):
            return type(access).__name__, number, getattr(access, "mode", None)
        is_seed = access.name in seeds and access.index.is_Integer
        index = self._seed(int(access.index)) if is_seed else access.index
        return number, index, access.var_names, access.size, access.mode

    def _seed(self, offset: int) -> Hashable:
        """A seed's offset is an argument of the kernel, and so no part of its source, but Triton is told of a 1."""
        return self._seeds.setdefault(offset, len(self._seeds)), min(offset, 2)

    def _buffer(self, name: str) -> Hashable:
        graph, scheduler = V.graph, V.graph.scheduler
        real = scheduler.mutation_real_name.get(name, name)
        buffer = graph.get_buffer(real)
        if not buffer.has_tensor_output():
            return type(buffer).__name__
        layout = buffer.get_layout()
        return (
            self.number(real),
            (layout.dtype, layout.device, *layout.size, *layout.stride, layout.offset),
            tuple(graph.buffer_to_padded_size.get(real, ())),
            is_unaligned_buffer(TensorArg(real, real, layout.dtype)),
            graph.is_unspec_arg(real),
            real in graph.constants,
            name in graph.removed_buffers,
            scheduler.can_buffer_be_removed_through_fusion(name, self._operations),
        )
