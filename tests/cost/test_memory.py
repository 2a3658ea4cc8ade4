import json
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import explorer
from explorer.capture.recording.listener import CallListener
from explorer.capture.state.snapshot import PythonState
from explorer.cost.fit import room_on
from explorer.cost.prediction import memory_uses
from explorer.cost.pricing import Pricing
from explorer.graph.cards import card_named
from explorer.step.runs import recorded_runs

MB = 2**20
WIDTH = 128
uncompiled = torch.compiler.disable
either_way = pytest.mark.parametrize("wrap", [lambda fn: fn, uncompiled], ids=["compiled", "uncompiled"])


class Tied(nn.Module):
    def __init__(self, words=512, width=WIDTH, layers=5):
        super().__init__()
        self.tokens, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.head.weight = self.tokens.weight
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(layers))
        self.frozen = nn.Linear(width, width, bias=False).requires_grad_(False)
        self.register_buffer("scale", torch.ones(width))

    def forward(self, ids):
        x = self.frozen(self.tokens(ids)) * self.scale
        for layer in self.layers:
            x = F.gelu(layer(x))
        return F.cross_entropy(self.head(x).flatten(0, 1), ids.flatten())


TRAINED = 4 * (512 * WIDTH + 5 * WIDTH * WIDTH)
WEIGHTS = TRAINED + 4 * (WIDTH * WIDTH + WIDTH)


def training(batch, *, clears_first=False, **sizes):
    model, ids = Tied(**sizes), torch.zeros(batch, 8, dtype=torch.long)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def step():
        if clears_first:
            optimizer.zero_grad()
        with torch.autocast("cpu"):
            loss = model(ids)
        loss.backward()
        uncompiled(optimizer.step)()
        if not clears_first:
            optimizer.zero_grad()

    return step


def eager_use(program):
    grouping = program.partition().grouping
    return memory_uses(grouping, Pricing.of(grouping))[0]


@either_way
@pytest.mark.parametrize("is_first", [True, False], ids=["first step", "with the last step's gradients"])
def test_a_training_step_is_split_into_its_kinds(wrap, is_first):
    step = training(2, clears_first=not is_first)
    if not is_first:
        step()
    program = explorer.record(lambda: wrap(step)())
    found = program.partition().predict()
    for memory, alive in (found.memory, found.alive), (found.eager_memory, found.eager_alive):
        assert list(memory) == ["weights", "gradients", "optimizer", "activations", "other"]
        assert (memory.weights, memory["gradients"]) == (WEIGHTS, TRAINED)
        assert memory.optimizer == 2 * TRAINED + 6 * 512  # with a step count for each weight
        assert memory.other == pytest.approx(TRAINED, rel=0.02) and memory.activations <= 512
        assert sum(each.bytes for each in alive) == sum(memory.values())
    assert (sum(found.memory.values()), sum(found.eager_memory.values())) == (found.peak_bytes, found.eager_peak_bytes)
    assert {"exp_avg of AdamW", "Tied.layers.*"} <= {each.name for each in found.alive}
    assert json.loads(json.dumps(found.to_dict())) == found.to_dict() and "  optimizer" in str(found)
    use = eager_use(program)
    assert list(dict.fromkeys(use.phases)) == ["forward", "backward", "optimizer"]
    assert use.by_kind[1, use.phases.index("backward") - 1] == 0  # the old gradients have gone


def test_a_capture_names_the_lines_that_hold_the_peak():
    with torch.device("meta"):
        model, ids = Tied(), torch.zeros(64, 256, dtype=torch.long)
    found = explorer.capture(model, ids, backward=True).partition().predict()
    assert (found.eager_memory.weights, found.eager_memory.optimizer, found.batch) == (WEIGHTS, 0, 64)
    first = found.eager_alive[0]
    assert (first.kind, first.largest) == ("activations", "f32[16384, 512]")
    assert first.source == f"test_memory.py:{Tied.forward.__code__.co_firstlineno + 4}"


def test_eager_keeps_autocasts_copies_of_the_weights():
    with torch.device("meta"):
        model, x = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4))), torch.empty(1, 512)

    def forward(x):
        with torch.autocast("cuda"):
            return model(x)

    found = explorer.capture(forward, x, gpu="H100").partition().predict()
    assert found.eager_memory.weights == 4 * MB and found.eager_memory.other == pytest.approx(2 * MB, rel=0.01)


@either_way
def test_the_largest_batch_is_what_a_recording_at_that_batch_needs(wrap):
    """The peak moves from the optimizer to backward, and at a batch of 16 a layer has as many rows as columns."""
    small, large = (eager_use(explorer.record(_warm(wrap, batch))) for batch in (16, 400))
    assert (small.phases[small.peak_moment], large.phases[large.peak_moment]) == ("optimizer", "backward")
    assert small.largest_batch(sum(large.at_peak.values())) == pytest.approx(400, rel=0.01)
    assert large.largest_batch(WEIGHTS) == 0


def _warm(wrap, batch):
    step = training(batch, words=WIDTH, layers=8)
    step()
    return lambda: wrap(step)()


def test_a_step_that_is_too_large_says_which_batch_fits():
    def predicted(batch):
        with torch.device("meta"):
            model, ids = Tied(32768, 1024), torch.zeros(batch, 1024, dtype=torch.long)
        return explorer.capture(model, ids, backward=True, gpu="T4").partition().predict()

    found = predicted(256)
    largest = found.eager_largest_batch
    assert f"In eager it would not fit in the T4's 17.2 GB. A batch of {largest} would." in found.notes
    assert predicted(largest).eager_peak_bytes <= room_on(card_named("T4")) < predicted(largest + 1).eager_peak_bytes


def test_with_no_weights_there_is_no_batch():
    found = explorer.capture(torch.mm, torch.ones(8, 8), torch.ones(8, 8)).partition().predict()
    assert (found.batch, found.largest_batch) == (None, None) and "batch" not in str(found)
    assert found.peak_bytes == 3 * 512  # the allocator's smallest block


def test_a_storage_that_is_resized_counts_only_while_it_has_its_size():
    buffers = [torch.empty(MB // 4) for _ in range(3)]
    for buffer in buffers:
        buffer.untyped_storage().resize_(0)

    def step():
        for buffer in buffers:
            buffer.untyped_storage().resize_(MB)
            buffer.fill_(1)
            buffer.untyped_storage().resize_(0)

    assert explorer.record(lambda: uncompiled(step)()).partition().predict().eager_peak_bytes == MB
    assert "resize_" not in vars(torch.UntypedStorage)


def test_what_the_step_never_touches_counts_on_a_card(monkeypatch):
    class OnCard(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl
        device = torch.device("cuda", 7)

    kept = {name: torch.empty(MB // 4).as_subclass(OnCard) for name in ("input", "dataset", "last output")}
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 7 * MB)
    with CallListener(PythonState({})) as listener:
        kept["input"].sin_()
        del kept["last output"]
        kept["input"].cos_()
    listener.close()
    [stretch] = listener.timeline
    [run] = recorded_runs(listener, [(stretch, stretch.tape.graph("uncompiled", None)[0])], OnCard.device)
    assert Counter((held.name, held.nbytes, held.freed) for held in run.held) == {
        ("", MB, None): 1,
        ("not used by the step", MB, None): 1,
        ("not used by the step", MB, run.ticks[0]): 1,
        ("workspaces and libraries' buffers", 4 * MB, None): 1,
    }


def test_fsdp_holds_its_shards_and_the_one_layer_that_it_has_gathered():
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (4,))
        model, x = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4))), torch.ones(8, 512)
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.Adam(model.parameters())

        def step():
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        use = eager_use(explorer.record(lambda: uncompiled(step)()))
    finally:
        torch.distributed.destroy_process_group()
    weights, gradients, state, *_ = use.by_kind
    assert (weights.min(), weights.max(), gradients[-1], use.batch.size) == (MB, 2 * MB, MB, 8)
    assert state[-1] == pytest.approx(2 * MB, abs=2048)


def test_each_of_two_models_loses_its_gradients_when_its_own_optimizer_clears_them():
    first, second = (nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(2))) for _ in range(2))

    def step():
        x = first(torch.ones(1, 512))
        first.zero_grad()
        x.sum().backward()
        second(torch.ones(1, 512))

    second(first(torch.ones(1, 512))).sum().backward()
    assert eager_use(explorer.record(step)).by_kind[1].max() == 4 * MB


class Cached(nn.Module):
    def __init__(self, batch):
        super().__init__()
        self.keys = nn.Linear(16, 16, bias=False).requires_grad_(False)
        self.register_buffer("cache", torch.zeros(batch, 4096, 16))

    def forward(self, x, position):
        self.cache[:, position] = self.keys(x).tanh() * 2
        return self.cache[:, :4].sum(1)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("get", [explorer.capture, explorer.record])
def test_a_cache_in_a_buffer_grows_with_the_batch_on_both_sides(get, batch):
    found = get(Cached(batch), torch.ones(batch, 1, 16), torch.tensor([2])).partition().predict("H100")
    most = room_on(card_named("H100")) / (4096 * 16 * 4)
    assert [found.eager_largest_batch, found.largest_batch] == pytest.approx([most, most], rel=0.02)


def test_the_batch_is_that_of_the_first_layers_largest_call():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))

    def act_and_learn(one, many):
        with torch.no_grad():
            model(one)
        model(many).square().mean().backward()

    assert explorer.record(act_and_learn, torch.ones(1, 4), torch.ones(128, 4)).partition().predict().batch == 128
