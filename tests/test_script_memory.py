"""Watching a script keeps none of its tensors alive: its predicted peak is that of the script left alone."""

import gc
import textwrap

import pytest
import test_script_steps
import torch
from test_script_steps import OPTIMIZER, START, predicted

from explorer.collector import collector_paused

watched = test_script_steps.watched

LOOP = "for _ in range(5):\n    step()\n"
STEPS = {
    "a function's locals": f"""
        {OPTIMIZER}
        def step():
            wide = model(x).repeat(1, 64)
            wide.log_softmax(-1).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        """,
    "a helper runs backward": f"""
        {OPTIMIZER}
        def learn(scale):
            wide = (model(x) * scale).repeat(1, 64)
            wide.log_softmax(-1).sum().backward()
        def step():
            learn(1)
            learn(2)
            optimizer.step()
        """,
    "an update by hand": """
        def step():
            wide = model(x).repeat(1, 64)
            wide.log_softmax(-1).sum().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= weight.grad
        """,
    "inference": """
        @torch.no_grad()
        def step():
            wide = model(x).repeat(1, 64)
            wide.softmax(-1).sum()
        """,
    "the model's input": """
        @torch.no_grad()
        def step():
            model(x.repeat(1, 64).softmax(-1)[:, :64])
        """,
    "a cache that the model fills": """
        class Cached(Net):
            def forward(self, x, cache):
                cache.append(super().forward(x).repeat(1, 64))
        model = Cached().cuda()
        @torch.no_grad()
        def step():
            x.repeat(1, 128).softmax(-1)
            model(x, [])
        """,
    "compiled": f"""
        {OPTIMIZER}
        model = torch.compile(model)
        def step():
            wide = model(x).repeat(1, 64)
            wide.log_softmax(-1).sum().backward()
            optimizer.step()
        """,
}


@pytest.mark.parametrize("name", STEPS)
def test_the_peak_is_that_of_the_script_left_alone(name, watched):
    with collector_paused():  # a collection that happens to come in time would hide a cycle
        exec(START + textwrap.dedent(STEPS[name]) + LOOP, names := {"__name__": "alone"})
        alone = torch.cuda.max_memory_allocated()
        names.clear()
        torch.compiler.reset()
        gc.collect()
        found = watched(STEPS[name], LOOP)
    assert predicted(found.step).eager_peak_bytes == pytest.approx(alone, abs=2**20)


def test_a_scripts_only_call_is_made_again_with_its_own_mask(watched):
    found = watched("""
        class Masked(Net):
            def forward(self, x, *, given):
                return super().forward(x[given["keep"]])
        with torch.no_grad():
            Masked().cuda()(x * 2, given={"keep": torch.arange(512, device="cuda") < 100})
        """)
    assert "one call of Masked" in found.what and not found.step.stand_ins
    products = [op for graph in found.step.graphs.values() for op in graph.ops if "addmm" in str(op.target)]
    assert [tuple(op.meta["val"].shape) for op in products] == [(100, 256), (100, 64)]
