"""CPU time of the three long waits, in multiples of one plain `make_fx` of the same step, forward and backward.

    python benchmarks/waits.py [gpt2 llama t5 resnet rnn] [--layers 12] [--waits picture inductor page] [--gpu none]
        [--meta] [--repeats 3]

Each model has a new process, in which a one-layer model goes first, since torch's lazy imports are no cost of a model.
Every run has another batch size, so that neither side finds its shapes in a cache. Times are the medians of the runs.
"""

from __future__ import annotations

import argparse
import gc
import resource
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: TID251

import explorer

BARS = {"picture": 1.5, "inductor": 4, "page": 1}
Model = tuple[torch.nn.Module, dict[str, torch.Tensor]]


class Unrolled(torch.nn.Module):
    """A gated recurrent cell, called once for each position."""

    def __init__(self) -> None:
        super().__init__()
        self.gates = torch.nn.Linear(256, 256)

    def forward(self, inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        state = torch.zeros_like(inputs[0])
        for position in inputs:
            gate, candidate = self.gates(torch.cat([position, state], -1)).chunk(2, -1)
            state = torch.lerp(state, candidate.tanh(), gate.sigmoid())
        return {"loss": state.square().mean()}


def tokens(batch: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(0, 30000, (batch, 256))
    return {"input_ids": ids, "labels": ids}


def gpt2(layers: int, batch: int = 4) -> Model:
    config = transformers.GPT2Config(n_layer=layers, n_embd=768 if layers <= 12 else 96, use_cache=False)
    return transformers.GPT2LMHeadModel(config), tokens(batch)


def llama(layers: int, batch: int = 4) -> Model:
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=256,
        intermediate_size=688,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config), tokens(batch)


def t5(layers: int, batch: int = 4) -> Model:
    """Half of the layers are the decoder's."""
    config = transformers.T5Config(num_layers=max(1, layers // 2), d_model=256, d_ff=1024, use_cache=False)
    config.decoder_start_token_id = 0
    return transformers.T5ForConditionalGeneration(config), tokens(batch)


def resnet(layers: int, batch: int = 4) -> Model:
    """A layer is a bottleneck block, in one of four stages."""
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(depths=[max(1, layers // 4)] * 4))
    return model, {"pixel_values": torch.randn(batch, 3, 224, 224), "labels": torch.zeros(batch, dtype=torch.long)}


def rnn(layers: int, batch: int = 4) -> Model:
    """It has 200 positions where the others have 12 layers."""
    return Unrolled(), {"inputs": torch.randn(max(2, layers * 200 // 12), 8 * batch, 128)}


MODELS = {"gpt2": gpt2, "llama": llama, "t5": t5, "resnet": resnet, "rnn": rnn}


def cpu_seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    """The time that `work` takes in this process and in those that it waits for, and its result."""

    def used() -> float:
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    gc.collect()  # or one wait would pay for the garbage of the last
    start = used()
    result = work()
    return used() - start, result


def plain_trace(model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> None:
    def step(state: dict[str, torch.Tensor], inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        loss = torch.func.functional_call(model, state, kwargs=inputs)["loss"]
        return loss, *torch.autograd.grad(loss, [tensor for tensor in state.values() if tensor.requires_grad])

    state = dict(model.named_parameters()) | dict(model.named_buffers())
    make_fx(step, tracing_mode="fake", _allow_non_fake_inputs=True)(state, inputs)


def seconds_of(name: str, layers: int, batch: int, options: argparse.Namespace) -> dict[str, float]:
    model, inputs = MODELS[name](layers, batch)
    model.train()
    seconds = {"make_fx": cpu_seconds(lambda: plain_trace(model, inputs))[0]}  # on meta weights it loses the gradient
    if options.meta:
        model, inputs = model.to("meta"), {key: tensor.to("meta") for key, tensor in inputs.items()}
    gpu = None if options.gpu == "none" else options.gpu
    seconds["picture"], widget = cpu_seconds(lambda: explorer.explore(model, kwargs=inputs, backward=True, gpu=gpu))
    if "page" in options.waits:
        with tempfile.TemporaryDirectory() as folder:
            seconds["page"] = cpu_seconds(lambda: widget.save_html(Path(folder, "page.html")))[0]
    if "inductor" in options.waits:
        seconds["inductor"] = cpu_seconds(lambda: widget.plan.program.inductor(progress=lambda *_: None))[0]
    widget.close()
    return seconds


def row(name: str, options: argparse.Namespace) -> str:
    transformers.logging.set_verbosity_error()
    seconds_of(name, 1, 3, options)
    runs = [seconds_of(name, options.layers, 4 + run, options) for run in range(options.repeats)]
    seconds = {wait: statistics.median(run[wait] for run in runs) for wait in runs[0]}
    unit = seconds["make_fx"]
    cells = [f"{wait} {seconds[wait]:.1f} s, {seconds[wait] / unit:.2f}x (bar {BARS[wait]}x)" for wait in options.waits]
    return f"{name}, {options.layers} layers: make_fx {unit:.1f} s; {'; '.join(cells)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["gpt2"], help=", ".join(MODELS))
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--waits", nargs="+", choices=BARS, default=list(BARS))
    parser.add_argument("--gpu", default="H100", help="the card to trace for, or none")
    parser.add_argument("--meta", action="store_true", help="explore the model with its weights on the meta device")
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    print(f"torch {torch.__version__}, CPU time")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in options.models:
            print(pool.submit(row, name, options).result(), flush=True)


if __name__ == "__main__":
    main()
