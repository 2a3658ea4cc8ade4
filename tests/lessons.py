"""Reads the course's notebooks, and makes its `course` package importable."""

import ast
import re
import sys
from pathlib import Path

import nbformat

FOLDER = Path(__file__).resolve().parent.parent / "notebooks"
ALL_PATHS = {int(path.name[:2]): path for path in sorted(FOLDER.glob("[0-9][0-9]_*.ipynb"))}
DRY_RUNS = 11, 12  # these time nothing, and show what course/recorded_gpt holds
PATHS = {number: path for number, path in ALL_PATHS.items() if number not in DRY_RUNS}  # those with `course.report`
sys.path.append(str(FOLDER))


def notebook(number):
    return nbformat.read(ALL_PATHS[number], 4)


def cells(number, kind="code", tag=None):
    chosen = (cell for cell in notebook(number).cells if cell.cell_type == kind)
    return [cell.source for cell in chosen if tag is None or tag in cell.metadata.get("tags", ())]


def says(number, *claims):
    text = " ".join(" ".join(cells(number, "markdown")).split())
    for claim in claims:
        assert claim in text


def reported(number):
    return re.findall(r'course\.report\(\s*"(\w+)"', "\n".join(cells(number)))


def definitions(number):
    """A notebook's imports, functions and classes, with nothing run."""
    kinds = ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef
    body = [node for source in cells(number) for node in ast.parse(source).body if isinstance(node, kinds)]
    names = {"__name__": "lesson"}
    exec(compile(ast.Module(body, []), "lesson", "exec"), names)
    return names
