"""A trace's steps, time budget, idle gaps and small kernels."""

import json

import pytest
from trace_files import ADD, GEMM, Written, cuda_only, launches, loaded, only, recorded, without_marks

GPT = recorded("gpt")
GPT_STEP = 483  # events on the GPU


def gaps_of(written, tmp_path):
    trace = loaded(written.data(), tmp_path)
    return {(gap.cause, gap.detail): round(gap.seconds * 1e6) for gap in trace.gaps}


def test_the_budget_adds_up_to_the_files_own_times(tmp_path):
    trace = loaded(GPT, tmp_path)
    own = [event for event in launches(GPT) if "HtoD" not in event["name"] and "DtoH" not in event["name"]]
    assert (trace.steps, trace.launches, trace.gpu) == (2, len(own) / 2, "H100")
    assert trace.kernel == pytest.approx(sum(event["dur"] for event in own) / 2e6, rel=1e-4)
    assert sum(trace.kinds.values()) == pytest.approx(trace.kernel)
    assert trace.kernel + trace.transfers + trace.idle == pytest.approx(trace.wall, rel=1e-3)
    assert [kind for kind, seconds in trace.kinds.items() if seconds] == ["matmul", "attention", "eager"]
    assert loaded(cuda_only(GPT), tmp_path).kinds == pytest.approx(trace.kinds, rel=0.01)
    assert "2 steps, measured on the H100" in str(trace)
    assert "add → layer_norm → linear" in str(trace)
    assert json.loads(json.dumps(trace.to_dict())) == trace.to_dict()


@pytest.mark.parametrize("name", ["eager", "compiled", "cuda_graphs"])
@pytest.mark.parametrize("change", [without_marks, cuda_only])
def test_steps_are_found_without_their_marks(name, change, tmp_path):
    marked, bare = (loaded(data, tmp_path) for data in (recorded(name), change(recorded(name))))
    assert (marked.steps, bare.steps, bare.launches) == (3, 3, marked.launches)
    assert bare.kernel == pytest.approx(marked.kernel)


@pytest.mark.parametrize(
    ("first", "last", "size"),
    [(0, GPT_STEP, GPT_STEP), (0, 150, 150), (0, 750, GPT_STEP), (200, 2 * GPT_STEP, GPT_STEP), (100, 900, GPT_STEP)],
    ids=["one step", "a forward pass of six layers", "last cut off", "first cut off", "both cut off"],
)
def test_only_whole_steps_count_and_a_layer_is_not_one(first, last, size, tmp_path):
    trace = loaded(GPT | {"traceEvents": launches(GPT)[first:last]}, tmp_path)
    assert [len(window.kernels) for window in trace.windows] == [size]
    assert ("Left out" in str(trace)) == (size < last - first)


def test_a_marked_step_that_is_cut_off_is_left_out(tmp_path):
    data = recorded("compiled")
    end = launches(data)[-40]["ts"]
    trace = loaded(only(data, lambda event: event["ts"] < end), tmp_path)
    assert [step.launches for step in trace.each_step] == [87, 87]


def test_steps_that_differ_in_size_and_in_logging(tmp_path):
    written, now = Written(), 0
    for step in range(12):
        names = ["gather", *[f"gemm_{step % 5}", "gelu_kernel", ADD] * 6, "nll_loss", "multi_tensor_apply_kernel"]
        for name in [*names, "log_kernel"] if step % 4 == 0 else names:
            written.kernel(name, now, now + 3, 5)
            now += 10
    assert loaded(written.data(), tmp_path).steps == 12


def test_wall_time_is_the_gpus_where_the_host_runs_ahead(tmp_path):
    written = Written()
    for step in range(3):
        written.host(f"ProfilerStep#{step}", 10 * step, 10, "user_annotation")
        written.kernel(GEMM, 10 * step + 2, 5 + 1000 * step, 1000)
    trace = loaded(written.data(), tmp_path)
    assert ([round(step.wall * 1e6) for step in trace.each_step], trace.limit) == ([1005, 1000, 1000], "gpu")


def test_streams_overlap_and_communication_has_its_own_kind(tmp_path):
    written = Written()
    written.kernel(GEMM, 0, 10, 100)
    written.kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*)", 3, 60, 100, stream=20)
    written.kernel(ADD, 6, 170, 10)
    written.kernel(ADD, 7, 0, 50, device=1)
    trace = loaded(written.data("Some Card 9000"), tmp_path)
    assert (trace.kernel, trace.kinds["communication"]) == pytest.approx((210e-6, 100e-6))
    assert (trace.wall, trace.idle) == pytest.approx((180e-6, 20e-6))
    assert "measured on the Some Card 9000" in str(trace)
    assert "2 GPUs" in str(trace)


def test_a_sync_is_blamed_for_no_more_than_it_waited(tmp_path):
    written = Written()
    written.kernel(GEMM, 1, 0, 400, op="aten::mm")
    written.host("aten::item", 100, 302)
    written.host("cudaStreamSynchronize", 101, 300, "cuda_runtime")
    for at in range(4):
        written.kernel(f"kernel_{at}", 495 + 110 * at, 500 + 110 * at, 10)
    assert gaps_of(written, tmp_path) == {("sync", "aten::item"): 300, ("launch", ""): 100}


@pytest.mark.parametrize(
    ("name", "category", "blame"),
    [
        ("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", "user_annotation", ("loader", "")),
        ("aten::randint", "cpu_op", ("host", "aten::randint")),
        ("train.py(12): augment", "python_function", ("host", "Python in train.py(12): augment")),
        ("cudaMalloc", "cuda_runtime", ("allocation", "cudaMalloc")),
        ("_compile.compile_inner (dynamo_timed)", "user_annotation", ("compile", "")),
        ("Activity Buffer Request", "overhead", ("profiler", "")),
    ],
)
def test_a_gap_is_blamed_on_what_the_host_did(name, category, blame, tmp_path):
    written = Written()
    written.kernel(GEMM, 1, 0, 100, op="aten::mm")
    written.host(name, 100, 2000, category)
    written.kernel(ADD, 2102, 2105, 10, op="aten::add")
    gaps = gaps_of(written, tmp_path)
    assert gaps[blame] >= 2000
    assert sum(gaps.values()) == 2005


def test_a_real_upload_and_loader_are_named(tmp_path):
    gaps = {gap.cause: gap.detail for gap in reversed(loaded(recorded("eager"), tmp_path).gaps)}
    assert gaps["upload"] == "aten::to in train.py(20): step, from memory that is not pinned"
    assert "loader" in gaps


def test_a_run_of_small_kernels_ends_at_a_product_or_a_long_kernel(tmp_path):
    written = Written()
    ops = ["add", "mul", "tanh", "mm", "add", "mul", "tanh", "softmax", "exp", "sum"]
    for at, op in enumerate(ops):
        written.kernel(f"{op}_kernel", 100 * at + 1, 100 * at + 5, 90 if op == "softmax" else 4, op=f"aten::{op}")
    [run] = loaded(written.data(), tmp_path).small_runs
    assert (run.ops, run.count, run.launches, round(run.seconds * 1e6)) == (("add", "mul", "tanh"), 2, 6, 24)
