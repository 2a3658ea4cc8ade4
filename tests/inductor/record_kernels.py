"""Records the kernels of the real torch.compile, and the card's own choices, for the tests of `program.inductor()`.

    python tests/inductor/record_kernels.py OUT.jsonl [--device cuda] [--processes 14] [--seconds 65] [NAME ...]
    python tests/inductor/record_kernels.py OUT.jsonl --keep tests/inductor/recorded_kernels.jsonl

Inductor runs as far as its generated source, which is then read and not compiled. Nothing here uses our imitation.
A later run adds to OUT.jsonl. `--keep` records nothing, and writes the part of it that the tests need.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import re
import tempfile
import time
import traceback
import types
from unittest import mock

LIBRARY_CALL = re.compile(r"^\s*(?:\w+ = )?((?:extern_kernels|torch\.ops|aten)\.[\w.]+)\(|\.(copy_)\(")
VIEW = re.compile(r"aten\.(slice|view|view_as_real|view_as_complex)\.")  # a call that launches nothing


class Compiled(Exception):
    """Raised in place of running the kernels."""


def kernels_in(source):
    """What a generated module launches, in order."""
    hints = dict(re.findall(r"^(\w+) = async_compile\.triton\(.*?size_hints=(\{.*?\})", source, re.M | re.S))
    kernels, ops = [], []
    for line in source[source.rindex("def call(") : source.rindex("def benchmark_compiled_module")].splitlines():
        if origin := re.search(r"Original ATen: \[(.*)\]", line):
            ops = origin[1].split(", ")
        elif line.lstrip().startswith("#"):
            continue
        elif call := re.search(r"\b(triton_([a-z]+)_\w+)\.run\(|\b(cpp)_\w+\(", line):
            kernels.append({"kind": call[2] or call[3], "sizes": hints.get(call[1]), "ops": ops})
        elif re.search(r"= workspace_\w+\[.*\.sum\(", line):
            kernels.append({"kind": "library", "call": "aten.sum", "ops": ops})
        elif (call := LIBRARY_CALL.search(line)) and not VIEW.search(line):
            kernels.append({"kind": "library", "call": call[1] or call[2], "ops": ops})
    return kernels


def autocast(device, dtype):
    import torch

    return torch.autocast(device, dtype) if dtype else contextlib.nullcontext()


def compiled_graphs(fn, args, kwargs):
    import torch
    from torch._inductor.graph import GraphLowering
    from torch._inductor.scheduler import FusedSchedulerNode, SchedulerNode

    graphs = {}

    def stop(_inputs):
        raise Compiled

    def read(graph):
        source = graph.codegen()[0].value
        name = "backward" if graph.is_backward else "forward"
        loops = sum(isinstance(node, (SchedulerNode, FusedSchedulerNode)) for node in graph.scheduler.nodes)
        graphs[name] = {"kernels": kernels_in(source), "loops": loops, "source": source, "fx": graph.orig_gm.code}
        return types.SimpleNamespace(call=stop)

    def compile_fx(module, inputs):
        from torch._inductor.compile_fx import compile_fx

        compile_fx(module, inputs)
        raise Compiled

    torch._dynamo.reset()
    with (
        mock.patch.object(GraphLowering, "compile_to_module", read),
        mock.patch.object(GraphLowering, "cache_key", "", create=True),
        torch._inductor.config.patch(force_disable_caches=True, compile_threads=1),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
    ):
        try:
            torch.compile(fn, backend=compile_fx, fullgraph=True, dynamic=False)(*args, **kwargs)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            if not isinstance(error.inner_exception, Compiled):
                raise
    return graphs


def record_case(name, device, save):
    import torch
    from kernel_cases import CASES
    from torch._inductor.fx_passes import pad_mm

    import explorer

    build, dtype, grad = CASES[name]
    fn, args, kwargs = build(device)
    timed = mock.patch.object(pad_mm, "set_cached_should_pad", wraps=pad_mm.set_cached_should_pad)
    with autocast(device, dtype), torch.set_grad_enabled(grad):
        with timed as padding:
            graphs = compiled_graphs(fn, args, kwargs)
        save(name, graphs=graphs, timed_padding=[call.args for call in padding.call_args_list])
        captured = explorer.capture(fn, *args, kwargs=kwargs, backward=grad).partition().grouping
        save(name, captured={key: [str(op.target) for op in graph.graph.ops] for key, graph in captured.graphs.items()})


def attention_choices(device):
    import torch

    settings = {
        "dtype": ["float32", "bfloat16", "float16", "float64"],
        "size": [20, 64, 128, 160, 256, 512],
        "lengths": [(256, 256), (197, 197), (1, 256), (64, 256), (1, 1)],
        "mask": [None, "causal", "bool", "float", "learned"],
        "dropout": [0.0, 0.1],
        "grad": [False, True],
        "key_heads": [4, 2],
    }

    def choice(dtype, size, lengths, mask, dropout, grad, key_heads):
        like = {"dtype": getattr(torch, dtype), "device": device}
        query = torch.empty(2, 4, lengths[0], size, **like, requires_grad=grad)
        key = torch.empty(2, key_heads, lengths[1], size, **like, requires_grad=grad)
        bias = torch.empty(2, 1, *lengths, **like, requires_grad=mask == "learned")
        bias = None if mask in (None, "causal") else bias.bool() if mask == "bool" else bias
        return torch._fused_sdp_choice(query, key, key, bias, dropout, mask == "causal", enable_gqa=key_heads != 4)

    choices = (choice(*values) for values in itertools.product(*settings.values()))
    return {"settings": settings, "choices": "".join(map(str, choices))}


def record_card(_name, device, save):
    import torch
    from torch._inductor.runtime.hints import DeviceProperties

    save("card", torch=torch.__version__, attention=attention_choices(device))
    if device == "cuda":
        found = torch.cuda.get_device_properties(0)
        properties = {key: str(getattr(found, key)) for key in dir(found) if key[0] != "_" and key != "uuid"}
        save("card", card=found.name, properties=properties, cudnn=torch.backends.cudnn.version())
        save("card", inductor=DeviceProperties.create(torch.device("cuda:0"))._asdict())
        save("card", priority=torch._C._get_sdp_priority_order(), transformers=__import__("transformers").__version__)


def work(settings, taken, lock):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    from kernel_cases import CASES

    def save(name, **facts):
        with lock, open(settings.out, "a") as file:
            print(json.dumps({"name": name, **facts}), file=file)

    names = settings.names or ["card", *CASES]
    while True:
        with lock:
            at, taken.value = taken.value, taken.value + 1
        if at >= len(names):
            return
        try:
            (record_card if names[at] == "card" else record_case)(names[at], settings.device, save)
        except Exception:
            save(names[at], error=traceback.format_exc()[-3000:])


def keep(recording, path):
    facts = {}
    with open(recording) as lines:
        for entry in map(json.loads, lines):
            if entry["name"] == "card":
                facts.setdefault("card", {}).update(entry)
            elif "graphs" in entry:
                graphs = {name: kernels_in(graph["source"]) for name, graph in entry["graphs"].items()}
                facts[entry["name"]] = {"name": entry["name"], "graphs": graphs}
    with open(path, "w") as file:
        file.writelines(json.dumps(entry, separators=(",", ":")) + "\n" for entry in facts.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("out")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--processes", type=int, default=14)
    parser.add_argument("--seconds", type=float, default=65)
    parser.add_argument("--keep")
    settings = parser.parse_intermixed_args()
    if settings.keep:
        raise SystemExit(keep(settings.out, settings.keep))
    spawn = multiprocessing.get_context("spawn")
    shared = settings, spawn.Value("i", 0), spawn.Lock()
    workers = [spawn.Process(target=work, args=shared) for _ in range(settings.processes)]
    deadline = time.monotonic() + settings.seconds
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(max(deadline - time.monotonic(), 0))
    for worker in workers:
        worker.kill()
