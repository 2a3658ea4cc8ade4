import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, create_selective_checkpoint_contexts

import explorer

aten = torch.ops.aten
KEEP_PRODUCTS = functools.partial(create_selective_checkpoint_contexts, [aten.addmm.default])


def each_block(**settings):
    return lambda blocks, x: functools.reduce(lambda x, block: checkpoint(block, x, **settings), blocks, x)


WAYS = {
    "plain": each_block(use_reentrant=False),
    "reentrant": each_block(use_reentrant=True),
    "no early stop": each_block(use_reentrant=False, early_stop=False),
    "selective": each_block(use_reentrant=False, context_fn=KEEP_PRODUCTS),
    "sequential": lambda blocks, x: checkpoint_sequential(blocks, 3, x, use_reentrant=False),
}


def blocks_of(width, *last):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), *last) for _ in range(3))
    )


def products_run(step):
    with torch.profiler.profile() as profile:
        step()
    calls = (event for event in profile.events() if event.name in ("aten::mm", "aten::addmm"))
    # A call that a checkpoint stops or answers from its cache does not get this far.
    return sum(any(inner.name == "aten::resolve_conj" for inner in call.cpu_children) for call in calls)


def eager_products(program):
    graphs = program.partition().grouping.graphs.values()
    return sum(
        op.target in (aten.mm.default, aten.addmm.default) for p in graphs for op in (p.graph.eager or p.graph).ops
    )


@pytest.mark.parametrize(("way", "last"), [*((way, ()) for way in WAYS), ("plain", (nn.Tanh(),))])
def test_eager_has_the_products_that_eager_runs_and_the_plan_its_gradients(way, last):
    blocks, x = blocks_of(8, *last), torch.randn(4, 8, requires_grad=True)
    twin = copy.deepcopy(blocks)

    def loss(blocks, x):
        return WAYS[way](blocks, x).square().sum()

    program = explorer.capture(loss, blocks, x, backward=True)
    assert eager_products(program) == products_run(lambda: loss(twin, x).backward())
    program.partition().compile()(blocks, x).backward()
    torch.testing.assert_close([p.grad for p in blocks.parameters()], [p.grad for p in twin.parameters()])


@pytest.mark.parametrize("way", ["plain", "reentrant"])
def test_a_checkpoint_trades_time_for_memory(way):
    with torch.device("meta"):
        blocks, x = blocks_of(256), torch.empty(65536, 256, requires_grad=True)
    plain, saving = (
        explorer.capture(fn, blocks, x, backward=True, gpu="H100").partition().predict()
        for fn in (lambda blocks, x: blocks(x), WAYS[way])
    )
    assert saving.eager_peak_bytes < 0.7 * plain.eager_peak_bytes
    assert saving.peak_bytes < 0.7 * plain.peak_bytes
    assert saving.eager > plain.eager and saving.fused > plain.fused


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_plan_differentiates_the_dropout_that_it_drew(reentrant):
    x = torch.randn(256, requires_grad=True)
    program = explorer.capture(
        lambda x: checkpoint(lambda x: F.dropout(x.exp(), 0.5).square(), x, use_reentrant=reentrant), x, backward=True
    )
    y = program.partition().compile()(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * y.detach())


def test_a_reentrant_checkpoint_in_a_recording_runs_all_of_its_function_again():
    block, x = blocks_of(8)[0], torch.randn(4, 8, requires_grad=True)

    def step():
        checkpoint(block, x.sin(), use_reentrant=True).sum().backward()

    assert eager_products(explorer.record(step)) == products_run(step) == 8


def test_checkpoints_that_share_an_operand_are_run_again_one_at_a_time():
    with torch.device("meta"):
        weights = [torch.empty(256, 256, requires_grad=True) for _ in range(8)]
        x, angles = torch.empty(65536, 256), torch.empty(256)

    def layers(x):
        shared = angles.cos()
        for weight in weights:
            x = checkpoint(lambda x, w: ((x @ w) * shared).sin() @ w, x, weight, use_reentrant=False)
        return x

    cost = explorer.capture(layers, x, backward=True, gpu="H100").partition().predict()
    assert cost.peak_bytes <= 1.1 * cost.eager_peak_bytes


def test_inductor_runs_a_checkpoints_attention_again_with_no_card():
    q = torch.empty(2, 4, 128, 64, device="meta", dtype=torch.bfloat16, requires_grad=True)

    def attend(q):
        return checkpoint(lambda q: F.scaled_dot_product_attention(q, q, q), q.sin(), use_reentrant=False)

    explorer.capture(attend, q, backward=True, gpu="H100").inductor().groups().expect(3, kind="attention")
