"""The schedules that tuning tries. Tuning drops a wrong one without a word, so they are checked here."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import explorer
from explorer.execute.nvfuser.compiled_fusion import definition
from explorer.execute.nvfuser.executor import assembled
from explorer.execute.nvfuser.fusion import with_loads_cached
from explorer.execute.nvfuser.rewrites import arrangements as arranging
from explorer.execute.nvfuser.schedules import candidates as schedules
from explorer.execute.nvfuser.schedules.candidates import variations
from explorer.execute.nvfuser.schedules.nests import as_loops
from explorer.execute.nvfuser.schedules.tiles import tile_widths, tiled
from explorer.execute.recipes.algebra import simplified
from explorer.primitives.table import run_in_torch


def norm_with_statistics(x, y):
    total = x + y
    return total, *torch.native_layer_norm(total, x.shape[-1:], None, None, 1e-5)


def rotated(x, y):
    low, high = x.chunk(2, -1)
    return torch.cat((-high, low), -1) * y


ALONG_ROWS = {
    "softmax": lambda x, y: (x * 0.5 + y[0]).softmax(-1),
    "layer norm": lambda x, y: F.layer_norm(x * y, x.shape[-1:]),
    "saved statistics": norm_with_statistics,
    "a factor for each row": lambda x, y: (x * y[..., :1]).log_softmax(-1),
    "a mask too": lambda x, y: (x - x.amax(-1, keepdim=True), x > y),
}
OTHERS = {"pointwise": lambda x, y: (x + y[0]).tanh(), "rotated": rotated, "column sums": lambda x, y: (x * y).sum(0)}


def arranged(fn, *inputs):
    """The program's one partition, with real inputs for it."""
    seen = []

    def build(recipe, tensors, options):
        seen.append((simplified(recipe), list(tensors)))
        return explorer.Kernel(lambda tensors: run_in_torch(recipe, *tensors))

    explorer.capture(fn, *inputs).partition().compile(explorer.Executor("watching", build), strict=True)(*inputs)
    ((recipe, tensors),) = seen
    return next(arranging.arrangements(recipe)), tensors


def only_fusion(fn, shape, dtype=torch.bfloat16):
    (fusion,) = arranged(fn, *(torch.randn(shape).to(dtype) for _ in "xy"))[0].fusions
    return fusion


@pytest.mark.parametrize(
    ("shape", "dtype", "across", "is_streamed"),
    [
        ((1024, 1024), torch.bfloat16, 32, False),
        ((256, 3, 4096), torch.bfloat16, 128, False),
        ((1024, 768), torch.float32, 64, False),
        ((4096, 64), torch.bfloat16, 4, False),
        ((8, 32768), torch.bfloat16, 1024, False),
        ((8, 50304), torch.bfloat16, 416, True),
    ],
)
def test_threads_for_a_row(shape, dtype, across, is_streamed):
    tiling = only_fusion(ALONG_ROWS["layer norm"], shape, dtype).loops.tiling
    assert (tiling.across, tiling.is_streamed) == (across, is_streamed)


@pytest.mark.parametrize(
    ("shape", "widths"), [((512, 512), [128, 64]), ((8, 24, 256), [64]), ((4096, 8, 8), []), ((511, 512), [])]
)
def test_tiles_are_tried_where_they_would_be_half_full(shape, widths):
    assert tile_widths(only_fusion(lambda x, y: (x + y).mT.contiguous(), shape)) == widths


def row_program(seed):
    """Random pointwise steps and row reductions, over operands that are broadcast in every way."""
    choose = random.Random(seed).choice
    shape = choose([(7, 512), (3, 5, 776), (2, 3, 3, 1024), (512, 512), (5, 2, 4104)])
    shapes = [
        shape,
        shape,
        shape[-1:],
        shape[-2:],
        (*shape[:-1], 1),
        (shape[0], *[1] * (len(shape) - 2), shape[-1]),
        (),
    ]
    reductions = [torch.sum, torch.amax, torch.amin, torch.mean, torch.var]
    binaries = [torch.add, torch.mul, torch.sub, torch.maximum, lambda a, b: torch.where(a > 0, a, b)]
    steps = [(choose(binaries), choose(range(99)), choose([None, *reductions])) for _ in range(choose([2, 4, 7]))]
    returned = [choose(range(99)) for _ in range(choose([0, 1, 2]))]

    def fn(x, *others):
        values = [x.softmax(-1) * 9 + x]
        for binary, other, reduction in steps:
            if reduction:
                values.append(reduction(values[-1], -1, keepdim=True).tanh())
            operand = (
                values.pop(-1) if reduction and other % 2 else (*others, *values)[other % (len(others) + len(values))]
            )
            values.append(binary(next(value for value in reversed(values) if value.shape == shape), operand))
        return [values[-1], *dict.fromkeys(values[at % len(values)] for at in returned)]

    return fn, [torch.randn(each, device="cuda") for each in shapes]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(60))
def test_random_programs_by_rows(seed, monkeypatch):
    monkeypatch.setattr(arranging, "LARGE_BYTES", 0)
    fn, inputs = row_program(seed)
    fused = explorer.capture(fn, *inputs).partition().compile("nvfuser", strict=True)
    for _ in range(2):
        for tensor in inputs:
            tensor.normal_()
        torch.testing.assert_close(fused(*inputs), fn(*inputs), rtol=1e-4, atol=1e-4)
    assert "CacheOp::Streaming" not in fused.partitions[0].cuda_source()


@pytest.mark.gpu
def test_nvfusers_schedule_stands_in_if_ours_fails(monkeypatch):
    def fail(*_):
        raise RuntimeError

    monkeypatch.setattr(schedules, "as_loops", fail)
    x = torch.randn(4099, 1024, device="cuda")
    fused = explorer.capture(lambda x: (x * 2).softmax(-1), x).partition().compile("nvfuser", strict=True)
    torch.testing.assert_close(fused(x), (x * 2).softmax(-1))
    assert fused.partitions[0].cuda_source().count("__global__") == 1


@pytest.mark.nvfuser
@pytest.mark.parametrize("name", ALONG_ROWS | OTHERS)
def test_cached_loads_give_a_real_definition(name):
    fusion = with_loads_cached(only_fusion((ALONG_ROWS | OTHERS)[name], (4, 1024)))
    assert len(definition(fusion).fusion.outputs()) == len(fusion.writes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype"), [((1024, 1024), torch.bfloat16), ((3, 5, 776), torch.float32), ((7, 5008), torch.float16)]
)
@pytest.mark.parametrize("name", ALONG_ROWS | OTHERS)
def test_every_variation_is_right(name, shape, dtype, monkeypatch):
    monkeypatch.setattr(arranging, "LARGE_BYTES", 0)
    monkeypatch.setattr(arranging, "in_loops", lambda recipe: None)
    arrangement, inputs = arranged((ALONG_ROWS | OTHERS)[name], *(torch.randn(shape).to("cuda", dtype) for _ in "xy"))
    (fusion,) = arrangement.fusions
    # Other settings for nvFuser's schedulers need not fit.
    ours = [variation for variation in variations(fusion, False) if "scheduler with" not in variation.label]
    assert ours or name == "column sums"
    for variation in ours:
        kernel = assembled(replace(arrangement, fusions=[variation.fusion]), [variation.make()], "")
        for _ in range(3):  # the later launches take a shorter way
            for tensor in inputs:
                tensor.normal_()
            got, expected = kernel.run(inputs), run_in_torch(arrangement.recipe, *inputs)
            torch.testing.assert_close(got, expected, msg=lambda text, label=variation.label: f"{label}: {text}")
        assert "CacheOp::Streaming" not in kernel.source(inputs)


@pytest.mark.gpu
def test_a_fixed_schedule_takes_a_misaligned_input_later():
    flat = torch.randn(256 * 1024 + 1, device="cuda")
    aligned, shifted = flat[:-1].view(256, 1024), flat[1:].view(256, 1024)
    for fn, make in (
        (lambda x: (x * 2).softmax(-1), lambda fusion: as_loops(fusion, False)),
        (lambda x: (x * 2).t().contiguous(), lambda fusion: tiled(fusion, False)),
    ):
        arrangement, _ = arranged(fn, aligned)
        kernel = assembled(arrangement, list(map(make, arrangement.fusions)), "")
        for x in (aligned, aligned, shifted):
            torch.testing.assert_close(kernel.run([x]), [fn(x)])
