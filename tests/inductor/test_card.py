"""`capture(gpu=...)` traces what the card would, and leaves torch as it was."""

import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import explorer
from explorer.capture.tracing.on_card import pretending
from explorer.graph.cards import card_named


def kinds(program, graph="forward"):
    return [op["target"].split(".")[1] for op in program.partition().to_dict()["graphs"][graph]["ops"]]


def shapes(program):
    return {op["name"]: op["shapes"] for op in program.partition().to_dict()["graphs"]["forward"]["ops"]}


def heads(dtype=torch.float16, device="cpu"):
    return torch.empty(2, 4, 32, 64, dtype=dtype, device=device, requires_grad=True)


def attend(q):
    return F.scaled_dot_product_attention(q, q, q, is_causal=True)


@pytest.mark.parametrize(
    ("gpu", "dtype", "backend"),
    [("a100", torch.float16, "flash"), ("Tesla T4", torch.float16, "efficient"), ("H100", torch.float32, "efficient")],
)
def test_attention_is_the_cards_one_op(gpu, dtype, backend):
    program = explorer.capture(attend, heads(dtype, "meta"), gpu=gpu, backward=True)
    assert kinds(program) == [f"_scaled_dot_product_{backend}_attention"]
    assert f"_scaled_dot_product_{backend}_attention_backward" in kinds(program, "backward")


def test_the_users_choice_of_attention_holds():
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert kinds(explorer.capture(attend, heads(), gpu="H100")) == ["_scaled_dot_product_efficient_attention"]


def test_dropout_and_norms_are_cudas():
    model = nn.Sequential(nn.RMSNorm(64), nn.Dropout())
    program = explorer.capture(model, torch.randn(8, 64), gpu="L4", backward=True)
    assert kinds(program) == ["_fused_rms_norm", "native_dropout"]
    assert "_fused_rms_norm_backward" in kinds(program, "backward")


def test_a_convolution_keeps_channels_last():
    x = torch.randn(2, 8, 6, 6).contiguous(memory_format=torch.channels_last)
    program = explorer.capture(lambda x, w: F.conv2d(x, w).contiguous(), x, torch.randn(8, 8, 3, 3), gpu="H100")
    assert kinds(program) == ["convolution", "clone"]


def test_cpu_autocast_counts_as_the_cards():
    """CUDA's autocast widens softmax, and the CPU's does not."""

    def fn(x, w):
        with torch.autocast(x.device.type, enabled=False):
            exact = x @ w
        return exact, (x @ w).softmax(-1)

    with torch.autocast("cpu", torch.bfloat16):
        found = shapes(explorer.capture(fn, torch.randn(8, 8), torch.randn(8, 8), gpu="H100"))
    assert [found[name] for name in ("mm", "mm_1", "_softmax")] == [["f32[8, 8]"], ["bf16[8, 8]"], ["f32[8, 8]"]]


def test_the_program_sees_a_card_whatever_devices_it_names():
    def fn(x):
        assert x.is_cuda and torch.cuda.get_device_capability(x.device) == (8, 9)
        offsets = torch.arange(4, device="cpu") + torch.tensor([1, 2, 3, 4], device=x.device)
        return x.cuda().to(x.device)[[0, 2]] + offsets

    program = explorer.capture(fn, torch.randn(3, 4), gpu="rtx4090")
    assert "_to_copy" not in kinds(program)
    assert [group.kind for group in program.inductor().groups()] == ["fused"]


def test_a_model_too_large_for_memory_is_traced():
    with torch.device("meta"):
        model, x = nn.Linear(2**20, 2**20), torch.empty(8, 2**20)
    plan = explorer.capture(model, x, gpu="B200", backward=True).partition()
    assert plan.traffic().eager > 2**43


def test_meta_attention_without_a_card_warns():
    with pytest.warns(explorer.ExplorerWarning, match="not what a GPU would run"):
        program = explorer.capture(attend, heads(device="meta"))
    with pytest.raises(explorer.ExplorerError, match='gpu="H100"'):
        program.inductor()


def test_an_unknown_card_lists_the_known_ones():
    with pytest.raises(explorer.ExplorerError, match=r"T4.*A100.*H200"):
        explorer.capture(attend, heads(), gpu="Voodoo2")


def test_it_runs_only_on_a_real_card():
    program = explorer.capture(torch.sin, torch.randn(4), gpu="H100")
    for run in (program.partition().compile, program.partition().benchmark, program.inductor().compile):
        with pytest.raises(explorer.ExplorerError, match="inputs are not on one"):
            run()


def torchs_state():
    """What its modules and their classes hold that is ours, and the tables and tallies that a pretence touches."""
    from torch._dynamo.utils import counters
    from torch._inductor import config, metrics

    modules = [module for name, module in list(sys.modules.items()) if name.split(".")[0] == "torch"]
    values = [value for module in modules for value in list(getattr(module, "__dict__", {}).values())]
    values += [inner for value in values if issubclass(type(value), type) for inner in vars(value).values()]
    functions = (value.__func__ if type(value) in (staticmethod, classmethod) else value for value in values)
    ours = [f for f in functions if type(f) is type(attend) and str(f.__module__).startswith("explorer.")]
    kernels = {op: dict(op.py_kernels) for op in (torch.ops.aten.mm.default, torch.ops.aten.softmax.int)}
    tallies = metrics.generated_kernel_count, {name: dict(tally) for name, tally in counters.items() if tally}
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    return (
        ours,
        kernels,
        tallies,
        autocast,
        config.max_fusion_size,
        torch.cuda.is_initialized(),
        torch.get_rng_state().tolist(),
    )


def test_pretending_leaves_nothing_behind():
    x, model = torch.randn(8, 64), nn.Sequential(nn.Linear(64, 64), nn.Softmax(-1), nn.Dropout())
    explorer.capture(model, x).inductor()  # it imports Inductor
    before = torchs_state()
    with torch.autocast("cpu"):
        program = explorer.capture(model, x, gpu="H100", backward=True)

    def interrupt(done, total, text):
        if "scheduling" in text:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        program.inductor(progress=interrupt)
    program.inductor(max_fusion_size=2)
    assert torchs_state() == before
    assert kinds(explorer.capture(attend, heads(torch.float32))) == ["_scaled_dot_product_flash_attention_for_cpu"]


def test_inductors_caches_never_name_a_pretended_card():
    from torch._inductor import select_algorithm
    from torch._inductor.codecache import CacheBase
    from torch._inductor.fx_passes import pad_mm

    def remembered():
        caches = pad_mm.get_pad_cache(), select_algorithm.get_algorithm_selector_cache()
        return [CacheBase.get_system(), CacheBase.get_local_cache_path(), *(cache.system for cache in caches)]

    real = remembered()
    with mock.patch.object(select_algorithm, "_ALGORITHM_SELECTOR_CACHE", None):
        for cache in (CacheBase.get_system, CacheBase.get_local_cache_path, pad_mm.get_pad_cache):
            cache.cache_clear()  # as in a process whose first compilation is the pretended one
        explorer.capture(lambda x: (x @ x).relu(), torch.empty(256, 256, device="meta"), gpu="B200").inductor()
        assert remembered() == real


def test_each_pretended_card_is_asked_anew():
    from torch._inductor import utils

    with pretending(card_named("H100")):
        assert utils.get_max_num_sms() == 132
    with pretending(card_named("A100")):
        assert utils.get_max_num_sms() == 108
    assert utils.get_max_num_sms.cache_info().currsize == 0


def test_constants_are_folded_with_no_card():
    plan = explorer.capture(lambda x: (x * 0).sin() + torch.ones_like(x) * x, torch.randn(8), gpu="H100").inductor()
    assert "is removed" in plan.why("mul_1").text


def test_our_plan_for_an_absent_card_has_its_code():
    code = explorer.capture(lambda x: x[:, 1:].sin().sum(0), torch.randn(4, 4), gpu="H100").partition().inspect(0)
    assert "fd.ops.sin" in code.definition and "cuda" in code.repro


@pytest.mark.parametrize(("gpu", "support"), [("T4", "none"), ("A100", "none"), ("L4", "nvfuser"), ("H100", "nvfuser")])
def test_a_float8_cast_fuses_only_on_a_card_that_has_one(gpu, support):
    plan = explorer.capture(lambda x: (x * 2).to(torch.float8_e4m3fn), torch.ones(8), gpu=gpu).partition()
    cast = plan.to_dict()["graphs"]["forward"]["ops"][-1]
    assert (cast["support"], "sm_89" in cast["reason"]) == (support, support == "none")
