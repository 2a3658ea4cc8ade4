"""Programs and models whose torch.compile kernels are recorded. A case builds (callable, args, kwargs) on a device."""

import torch
import torch.nn.functional as F
from torch import nn

from explorer import gallery

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
PROGRAMS, MODELS = {}, {}


def program(name, fn, *inputs, dtype=BF16, autocast=None, grad=True):
    """An input is a shape, or a function of the device. `fn` may be a module."""

    def build(device):
        with torch.device(device):
            made = fn.make().to(dtype) if isinstance(fn, Module) else fn
            args = [i() if callable(i) else torch.randn(i, dtype=dtype, requires_grad=grad) for i in inputs]
        return made, args, {}

    PROGRAMS[name] = build, autocast, grad


class Module:
    def __init__(self, *layers):
        self.make = lambda: nn.Sequential(*(layer() for layer in layers)) if layers[1:] else layers[0]()


def ids(high, *shape):
    return lambda: torch.randint(high, shape)


def mask(*shape):
    return lambda: torch.rand(shape) > 0.1


def plain(*shape, dtype=BF16):
    return lambda: torch.randn(shape, dtype=dtype)


def heads(x, count=8):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def attend(x, weight, bias=None, **settings):
    q, k, v = map(heads, (x @ weight).chunk(3, -1))
    return F.scaled_dot_product_attention(q, k, v, bias, **settings).transpose(1, 2).flatten(2) + x


def attention_by_hand(q, k, v):
    return (q @ k.transpose(-2, -1) / 8.0).softmax(-1) @ v


def masked_attention_by_hand(q, k, v, keep):
    scores = (q @ k.mT * 0.125).masked_fill(~keep, -1e4)
    return F.dropout(scores.float().softmax(-1).to(v.dtype), 0.1) @ v


def embed_and_flip(tokens, table, gain, weight):
    h = F.gelu(F.linear(F.layer_norm(F.embedding(tokens, table), (256,), gain), weight))
    return h.flip(-1) + h


def many_outputs(x, weight, gain):
    gate, up = (F.layer_norm(x, x.shape[-1:], gain) @ weight).chunk(2, -1)
    y = F.silu(gate) * up
    return y.softmax(-1), y.sum(0), y.t().contiguous() + 1, y.square().mean()


def lstm_cell(gates, cell):
    i, f, g, o = gates.chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def adam(p, g, m, v):
    m.lerp_(g, 0.1)
    v.mul_(0.999).addcmul_(g, g, value=0.001)
    p.addcdiv_(m, v.sqrt() + 1e-8, value=-1e-3)
    return g.norm()


def route(x, weight):
    scores, chosen = (x @ weight).softmax(-1).topk(2)
    return scores / scores.sum(-1, keepdim=True), F.one_hot(chosen, 16).sum((0, 1))


def contrastive(a, b):
    logits = F.normalize(a) @ F.normalize(b).t() * 20
    labels = torch.arange(len(a), device=a.device)
    return F.cross_entropy(logits, labels) + F.cross_entropy(logits.t(), labels)


def write_cache(cache, new, at):
    cache[:, at] = new * 2
    return cache.sum(1)


def window(x):
    x = x.roll((-3, -3), (1, 2)).view(8, 8, 7, 8, 7, 96)
    return F.layer_norm(x.permute(0, 1, 3, 2, 4, 5).reshape(-1, 49, 96), (96,))


def long_chain(x, y):
    for step in range(24):
        x = torch.sin(x) * y + step
    return x.sum(0), x.amax(1)


def squeeze_excite(x, down, up):
    return x * F.conv2d(F.silu(F.conv2d(x.mean((2, 3), keepdim=True), down)), up).sigmoid()


def focal_loss(logits, target):
    loss = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    return ((1 - torch.exp(-loss)) ** 2 * loss).mean()


def residual_dropout_norm(x, skip, gain, bias):
    return F.layer_norm(F.dropout(x, 0.1) + skip, (1024,), gain, bias)


def conv_block(channels=64):
    return lambda: nn.Conv2d(channels, 64, 3, padding=1, bias=False), lambda: nn.BatchNorm2d(64), nn.ReLU


def channels_last(*shape):
    return lambda: torch.randn(shape, dtype=BF16).contiguous(memory_format=torch.channels_last).requires_grad_()


ROWS, TOKENS, HEADS, IMAGES = (4096, 1024), (8, 256, 512), (8, 8, 256, 64), (16, 64, 56, 56)
MLP = lambda: nn.LayerNorm(512), lambda: nn.Linear(512, 2048), nn.GELU, lambda: nn.Linear(2048, 512), nn.Dropout

program("embed_and_flip", embed_and_flip, ids(1000, 8, 128), (1000, 256), (256,), (512, 256), dtype=F32)
program("many_outputs", many_outputs, (8192, 512), (512, 2048), (512,), dtype=F32)
program("residual_dropout_norm", residual_dropout_norm, ROWS, ROWS, (1024,), (1024,))
program("lstm_cell", lstm_cell, (256, 2048), (256, 512), dtype=F32)
program("mlp", Module(*MLP), TOKENS)
program("mlp_autocast", Module(*MLP), TOKENS, dtype=F32, autocast=BF16)
program("causal_attention", lambda x, w: attend(x, w, is_causal=True), TOKENS, (512, 1536))
program("dropout_attention", lambda x, w: attend(x, w, dropout_p=0.1), TOKENS, (512, 1536), dtype=F16)
program("masked_attention", attend, TOKENS, (512, 1536), mask(8, 1, 256, 256))
program("float_attention", attend, TOKENS, (512, 1536), dtype=F32)
program("biased_attention", attend, (8, 197, 512), (512, 1536), (1, 8, 197, 197))
program("autocast_attention", attend, TOKENS, (512, 1536), dtype=F32, autocast=BF16)
program("attention_by_hand", attention_by_hand, HEADS, HEADS, HEADS)
program("masked_attention_by_hand", masked_attention_by_hand, HEADS, HEADS, HEADS, mask(256, 256))
program(
    "grouped_attention",
    lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True) * 2,
    *(HEADS, (8, 2, 256, 64), (8, 2, 256, 64)),
)
program("encoder_layer", Module(lambda: nn.TransformerEncoderLayer(512, 8, batch_first=True)), TOKENS)
program("conv_bn_relu", Module(*conv_block(), *conv_block()), IMAGES, dtype=F32)
program("conv_bn_relu_channels_last", Module(*conv_block(), lambda: nn.MaxPool2d(3, 2, 1)), channels_last(*IMAGES))
program("conv_bn_autocast", Module(*conv_block(3), lambda: nn.AvgPool2d(2)), (16, 3, 64, 64), dtype=F32, autocast=F16)
program("conv_bn_eval", Module(lambda: nn.Sequential(*(f() for f in conv_block())).eval()), IMAGES, grad=False)
program("depthwise", Module(lambda: nn.Conv2d(64, 64, 7, padding=3, groups=64), nn.Hardswish), IMAGES)
program("unet_step", Module(lambda: nn.GroupNorm(8, 64), nn.SiLU, lambda: nn.Conv2d(64, 64, 3), nn.Dropout2d), IMAGES)
program("upsample", lambda x: F.interpolate(x, scale_factor=2, mode="bilinear").relu(), IMAGES, dtype=F32)
program("squeeze_excite", squeeze_excite, IMAGES, (16, 64, 1, 1), (64, 16, 1, 1))
program("conv1d_glu", Module(lambda: nn.Conv1d(256, 512, 3), lambda: nn.GLU(1), lambda: nn.BatchNorm1d(256)), TOKENS)
program("instance_norm", lambda x: F.leaky_relu(F.instance_norm(x), 0.2), IMAGES, dtype=F32)
program("rms_norm", lambda x, w: F.rms_norm(x, (1024,), w) * 2, ROWS, (1024,))
program("transposed_conv", Module(lambda: nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.Tanh), IMAGES, dtype=F32)
program("adam", adam, ROWS, ROWS, ROWS, ROWS, dtype=F32, grad=False)
program("route", route, ROWS, (1024, 16))
program("contrastive", contrastive, (512, 256), (512, 256), dtype=F32, autocast=BF16)
program("focal_loss", focal_loss, (4096, 80), plain(4096, 80, dtype=F32), dtype=F32)
program("write_cache", write_cache, (8, 512, 64), (8, 4, 64), ids(512, 4), grad=False)
program("window", window, (8, 56, 56, 96))
program("long_chain", long_chain, ROWS, ROWS, dtype=F32)
program("cumsum", lambda x: (x.softmax(-1).cumsum(-1) * 2).clamp(max=1), ROWS, dtype=F32)
program("sort", lambda x: (x * 2).sort(-1).values.exp(), ROWS, dtype=F32)
program("gather", lambda x, at: x.log_softmax(-1).gather(1, at).mean(), ROWS, ids(1024, 4096, 1))
program("scatter", lambda x, at: x.new_zeros(512, 1024).index_add(0, at, x.relu()).tanh(), ROWS, ids(512, 4096))
program("cat_of_matmuls", lambda x, a, b: torch.cat([x @ a, (x @ b).relu()], 1) + 1, ROWS, (1024, 64), (1024, 64))
program("total", lambda x, y: (x - y).square().mean(), (8192, 4096), (8192, 4096), dtype=F32)
program("standardise_columns", lambda x: (x - x.mean(0)) / x.std(0), (65536, 64), dtype=F32)
program("pad_and_shift", lambda x: F.pad(x, (0, 0, 1, -1)) * 0.5 + x, TOKENS)
program("distances", lambda a, b: (a[:, None] - b).square().sum(-1).min(1).values, (512, 32), (256, 32), dtype=F32)
program("fft", lambda x: torch.fft.irfft(torch.fft.rfft(x.tanh())[:, :257]) + 1, ROWS, dtype=F32, grad=False)
program("einsum", lambda a, b: torch.einsum("bhqd,bhkd->bqk", a.sin(), b).relu(), HEADS, HEADS)
program("noise", lambda m, s: m + torch.randn_like(s) * (0.5 * s).exp(), ROWS, ROWS, dtype=F32)
program("quantise", lambda x: (x / x.abs().amax(-1, True) * 127).round().to(torch.int8), ROWS, grad=False)
program("decode_mlp", Module(*MLP[:4]), (1, 512), grad=False)
program("odd_head", lambda x, w, y: F.cross_entropy(x @ w.t(), y), ROWS, (5003, 1024), ids(5003, 4096))
program("tiny", lambda x, w, b: F.linear(x, w, b).relu().sum(-1), (4, 8), (6, 8), (6,), dtype=F32)
program("smoothed_loss", lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1), ROWS, ids(1024, 4096), autocast=BF16)
for name, workload in gallery.WORKLOADS.items():
    PROGRAMS[name] = (lambda device, workload=workload: (*workload(device, 4), {})), None, True

HELD_OUT = list(PROGRAMS)[3::4]  # not looked at while the imitation was written


def whole(made):
    """Without a loss type, GPT-2 logs a warning, which breaks Dynamo's graph."""
    made.loss_type = made.loss_type or "ForCausalLM"
    return made


def model(name, kind, config, inputs, dtype=BF16, autocast=None):
    def build(device):
        import transformers

        kind_of_model = getattr(transformers, kind)
        with torch.device(device):
            made = kind_of_model(kind_of_model.config_class(**config)).to(dtype).train()
            return whole(made), (), {key: make() for key, make in inputs.items()}

    MODELS[name] = build, autocast, True


def text(batch, length):
    return {"input_ids": ids(30000, batch, length), "labels": ids(30000, batch, length)}


def from_gallery(name):
    def build(device):
        with torch.device(device):
            made, batch = gallery.MODELS[name](device, small=True)
        return whole(made), (), batch

    MODELS[f"{name}_small"] = build, None, True


LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 4}
PICTURES = {"pixel_values": plain(32, 3, 224, 224, dtype=F32), "labels": ids(2, 32)}
model(
    "t5", "T5ForConditionalGeneration", {"num_layers": 1, "use_cache": False, "decoder_start_token_id": 0}, text(8, 128)
)
model("gpt2", "GPT2LMHeadModel", {"n_layer": 2, "use_cache": False}, text(8, 512))
model("llama", "LlamaForCausalLM", {**LLAMA, "num_hidden_layers": 2, "use_cache": False}, text(4, 1024))
model("bert_autocast", "BertForMaskedLM", {"num_hidden_layers": 2}, text(16, 256), F32, BF16)
model(
    "convnext_autocast",
    "ConvNextForImageClassification",
    {"depths": [1, 1], "num_stages": 2, "hidden_sizes": [96, 192]},
    PICTURES,
    F32,
    BF16,
)
for name in ("resnet50", "vit", "gpt2"):
    from_gallery(name)

CASES = MODELS | PROGRAMS
