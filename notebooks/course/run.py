"""Executes the notebooks.

check    only executes them
record   saves what they measure, as the recordings that they show
rebuild  saves their outputs, with PNG pictures in place of widgets. It needs Chromium
"""

import argparse
import base64
import hashlib
import io
import json
import os
import re
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image
from traitlets.config import Config

NOTEBOOKS = Path(__file__).resolve().parent.parent
RECORDINGS = NOTEBOOKS / "course" / "recordings"
CELL_SECONDS = 600
PLOT_WIDTH, PLOT_COLOURS, GRAPH_SCALE = 900, 64, 1.5
TORCH_LOG = re.compile(r"([IW]\d{4} .*\n)+")
SVG_IN_HTML = re.compile(r'<img [^>]*src="data:image/svg\+xml;base64,([^"]+)">')
WIDGET = "application/vnd.jupyter.widget-view+json"


def digests(notebook):
    """One for each cell that defines or measures an experiment. A recording keeps those of the code that made it."""
    cells = (cell for cell in notebook.cells if "experiment" in cell.metadata.get("tags", ()))
    return [hashlib.sha256(cell.source.encode()).hexdigest()[:16] for cell in cells]


def execute(notebook, setup=""):
    """Runs every cell, in place, and returns the tracebacks of those that failed."""
    notebook.cells.insert(0, nbformat.v4.new_code_cell(setup))
    with tempfile.TemporaryDirectory() as folder:
        # Kernels that start together can pick the same free TCP port.
        sockets = {"transport": "ipc", "ip": os.path.join(folder, "kernel")} if os.name == "posix" else {}
        NotebookClient(
            notebook,
            config=Config({"KernelManager": sockets}),
            kernel_name="python3",
            timeout=CELL_SECONDS,
            startup_timeout=CELL_SECONDS,
            allow_errors=True,
            record_timing=False,
            store_widget_state=False,
        ).execute(cwd=NOTEBOOKS)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    del notebook.cells[0]
    tracebacks = ("\n".join(output.traceback) for output in outputs if output.output_type == "error")
    return [re.sub(r"\x1b\[[0-9;]*m", "", text) for text in tracebacks]


def make_static(notebook):
    """PNG is the one kind of picture that every viewer shows: JupyterLab hides an untrusted notebook's SVG."""
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [part for output in cell.outputs if not is_noise(output) for part in static_parts(output)]
    notebook.metadata.language_info = {"name": "python"}


def static_parts(output):
    data, svgs = output.get("data", {}), []
    data.pop(WIDGET, None)
    if "image/png" in data:
        data["image/png"] = smaller(base64.b64decode(data["image/png"]), PLOT_WIDTH)
    if "image/svg+xml" in data:
        data["image/png"], output.metadata = painted([data.pop("image/svg+xml")])
    if "text/html" in data:
        svgs = [base64.b64decode(svg).decode() for svg in SVG_IN_HTML.findall(data["text/html"])]
        data["text/html"] = SVG_IN_HTML.sub("", data["text/html"])
    yield output
    if svgs:
        png, metadata = painted(svgs)
        yield nbformat.v4.new_output("display_data", {"image/png": png}, metadata=metadata)


def painted(svgs):
    """The pictures side by side as one PNG, and the metadata that shows it at their own size."""
    from playwright.sync_api import sync_playwright  # only `rebuild` needs it

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(device_scale_factor=GRAPH_SCALE)
        page.set_content(f'<div style="display: flex; width: max-content">{"".join(svgs)}</div>')
        row = page.locator("body > div")
        return smaller(row.screenshot()), {"image/png": {"width": round(row.bounding_box()["width"])}}


def is_noise(output):
    """An empty output, a cleared status line, or torch's log of the machine that it is on."""
    return output.get("data") in ({}, {"text/plain": ""}) or bool(TORCH_LOG.fullmatch(output.get("text", "")))


def smaller(png, width=None):
    image = Image.open(io.BytesIO(png)).convert("RGB")
    image.thumbnail((width or image.width, image.height), Image.Resampling.LANCZOS)
    buffer = io.BytesIO()
    image.quantize(PLOT_COLOURS, Image.Quantize.FASTOCTREE).save(buffer, "png", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


def run(path, action, out, lock):
    notebook, start = nbformat.read(path, 4), time.monotonic()
    setup = f"import course; course.recorder.start({str(out)!r}, {lock!r})" if action == "record" else ""
    errors = execute(notebook, setup)
    if action == "record" and not errors:
        made_by = {"format": 1, "cells": digests(notebook)}
        (out / f"{path.stem}.cells.json").write_text(json.dumps(made_by) + "\n")
    if action == "rebuild" and not errors:
        make_static(notebook)
        nbformat.write(notebook, out / path.name)
    return errors, time.monotonic() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["check", "record", "rebuild"])
    parser.add_argument("numbers", nargs="*", type=int, help="the notebooks to run; by default, all")
    parser.add_argument("--out", type=Path, help="write here, instead of replacing the recordings or notebooks")
    parser.add_argument("--jobs", type=int, default=1, help="notebooks at once; record times one thing at a time")
    options = parser.parse_args()
    found = {int(path.name[:2]): path for path in sorted(NOTEBOOKS.glob("[0-9][0-9]_*.ipynb"))}
    for number in set(options.numbers) - found.keys():
        parser.error(f"there is no notebook {number}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.action == "rebuild" and not shutil.which("chromium"):
        parser.error("rebuild paints the graphs with Chromium, which is not on the PATH")
    if options.action == "record" and not options.out:
        import torch

        if not torch.cuda.is_available():
            parser.error("there is no GPU, so the recordings were left alone. Pass --out to save CPU timings")
    out = (options.out or (RECORDINGS if options.action == "record" else NOTEBOOKS)).expanduser().resolve()
    out.mkdir(parents=True, exist_ok=True)
    if options.jobs > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // options.jobs)))

    failed = False
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(options.jobs) as pool:
        lock = os.path.join(folder, "lock") if options.jobs > 1 else None
        paths = [found[number] for number in options.numbers or found]
        if options.action == "record":
            for path in [path for path in paths if not digests(nbformat.read(path, 4))]:
                print(f"{path.name}: nothing to record", flush=True)
                paths.remove(path)
        runs = {pool.submit(run, path, options.action, out, lock): path for path in paths}
        for done in as_completed(runs):
            errors, seconds = ([repr(done.exception())], 0) if done.exception() else done.result()
            print(f"{runs[done].name}: {'FAILED' if errors else f'ok in {seconds:.0f} s'}", flush=True)
            for error in errors:
                print(error if len(error) < 2000 else f"{error[:500]}\n…\n{error[-1500:]}", flush=True)
            failed |= bool(errors)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
