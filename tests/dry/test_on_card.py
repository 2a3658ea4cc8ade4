"""What people write for a GPU, in a dry run."""

import copy
import io

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import explorer
from explorer.capture.dry.run import DryRun
from explorer.cost.calibration import target_named

CUDA = torch.device("cuda", 0)


@pytest.fixture(scope="module", autouse=True)
def card():
    with DryRun(target_named("H100", is_dry=True)):
        yield


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def by_default():
    torch.set_default_device("cuda")
    try:
        return nn.Linear(3, 2).weight
    finally:
        torch.set_default_device(None)


def by_default_type():
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    try:
        return torch.zeros(2, 3)
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)


def within_device():
    with torch.device("cuda"):
        return torch.tensor([[1.0] * 3] * 2) + torch.randn(2, 3)


def loaded(location):
    torch.save(torch.ones(2, 3), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location=location)


WAYS = {
    "name": lambda: torch.zeros(2, 3, device="cuda"),
    "index": lambda: torch.randn(2, 3, device="cuda:0"),
    "int": lambda: torch.empty(2, 3, device=0),
    "to int": lambda: torch.ones(2, 3).to(0),
    "module to int": lambda: nn.Linear(3, 2).to(0).weight,
    "to keywords": lambda: torch.ones(2, 3).to(device="cuda", dtype=torch.half, non_blocking=True),
    "to tensor": lambda: torch.ones(2, 3).to(ones(1)),
    "cuda": lambda: torch.ones(2, 3).cuda(0, non_blocking=True),
    "current": lambda: torch.ones(2, 3).to(torch.cuda.current_device()),
    "accelerator": lambda: torch.ones(2, 3).to(torch.accelerator.current_accelerator()),
    "default": by_default,
    "default type": by_default_type,
    "with": within_device,
    "tensor": lambda: torch.tensor([[1, 2, 3]] * 2, device="cuda"),
    "as_tensor": lambda: torch.as_tensor(numpy.ones((2, 3)), device="cuda"),
    "as_tensor again": lambda: torch.as_tensor(ones(2, 3), device="cuda"),
    "from_numpy": lambda: torch.from_numpy(numpy.ones((2, 3))).cuda(),
    "like": lambda: torch.rand_like(ones(2, 3)),
    "like the host's": lambda: torch.zeros_like(torch.ones(2, 3), device="cuda"),
    "new_zeros": lambda: ones(1).new_zeros(2, 3),
    "new_tensor": lambda: ones(1).new_tensor([[1, 2, 3]] * 2),
    "new": lambda: ones(1).new(2, 3),
    "type_as": lambda: torch.ones(2, 3).type_as(ones(1)),
    "old type": lambda: torch.cuda.FloatTensor(2, 3),
    "load": lambda: loaded("cuda"),
    "load device": lambda: loaded(CUDA),
    "load function": lambda: loaded(lambda storage, _: storage.cuda(0)),
    "to_empty": lambda: nn.Linear(3, 2, device="meta").to_empty(device="cuda").weight,
    "deepcopy": lambda: copy.deepcopy(nn.Linear(3, 2).cuda()).weight,
    "deepcopy tensor": lambda: copy.deepcopy(ones(2, 3)),
    "generator": lambda: torch.randn(2, 3, device="cuda", generator=torch.Generator("cuda").manual_seed(1)),
    "one_hot": lambda: F.one_hot(torch.tensor([0, 2]).cuda()),
    "list index": lambda: ones(4, 3)[[0, 2]],
    "host index": lambda: ones(4, 3)[torch.tensor([0, 2])],
    "host number": lambda: torch.tensor(2.0) * ones(2, 3),
    "distribution": lambda: torch.distributions.Categorical(logits=ones(2, 3, 5)).sample(),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_name_the_card(way):
    tensor = WAYS[way]()
    assert (tensor.device, tensor.is_cuda, tensor.is_meta, tensor.shape) == (CUDA, True, False, (2, 3))
    assert tensor.detach().cpu().numpy().shape == (2, 3)


def test_the_host_and_the_meta_device_stay_what_they_are():
    assert (torch.arange(3.0) @ torch.arange(3.0)).item() == 5
    assert nn.Linear(2, 2, device="meta").weight.is_meta
    assert ones(2).to("meta").is_meta


def test_safetensors_load_to_the_card(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file({"w": torch.ones(2, 3)}, tmp_path / "w.safetensors")
    for device in ("cuda", "cuda:0", 0):
        assert safetensors.load_file(tmp_path / "w.safetensors", device=device)["w"].device == CUDA


@pytest.mark.slow
def test_from_pretrained(tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    for device_map in (None, "cuda", "auto", {"": 0}):
        model = transformers.GPT2LMHeadModel.from_pretrained(tmp_path, device_map=device_map)
        model = model if device_map else model.cuda()
        tokens = ones(2, 4, dtype=torch.long)
        model(tokens, labels=tokens).loss.backward()
        assert model.lm_head.weight is model.transformer.wte.weight
        assert {each.grad.device for each in model.parameters()} == {CUDA}


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"foreach": False}, {"fused": True}], ids=str)
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_tied_weights_and_an_earlier_optimizer_with_a_scaler(kind, options):
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8))
    model[1].weight = model[0].weight
    optimizer, scaler, steps = kind(model.parameters(), lr=0.1, **options), torch.amp.GradScaler(), []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    model.cuda()
    for _ in range(2):
        with torch.autocast("cuda"):
            loss = F.cross_entropy(model(tokens := ones(3, dtype=torch.long)), tokens)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert model[1].weight is model[0].weight is optimizer.param_groups[0]["params"][0]
    assert (model[0].weight.grad.device, len(steps), scaler.get_scale()) == (CUDA, 2, 2**16)


def test_an_average_of_weights():
    model = nn.Linear(3, 2).cuda()
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn())
    for _ in range(2):
        average.update_parameters(model)
    assert average.n_averaged.item() == 2
    assert average.module.weight.data_ptr() != model.weight.data_ptr()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_is_cudas(dtype, mode):
    layer = nn.Linear(8, 8).cuda()
    with mode(), torch.autocast("cuda", dtype):
        y = layer(ones(1, 2, 4, 8))
        results = y, F.scaled_dot_product_attention(y, y, y), y.softmax(-1), y.sum(), torch.ones(2, 2) @ torch.eye(2)
    assert [each.dtype for each in results] == [dtype, dtype, torch.float32, torch.float32, torch.float32]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_pins_real_batches(workers):
    loader = DataLoader(TensorDataset(torch.arange(4)), batch_size=2, num_workers=workers, pin_memory=True)
    batches = [batch for (batch,) in loader]
    assert all(batch.is_pinned() for batch in [*batches, torch.empty(2, pin_memory=True)])
    assert [batch.cuda(non_blocking=True).tolist() for batch in batches] == [[0, 1], [2, 3]]


def test_streams_events_and_profilers():
    stream, start, end = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.profiler.profile() as profile, torch.cuda.nvtx.range("step"), torch.cuda.device(0):
        start.record()
        with torch.cuda.stream(stream), torch.random.fork_rng():
            (x := ones(2) + 1).record_stream(stream)
        torch.cuda.current_stream().wait_stream(stream)
        end.record()
        torch.cuda.synchronize()
    assert x.is_cuda and start.elapsed_time(end) > 0
    assert "aten::add" in profile.key_averages().table()
    assert "H100" in torch.cuda.get_device_name() and torch.cuda.get_device_capability() == (9, 0)


def packed(kind):
    def run(x):
        sequences = nn.utils.rnn.pack_padded_sequence(x, [2, 3, 1], batch_first=True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(kind(4, 5, 2, bidirectional=True).cuda()(sequences)[0])[0]

    return run


def ctc(x, device):
    lengths = torch.full((3,), 3, device=device), torch.full((3,), 2, device=device)
    return F.ctc_loss(x.log_softmax(-1), ones(3, 2, dtype=torch.long), *lengths)


def gated(x):
    return x * torch.sigmoid(x) + torch.ones(4, device=x.device)


LAYERS = {
    "lstm": (packed(nn.LSTM), (3, 3, 10)),
    "gru": (packed(nn.GRU), (3, 3, 10)),
    "cell": (lambda x: nn.LSTMCell(4, 5).cuda()(x[0])[0], (3, 5)),
    "rms_norm": (lambda x: nn.RMSNorm(4).cuda()(x), (3, 3, 4)),
    "batch_norm": (lambda x: nn.BatchNorm1d(3).cuda()(nn.Conv1d(3, 3, 1).cuda()(x)), (3, 3, 4)),
    "encoder": (lambda x: nn.TransformerEncoderLayer(4, 2, 8).cuda()(x), (3, 3, 4)),
    "ctc": (lambda x: ctc(x, "cpu"), ()),
    "ctc, lengths on the card": (lambda x: ctc(x, "cuda"), ()),
    "vmap of grad": (torch.func.vmap(torch.func.grad(lambda row: (row @ row.T).sin().sum())), (3, 3, 4)),
    "jvp": (lambda x: torch.func.jvp(torch.sin, (x,), (x,))[1], (3, 3, 4)),
    "script": (lambda x: torch.jit.script(gated)(x), (3, 3, 4)),
    "checkpoint": (lambda x: torch.utils.checkpoint.checkpoint(F.dropout, x, use_reentrant=False), (3, 3, 4)),
    "known mask": (lambda x: x[torch.tensor([True, False, True]).cuda()], (2, 3, 4)),
    "host mask": (lambda x: x[torch.tensor([True, False, True])], (2, 3, 4)),
    "made-up mask": (lambda x: x[x > 0], (36,)),
    "masked_select": (lambda x: x.masked_select(x > 0), (36,)),
    "masked write": (lambda x: x.clone().index_put_((x > 0,), torch.tensor(0.0)), (3, 3, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_forward_and_backward(name):
    if name == "script" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    layer, shape = LAYERS[name]
    y = layer(x := torch.randn(3, 3, 4, device="cuda", requires_grad=True))
    y.sum().backward()
    assert (y.shape, y.device, x.grad.shape, x.grad.device) == (shape, CUDA, x.shape, CUDA)


@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, torch.optim.SGD, torch.optim.Adagrad])
def test_sparse_embeddings(kind):
    table = nn.Embedding(10, 4, sparse=True).cuda()
    optimizer = kind(table.parameters(), lr=0.1)
    table(torch.tensor([1, 2, 2]).cuda()).sum().backward()
    optimizer.step()
    assert table.weight.grad.is_sparse and table.weight.grad.device == CUDA


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_sparse_product_is_listed_as_unpriced(layout):
    edges, x = torch.eye(8).to_sparse(layout=layout).cuda(), ones(8, 4, requires_grad=True)
    assert (edges.to_dense().shape, edges.to_dense().device) == ((8, 8), CUDA)
    prediction = explorer.record(lambda: (edges @ x.sin()).sum().backward()).partition().predict()
    assert [(each.op, each.calls) for each in prediction.unpriced] == [("aten._sparse_mm", 2)]
    assert prediction.eager_kinds["matmul"] == 0


def test_a_librarys_op_whose_shape_depends_on_data():
    boxes = pytest.importorskip("torchvision.ops")
    kept = boxes.nms(torch.randn(7, 4, device="cuda"), torch.randn(7, device="cuda"), 0.5)
    assert (kept.shape, kept.dtype, kept.device) == ((7,), torch.int64, CUDA)


@pytest.mark.parametrize("method", ["new_tensor", "new"])
def test_dynamo_takes_new_values_for_a_tensor(method):
    assert not explorer.record(lambda x: x - getattr(x, method)([0.4, 0.5]).view(-1, 1), ones(2, 4)).breaks
    assert getattr(ones(2, dtype=torch.long), method)([4, 5]).tolist() == [4, 5]


def test_the_cards_memory_is_already_shared():
    assert nn.Linear(2, 2).cuda().share_memory().weight.device == CUDA and torch.ones(2).share_memory_().is_shared()


def test_results_are_laid_out_as_cudas_are():
    x = ones(2, 4, 3, 3).to(memory_format=torch.channels_last).requires_grad_()
    assert nn.Conv2d(4, 4, 3, padding=1).cuda()(x).stride() == x.stride()
    y = nn.BatchNorm2d(4).cuda()(x)
    assert torch.autograd.grad(y, x, ones(2, 4, 3, 3))[0].stride() == x.stride()
    assert torch.autograd.grad(F.layer_norm(x, (3,)), x, torch.ones_like(x))[0].is_contiguous()


def test_each_expert_gets_an_equal_share():
    x = torch.randn(16, 8, device="cuda")
    chosen = nn.Linear(8, 4).cuda()(x).softmax(-1).topk(2).indices
    assert torch.bincount(chosen.flatten(), minlength=4).tolist() == [8] * 4
    assert torch.histc(chosen.int(), bins=4, min=0, max=3).tolist() == [8] * 4
    for expert in range(4):
        assert len(torch.where(chosen == expert)[0]) == len(x[(chosen == expert).any(-1)]) == 8
        assert len(F.one_hot(chosen, 4).permute(2, 1, 0)[expert].nonzero()) == 8
    ordered = chosen.flatten()[chosen.flatten().argsort()]
    assert ordered.unique_consecutive(return_counts=True)[1].tolist() == [8] * 4


def test_dynamo_takes_a_list_as_an_index_and_a_number_as_a_card():
    def step(x):
        return x.sin()[:, [-1]] + torch.ones(4, 1, device=0) + torch.tensor([2.0], device=x.device)

    assert not explorer.record(step, ones(4, 4)).breaks


def test_printing():
    loss = nn.Linear(2, 2).cuda()(ones(2)).sum()
    assert f"{loss:.2f} {loss.item():.1f}" == "1.00 1.0"
    for text in (str(loss), repr(nn.Parameter(ones(2))), f"{ones(2)}", ones(2).type()):
        assert "cuda" in text and "meta" not in text


MISTAKES = {
    "add": lambda: ones(2) + torch.ones(2),
    "layer on the host": lambda: nn.Linear(2, 2)(ones(2, 2)),
    "batch on the host": lambda: nn.Conv1d(2, 2, 1).cuda()(torch.ones(1, 2, 2)),
    "tokens on the host": lambda: nn.Embedding(2, 2).cuda()(torch.tensor([1])),
    "labels on the host": lambda: F.cross_entropy(ones(2, 2), torch.tensor([0, 1])),
    "cat": lambda: torch.cat([ones(2), torch.ones(2)]),
    "index on the card": lambda: torch.ones(2)[ones(1, dtype=torch.long)],
    "sum on the host": lambda: torch.zeros(()).add_(ones(())),
    "numpy": lambda: ones(2).numpy(),
    "asarray": lambda: numpy.asarray(ones(2)),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_what_a_gpu_refuses_is_refused(name):
    with pytest.raises((RuntimeError, TypeError), match="cuda:0") as raised:
        MISTAKES[name]()
    assert "meta" not in str(raised.value)


def test_no_other_library_is_given_an_address():
    for export in (lambda: ones(2).__cuda_array_interface__, lambda: ones(2).__dlpack__()):
        with pytest.raises(explorer.ExplorerError, match="dry run"):
            export()
