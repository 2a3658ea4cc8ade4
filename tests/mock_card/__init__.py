"""Builds the mock card of card.cpp, on which nvFuser generates its real kernels with no GPU."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

SITE = Path(sysconfig.get_path("purelib"))
USERS = [f"torch/lib/lib{name}.so" for name in ("c10_cuda", "torch_cuda", "torch_python", "caffe2_nvrtc")]
USERS += ["nvfuser_common/lib/libnvfuser_codegen.so"]
FETCHED_BY_NAME = ["cuFuncSetAttribute", "cuModuleUnload", "cuMemsetD8Async"]


def environment(folder, *flags):
    """The variables under which a new process sees the mock card."""

    def output_of(*command):
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    wanted = output_of("nm", "-D", "--undefined-only", *(SITE / library for library in USERS))
    names = {*re.findall(r" (cu(?!File)(?:da|blas)?[A-Z]\w+)", wanted), *FETCHED_BY_NAME}
    stubs, library = Path(folder, "stubs.cpp"), Path(folder, "libcuda.so.1")
    stubs.write_text("".join(f'extern "C" __attribute__((weak)) int {name}() {{ return 0; }}\n' for name in names))
    headers = [f"-I{SITE}/{path}/include" for path in ("nvidia/cuda_runtime", "triton/backends/nvidia")]
    sources = [Path(__file__).with_name("card.cpp"), stubs]
    output_of("g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *flags, *headers, *sources, "-o", library)
    outside_pytest = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return {**outside_pytest, "LD_PRELOAD": str(library), "DISABLE_ADDMM_CUDA_LT": "1"}
