"""The ops whose cost we do not know. They add no time, and are listed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from explorer.cost.op_call import OpCall
from explorer.graph.ops import is_attention, triton_kernel_of
from explorer.graph.origin import Origin
from explorer.wording import counted, format_bytes, listed

_COLLECTIVE = re.compile(r"(_?c10d\w*|_dtensor|symm_mem)\..*")
_NO_KERNEL = re.compile(r"_?c10d\w*\.(wait_tensors?|_wrap_tensor_autograd)")
_MOVES_DATA = ("aten.", "prims.", "inductor.", "fsdp.")  # torch's own, so their bytes say what they cost
# Except for these, whose time goes into arithmetic or searching that we have no model of.
_ARITHMETIC = re.compile(
    r"aten\._*("
    r"linalg_(?!vector_norm|cross|check_errors).*|(.*_)?(cholesky|(sp)?solve|svd|eigh?)(_.*)?|lu_unpack|geqrf|ormqr|matrix_exp.*"
    r"|fft_.*|.*[cp]dist.*|euclidean_dist|.*ctc_loss.*|trilinear|compute_linear_combination"
    r"|conv_.*|.*_conv[23]d.*|slow_conv.*|.*pack_mm.*|.*_linear(_backward)?|sparse_.*mm.*|cslt_.*|s(sp)?addmm|hspmm"
    r"|scaled_(grouped_)?mm.*|foreach_mm|native_multi_head_attention|transformer_.*|triton_.*|mkldnn_rnn.*"
    r"|kthvalue|(nan)?median|mode|unique.*|multi(label)?_margin_loss.*"
    r")"
)


@dataclass(frozen=True, repr=False)
class Unpriced:
    """An op at one line of the program, whose time is in no total.

    kind: "collective", "triton", "custom", or "torch" for one of torch's own.
    calls: how often the step runs it.
    bytes: over all those calls, what a collective exchanges, or what another op reads and writes.
    """

    op: str
    source: str
    kind: str
    calls: int
    bytes: int

    def __repr__(self) -> str:
        kernel = triton_kernel_of(self.op)
        details = [counted(self.calls, "call")] if self.calls > 1 else []
        if self.kind == "collective":
            details.append(format_bytes(self.bytes))
        name = f"the Triton kernel {kernel}" if kernel else self.op
        return f"{name} at {self.source}" + (f" ({', '.join(details)})" if details else "")


class _Launched(Protocol):
    @property
    def unpriced(self) -> Unpriced | None: ...


def launches_nothing(call: OpCall) -> bool:
    """Whether an op only waits for a collective."""
    return bool(_NO_KERNEL.fullmatch(call.kind))


def unknown_kind(call: OpCall) -> str | None:
    """Which kind of op it is, if neither its bytes nor a FLOP formula tell its cost."""
    if launches_nothing(call) or is_attention(call.kind):
        return None
    if _COLLECTIVE.fullmatch(call.kind):
        return "collective"
    if call.kind.startswith(_MOVES_DATA):
        return "torch" if _ARITHMETIC.fullmatch(call.kind) and not call.flops else None
    if call.flops:
        return None
    return "triton" if triton_kernel_of(call.kind) else "custom" if "." in call.kind else "torch"


def unpriced_call(call: OpCall, origin: Origin | None) -> Unpriced | None:
    kind = unknown_kind(call)
    if kind is None:
        return None
    nbytes = call.largest_argument_bytes if kind == "collective" else call.bytes
    return Unpriced(call.kind, str(origin or "an unknown line"), kind, 1, int(nbytes))


def unpriced_in(launched: Iterable[_Launched]) -> tuple[Unpriced, ...]:
    """One entry for each op and line, in the order that they first run."""
    found: dict[tuple[str, str], Unpriced] = {}
    for each in filter(None, (launch.unpriced for launch in launched)):
        earlier = found.get((each.op, each.source))
        total = replace(each, calls=earlier.calls + each.calls, bytes=earlier.bytes + each.bytes) if earlier else each
        found[each.op, each.source] = total
    return tuple(found.values())


def unpriced_notes(unpriced: Sequence[Unpriced]) -> list[str]:
    """A sentence for the collectives, and one for the other ops."""
    collectives = [each for each in unpriced if each.kind == "collective"]
    others, notes = [each for each in unpriced if each.kind != "collective"], []
    if others:
        notes.append(f"Unpriced, so the step takes longer than this: {listed(map(str, others))}.")
    if collectives:
        calls, nbytes = sum(each.calls for each in collectives), sum(each.bytes for each in collectives)
        notes.append(
            f"Communication is unpriced: {counted(calls, 'collective')} of {format_bytes(nbytes)} in all, "
            f"from {listed(map(str, collectives))}."
        )
    return notes
