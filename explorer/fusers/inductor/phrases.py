"""Inductor's own words, and what each means."""

from __future__ import annotations

# By how the scheduler's message begins. The first that fits is taken.
_REFUSALS = {
    "no shared data": "they index no tensor in the same way, so Inductor counts no traffic saved by one loop",
    "numel/rnumel mismatch (reduce)": "they are reductions of different shapes, and a kernel has one shape of loop",
    "numel/rnumel mismatch": "they loop over different numbers of values, and a kernel has one shape of loop",
    "nodes numel": "the pointwise work fits neither the values that go into the reduction nor those that come out",
    "tiling mismatch": "they walk memory in different orders, so they need different tiles",
    "invalid tiling for reduction": "the pointwise work needs tiles that the reduction's loop does not have",
    "memory deps did not match": "the second reads the first's result at other positions than it is written, so all "
    "of it must be finished first",
    "intermediate nodes between": "the second also needs the result of another kernel, which needs the first",
    "will create cycle": "another kernel has to run after the one and before the other",
    "exceeds max fusion": "together they would hold more stored values than max_fusion_size allows",
    "Fusion will increase peak memory": "they share too little to be worth the buffers that could no longer be reused",
    "score_fusion_memory_threshold": "neither feeds the other, and they share too few bytes for it to pay",
    "Nodes are too far away": "neither feeds the other, and they are so far apart that results would wait in memory",
    "fusion_prevent_too_many_reads_and_writes": "one kernel would read and write too many tensors",
    "device mismatch": "they run on different devices",
    "Split scan cannot fuse": "a scan that is split over blocks cannot share a kernel with a reduction",
    "foreach do not have same length": "they are foreach ops on lists of different lengths",
    "candidate producer is a reduction": "a foreach op cannot share a kernel with a reduction",
    "candidate consumer is a reduction": "a foreach op cannot share a kernel with a reduction",
    "candidate ": "a foreach op takes in only work that feeds it or reads its results",
    "fusion for buffer explicit disabled": "Inductor marked one of their buffers as never to be fused",
    "register spilling": "a kernel ran out of registers",
}
# By the function of Inductor's that gave the value a buffer.
STORES = {
    "mark_reuse": "it is read more than once, and costs too much to compute again for each reader",
    "realize_hint": "it reads several tensors, and its reader wants a buffer or has grown too large to take it in",
    "mark_buffer_mutated": "a tensor that it reads is about to be overwritten",
    "realize_input": "a library call or the graph's caller needs it in memory",
}
COMBO = "A combo's pieces share a launch and no data: each has its own blocks of threads, and does its own reads."
NOT_COMBINED = (
    "Neither feeds the other, but a combo takes only a few kernels, which have as many others before them and the same "
    "kind of loop. A very large one is left alone."
)
REMOVALS = {
    "decomposition": "its decomposition in Inductor leaves nothing to compute",
    "rewrite": "Inductor's graph passes took it out, as they do with needless copies, casts and views, and constants",
    "split": "it was dropped when Inductor split forward from backward, as a repeated or unused op is",
}


def refusal_clause(raw: str) -> str:
    if not raw:
        return "Inductor looked at the pair, and gave no reason for leaving it apart"
    plain = next((words for start, words in _REFUSALS.items() if raw.startswith(start)), None)
    return f'{plain} (Inductor: "{raw}")' if plain else f'Inductor says "{raw}"'
