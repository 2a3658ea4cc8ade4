"""Rank 0 of a distributed script, with no other process."""

import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import explorer

RANKS, WIDTH = 8, 256
WEIGHT_BYTES = 4 * WIDTH * WIDTH * 4


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", str(RANKS))
    with explorer.dry_run("H100"):
        dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
        yield
    assert not dist.is_initialized()


def slow(case):
    return pytest.param(case, marks=pytest.mark.slow)


def layers():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))).cuda()


def cost_of(model):
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(2):
        step(x := torch.randn(2, WIDTH).to(0))
    return explorer.record(step, x).partition().predict()


def exchanged(cost, name):
    return sum(each.bytes for each in cost.unpriced if each.kind == "collective" and name in each.op)


def test_every_rank_is_taken_to_be_like_this_one(group):
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (0, RANKS, "nccl")
    dist.barrier()
    for device in ("cuda", "cpu"):
        dist.all_reduce(count := torch.tensor([3, 1], device=device))
        dist.all_reduce(most := torch.tensor(2.0, device=device), dist.ReduceOp.MAX, async_op=True).wait()
        dist.all_gather_into_tensor(counts := count.new_empty(2 * RANKS), count)
        assert (counts.tolist(), most.item()) == ([3 * RANKS, RANKS] * RANKS, 2)
    dist.all_gather_object(gathered := [None] * RANKS, {"loss": 1})
    dist.broadcast_object_list(sent := ["name"], group=dist.new_group([0, 1], backend="gloo"))
    assert (gathered, sent) == ([{"loss": 1}] * RANKS, ["name"])
    assert len(torch.utils.data.DistributedSampler(range(80))) == 10
    mesh = dist.device_mesh.init_device_mesh("cuda", (2, 4), mesh_dim_names=("replicas", "shards"))
    assert mesh["shards"].get_group().size() == 4


@pytest.mark.parametrize("options", [{}, slow({"find_unused_parameters": True, "gradient_as_bucket_view": True})])
def test_ddp_reduces_every_gradient(group, options):
    cost = cost_of(DistributedDataParallel(layers(), device_ids=[0], **options))
    assert exchanged(cost, "allreduce") == pytest.approx(WEIGHT_BYTES, abs=16)
    assert cost.eager_memory.weights == WEIGHT_BYTES


@pytest.mark.slow
def test_sync_batch_norm(group):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.Linear(WIDTH, 4), nn.BatchNorm1d(4))).cuda()
    assert exchanged(cost_of(DistributedDataParallel(model, device_ids=[0])), "allgather") == RANKS * 9 * 4


def sharded_by_layer(model):
    for layer in model:
        fully_shard(layer)
    return fully_shard(model)


def wrapped_by_layer(model):
    policy = torch.distributed.fsdp.wrap.ModuleWrapPolicy({nn.Linear})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=0)


@pytest.mark.parametrize("shard", [sharded_by_layer, slow(wrapped_by_layer)])
def test_fsdp_keeps_a_shard(group, shard):
    cost = cost_of(shard(layers()))
    assert exchanged(cost, "reduce_scatter") == WEIGHT_BYTES
    assert exchanged(cost, "allgather") == 2 * WEIGHT_BYTES
    assert cost.eager_memory.optimizer == pytest.approx(2 * WEIGHT_BYTES / RANKS, abs=4 * 512)  # and four counters
    assert cost.eager_memory.weights < WEIGHT_BYTES


@pytest.mark.slow
def test_a_sharded_checkpoint_loads_again(tmp_path):
    from torch.distributed import checkpoint

    with pytest.warns(explorer.ExplorerWarning, match="distcp"), explorer.dry_run("H100"):
        dist.init_process_group("nccl", rank=0, world_size=RANKS)
        state = sharded_by_layer(layers()).state_dict()
        checkpoint.save(state, checkpoint_id=tmp_path / "last")
        checkpoint.load(state, checkpoint_id=tmp_path / "last")
    assert not list(tmp_path.iterdir())


def test_spawn_runs_rank_0_alone():
    seen = []
    with explorer.dry_run("H100"):
        torch.multiprocessing.spawn(lambda rank, word: seen.append((rank, word)), ("go",), nprocs=RANKS)
    assert seen == [(0, "go")]


def test_a_second_card_is_counted_as_the_first():
    with explorer.dry_run("H100"):
        for on_second in (lambda: torch.ones(1, device="cuda:1"), lambda: torch.ones(1).cuda().cuda(1)):
            with pytest.warns(explorer.ExplorerWarning, match="cuda:1 is counted as cuda:0"):
                assert on_second().is_cuda
        with pytest.warns(explorer.ExplorerWarning, match="cuda:2 is counted"):
            torch.cuda.set_device(2)


SCRIPT = """
import os, torch
torch.distributed.init_process_group("nccl")
print("rank", os.environ["RANK"], "of", torch.distributed.get_world_size())
torch.cuda.set_device(card := int(os.environ["LOCAL_RANK"]))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(card), device_ids=[card])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(9):
    model(torch.randn(2, 8, device=card)).sum().backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "explorer", "--gpu", "A100", "--json", "torchrun", "--nproc-per-node", "8"]
    done = subprocess.run([*command, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [line for line in done.stderr.splitlines() if line.startswith("rank ")] == ["rank 0 of 8"]
    assert "c10d.allreduce_" in json.dumps(json.loads(done.stdout))
