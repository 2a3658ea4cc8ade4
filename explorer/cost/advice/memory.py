"""Peak memory: a step that does not fit, a plan that raises the peak, and what trades time for memory."""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from explorer.cost.advice.item import Advice
from explorer.cost.advice.priced_plan import ROUNDING, PricedPlan
from explorer.cost.dataflow import is_gradient, name_of
from explorer.cost.fit import room_on
from explorer.cost.groups import kind_named
from explorer.cost.memory_use import BACKWARD, Block, MemoryUse
from explorer.cost.pricing import Priced
from explorer.graph.ops import kind_name, specs_of
from explorer.graph.origin import Origin
from explorer.graph.runs import ACTIVATIONS
from explorer.graph.spec import TensorSpec
from explorer.torch_internals.checkpoints import checkpoint_of
from explorer.wording import counted, format_bytes, listed

_RAISED = 1.05  # times eager's peak
_WORTH_A_TRADE = 0.2  # of the peak
_SMALL = 2**30  # bytes that nobody would spend time to save
_VOCABULARY, _CHUNKS = 8192, 8
_LAYER = re.compile(r"((?:.*?\.)??)(\d+)(?:\.|$)")  # the first number in a module's path


def too_large(plan: PricedPlan) -> Iterator[Advice]:
    use, room = plan.memory, room_on(plan.card)
    if (peak := use.peak_bytes) <= room:
        return
    cause = f"Its peak memory is {format_bytes(peak)}, and the {plan.card} has room for {format_bytes(room)}."
    largest, numbers = use.largest_batch(room), ""
    if largest and use.batch:
        passes = math.ceil(use.batch.samples / largest)
        batch = math.ceil(use.batch.samples / passes)
        cure = f"Split the batch of {use.batch.samples:,} into {passes} of {batch:,}"
        cure += ", and add up their gradients before each update." if BACKWARD in use.phases else "."
        numbers = f"{ROUNDING} A batch norm sees the smaller batches."
        peak_after = _peak_of(use, _scaled(use.blocks, lambda block: block.grows, batch / use.batch.samples))
    else:
        fixed = peak - use.at_peak[ACTIVATIONS]
        cure, peak_after = "Its activations are too large even for one sample. Shorten the inputs.", room
        if largest is None:  # no batch was found, so one sample may well fit
            cure = "Most of that is activations. Use a smaller batch or shorter inputs."
        if fixed > use.at_peak[ACTIVATIONS]:
            cure = (
                f"{format_bytes(fixed)} of that does not shrink with the batch. Shard the model over at least "
                f"{counted(max(math.ceil(fixed / room), 2), 'card')} with FSDP, or keep less: 16-bit weights, or "
                "training only adapters."
            )
    at = next((block.origin for _, block in use.alive if block.origin), plan.first_line())
    variant = "" if largest else "no batch"
    yield plan.advice_at(at, "fit", f"{cause} {cure}", 0.0, numbers=numbers, bytes=peak - peak_after, variant=variant)


def raised_peak(either: PricedPlan) -> Iterator[Advice]:
    """A kernel needs all of its operands at once, where eager frees each before it makes the next."""
    plan, eager = (either.other_side, either) if either.is_eager else (either, either.other_side)
    peak, eager_peak = plan.memory.peak_bytes, eager.memory.peak_bytes
    in_eager = {(alive.kind, alive.source): alive.bytes for alive, _ in eager.memory.alive}
    grown = [
        (a.bytes - in_eager.get((a.kind, a.source), 0), a, block) for a, block in plan.memory.alive if block.origin
    ]
    if peak > _RAISED * eager_peak and grown:
        growth, alive, block = max(grown, key=lambda entry: entry[0])
        text = (
            f"Fusion raises the peak memory from {format_bytes(eager_peak)} to {format_bytes(peak)}: this plan keeps "
            f"{counted(alive.count, 'tensor')} of this line alive together, {format_bytes(alive.bytes)} in all."
        )
        if alive.count > 1 and 2 * growth > peak - eager_peak:
            text += " If they come from a loop, compile the loop's body and leave the loop itself in Python."
        fields = {"bytes": peak - eager_peak, "needs_plan": either.is_eager}
        yield either.advice_at(block.origin, "peak", text, 0.0, **fields)


def checkpointing(plan: PricedPlan) -> Iterator[Advice]:
    """Each segment of layers keeps only its result, and one segment at a time is made again in backward."""
    use = plan.memory
    if use.peak_bytes < room_on(plan.card) / 2 or BACKWARD not in use.phases or _recomputes(plan):
        return
    stacks: dict[str, dict[int, list[Block]]] = defaultdict(lambda: defaultdict(list))
    for block in use.blocks:
        is_saved = block.kind == ACTIVATIONS and use.phases[block.first] != BACKWARD == use.phases[block.last]
        if is_saved and block.origin and (found := _LAYER.match(block.origin.module)):
            stacks[found[1]][int(found[2])].append(block)
    if not stacks:
        return
    chief = max(stacks, key=lambda name: sum(map(_size, stacks[name].values())))
    # A network's stages, such as layer1 to layer4, are stacks whose names differ only by a number.
    names = [name for name in stacks if re.sub(r"\d", "", name) == re.sub(r"\d", "", chief)]
    layers = [stacks[name][number] for name in names for number in sorted(stacks[name])]
    lengths = (1, math.isqrt(len(layers)))
    peaks = {length: _peak_of(use, _checkpointed(use, layers, length)) for length in lengths}
    length = 1 if peaks[1] <= 1.25 * min(peaks.values()) else lengths[1]
    if (saved := use.peak_bytes - peaks[length]) > _WORTH_A_TRADE * use.peak_bytes:
        again = (each for each in plan.groups if not plan.is_backward(each) and _stack_of(plan, each) in names)
        each = "each" if length == 1 else f"every {length}"
        owner = listed(f"`{name.rstrip('.')}`" if name else "the model" for name in names)
        kept = format_bytes(sum(map(_size, layers)))
        text = (
            f"{len(layers)} layers of {owner} keep {kept} for backward. Call {each} of them through "
            "`torch.utils.checkpoint.checkpoint(..., use_reentrant=False)`, which keeps only their inputs and runs "
            "their forward again."
        )
        at = max(layers[0], key=lambda block: block.nbytes).origin
        yield plan.advice_at(at, "checkpoint", text, -plan.total(plan.in_full(again)), bytes=saved)


def chunked_loss(plan: PricedPlan) -> Iterator[Advice]:
    use, losses = plan.memory, list(_wide_losses(plan))
    passes = sum(phase == BACKWARD for phase, _ in itertools.groupby(use.phases))
    is_in_chunks = len(losses) > 2 * max(passes, 1) and (not passes or _recomputes(plan))
    if not losses or is_in_chunks:
        return
    line, logits = losses[0]
    width = max(logits.shape[1:])

    def is_like_logits(spec: TensorSpec | None) -> bool:
        """A loss may have shifted them by a position."""
        return spec is not None and width in spec.shape and 0.8 < spec.numel / logits.numel < 1.25

    smaller = _scaled(use.blocks, lambda block: block.kind == ACTIVATIONS and is_like_logits(block.spec), 1 / _CHUNKS)
    if (saved := use.peak_bytes - _peak_of(use, smaller)) > max(_WORTH_A_TRADE * use.peak_bytes, _SMALL):
        text = (
            f"The loss holds logits for {logits.numel // width:,} positions and {width:,} classes at once. Split the "
            f"positions into {_CHUNKS} chunks, and work out the last product and the loss for one at a time"
        )
        text += ", each under `torch.utils.checkpoint.checkpoint`." if passes else "."
        forward = (each for each in plan.groups if passes and not plan.is_backward(each))
        again = (each for each in forward if any(is_like_logits(spec) for op in each.ops for spec in specs_of(op)))
        cost = plan.total(plan.in_full(again))
        yield plan.advice_at(line, "chunked loss", text, -cost, numbers=ROUNDING, bytes=saved)


def _wide_losses(plan: PricedPlan) -> Iterator[tuple[Origin | None, TensorSpec]]:
    """The line and the logits of each softmax over a large vocabulary."""
    for graph, op in plan.forward_ops():
        if name_of(op) in ("_log_softmax", "logsumexp"):
            (logits,) = specs_of(op.all_input_nodes[0])
            if max(logits.shape[1:], default=0) >= _VOCABULARY:
                yield plan.line(graph, [op]), logits


def _peak_of(use: MemoryUse, blocks: Iterable[Block]) -> int:
    """The step's peak with these blocks in place of its own."""
    return replace(use, blocks=list(blocks)).peak_bytes


def _size(blocks: Iterable[Block]) -> int:
    return sum(block.nbytes for block in blocks)


def _scaled(blocks: Iterable[Block], which: Callable[[Block], bool], factor: float) -> Iterator[Block]:
    return (replace(block, nbytes=int(block.nbytes * factor)) if which(block) else block for block in blocks)


def _checkpointed(use: MemoryUse, layers: list[list[Block]], length: int) -> Iterator[Block]:
    """A dropped tensor lives only while backward goes through its own segment."""
    starts: dict[Block, int] = {}
    for first in range(0, len(layers), length):
        blocks = sorted((block for layer in layers[first : first + length] for block in layer), key=lambda b: b.first)
        start = min(block.last for block in blocks[:-1] or blocks)
        starts |= dict.fromkeys(blocks[:-1], start)
    return (replace(block, first=starts[block]) if block in starts else block for block in use.blocks)


def _stack_of(plan: PricedPlan, each: Priced) -> str | None:
    origin = plan.origin(plan.graph_of(each), each.ops)
    found = _LAYER.match(origin.module) if origin else None
    return found[1] if found else None


def _recomputes(plan: PricedPlan) -> bool:
    """Whether it has checkpoints. Outside Dynamo's graphs, they show as forward products in a backward pass."""
    if any(checkpoint_of(op) for p in plan.side.graphs.values() for op in (p.unfused or p).graph.ops):
        return True
    return any(
        tick in run.backward_ticks and not is_gradient(op) and kind_named(kind_name(op)) != "eager"
        for run in plan.side.runs
        if run.backward_ticks
        for op, tick in zip(plan.graphs[run.graph].graph.ops, run.ticks, strict=True)
    )
