"""What the names in a trace say: of a kernel's kind, and of the op that launched it."""

from __future__ import annotations

import functools
import re

from explorer.cost.groups import KINDS, kind_named
from explorer.trace.events import Kernel, Span

COMMUNICATION = "communication"
TRACE_KINDS = (*KINDS, COMMUNICATION)
_INDUCTORS = re.compile(r"triton_($|(poi|red|per|tem|for|spl|mix|unk)_)")
_KIND_BY_NAME = {
    COMMUNICATION: r"^nccl|^rccl|nvshmem|all_?reduce|all_?gather|reduce_?scatter",
    "attention": r"^triton_tem.*flex|^(?!triton_).*(sdpa|flash|fmha|attention|compute_dot_do_o|convert_dq)",
    "matmul": r"^triton_tem_(?!.*convolution)",
    "fused": rf"^(?!triton_tem){_INDUCTORS.pattern}|nvfuser_",
    "convolution": r"fprop|[dw]grad|conv(?!ert)|winograd|fft2d|nchwToNhwc|nhwcToNchw|nhwcAddPadding|scudnn|hcudnn",
}
_MATMUL = re.compile(r"gemm|gemv|nvjet|cutlass|splitKreduce|dot_kernel|cublas|RNN|LSTM_|GRU_|^Cijk_", re.IGNORECASE)
_ANY_ATTENTION = "aten::scaled_dot_product_attention"  # which may be separate products and a softmax
_FAMILIES = {
    "attention": r"(scaled_dot_product_)?(flash|efficient|cudnn)_attention\w*",
    "batch_norm_kernel": r"(native|cudnn|miopen)_batch_norm\w*|batch_norm_(with_update|no_update|backward)",
    "copy": r"to_copy|clone|lift_fresh_copy",
    "fill": r"zeros?|ones|full|(zeros|ones|full)_like|new_(zeros|ones|full)|scalar_tensor",
}

# Eager's generic kernels carry the op's name only in their template arguments.
_GENERIC = re.compile(r"elementwise_kernel|^reduce_kernel|^Kernel2?$|^device_kernel$")
_OP_IN_TEMPLATE = [
    re.compile(pattern)
    for pattern in (
        r"CUDAFunctor(?:OnSelf|OnOther)?_(\w+)",
        r"(\w+?)_kernel_(?:cuda|impl)\b(?<!gpu_kernel_impl)",
        r"(\w+?)(?:CUDA)?KernelImpl",
        r"launch_(\w+)",
        r"\b(?!gpu_)(\w+?)_kernel\(",
        r"\b(?![AB]Unary|Binary)(\w+?)(?:Functor|_functor|Ops)\b",
        r"(cutlass_\w+)",
    )
]


@functools.lru_cache(maxsize=4096)
def short_name(name: str) -> str:
    """A C++ kernel's name without namespaces, template arguments or parameters."""
    if name.startswith(("Memcpy", "Memset")):
        return name.partition(" (")[0]
    name = name.replace("(anonymous namespace)::", "")
    bare, replaced = name, 1
    while replaced:
        bare, replaced = re.subn(r"<[^<>]*>", "", bare)
    function = re.split(r"::|\s", bare.partition("(")[0].strip())[-1]
    if _GENERIC.search(function):
        arguments = name.partition("<")[2]
        matches = (pattern.search(arguments) for pattern in _OP_IN_TEMPLATE)
        function = next((match[1].lower() for match in matches if match), function)
    return function or name[:80]


def is_inductors(name: str) -> bool:
    return bool(_INDUCTORS.match(name))


@functools.lru_cache(maxsize=4096)
def kind_by_name(name: str) -> str:
    """One of `TRACE_KINDS`, as far as a kernel's own name tells."""
    name = name.replace("(anonymous namespace)", "")
    # Templates of torch's own kernels name their element types, which say nothing of the work.
    name = short_name(name) if "at::native::" in name else name.partition("(")[0]
    kinds = (kind for kind, pattern in _KIND_BY_NAME.items() if re.search(pattern, name))
    return next(kinds, "matmul" if _MATMUL.search(name) else "eager")


def kind_of(kernel: Kernel) -> str:
    """One of `TRACE_KINDS`. The op decides where there is one, since a convolution may run a product's kernel."""
    own, ops = kind_by_name(kernel.name), kernel.ops
    if own in (COMMUNICATION, "fused") or not (ops and ops[-1].name.startswith("aten::")):
        return own
    kinds = (kind_named(op.name.replace("::", ".")) for op in dispatched(kernel) if op.name != _ANY_ATTENTION)
    return next((kind for kind in kinds if kind != "eager"), "eager")


def dispatched(kernel: Kernel) -> list[Span]:
    """The ops around a kernel's launch, outermost first.

    Autocast shows as an op that holds its casts and then itself. It is left out, so that a cast stands alone.
    """
    return [op for op in kernel.ops if is_op(op) and not op.is_wrapper]


def outer_op(kernel: Kernel) -> Span | None:
    """The op that Python or autograd called."""
    return next((op for op in kernel.ops if is_op(op)), None)


def is_op(span: Span) -> bool:
    """Whether it is one of the dispatcher's ops, and not an annotation."""
    return "::" in span.name and not span.name.startswith(("autograd::", "torch::"))


def label_of(kernel: Kernel) -> str:
    """The name that a user would know it by: its op's, or else its own."""
    op = outer_op(kernel)
    return op.name if op else short_name(kernel.name)


@functools.lru_cache(maxsize=4096)
def plain_name(op: str) -> str:
    """One name for "aten::add_" and "aten.add", and for ops that differ only in which library runs them."""
    name = re.split(r"::|\.", op)[-1].strip("_").removesuffix("_functional")
    side = "_backward" if "backward" in name else ""
    return next((family + side for family, pattern in _FAMILIES.items() if re.fullmatch(pattern, name)), name)
