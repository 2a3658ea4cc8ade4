import pytest
import torch
import torch.nn.functional as F
from comparing import tensors_in
from execute.faults import LEFT_TO_COPY

import explorer
from explorer.execute.nvfuser.native import recording
from explorer.execute.nvfuser.native.driver import KernelLaunch, Unsupported, Zeroing
from explorer.execute.nvfuser.native.recording import Block, Place, placed

GIVEN = [Block(1000, 100, Place(0, 0))]


def launch(*addresses, name="nvfuser_pointwise"):
    return KernelLaunch(name, 0, list(addresses), list(range(len(addresses))))


def test_an_output_that_took_a_workspaces_address_is_told_apart():
    events = [(2000, 64), (3000, 8), (3000, 0), (3000, 40), (2000, 0)]
    work = [Zeroing(3000, 8), launch(1016, 2000, 3000), launch(2000, 3000)]
    found = placed(work, GIVEN, [3000], events)
    assert [list(command.places.values()) for command in found.commands] == [
        [Place(2, 512)],
        [Place(0, 16), Place(2, 0), Place(2, 512)],
        [Place(2, 0), Place(1, 0)],
    ]
    assert found.workspace_bytes == 1024


@pytest.mark.parametrize(
    ("work", "outputs", "why"),
    [
        ([launch(1000, 2000, name="direct_copy")], [2000], "torch's kernels"),
        ([launch(1000)], [2000], "no kernel uses"),
        ([launch(1000, 2000)], [1000], "not new memory"),
        ([launch(1000, 2000, 2**40)], [2000], "nvFuser's own"),
    ],
)
def test_launches_that_cannot_be_repeated_are_refused(work, outputs, why, monkeypatch):
    monkeypatch.setattr(recording, "is_device_address", lambda word: True)
    with pytest.raises(Unsupported, match=why):
        placed(work, GIVEN, outputs, [(2000, 64)])


PROGRAMS = {
    "pointwise": lambda x, w: (x * w).tanh(),
    "slices": lambda x, w: F.silu(x[:, :512]) * x[:, 512:] + w[512:],
    "norm": lambda x, w: F.layer_norm(x + 1, (1024,), w),
    "columns": lambda x, w: F.batch_norm(x, None, None, w, training=True).relu(),
    "everything": lambda x, w: (x * w).square().sum() * x.sin(),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_direct_launches_follow_new_tensors_on_any_stream(name):
    def inputs(offset=0):
        x = torch.randn(4096 * 1024 + offset, device="cuda")[offset:].view(4096, 1024)
        return x.requires_grad_(), torch.randn(1024, device="cuda", requires_grad=True)

    fn = PROGRAMS[name]
    fused = explorer.capture(fn, *inputs(), backward=True).partition().compile("nvfuser", strict=True)
    for offset, stream in ((0, None), (0, None), (0, torch.cuda.Stream()), (1, None)):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            given = inputs(offset)
            ours, eagers = fused(*given), fn(*given)
            gradient = torch.randn_like(eagers)
            results = [(out, *torch.autograd.grad(out, given, gradient)) for out in (ours, eagers)]
            assert all((a - b).norm() <= 1e-4 * b.norm() for a, b in zip(*results, strict=True))
    assert {partition.launch for partition in fused.partitions if partition.status == "fused"} == {"direct"}


@pytest.mark.gpu
def test_direct_launches_draw_new_numbers_that_a_seed_repeats():
    x = torch.ones(4096, device="cuda")
    fused = explorer.capture(lambda x: F.dropout(x + 1), x).partition().compile("nvfuser", strict=True)
    draws = []
    for _ in range(2):
        torch.manual_seed(2**63 + 5)
        draws.append([fused(x), fused(x), torch.rand(8, device="cuda")])
    assert fused.partitions[0].launch == "direct"
    torch.testing.assert_close(*draws)
    assert not torch.equal(*draws[0][:2])


@pytest.mark.gpu
def test_inputs_that_shared_memory_at_first_need_not_later():
    def fn(x, w):
        a, b = (x @ w).chunk(2)
        return a.sin() * b

    x, w = torch.randn(64, 64, device="cuda"), torch.randn(64, 64, device="cuda")
    fused = explorer.capture(fn, x, w).partition(explorer.Rules(views="eager")).compile("nvfuser", strict=True)
    for given in (x, x + 1):
        torch.testing.assert_close(fused(given, w), fn(given, w))
    assert fused.partitions[0].launch == "direct"


@pytest.mark.gpu
@pytest.mark.parametrize("name", LEFT_TO_COPY)
def test_outputs_that_repeat_other_values_are_launched_directly_into_their_own_memory(name):
    fn, shape = LEFT_TO_COPY[name]
    fused = explorer.capture(fn, torch.randn(shape, device="cuda")).partition().compile("nvfuser", strict=True)
    for _ in range(2):
        x = torch.randn(shape, device="cuda")
        torch.testing.assert_close(outputs := fused(x), fn(x))
        tensors = [x, *tensors_in(outputs)]
        assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)
    assert {partition.launch for partition in fused.partitions if partition.status == "fused"} == {"direct"}
