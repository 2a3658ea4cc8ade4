"""Measures the time and memory of reading a large trace, made by repeating a recorded one. It needs no GPU.

python benchmarks/trace_reading.py TRACE.json[.gz] [MEGABYTES ...]
"""

from __future__ import annotations

import json
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import explorer
from explorer.trace.reading import EVENTS, entries_of

_IDS = ("correlation", "External id")


def write_repeated(source: Path, target: Path, size: int) -> None:
    entries = list(entries_of(source))
    events = [value for key, value in entries if key == EVENTS]
    timed = [event for event in events if event["ph"] == "X"]
    length = max(event["ts"] + event["dur"] for event in timed) - min(event["ts"] for event in timed)
    with target.open("w") as file:
        file.write(f'{{"deviceProperties": {json.dumps(dict(entries)["deviceProperties"])}, "{EVENTS}": [')
        separator = ""
        while file.tell() < size:
            file.write(separator + ",\n".join(map(json.dumps, events)))
            separator = ",\n"
            for event in events:
                event["ts"] = round(event["ts"] + length, 3)
                for name in event.get("args", {}).keys() & _IDS:
                    event["args"][name] += 10**7
        file.write("]}")


def measure(path: Path) -> None:
    """Memory is what the process's peak grows by, on Linux."""
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    trace = explorer.load_trace(path)
    str(trace)
    seconds, grown = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    size = path.stat().st_size / 1e6
    print(
        f"{size:.0f} MB, {trace.steps} steps: {seconds:.1f} s of CPU and {grown * 1024 / 1e6:.0f} MB to read and print"
    )


def main() -> None:
    context = multiprocessing.get_context("fork")  # each in its own process, so that a peak is its own
    for megabytes in sys.argv[2:] or ["50", "500"]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            for job, args in ((write_repeated, (Path(sys.argv[1]), path, int(megabytes) * 10**6)), (measure, (path,))):
                process = context.Process(target=job, args=args)
                process.start()
                process.join()


if __name__ == "__main__":
    main()
