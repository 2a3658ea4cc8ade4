import copy

import pytest
import torch
from comparing import relative_error

import explorer
from explorer.gallery.models import CONVOLUTIONAL, MODELS

pytest.importorskip("transformers")
BATCH_NORMS = ("resnet50", "regnet")
SLOW_ON_CPU = [pytest.param(name, marks=[pytest.mark.slow] * (name != "llama")) for name in MODELS]


def check_training_step(name, device, executor):
    torch.manual_seed(0)
    model, kwargs = MODELS[name](device, small=True)
    model.train(name in BATCH_NORMS)  # most others have dropout
    if name in CONVOLUTIONAL:
        model = model.to(memory_format=torch.channels_last)
    twin = copy.deepcopy(model)
    plan = explorer.capture(model, kwargs=kwargs, backward=True).partition()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        got, expected = plan.compile(executor, strict=True)(**kwargs), twin(**kwargs)
        (got.loss + expected.loss).backward()
    assert type(got) is type(expected)
    torch.testing.assert_close(got.loss, expected.loss)
    torch.testing.assert_close(list(model.buffers()), list(twin.buffers()))
    gradients = (torch.cat([p.grad.flatten() for p in m.parameters() if p.grad is not None]) for m in (model, twin))
    # One relu that flips on a rounding changes a small batch's gradients visibly.
    assert relative_error(*gradients) < (1e-2 if name in BATCH_NORMS else 1e-4)


@pytest.mark.parametrize("name", SLOW_ON_CPU)
def test_training_step_matches_eager(name):
    check_training_step(name, "cpu", "aten")


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_training_step_matches_eager_on_nvfuser(name):
    check_training_step(name, "cuda", "nvfuser")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt2", "bert", "llama", "vit"])
def test_attention_keeps_eagers_kernel(name):
    model, kwargs = MODELS[name]("cuda", small=True)
    kwargs = {key: value.bfloat16() if value.is_floating_point() else value for key, value in kwargs.items()}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model.bfloat16()(**kwargs)
    eager = {event.name.removeprefix("aten::") for event in profile.events() if "::_scaled_dot" in event.name}
    ops = explorer.capture(model, kwargs=kwargs, backward=True).partition().to_dict()["graphs"]["forward"]["ops"]
    assert {op["target"].split(".")[1] for op in ops if "attention" in op["target"]} == eager != set()
