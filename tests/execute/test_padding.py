"""Matrix products of misaligned sizes, run on copies that are padded with zeros."""

import pytest
import torch
import torch.nn.functional as F
from comparing import relative_error
from torch.utils._python_dispatch import TorchDispatchMode

import explorer
from explorer.execute.launching import codegen
from explorer.partition import padding

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PROGRAMS = {
    "a vocabulary": (lambda x, w, b: F.linear(x, w, b), [(3, 8, 16), (21, 16), (21,)]),
    "an odd width between two": (lambda x, u, v: (x @ u).tanh() @ v, [(24, 16), (16, 10), (10, 8)]),
    "all three sizes": (lambda a, b: a.t() @ b.t(), [(13, 11), (7, 13)]),
    "a square with itself": (lambda a: a @ a.t() + a.t() @ a + a @ a, [(9, 9)]),
    "a square with gaps": (lambda a: (lambda b: b @ b.t() + b.t() @ b)(a[::2, ::2]), [(18, 18)]),
    "factors": (lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=3), [(9,), (8, 12), (12, 9)]),
    "repeated rows": (lambda a, b: a.expand(16, 11) @ b, [(1, 11), (11, 16)]),
}


@pytest.fixture
def pads_everything(monkeypatch):
    for name in ("MIN_FLOPS", "_PAYS_IF_ODD", "_PAYS_IF_EVEN"):
        monkeypatch.setattr(padding, name, 0)
    monkeypatch.setattr(padding, "runs_on_tensor_cores", lambda spec: True)


def inputs_for(shapes, device="cpu", dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_results_and_gradients_are_eagers(name, device, pads_everything):
    fn, shapes = PROGRAMS[name]
    inputs = inputs_for(shapes, device)
    plan = explorer.capture(fn, *inputs, backward=True).partition()
    assert all(p.padded for p in plan.grouping.graphs.values())
    fused = plan.compile("aten" if device == "cpu" else "nvfuser", strict=True, cuda_graph=device == "cuda")
    seed = torch.randn_like(fn(*inputs))
    for _ in range(3):
        ours, eagers = ([out := run(*inputs), *torch.autograd.grad(out, inputs, seed)] for run in (fused, fn))
        torch.testing.assert_close(ours, eagers, check_stride=True, rtol=1e-4, atol=1e-4)
    ours[0].mul_(2)  # it is no view of the padded result, which autograd would refuse this for


def test_infinities_spread_no_further_than_in_eager(pads_everything):
    a, b = torch.randn(9, 11), torch.randn(11, 13)
    a[0, -1], b[0, -1] = torch.inf, torch.nan
    torch.testing.assert_close(
        explorer.capture(torch.mm, a, b).partition().compile("aten")(a, b), a @ b, equal_nan=True
    )


def test_backwards_two_products_share_one_copy_of_the_gradient(pads_everything, monkeypatch):
    copied, with_zeros = [], codegen.with_zeros
    monkeypatch.setattr(codegen, "with_zeros", lambda matrix, shape: copied.append(shape) or with_zeros(matrix, shape))
    inputs = inputs_for([(32, 16), (21, 16)])
    explorer.capture(F.linear, *inputs, backward=True).partition().compile("aten")(*inputs).sum().backward()
    assert sorted(copied) == [(24, 16), (24, 16), (32, 24)]


@pytest.mark.parametrize(("rules", "width"), [({}, 24), ({"pad": False}, 21), ({"eager": ["aten.mm"]}, 21)])
def test_the_product_that_runs_is_the_one_that_the_rules_say(rules, width, pads_everything, monkeypatch):
    class Widths(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.mm.default:
                seen.append(args[1].shape[1])
            return op(*args, **(kwargs or {}))

    seen, inputs = [], (torch.randn(32, 16), torch.randn(16, 21))
    fused = explorer.capture(torch.mm, *inputs).partition(explorer.Rules(**rules)).compile("aten")
    monkeypatch.setattr("explorer.execute.compiled_step.is_under_tracer", lambda: False)
    with Widths():
        fused(*inputs)
    assert seen == [width]


def head(tokens=8192, width=768, classes=50257, dtype=torch.bfloat16):
    inputs = inputs_for([(tokens, width), (classes, width)], "meta", dtype)
    return explorer.capture(F.linear, *inputs, backward=True, gpu="H100")


@pytest.mark.parametrize(
    "sizes",
    [{"classes": 50264}, {"tokens": 8191, "classes": 50264}, {"tokens": 16}, {"width": 64}, {"dtype": torch.float32}],
)
def test_a_product_that_would_not_gain_is_left_alone(sizes):
    program = head(**sizes)
    assert program.partition().grouping.digest == program.partition(explorer.Rules(pad=False)).grouping.digest


def test_it_is_drawn_explained_and_priced():
    program = head()
    padded, plain = program.partition(), program.partition(explorer.Rules(pad=False))
    assert "padded to 50264" in padded.to_svg() and "padded" not in plain.to_svg()
    assert "50,257 to 50,264" in str(padded.why("mm")) and padded.grouping.digest != plain.grouping.digest
    ours, eagers = padded.predict(), plain.predict()
    assert ours.fused < eagers.fused / 2 and ours.eager == eagers.eager == pytest.approx(eagers.fused)
    assert ours.peak_bytes > eagers.peak_bytes and padded.traffic().fused > plain.traffic().fused
    assert repr(plain.rules).endswith("pad=False)")


def test_the_widget_has_a_switch_only_where_there_is_something_to_pad():
    assert "pad" not in explorer.explore(head(classes=1024))._rule_controls._inputs
    widget = explorer.explore(head())
    widget._rule_controls._inputs["pad"].value = False
    assert widget.rules == explorer.Rules(pad=False)


@pytest.mark.gpu
def test_a_real_vocabulary_is_padded_by_default():
    inputs = inputs_for([(2048, 768), (30522, 768), (30522,)], "cuda", torch.bfloat16)
    plan = explorer.capture(F.linear, *inputs, backward=True).partition()
    assert [len(p.padded) for p in plan.grouping.graphs.values()] == [1, 2]
    seed = torch.randn_like(F.linear(*inputs))
    ours, eagers = (
        [out := run(*inputs), *torch.autograd.grad(out, inputs, seed)] for run in (plan.compile(), F.linear)
    )
    assert max(map(relative_error, ours, eagers)) < 1e-2
