"""What gemma-jax 0.2.0 left behind must go on in every release. Never write these files again.

It wrote them all with the demo. `int4-adapter` was trained on an int4 base, and int4-logits.json
has the trained model's logits. `stopped-run` is a training run after step 4 of 8, whose fourth row
was cut to 1,024 tokens, and losses.json has the whole run's losses. Each stopped batch file is the
finished one, cut inside its fourth row.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import gemma_jax as gj
from gemma_jax.cli.main import main

FOLDER = Path(__file__).parent / "version2"


def rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def assert_is_the_trained_model(model):
    expected = json.loads((FOLDER / "int4-logits.json").read_text())
    logits, _ = gj.forward(model.config, model.params, np.array([expected["tokens"]]))
    np.testing.assert_allclose(logits[0, -1], expected["last_logits"], atol=1e-2)


def test_an_adapter_goes_on_its_int4_base():
    base = gj.load("demo", quantize="int4")
    assert_is_the_trained_model(base.with_adapter(FOLDER / "int4-adapter"))


def test_a_stopped_training_run_with_a_long_row_resumes_to_the_same_losses(tmp_path, capsys):
    shutil.copytree(FOLDER / "stopped-run", tmp_path / "run")
    settings = {"steps": 8, "rank": 2, "modules": "v_proj", "learning_rate": 0.02, "batch_size": 2}
    held_out = {"eval_data": rows(FOLDER / "train.jsonl")[:2], "eval_max_new_tokens": 2}
    result = gj.finetune(
        gj.load("demo"), FOLDER / "train.jsonl", output=tmp_path / "run", **settings, **held_out
    )
    assert "Resuming after step 4" in capsys.readouterr().err
    expected = json.loads((FOLDER / "losses.json").read_text())
    assert result.losses == pytest.approx(expected, rel=1e-4)


def assert_same_rows(output, name):
    for row, expected in zip(rows(output), rows(FOLDER / name), strict=True):
        assert row == expected | {"logprobs": pytest.approx(expected["logprobs"], abs=1e-3)}


@pytest.mark.parametrize(
    ("kind", "prompts", "options"),
    [
        ("", "prompts.jsonl", "--max-new-tokens 6 --temperature 4 --top-k 20 --seed 1"),
        ("-table", "table.csv", "--max-new-tokens 8"),
        # A header read as text, control tokens in a field, and replies cut under a constraint.
        ("-lines", "lines.txt", "--max-new-tokens 2 --template {prompt}, --regex [a-z]{40}"),
    ],
)
def test_a_stopped_batch_file_finishes_as_it_began(kind, prompts, options, tmp_path, capsys):
    # That release wrote JSON Lines under any name.
    output = Path(shutil.copy(FOLDER / f"stopped{kind}.jsonl", tmp_path / "results.csv"))
    files = ["--prompts", str(FOLDER / prompts), "--output", str(output)]
    assert not main(["generate", *files, *options.split()])
    assert "has 3 rows already" in capsys.readouterr().err
    assert_same_rows(output, f"finished{kind}.jsonl")


def test_a_batch_file_of_an_adapter_on_the_wrong_base_finishes_as_its_refusal_says(
    tmp_path, capsys
):
    output = Path(shutil.copy(FOLDER / "stopped-adapter.jsonl", tmp_path))
    files = ["--prompts", str(FOLDER / "prompts.jsonl"), "--output", str(output)]
    command = ["generate", *files, "--max-new-tokens", "4", "--model", str(FOLDER / "int4-adapter")]
    assert main(command) == 1
    assert "add --requantize-base none" in capsys.readouterr().err
    assert output.read_bytes() == (FOLDER / "stopped-adapter.jsonl").read_bytes()
    assert not main([*command, "--requantize-base", "none"])
    assert_same_rows(output, "finished-adapter.jsonl")
