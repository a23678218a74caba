"""Each notebook runs from top to bottom on the demo, and shows what it says that it shows."""

import json
from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb"))
# By a notebook's number: its pictures, and text that it must print.
EXPECTED = {
    "1": (0, [" four, five, six,", "three, four, five, six, seven, eight, nine.", "<table>"]),
    "2": (0, ["Changed by the adapter", "Sound: False", "merged: ' two, one, go.'"]),
    "3": (1, ["after: one four: four, one.", "adapter_model.safetensors", "jupyter.widget-view"]),
    "4": (3, ["The same as on one device: True", "model=4"]),
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_on_the_demo(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert code[0].source.startswith('MODEL = "demo"')
    assert not any(cell.outputs for cell in code)

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    nbclient.execute(notebook, cwd=tmp_path)
    shown = json.dumps([cell.outputs for cell in code])
    pictures, texts = EXPECTED[path.name[0]]
    assert shown.count('"image/png": "') == pictures
    assert [text for text in texts if text not in shown] == []
    assert "Array(" not in shown
    assert "Warning" not in shown
