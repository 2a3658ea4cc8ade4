"""Dry runs against what an H100 measured."""

import ast
import functools
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import explorer
from explorer.calibrate import samples
from explorer.cost.calibration import SHIPPED
from explorer.graph.spec import TensorSpec
from explorer.torch_internals import pytree

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
MEASURED = json.loads((BENCHMARKS / "measured/H100_scripts.json").read_bytes())["scripts"]


def eager_step_of(name):
    """The prediction for a pass of the script's loop, which Dynamo is kept out of."""
    path = BENCHMARKS / f"scripts/{name}.py"
    *setup, loop = ast.parse(path.read_text()).body
    names, body = {}, compile(ast.Module(loop.body, []), str(path), "exec")
    with explorer.dry_run("H100"):
        exec(compile(ast.Module(setup, []), str(path), "exec"), names)
        step = torch.compiler.disable(lambda: exec(body, names))
        step()
        return explorer.record(lambda: step()).partition().predict()


@pytest.mark.parametrize(("name", "limit"), [("small_policy", "host"), ("lstm", "gpu"), ("dcgan", "gpu")])
def test_a_script_costs_what_was_measured(name, limit):
    found, measured = eager_step_of(name), MEASURED[name]
    assert 1e3 * found.eager == pytest.approx(measured["kernel_ms"], rel=0.2)
    assert found.eager_peak_bytes == pytest.approx(measured["peak_bytes"], rel=0.1)
    assert found.eager_limit == limit
    assert found.eager_wall_range[0] <= found.eager_wall <= found.eager_wall_range[1]
    assert found.eager_wall_range[0] / 1.2 < measured["wall_ms"] / 1e3 < found.eager_wall_range[1] * 1.2


def test_a_limit_that_depends_on_the_host_is_given_as_a_range():
    def chain(x):
        for _ in range(20):
            x = x.sin()
        return x

    found = [
        explorer.capture(chain, torch.empty(rows, 1024, device="meta"), gpu="H100").partition().predict()
        for rows in (8, 3072, 65536)
    ]
    depends = [any("In eager the limit depends on the host" in note for note in each.notes) for each in found]
    assert depends == [False, True, False]
    assert (found[0].eager_limit, found[-1].eager_limit) == ("host", "gpu")


def test_an_upload_is_no_kernel_but_takes_time():
    with explorer.dry_run("H100"):
        found = explorer.record(lambda x: x.cuda().sum(), torch.empty(2**24)).partition().predict()
    assert found.eager < 100e-6 and 2e-3 < found.eager_wall < 8e-3


@pytest.mark.parametrize(
    ("make", "ops"), [(torch.optim.AdamW, 8), (functools.partial(torch.optim.SGD, momentum=0.9), 3)]
)
def test_eager_runs_its_own_form_of_an_optimizer(make, ops):
    with explorer.dry_run("H100"):
        model = nn.Linear(4096, 4096).cuda()
        optimizer = make(model.parameters())
        model(torch.ones(1, 4096, device="cuda")).sum().backward()
        optimizer.step()
        program = explorer.record(lambda: optimizer.step())
    (graph,) = (graph for graph in program.explored.step.graphs.values() if graph.is_compiled)
    assert len(graph.eager.ops) == ops and all("_foreach" in op.name for op in graph.eager.ops)
    assert program.partition().predict().eager_memory["activations"] == 0


def test_inductor_writes_the_gradient_of_a_loss_over_its_logits():
    with explorer.dry_run("H100"):
        head, labels = nn.Linear(64, 32768).cuda().bfloat16(), torch.zeros(8192, dtype=torch.long, device="cuda")
        hidden = torch.empty(8192, 64, dtype=torch.bfloat16, device="cuda")
        program = explorer.capture(lambda x: F.cross_entropy(head(x).float(), labels), hidden, backward=True)
    logits = 8192 * 32768 * 2
    found = program.inductor().predict()
    assert found.peak_bytes < 2.2 * logits and found.eager_peak_bytes > 4 * logits


def test_a_calibration_file_names_the_card_of_a_capture_and_of_a_dry_run(tmp_path):
    slow = json.loads(Path(shutil.copy(SHIPPED / "H100.json", tmp_path)).read_bytes())
    slow["card"] |= {"name": "Half an H100", "bandwidth": slow["card"]["bandwidth"] / 2}
    (file := tmp_path / "my-card.json").write_text(json.dumps(slow))
    captured = explorer.capture(torch.sin, torch.empty(2**28, device="meta"), gpu=file)
    with explorer.dry_run(file):
        assert torch.cuda.get_device_name() == "Half an H100"
        recorded = explorer.record(lambda x: x.sin(), torch.empty(2**28, device="cuda"))
    for plan in captured.partition(), recorded.partition():
        assert plan.predict().gpu == "Half an H100" and plan.predict().eager > 1.5 * plan.predict("H100").eager


@pytest.mark.slow
def test_a_dry_run_lays_results_out_as_the_card_did():
    def layouts(tree):
        specs = (TensorSpec.of(leaf) if torch.is_tensor(leaf) else leaf for leaf in pytree.tree_leaves(tree))
        first = next(spec for spec in specs if isinstance(spec, TensorSpec))
        return (
            first.shape,
            first.dtype,
            [step for size, step in zip(first.shape, first.stride, strict=True) if size > 1],
        )

    tried = Counter()
    with explorer.dry_run("H100"), torch.no_grad():
        for sample in samples.load(BENCHMARKS / "measured/H100_calibration.jsonl.gz"):
            name = sample.get("op", "")
            if sample["family"] == "model" and name.startswith(("aten.convolution", "aten.native_", "aten.max_pool")):
                args = pytree.tree_map_only(TensorSpec, TensorSpec.empty, sample["args"])
                result = functools.reduce(getattr, name.split("."), torch.ops)(*args, **sample["kwargs"])
                tried[name, layouts(result) == layouts(sample["results"])] += 1
    assert tried.total() > 500 and not [(name, count) for (name, is_same), count in tried.items() if not is_same]


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("layer", [nn.GRU, functools.partial(nn.TransformerEncoderLayer, dim_feedforward=64)])
def test_the_batch_is_found_where_sequences_come_first(layer, batch_first):
    with explorer.dry_run("H100"):
        model = layer(64, 4, batch_first=batch_first).cuda()
        x = torch.empty((20, 35, 64) if batch_first else (35, 20, 64), device="cuda")
        step = torch.compiler.disable(lambda: model(x)[0].sum().backward())
        assert explorer.record(lambda: step()).partition().predict().batch == 20
