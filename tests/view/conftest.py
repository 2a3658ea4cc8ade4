import hashlib
import shutil
from pathlib import Path

import pytest

from explorer.view import assets


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    sources = "".join(assets.read(path.name) for path in sorted(Path(assets.__file__).parent.glob("web/*.js")))
    if hashlib.sha256(sources.encode()).hexdigest()[:16] not in assets.script("live.js"):
        pytest.fail("The JavaScript has changed since it was bundled. Run: npm install && npm run build")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def script_errors():
    return []


@pytest.fixture
def no_script_errors(script_errors):
    script_errors.clear()
    yield
    assert not script_errors
