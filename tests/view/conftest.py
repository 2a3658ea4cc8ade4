import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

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
