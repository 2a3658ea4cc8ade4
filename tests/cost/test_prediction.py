import json
import statistics
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import explorer
from explorer import ExplorerError
from explorer.calibrate import samples
from explorer.calibrate.__main__ import main as calibrate
from explorer.calibrate.subjects import op_calls
from explorer.cost.calibration import SHIPPED, calibration_for
from explorer.cost.pricing import Pricing

MB = 2**20
MEASURED = Path(__file__).parents[2] / "benchmarks/measured"


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def block(x, w):
    heads = F.gelu(x @ w + 1).view(8, 2048, 16, 128).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).cumsum(-1)


@pytest.fixture(scope="module")
def program():
    return explorer.capture(block, meta(16384, 2048), meta(2048, 2048), backward=True, gpu="H200")


def test_the_kinds_add_up_and_it_says_what_it_is(program):
    found = program.partition().predict()
    assert (found.gpu, found.calibrated, found.limit) == ("H200", True, "gpu")
    assert sum(found.kinds.values()) == pytest.approx(found.fused) and found.fused < found.eager
    assert [kind for kind, seconds in found.kinds.items() if not seconds] == ["convolution"]
    assert found.kinds["attention"] == found.eager_kinds["attention"] and found.launches < found.eager_launches
    assert str(found).startswith("Predicted for the H200")
    assert json.loads(json.dumps(found.to_dict()))["provenance"] == "predicted"


def test_other_cards_follow_their_data_sheets(program):
    found = [program.partition().predict(gpu) for gpu in ("b200", "NVIDIA H100 80GB HBM3", "A100", "l4")]
    assert [each.calibrated for each in found] == [False, True, False, False] and "uncalibrated" in str(found[0])
    assert sorted(found, key=lambda each: each.fused) == found


def test_eager_is_the_same_whoever_fuses_and_whatever_is_recomputed(program):
    def noisy(x, w):
        return F.dropout((x.sin() @ w).relu()).cos()

    plans = (explorer.capture(noisy, meta(64, 64), meta(64, 64), backward=True, recompute=each) for each in (0, 1))
    first, second = (each.partition().predict() for each in plans)
    assert (first.eager, first.eager_launches) == (second.eager, second.eager_launches)
    ours, theirs = program.partition().predict(), program.inductor().predict()
    assert theirs.eager == ours.eager and theirs.kinds["matmul"] == pytest.approx(ours.kinds["matmul"], rel=0.05)
    assert theirs.kinds["fused"] and theirs.fused < theirs.eager
    assert theirs.peak_bytes == pytest.approx(ours.peak_bytes, rel=0.3)


def test_backward_does_not_run_forwards_random_ops_again():
    program = explorer.capture(block, meta(16384, 2048), meta(2048, 2048), backward=True, gpu="H100", recompute=False)
    assert [group.graph for group in program.partition().groups() if group.kind == "attention"] == [
        "forward",
        "backward",
    ]


@pytest.mark.parametrize(
    ("backward", "eager", "fused"),
    [
        pytest.param(False, 3, 2, id="the input, and one or two results at a time"),
        pytest.param(True, 6, 4, id="with the saved values, the output and two gradients"),
    ],
)
def test_peak_memory(backward, eager, fused):
    x = meta(MB // 4, dtype=torch.float32)
    found = explorer.capture(lambda x: x.sin().tanh().exp(), x, backward=backward).partition().predict()
    assert (found.eager_peak_bytes, found.peak_bytes) == (eager * MB, fused * MB)


def test_a_recorded_step_holds_each_weight_once_and_counts_each_call():
    layers = [torch.nn.Linear(512, 512, bias=False) for _ in range(3)]
    adam = torch.optim.Adam([layer.weight for layer in layers])

    def layer_of(layer, x):
        return layer(x).relu()

    def step(x):
        for layer in layers:
            x = layer_of(layer, x)
            print(end="")
        x.sum().backward()
        adam.step()

    plan = explorer.record(step, torch.randn(1, 512)).partition()
    found, one = plan.predict(), explorer.capture(layers[0], torch.randn(1, 512)).partition().predict()
    assert 4 * 3 * MB < found.eager_peak_bytes < 6 * 3 * MB  # weights, gradients, two moments and some temporaries
    assert found.eager_kinds["matmul"] > 5 * one.eager and found.limit == "host"


def test_a_model_that_does_not_fit_says_so():
    plan = explorer.capture(torch.relu, meta(2**17, 2**16), gpu="T4").partition()
    assert "would not fit in the T4" in str(plan.predict()) and not plan.predict("H100").notes


def test_a_calibration_of_ones_own(program, tmp_path):
    data = json.loads((SHIPPED / "H100.json").read_text())
    data["card"] |= {"name": "Half an H100", "half_flops": data["card"]["half_flops"] / 2}
    (tmp_path / "own.json").write_text(json.dumps(data))
    own, usual = (program.partition().predict(gpu) for gpu in (tmp_path / "own.json", "H100"))
    assert own.calibrated and own.gpu == "Half an H100" and own.kinds["matmul"] > 1.5 * usual.kinds["matmul"]


@pytest.mark.parametrize("text", [None, "", "[]", '{"format": 2}', '{"format": 1, "card": {"name": 1}}'])
def test_a_file_that_is_no_calibration(program, tmp_path, text):
    if text is not None:
        (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ExplorerError, match=r"Cannot read|is not a calibration"):
        program.partition().predict(str(tmp_path / "bad.json"))


def test_calibrating_from_a_bad_file_leaves_the_old_one(tmp_path, capsys):
    out, raw = tmp_path / "own.json", tmp_path / "raw.gz"
    out.write_text("mine"), raw.write_text("no samples")
    assert calibrate(["-o", str(out), "--samples", str(raw)]) == 2
    assert "Cannot read samples" in capsys.readouterr().err and out.read_text() == "mine"


def test_attention_that_shares_its_keys_does_the_arithmetic_of_every_query_head():
    def seconds(key_heads):
        inputs = meta(4, 16, 4096, 128), meta(4, key_heads, 4096, 128), meta(4, key_heads, 4096, 128)
        program = explorer.capture(F.scaled_dot_product_attention, *inputs, enable_gqa=True, backward=True, gpu="H100")
        return program.partition().predict().kinds["attention"]

    assert 0.8 * seconds(16) < seconds(2) <= seconds(16)


def test_upsampling_is_traced_for_a_card():
    program = explorer.capture(
        lambda x: F.interpolate(x, scale_factor=2.0), meta(2, 4, 8, 8), backward=True, gpu="H100"
    )
    ops = [op for group in program.partition().groups() for op in group.ops]
    assert ops == ["upsample_nearest2d", "upsample_nearest2d_backward"]


@pytest.mark.parametrize("gpu", ["H100", "H200"])
def test_the_median_kernel_of_programs_that_were_not_fitted_is_within_15_percent(gpu):
    pricing = Pricing(calibration_for(gpu), matmul_tf32=False, convolution_tf32=True)
    runs = [run for run in samples.load(MEASURED / f"{gpu}_programs.jsonl.gz") if "tf32" not in run["name"]]
    calls = list({repr((c["op"], c["args"])): c for run in runs for c in run["calls"] if c["kernels"]}.values())
    measured = (sum(seconds for _, seconds in call["kernels"]) for call in calls)
    errors = [abs(pricing.seconds(call) / seconds - 1) for call, seconds in zip(op_calls(calls), measured, strict=True)]
    assert len(errors) > 300 and statistics.median(errors) <= 0.15


@pytest.mark.slow
def test_the_shipped_rates_are_what_the_samples_give(program, tmp_path):
    assert (
        calibrate(["-o", str(tmp_path / "again.json"), "--samples", str(MEASURED / "H200_calibration.jsonl.gz")]) == 0
    )
    again, shipped = (program.partition().predict(gpu) for gpu in (tmp_path / "again.json", "H200"))
    assert again.eager_kinds == pytest.approx(shipped.eager_kinds, rel=0.02)


@pytest.mark.parametrize("grows", [True, False])
def test_cudnns_plan_for_a_growing_cache_is_in_the_wall_time_once(grows):
    def decode(query, *caches):
        for cache in caches:
            keys = torch.cat([cache, query], 2) if grows else cache
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                query = F.scaled_dot_product_attention(query, keys, keys)
        return query

    inputs = [torch.empty(8, 8, length, 64, dtype=torch.bfloat16, device="meta") for length in (1, 100, 100)]
    cost = explorer.capture(decode, *inputs, gpu="H100").partition().predict()
    assert [round(wall, 3) for wall in (cost.eager_wall, cost.wall)] == [0.054 if grows else 0] * 2
    assert any("cuDNN" in note for note in cost.notes) == grows


@pytest.mark.parametrize(("dim", "measured"), [(-1, 113e-6), (1, 41e-6)])
def test_a_roll_after_a_norm_is_a_second_kernel(dim, measured):
    def rolled(x, w):
        return F.layer_norm(x, w.shape, w, w).roll(3, dim)

    cost = explorer.capture(rolled, meta(64, 56, 56, 96), meta(96), gpu="H200").partition().predict()
    assert cost.launches == 2 and cost.fused == pytest.approx(measured, rel=0.2)


@pytest.mark.parametrize("gpu", ["H100", "H200"])
def test_a_write_by_index_is_one_kernel_unless_it_adds_up(gpu):
    def predicted(accumulate):
        table, rows = torch.empty(4096, 768, device="meta"), torch.empty(2, 768, device="meta")
        at = torch.empty(2, dtype=torch.long, device="meta")
        program = explorer.capture(lambda t, at, rows: t.index_put_((at,), rows, accumulate), table, at, rows, gpu=gpu)
        return program.partition().predict()

    plain, added = predicted(False), predicted(True)
    assert plain.eager_launches == 1 and plain.eager < 5e-6
    assert added.eager_launches > 10 and added.eager > 20e-6
