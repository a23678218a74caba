"""Each notebook runs from top to bottom on the demo, and shows what it says that it shows."""

import json
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output

from scripts import refresh_notebooks as refresh

# By a notebook's number: its pictures, and text that it must print.
EXPECTED = {
    "1": (
        0,
        [
            " four, five, six,",
            "three, four, five, six, seven, eight, nine.",
            "<table>",
            "No token twice",
            "Step 2",
        ],
    ),
    "2": (0, ["Changed by the adapter", "Sound: False", "It says: 'two, one, go.'"]),
    "3": (1, ["LEARNED", "after: 'one four: four, one.'", "adapter_model.safetensors"]),
    "4": (3, ["The same as on one device: True", "model=4"]),
    "5": (3, ["one, two, three, → four", "forty-one, forty-two"]),
    "6": (1, ["thirteen.", "were computed.", "Madrid has ordered five new buses."]),
    "7": (1, ["Held-out reward", "adapter_model.safetensors"]),
}
each_notebook = pytest.mark.parametrize("path", refresh.NOTEBOOKS, ids=lambda path: path.stem)


def pictures(notebook):
    return json.dumps(notebook).count('"image/png": "')


@pytest.mark.slow
@each_notebook
def test_a_notebook_runs_on_the_demo(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    assert refresh.code_cells(notebook)[0].source.startswith('MODEL = "demo"')
    refresh.run(notebook, "demo", tmp_path)
    refresh.tidy(notebook, tmp_path)

    shown = refresh.shown_text(notebook)
    count, texts = EXPECTED[path.name[0]]
    assert pictures(notebook) == count
    assert [text for text in texts if text not in shown] == []
    assert "Array(" not in shown
    assert refresh.faults(notebook) == []


@each_notebook
def test_a_notebook_is_saved_from_one_whole_run_on_a_model_that_it_names(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in refresh.code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert any(cell.source.startswith(f"{refresh.NOTE}a run with") for cell in notebook.cells)
    assert pictures(notebook) == EXPECTED[path.name[0]][0]
    assert refresh.faults(notebook) == []


def test_progress_and_timings_are_dropped_and_a_path_of_the_machine_is_a_fault():
    bar = {"text/plain": "0%", "application/vnd.jupyter.widget-view+json": {}}
    printed = "Compiling...\n\r 50%|#  |\r100%|###|\nIn /tmp/run/tmpa1/merged\n/home/me/model\n"
    outputs = [new_output("display_data", bar), new_output("stream", text=printed)]
    timing = new_code_cell(outputs=[new_output("stream", text="3 s")])
    timing.metadata.tags = ["unsaved"]
    notebook = new_notebook(cells=[new_code_cell(outputs=outputs), timing])

    refresh.tidy(notebook, Path("/tmp/run"))
    assert refresh.shown_text(notebook) == "In merged\n/home/me/model\n"
    assert refresh.faults(notebook) == ["A path or a host: /home/me/model"]
