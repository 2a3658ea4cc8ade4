"""Real programs go in as people type them, and their plans give eager's outputs, gradients, weights and cache."""

import dataclasses

import pytest
import torch
from comparing import BACKENDS, backpropagate, tensors_in
from reference.as_typed import CASES, LM, MAY_NEED_RECORD
from torch import nn

import explorer

transformers = pytest.importorskip("transformers")


def build(name, device):
    torch.manual_seed(0)
    with torch.device(device):
        fn, args, kwargs = CASES[name]()
    for module in fn.modules() if isinstance(fn, nn.Module) else ():
        if isinstance(module, nn.Dropout):  # a fused draw gives other numbers
            module.p = 0.0
    return fn, args, kwargs


def weights_of(fn):
    if isinstance(fn, nn.Module):
        return list(fn.parameters())
    held = [getattr(fn, "__self__", None), *(cell.cell_contents for cell in fn.__closure__ or ())]
    return [p for item in held if isinstance(item, torch.optim.Optimizer) for p in item.param_groups[0]["params"]]


def opened(value):
    """Its tensors, those of caches and dataclasses too."""
    if isinstance(value, transformers.EncoderDecoderCache):
        return opened([value.self_attention_cache, value.cross_attention_cache])
    if isinstance(value, transformers.Cache):
        return [t for layer in value.layers for t in (layer.keys, layer.values)]
    if dataclasses.is_dataclass(value):
        return opened(list(vars(value).values()))
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in opened(item)]
    return tensors_in(value)


def outcome(run, fn, args, kwargs, *, differentiate):
    result = run(*args, **kwargs)
    if differentiate:
        backpropagate([t for t in opened(result) if t.requires_grad])
    weights = weights_of(fn)
    return type(result), [*opened([result, *kwargs.values()]), *weights, *(p.grad for p in weights)]


@pytest.mark.parametrize(("executor", "device"), [BACKENDS[0], BACKENDS[-1]])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.lengthy
def test_a_program_as_typed_matches_eager(name, executor, device):
    ours, theirs = build(name, device), build(name, device)
    differentiate = isinstance(ours[0], nn.Module) and name != "decode_dynamic_cache"
    if name == "mixtral" and not hasattr(transformers.integrations.moe, "_grouped_mm_fallback_bwd"):
        differentiate = False  # the float32 backward of transformers 5.17 reads tensor data, so it needs record
    if name in MAY_NEED_RECORD:
        program = explorer.record(ours[0], *ours[1], **ours[2])
        theirs[0](*theirs[1], **theirs[2])  # recording is one real call
    else:
        program = explorer.capture(ours[0], *ours[1], **ours[2], backward=differentiate)
    fused = program.partition(explorer.Rules(single_op=True)).compile(executor, strict=True)

    for _ in range(2):
        kind, got = outcome(fused, *ours, differentiate=differentiate)
        expected_kind, expected = outcome(theirs[0], *theirs, differentiate=differentiate)
        assert kind is expected_kind
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=2e-4)
    assert "fused" in {partition.status for partition in fused.partitions}


@pytest.mark.parametrize("name", ["adam_step", "step_then_forward", "train_step"])
def test_capture_refuses_with_the_line_names_record_and_changes_nothing(name):
    ours, theirs = build(name, "cpu"), build(name, "cpu")
    with pytest.raises(explorer.ExplorerError, match=r"(?s)\.py:\d+.*explorer\.record"):
        explorer.capture(ours[0], *ours[1], **ours[2])
    got, expected = (outcome(case[0], *case, differentiate=False) for case in (ours, theirs))
    torch.testing.assert_close(got[1], expected[1], rtol=0, atol=0)


def test_a_decode_step_can_be_captured_too_and_only_its_plan_grows_the_cache():
    ours, theirs = build("decode_dynamic_cache", "cpu"), build("decode_dynamic_cache", "cpu")
    fused = explorer.capture(ours[0], **ours[2]).partition().compile("aten")
    for _ in range(2):
        got, expected = outcome(fused, *ours, differentiate=False), outcome(theirs[0], *theirs, differentiate=False)
        torch.testing.assert_close(got[1], expected[1])


def test_capture_leaves_the_table_of_activations_alone():
    from transformers.activations import ACT2FN

    before = dict(dict.items(ACT2FN))
    fn, args, _ = CASES["activation_table"]()
    explorer.capture(fn, *args)
    assert dict(dict.items(ACT2FN)) == before


def language_model(device):
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LM)), torch.randint(3, 128, (2, 8))


@pytest.mark.lengthy
@pytest.mark.parametrize(("executor", "device"), [BACKENDS[0], BACKENDS[-1]])
def test_a_language_model_trains_with_adamw_as_in_eager(executor, device):
    def trainer():
        model, ids = language_model(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)

        def step(batch):
            loss = model(**batch).loss
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return step, model, optimizer, {"input_ids": ids, "labels": ids}

    step, model, optimizer, batch = trainer()
    eager_step, eager_model, eager_optimizer, _ = trainer()
    program = explorer.record(step, batch)
    first = eager_step(batch)
    torch.testing.assert_close(optimizer.state_dict()["state"], eager_optimizer.state_dict()["state"])
    assert optimizer.state_dict()["param_groups"] == eager_optimizer.state_dict()["param_groups"]

    fused = program.partition().compile(executor, strict=True)
    for _ in range(3):
        loss = fused(batch)
        torch.testing.assert_close(loss, eager_step(batch), rtol=1e-4, atol=1e-4)
    assert loss < first
    torch.testing.assert_close(model.state_dict(), eager_model.state_dict(), rtol=1e-3, atol=1e-4)
    assert {partition.status for partition in fused.partitions} <= {"fused", "eager"}
