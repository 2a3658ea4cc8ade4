import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import explorer

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LINKING = [*PAGES, ROOT / "CHANGELOG.md", ROOT / "notebooks/README.md", *sorted(ROOT.glob("notebooks/*.ipynb"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\(([^)\s]+)\)|\b(?:src|href)=\"([^\"]+)\"")
# In one namespace, as a reader would paste them, and with no GPU to be seen.
AS_A_READER = (
    "import os, runpy; os.environ['CUDA_VISIBLE_DEVICES'] = ''; runpy.run_path('page.py', run_name='__main__')"
)


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def python_of(page):
    """The page's Python blocks, each on its own lines, so that a traceback gives the page's line."""
    text, script = page.read_text(encoding="utf-8"), ""
    for block in FENCE.finditer(text):
        if block[1] == "python":
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


def prose_of(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        text = "\n".join("".join(c["source"]) for c in json.loads(text)["cells"] if c["cell_type"] == "markdown")
    return FENCE.sub("", text)


def anchors_of(path):
    headings = re.findall(r"^#+ (.+)$", prose_of(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if python_of(page)], ids=name_of)
def test_python_blocks_run(page, tmp_path):
    (tmp_path / "page.py").write_text(python_of(page), encoding="utf-8")
    done = subprocess.run([sys.executable, "-c", AS_A_READER], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "WRONG" not in done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="other versions of torch run other ops")
def test_the_readme_quotes_a_real_report():
    [quoted] = (block[2] for block in FENCE.finditer(PAGES[0].read_text(encoding="utf-8")) if block[1] == "console")
    command, report = quoted.split("\n", 1)
    arguments = command.removeprefix("$ python").split()
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, encoding="utf-8")
    assert report in done.stdout, done.stderr


def test_the_manual_stays_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in PAGES) <= 15_000


@pytest.mark.parametrize("path", LINKING, ids=name_of)
def test_relative_links_resolve(path):
    broken = []
    for link in map("".join, LINK.findall(re.sub(r"`[^`\n]*`", "", prose_of(path)))):
        if re.match(r"\w+:", link):
            continue
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert not broken


def test_the_reference_names_everything_public():
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", prose_of(ROOT / "docs/api.md")))))
    plan = explorer.capture(lambda x: x.sin().cos().cumsum(0), torch.ones(4)).partition()
    graph = plan.to_dict()["graphs"]["forward"]
    results = plan.why("sin"), plan.cuts()[0], plan.traffic(), plan.diff(plan), plan.replay()[0], plan.inspect(0)
    names = {*explorer.__all__, *plan.to_dict(), *graph, *graph["ops"][0], *vars(type(explorer.explore(plan)))}
    for thing in plan, plan.program, plan.rules, plan.compile("aten"), explorer.Timings, explorer.Sweep, *results:
        names.update(dir(thing))
        if dataclasses.is_dataclass(thing):
            names.update(field.name for field in dataclasses.fields(thing))
    assert {name for name in names if not name.startswith("_")} - words - {"format"} == set()
