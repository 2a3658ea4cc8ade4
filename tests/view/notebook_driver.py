"""A JupyterLab server on localhost, and a notebook in it that Playwright drives."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import time

import nbformat

STARTUP_SECONDS = 120
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@contextlib.contextmanager
def lab_server(folder):
    """Yields the address of an empty notebook. The user's own Jupyter settings are neither read nor changed."""
    for plugin, values in SETTINGS.items():
        path = folder / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    kernel = folder / "data" / "kernels" / "python3"
    kernel.mkdir(parents=True, exist_ok=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "Python 3", "language": "python"}))
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(metadata=metadata), folder / "explore.ipynb")

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = secrets.token_hex()
    folders = {
        "JUPYTER_PATH": "data",
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    env = os.environ | {name: str(folder / path) for name, path in folders.items()} | {"JUPYTER_TOKEN": token}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--expose-app-in-browser"]
    options += ["--ServerApp.port_retries=0", "--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    log = folder / "server.log"
    with log.open("w") as output:
        command = [sys.executable, "-m", "jupyterlab", *options]
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + STARTUP_SECONDS
        while "is running at" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/lab/tree/explore.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait(30)


class Notebook:
    def __init__(self, page, address):
        self.page = page
        page.set_default_timeout(STARTUP_SECONDS * 1000)
        page.goto(address)
        self.wait_for_kernel()
        page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")
        page.set_default_timeout(60_000)

    def wait_for_kernel(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )

    def command(self, name):
        self.page.evaluate("async (name) => { await jupyterapp.commands.execute(name) }", name)

    def on_kernel(self, call):
        """Such as `restartKernel()`. The menu's commands would ask first."""
        self.page.evaluate(f"async () => {{ await jupyterapp.shell.currentWidget.sessionContext.{call} }}")

    def run(self, code):
        """Run a new last cell, and return its output area."""
        self.page.evaluate(
            """async (source) => {
                const { content } = jupyterapp.shell.currentWidget;
                content.model.sharedModel.addCell({ cell_type: "code", source, metadata: { trusted: true } });
                content.activeCellIndex = content.widgets.length - 1;
                await jupyterapp.commands.execute("notebook:run-cell");
            }""",
            code,
        )
        cells = self.page.locator(".jp-CodeCell")
        output = cells.nth(cells.count() - 1).locator(".jp-Cell-outputArea")
        assert "Traceback" not in output.text_content(), output.text_content()
        return output

    def run_again(self, index):
        self.page.evaluate("(index) => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)
        self.command("notebook:run-cell")

    def cell_count(self):
        return self.page.locator(".jp-Cell").count()

    def reload(self):
        self.page.reload()
        self.wait_for_kernel()

    def value(self, expression):
        return json.loads(self.run(f"import json; print(json.dumps({expression}))").inner_text())

    def clear(self):
        self.page.evaluate(
            """() => {
                const { sharedModel: notebook, deletedCells } = jupyterapp.shell.currentWidget.content.model;
                deletedCells.push(...notebook.cells.slice(1).map((cell) => cell.id)); // as the menu's command does
                notebook.deleteCellRange(1, notebook.cells.length);
            }"""
        )

    def set_theme(self, name):
        self.page.evaluate("(theme) => jupyterapp.commands.execute('apputils:change-theme', { theme })", name)
        self.page.wait_for_selector(f'body[data-jp-theme-name="{name}"]', state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")
