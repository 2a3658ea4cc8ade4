"""What Colab needs of the widget, with its `output` module mocked."""

import sys
import types

import torch
from IPython.core.formatters import DisplayFormatter

import explorer

VIEW = "application/vnd.jupyter.widget-view+json"


def test_the_output_names_colabs_widget_manager(monkeypatch):
    manager = types.SimpleNamespace(_installed_url="manager.js")
    output = types.SimpleNamespace(enable_custom_widget_manager=lambda: None, _widgets=manager)
    monkeypatch.setitem(sys.modules, "google.colab.output", output)
    widget = explorer.explore(torch.sin, torch.ones(2))
    data, metadata = DisplayFormatter().format(widget)
    assert data[VIEW]["model_id"] == widget.model_id
    assert data["image/svg+xml"].startswith("<svg")
    assert metadata[VIEW] == {"colab": {"custom_widget_manager": {"url": "manager.js"}}}
