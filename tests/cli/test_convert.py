import json
import runpy
import shlex
import sys
from pathlib import Path

import gguf
import pytest

from gemma_jax.cli.main import main
from tests import producers, tiny

SCRIPTS = Path(__file__).parents[2] / "convert"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("my models"), tiny.reference()
    wrapped = producers.adapted(model, folder / "lora")
    return wrapped, str(producers.saved(model, folder / "base")), str(folder / "lora")


def test_convert_shows_progress_and_names_a_verify_command_that_passes(trained, tmp_path, capsys):
    wrapped, base, lora = trained
    assert main(["convert", base, str(tmp_path), "--adapter", lora]) == 0
    out, err = capsys.readouterr()
    assert not out and "Writing: 100%" in err and "Reading back: 100%" in err
    producers.assert_matches(wrapped, tmp_path)
    assert main(shlex.split(err.splitlines()[-1])[1:]) == 0
    assert capsys.readouterr().out.endswith("\nSound.\n")

    assert main(["verify", base, str(tmp_path), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["sound"], report["comparison"]["first_parting"]) == (False, "layers.0")

    assert main(["convert", base, str(tmp_path)]) == 1
    assert "--overwrite" in capsys.readouterr().err


def test_a_gguf_name_gives_a_gguf_file(trained, tmp_path):
    _, base, _ = trained
    flags = ["--quantize", "Q4_0", "--dtype", "float16"]
    assert main(["convert", base, str(tmp_path / "m.gguf"), *flags]) == 0
    kinds = {tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    assert kinds == {"F32", "Q8_0", "Q4_0"}


@pytest.mark.parametrize(
    ("script", "written"),
    [("from_hf", "gemma_jax.json"), ("to_hf", "config.json"), ("merge_lora", "config.json")],
)
def test_the_scripts_run(script, written, trained, tmp_path, monkeypatch):
    wrapped, base, lora = trained
    out = str(tmp_path)
    arguments = [base, lora, out] if script == "merge_lora" else [base, out, "--adapter", lora]
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(SCRIPTS / f"{script}.py"), run_name="__main__")
    assert (tmp_path / written).exists()
    producers.assert_matches(wrapped, tmp_path)
