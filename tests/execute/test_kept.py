"""Kernels, checks and races that an earlier process left on disk."""

import os
import stat
import subprocess
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import explorer
from explorer.execute.building import compiled_partition
from explorer.execute.building.disk_cache import DiskCache
from explorer.execute.kernel import Kernel, NativeExecutor
from explorer.primitives.table import run_in_torch
from explorer.scratch.caches import kernel_cache_folder

DAMAGE = {
    "cut off": lambda path, other: path.write_bytes(path.read_bytes()[:-3]),
    "empty": lambda path, other: path.write_bytes(b""),
    "one bit": lambda path, other: path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1])),
    "another key's": lambda path, other: path.write_bytes(other.read_bytes()),
    "others may write": lambda path, other: path.chmod(0o666),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_entry_is_absent_until_it_is_written_again(how, tmp_path):
    cache = DiskCache(tmp_path)
    cache.put("a", 1)
    cache.put("b", 2)
    DAMAGE[how](cache._path("a"), cache._path("b"))
    assert (cache.get("a"), cache.get("b")) == (None, 2)
    cache.put("a", 3)
    assert cache.get("a") == 3


def test_another_users_cache_is_neither_read_nor_written(tmp_path, monkeypatch):
    cache = DiskCache(tmp_path)
    cache.put("a", 1)
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    cache.put("b", 2)
    assert cache.get("a") is None and len(list(tmp_path.iterdir())) == 1


def test_only_its_owner_can_write_to_it(tmp_path):
    tmp_path.chmod(0o777)
    DiskCache(tmp_path).put("a", 1)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path, *tmp_path.iterdir())] == [0o700, 0o600]


def test_a_folder_that_cannot_be_made_keeps_nothing(tmp_path):
    (tmp_path / "file").touch()
    cache = DiskCache(tmp_path / "file" / "kernels")
    cache.put("a", 1)
    assert cache.get("a") is None


def test_it_stays_within_its_size_and_keeps_what_is_used(tmp_path):
    cache = DiskCache(tmp_path, max_bytes=20_000)
    (tmp_path / "notes.txt").write_text("not ours")
    for number in range(60):
        cache.put(str(number), os.urandom(1000))
        os.utime(cache._path(str(number)), (number, number))
        assert cache.get("0") and sum(path.stat().st_size for path in tmp_path.glob("*.entry")) <= 20_000
    assert cache.get("1") is None and cache.get("59") and (tmp_path / "notes.txt").exists()


def test_writers_that_share_it_never_show_half_an_entry(tmp_path):
    values = [os.urandom(200_000) for _ in range(4)]

    def write_and_read(value):
        cache = DiskCache(tmp_path)
        return [cache.put("a", value) or cache.get("a") in values for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        assert all(map(all, pool.map(write_and_read, values)))


@pytest.fixture
def new_process(monkeypatch):
    """Forgets the kernels that are in memory."""
    return lambda: monkeypatch.setattr(compiled_partition, "_outcomes", OrderedDict())


def portable_executor(log, toolchain="a card"):
    """Its kernels are recipes that torch runs. One that is restored takes only aligned inputs."""

    def build(recipe, inputs, options):
        log.append("built")
        return Kernel(lambda tensors: run_in_torch(recipe, *tensors), portable=recipe)

    def restored(recipe, device, otherwise):
        return Kernel(lambda given: otherwise(given) if given[0].storage_offset() else run_in_torch(recipe, *given))

    def build_together(recipes, options, done):
        log.extend("ahead" for _ in recipes)

    return NativeExecutor(
        "portable",
        build,
        build_together=build_together,
        quickened=lambda kernel, *_: kernel,
        restored=restored,
        toolchain=lambda device: toolchain,
    )


def test_a_kernel_is_built_again_only_if_something_that_decides_it_differs(new_process):
    def builds(scale=2, size=8, toolchain="a card", **options):
        new_process()
        log, x = [], torch.randn(size)
        plan = explorer.capture(lambda x: x.sin() * scale, x).partition()
        torch.testing.assert_close(plan.compile(portable_executor(log, toolchain), **options)(x), x.sin() * scale)
        return log

    assert (builds(), builds()) == (["ahead", "built"], [])
    for change in ({"scale": 3}, {"size": 9}, {"toolchain": "another card"}, {"fast_math": True}, {"tune": True}):
        assert (builds(**change), builds(**change)) == (["ahead", "built"], [])


def test_a_kept_race_says_that_it_was_recorded(new_process):
    x, tunings = torch.randn(8), []
    for _ in range(2):
        new_process()
        fused = explorer.capture(lambda x: x.sin() * 2, x).partition().compile(portable_executor([]), tune=True)
        fused(x)
        tunings.append(fused.partitions[0].tuning)
    assert tunings[1] == f"{tunings[0]} That was recorded when it was first compiled."


def test_inputs_that_a_kept_kernel_does_not_take_build_one_that_does(new_process):
    log, x = [], torch.randn(9)
    plan = explorer.capture(lambda x: x.sin() * 2, x[:8]).partition()
    plan.compile(portable_executor([]))(x[:8])
    new_process()
    fused = plan.compile(portable_executor(log), strict=True)
    for given, built in ((x[:8], []), (x[1:], ["built"]), (x[1:], ["built"])):
        torch.testing.assert_close(fused(given), given.sin() * 2)
        assert log == built


def test_a_kernel_that_no_longer_loads_is_built_again(new_process):
    def refuse(*_):
        raise RuntimeError("cuModuleLoadData gave error 200")

    log, x = [], torch.randn(8)
    plan = explorer.capture(lambda x: x.sin() * 2, x).partition()
    plan.compile(portable_executor([]))(x)
    new_process()
    torch.testing.assert_close(plan.compile(replace(portable_executor(log), restored=refuse))(x), x.sin() * 2)
    assert log == ["built"]


def block(x, w):
    hidden = F.dropout(F.layer_norm(x + 1, w.shape, w), 0.1)
    return (hidden * w).square().sum() + F.batch_norm(x, None, None, w, training=True).relu().softmax(-1)


def trained(offset=0, **options):
    torch.manual_seed(0)
    x = torch.randn(2048 * 1024 + offset, device="cuda")[offset:].view(2048, 1024).requires_grad_()
    w = torch.randn(1024, device="cuda", requires_grad=True)
    fused = explorer.capture(block, x, w, backward=True).partition().compile("nvfuser", strict=True, **options)
    results = []
    for _ in range(4):
        result = fused(x, w)
        results.append([each.detach().clone() for each in (result, *torch.autograd.grad(result.sum(), (x, w)))])
    return results, fused


def first_process():
    torch.save([trained()[0], trained(cuda_graph=True)[0]], Path(kernel_cache_folder()).with_name("results.pt"))


@pytest.mark.gpu
def test_a_second_process_compiles_nothing_and_gives_the_same_bytes(new_process, monkeypatch):
    command = "from execute.test_kept import first_process; first_process()"
    path = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, "-c", command], check=True, env={**os.environ, "PYTHONPATH": path})
    expected = torch.load(Path(kernel_cache_folder()).with_name("results.pt"))
    new_process()
    with monkeypatch.context() as patches:
        patches.setattr("nvfuser_direct.FusionDefinition", None)
        (plain, fused), (replayed, _) = trained(), trained(cuda_graph=True)
        assert all("__global__" in partition.cuda_source() for partition in fused.partitions)
    torch.testing.assert_close([plain, replayed], expected, rtol=0, atol=0)
    assert not torch.equal(replayed[2][0], replayed[3][0])
    assert all(result.isfinite().all() for result in trained(offset=1)[0][0])
