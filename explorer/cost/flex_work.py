"""The work of flex attention, as the fused kernel that torch.compile makes of it."""

from __future__ import annotations

from collections.abc import Iterable

from explorer.cost.library_work import attention_work
from explorer.cost.op_call import OpCall
from explorer.cost.work import Work
from explorer.graph.cards import Card
from explorer.graph.ops import FLEX_ATTENTION
from explorer.torch_internals.flex import share_of_blocks
from explorer.wording import listed


def flex_work(call: OpCall, card: Card) -> Work:
    """That of flash attention, whose algorithm it has, over the blocks that the mask leaves."""
    query, key, value = call.operands[:3]
    name = "aten._scaled_dot_product_flash_attention"
    if "backward" in call.kind:
        like = OpCall(f"{name}_backward.default", (query, query, key, key), {}, (query, key, value), call.bytes)
    else:
        like = OpCall(f"{name}.default", (query, key, key), {}, query, call.bytes)
    work, share = attention_work(like, card), share_of_blocks(call.args)
    share = 1.0 if share is None else share
    widths = (query.shape[-1] + value.shape[-1]) / (2 * query.shape[-1])
    return work._replace(compute=work.compute * share * widths, blocks=work.blocks * share, serial=work.serial * share)


def flex_notes(subjects: Iterable[object]) -> list[str]:
    """Says how the flex attention among these was priced, if there is any."""
    calls = (each for each in subjects if isinstance(each, OpCall) and each.kind in FLEX_ATTENTION)
    ways = dict.fromkeys(_way(share_of_blocks(call.args)) for call in calls)
    return [f"Flex attention is priced as one compiled kernel like flash attention, {listed(ways)}."] if ways else []


def _way(share: float | None) -> str:
    if share is None:
        return "over all scores where its block mask is not known"
    return "over all scores" if share == 1 else f"over the {share:.0%} of blocks that its mask keeps"
