"""How long the widget takes to show GPT-2, forward and backward, and to answer. Timed in JupyterLab in Chromium.

python benchmarks/first_picture.py [--layers 12 120]
python benchmarks/first_picture.py --toggles    # 12 layers, and nothing but the toggles
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from playwright.sync_api import expect, sync_playwright

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from view.notebook_driver import Notebook, lab_server

BARS = {"first picture": 15, "toggle, median": 0.1}  # seconds, for 12 layers
PATIENCE = 900_000  # milliseconds
SETUP = """
import torch, transformers, explorer
config = transformers.GPT2Config(n_layer={layers}, n_embd=768 if {layers} <= 12 else 96, use_cache=False)
model = transformers.GPT2LMHeadModel(config).train()
ids = torch.randint(0, 30000, (4, 256))
"""
CALL = "widget = explorer.explore(model, kwargs=dict(input_ids=ids, labels=ids), backward=True); widget"
PAINTED = """async (condition) => {
    const frame = () => new Promise(requestAnimationFrame);
    while (!document.querySelector(condition[0])?.textContent.includes(condition[1])) await frame();
    await frame();
}"""
# From the event on the control to the frame after the one that paints the new picture, by the browser's clock.
TOGGLE = """async ([rule, value, text]) => {
    const control = document.querySelector(`.fx-rule-${rule} :is(select, input, button:not(.mod-active))`);
    const start = performance.now();
    if (control.matches("select")) {
        control.value = value;
        control.dispatchEvent(new Event("change", { bubbles: true }));
    } else control.click();
    await (PAINTED)([".fx-current", text]);
    return (performance.now() - start) / 1000;
}""".replace("PAINTED", PAINTED)
# Each reaches a setting that was not on screen before.
TOGGLES = [
    *(("views", name, name) for name in ("trim", "compute", "eager")),
    ("ops", None, "nvprims"),
    *(("views", name, name) for name in ("compute", "trim", "free")),
    ("single_op", None, "True"),
]
READING, BETWEEN_TOGGLES = 15_000, 2_000  # milliseconds in which the kernel is idle
IDLE_PERCENT, IDLE_PATIENCE = 20, 25  # of all cores; seconds


def wait_for_idle_cores() -> float:
    """How busy they were at the end. The browser, the server and the kernel all need a core during a toggle."""
    deadline = time.monotonic() + IDLE_PATIENCE
    while (busy := psutil.cpu_percent(0.4)) > IDLE_PERCENT and time.monotonic() < deadline:
        pass
    return float(busy)


def measure(notebook: Any, layers: int, only_toggles: bool) -> dict[str, float]:
    page = notebook.page
    page.set_default_timeout(PATIENCE)
    notebook.run(SETUP.format(layers=layers))

    def timed(action: Callable[[], object], selector: str, text: str) -> float:
        start = time.perf_counter()
        action()
        page.evaluate(PAINTED, [selector, text])
        return time.perf_counter() - start

    def press(name: str) -> Callable[[], object]:
        return lambda: page.get_by_role("button", name=name, exact=True).dispatch_event("click")

    def search() -> None:
        page.get_by_placeholder("Find op").fill(f"tanh_{layers // 2}")
        page.get_by_placeholder("Find op").press("Enter")

    def why() -> None:
        page.get_by_label("Why not fused with").fill("tanh")
        page.get_by_label("Why not fused with").press("Enter")

    seconds = {"first picture": timed(lambda: notebook.run(CALL), ".fx-surface", "transformer")}
    page.wait_for_timeout(READING)
    toggles, busy = [], []
    for toggle in TOGGLES:
        page.wait_for_timeout(BETWEEN_TOGGLES)
        busy.append(round(wait_for_idle_cores()))
        toggles.append(page.evaluate(TOGGLE, toggle))
    seconds |= {"toggle, median": statistics.median(toggles), "toggle, slowest": max(toggles)}
    print(f"\n{layers} layers: {notebook.value('repr(widget.plan.program)')}")
    print(f"  toggles in ms: {[round(each * 1000) for each in toggles]}")
    print(f"  cores busy before each, in %: {busy}, load average {os.getloadavg()[0]:.1f}")
    if only_toggles:
        return seconds
    seconds["open a layer"] = timed(page.locator(".fx-series").click, ".fx-surface", "attn")
    seconds["search"] = timed(search, ".fx-panel h3", "tanh_")
    seconds["why, across layers"] = timed(why, ".fx-panel", "not fused:")
    seconds["switch to backward"] = timed(press("Backward"), ".fx-counts", "backward:")
    expect(page.locator(".fx-app .fx-error")).to_be_hidden()
    start = time.perf_counter()
    size = notebook.value("widget.save_html('page.html').stat().st_size")
    seconds[f"save_html, {size / 1e6:.1f} MB"] = time.perf_counter() - start
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[12, 120])
    parser.add_argument("--toggles", action="store_true")
    options, missed = parser.parse_args(), False
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for layers in [12] if options.toggles else options.layers:
            with tempfile.TemporaryDirectory() as folder, lab_server(Path(folder)) as address:
                page = browser.new_page(viewport={"width": 1280, "height": 1000})
                results = measure(Notebook(page, address), layers, options.toggles)
                page.close()
            for step, seconds in results.items():
                bar = BARS.get(step) if layers == 12 else None
                verdict = f"  bar {bar} s: {'met' if seconds <= bar else 'MISSED'}" if bar else ""
                missed |= bool(bar and seconds > bar)
                print(f"  {step:<22}{seconds:7.3f} s{verdict}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
