"""Sets what `python -m explorer` predicts for each script beside what script_costs.py measured. It needs no GPU.

    python benchmarks/script_errors.py [NAME ...]

The scripts import transformers, torchvision, accelerate, lightning and peft.
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil
from script_costs import KEPT_ASIDE, SCRIPTS, TUNED_ON

from explorer.cost.prediction import HOST_BOUND

MEASURED = json.loads(Path(__file__).with_name("measured").joinpath("H100_scripts.json").read_bytes())["scripts"]


def predicted(name: str) -> tuple[dict[str, Any], float, int]:
    """The command's report, with the seconds that it took and the most memory that its processes held."""
    script, *arguments = name.split()
    command = [sys.executable, "-m", "explorer", "--json", "--gpu", "H100", str(SCRIPTS / f"{script}.py"), *arguments]
    start, most = time.monotonic(), 0
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        while True:
            try:
                report = process.communicate(timeout=0.5)[0]
                if process.returncode:
                    raise subprocess.CalledProcessError(process.returncode, command)
                return json.loads(report), time.monotonic() - start, most
            except subprocess.TimeoutExpired:
                family = psutil.process_iter(["memory_info"])
                own = {process.pid, *(child.pid for child in process.children(recursive=True))}
                most = max(most, sum(each.info["memory_info"].rss for each in family if each.pid in own))


def compare(name: str) -> float:
    """Print a row, and give the error of its kernel time."""
    (report, seconds, memory), measured = predicted(name), MEASURED[name]
    prediction, is_eager = report["prediction"], report["as_written"] == "eager"
    kernel = 1e3 * prediction["eager" if is_eager else "fused"]
    peak, wall, limit = (prediction[f"eager_{key}" if is_eager else key] for key in ("peak_bytes", "wall", "limit"))
    is_host = measured["wall_ms"] > HOST_BOUND * (measured["kernel_ms"] + measured["upload_ms"])
    print(
        f"{name:<58} kernels {kernel:6.2f} ms, {kernel / measured['kernel_ms']:.2f}×; "
        f"peak {peak / measured['peak_bytes']:.2f}×; wall {1e3 * wall / measured['wall_ms']:.2f}×; "
        f"{limit}, measured {'host' if is_host else 'gpu'}; took {seconds:.0f} s and {memory / 1e9:.1f} GB",
        flush=True,
    )
    return float(abs(kernel / measured["kernel_ms"] - 1))


def main() -> None:
    for names in [sys.argv[1:]] if sys.argv[1:] else [TUNED_ON, KEPT_ASIDE]:
        errors = list(map(compare, names))
        print(f"Kernel time is off by {statistics.median(errors):.1%} at the median, and {max(errors):.1%} at most.\n")


if __name__ == "__main__":
    main()
