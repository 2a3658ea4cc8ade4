"""Traces for tests: recorded ones with parts taken out, and small ones written event by event.

The files were taken on an H100 with torch 2.11, and keep only the fields that are read. Those in trace/recorded/ are of
`step` in trace/test_measured.py. The two of benchmarks/scripts/gpt.py are kept with the course, which shows them.
"""

import gzip
import itertools
import json
from pathlib import Path

import explorer

RECORDED = Path(__file__).with_name("trace") / "recorded"
RECORDED_GPT = Path(__file__).parents[1] / "notebooks" / "course" / "recorded_gpt"
ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
ADD = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>>(int)"
GEMM = "nvjet_sm90_tst_192x192_64x4_2x1_v_bz_coopB_TNN"


def recorded(name):
    folder = RECORDED_GPT if name.startswith("gpt") else RECORDED
    return json.loads(gzip.decompress((folder / f"{name}.json.gz").read_bytes()))


def loaded(data, folder):
    path = folder / "trace.json"
    path.write_text(json.dumps(data))
    return explorer.load_trace(path)


def only(data, is_kept):
    return data | {"traceEvents": [event for event in data["traceEvents"] if is_kept(event)]}


def without_marks(data):
    return only(data, lambda event: not event["name"].startswith("ProfilerStep"))


def without_shapes(data):
    def stripped(args):
        return {key: value for key, value in args.items() if key not in ("Input Dims", "Concrete Inputs")}

    return data | {"traceEvents": [event | {"args": stripped(event["args"])} for event in data["traceEvents"]]}


def cuda_only(data):
    return only(data, lambda event: event["cat"] in (*ON_GPU, "cuda_runtime", "cuda_driver"))


def launches(data):
    """Its events on the GPU, in order."""
    return sorted((event for event in data["traceEvents"] if event["cat"] in ON_GPU), key=lambda event: event["ts"])


class Written:
    """Times are microseconds."""

    def __init__(self):
        self.events, self._ids = [], itertools.count(1)

    def host(self, name, start, length, category="cpu_op", **args):
        self.events.append({"ph": "X", "cat": category, "name": name, "pid": 9, "tid": 9, "ts": start, "dur": length})
        self.events[-1]["args"] = args

    def kernel(self, name, launched, start, length, *, op=None, stream=7, call_length=2, device=0):
        id_, is_copy = next(self._ids), name.startswith("Memcpy")
        if op:
            self.host(op, launched - 1, call_length + 2)
        call = "cudaMemcpyAsync" if is_copy else "cudaLaunchKernel"
        self.host(call, launched, call_length, "cuda_runtime", correlation=id_)
        self.host(name, start, length, "gpu_memcpy" if is_copy else "kernel", correlation=id_, device=device)
        self.events[-1] |= {"pid": device, "tid": stream}

    def data(self, card="NVIDIA H100 80GB HBM3"):
        return {"deviceProperties": [{"id": 0, "name": card}], "traceEvents": self.events}
