"""Run the notebooks on trained models, and save the outputs that are worth reading.

    python -m scripts.refresh_notebooks        # All of them. It needs the test extra.
    python -m scripts.refresh_notebooks 1 3 --model google/gemma-2-2b-it

A notebook's own MODEL stays the demo, and its note says where the outputs came from.
"""

import argparse
import json
import os
import re
import tempfile
from pathlib import Path

import nbclient
import nbformat
from nbformat import NotebookNode

from tests import real

CHECKOUT = Path(__file__).resolve().parent.parent
NOTEBOOKS = sorted(CHECKOUT.glob("notebooks/*.ipynb"))
NOTE = "> The saved outputs are from "
MAX_BYTES = 400_000

_NEEDS_GEMMA = ("4", "5")  # These show its layers. The others need a model that can chat.
_GEMMA_FOLDER = "gemma-3-270m"
_GEMMA = "Gemma 3 270M (base, expanded from a 4-bit GGUF file)"
_WIDGET = "application/vnd.jupyter.widget-view+json"
_PASSING = re.compile(r"^(.*\r.*|Loading .*\.\.\.|Compiling\.\.\.)(\n|$)", re.MULTILINE)
_OF_THE_MACHINE = re.compile(r"(?<![\w.])/(home|root|tmp|Users|usr|var)/|://")


def run(notebook: NotebookNode, model: str, folder: Path) -> None:
    """Run every cell with `model` as MODEL, and with all of its files in `folder`."""
    settings = code_cells(notebook)[0]
    written = settings.source
    settings.source += f"\nMODEL = {model!r}"
    environment = os.environ | {"TMPDIR": str(folder)}
    environment.pop("MPLBACKEND", None)  # The kernel's own shows plots in the notebook.
    client = nbclient.NotebookClient(
        notebook, coalesce_streams=True, record_timing=False, store_widget_state=False
    )
    client.execute(cwd=folder, env=environment)
    settings.source = written


def code_cells(notebook: NotebookNode) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def tidy(notebook: NotebookNode, folder: Path) -> None:
    """Drop progress, the outputs of cells tagged `unsaved`, and the temporary folder's name."""
    temporary = re.compile(re.escape(str(folder)) + r"/(tmp\w+/)?")
    for cell in code_cells(notebook):
        outputs = [] if "unsaved" in cell.metadata.get("tags", ()) else cell.outputs
        cell.outputs = []
        for output in outputs:
            output = nbformat.from_dict(json.loads(temporary.sub("", json.dumps(output))))
            if output.output_type == "stream":
                output.text = _PASSING.sub("", output.text)
                output.name = "stdout"  # Viewers show standard error in red, as if it were a fault.
            if output.get("text", "kept").strip() and _WIDGET not in output.get("data", {}):
                cell.outputs.append(output)
    notebook.metadata.language_info = {"name": "python"}


def shown_text(notebook: NotebookNode) -> str:
    """All that the outputs say, without their pictures."""
    texts = []
    for cell in code_cells(notebook):
        for output in cell.outputs:
            forms = output.get("data", {"text/plain": output.get("text", "")})
            texts += [text for kind, text in forms.items() if kind.startswith("text/")]
    return "\n".join(texts)


def faults(notebook: NotebookNode) -> list[str]:
    """Why the notebook shouldn't be saved as it is."""
    lines = shown_text(notebook).splitlines()
    found = [f"A path or a host: {line}" for line in lines if _OF_THE_MACHINE.search(line)]
    found += [f"A warning: {line}" for line in lines if "Warning" in line]
    if (size := len(nbformat.writes(notebook))) > MAX_BYTES:
        found.append(f"It has {size:,} bytes, and may have {MAX_BYTES:,}.")
    return found


def refresh(path: Path, chosen: str | None) -> None:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if chosen or not path.name.startswith(_NEEDS_GEMMA):
            model = chosen or real.SMOLLM
            described = f"`{model}`"
        else:
            model, described = _GEMMA_FOLDER, _GEMMA
            (folder / model).symlink_to(real.gemma3_folder())
        run(notebook, model, folder)
        tidy(notebook, folder)

    (note,) = [cell for cell in notebook.cells if cell.source.startswith(NOTE)]
    note.source = f"{NOTE}a run with {described} as `MODEL`."
    partial = path.with_suffix(".partial")
    nbformat.write(notebook, partial)
    if found := faults(notebook):
        raise SystemExit(
            "\n".join([f"{path.name} is unchanged. This run is in {partial}.", *found])
        )
    partial.replace(path)
    print(f"{path.name}: {path.stat().st_size:,} bytes, from {described}", flush=True)


def main() -> None:
    by_number = {path.name.partition("_")[0]: path for path in NOTEBOOKS}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("numbers", nargs="*", help=f"of {', '.join(by_number)}; by default, all")
    parser.add_argument("--model", help="a hub name, in place of the tests' two trained models")
    args = parser.parse_args()
    if unknown := [number for number in args.numbers if number not in by_number]:
        parser.error(f"there is no notebook {unknown[0]}")
    for number in args.numbers or by_number:
        refresh(by_number[number], args.model)


if __name__ == "__main__":
    main()
