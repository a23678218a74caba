"""Work that 0.2.0 left on int4 bases which today's int4 rounds better. Never write it again.

`adapter` was trained on the demo with its MLPs on a grid from -7 to 7, as after QAT. `stopped-run`,
after step 2 of 4, and the batch file `finished.jsonl` are from the demo's Q4_0 file.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import gemma_jax as gj
from gemma_jax.cli.main import main

FOLDER = Path(__file__).parent / "version2-grids"
ADAPTER = FOLDER / "adapter"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.fixture(scope="module")
def qat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qat") / "hf"
    gj.convert("demo", folder, format="hf")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for key in [key for key in tensors if ".mlp." in key]:
        groups = tensors[key].reshape(len(tensors[key]), -1, 32)
        scales = np.abs(groups).max(-1, keepdims=True) / 7
        tensors[key] = (np.rint(groups / scales) * scales).reshape(tensors[key].shape)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def q4_0(tmp_path_factory):
    path = tmp_path_factory.mktemp("q4_0") / "demo.gguf"
    gj.convert("demo", path, quantize="q4_0")
    return path


def assert_is_the_trained_model(model):
    logits, _ = gj.forward(model.config, model.params, np.array([EXPECTED["tokens"]]))
    np.testing.assert_allclose(logits[0, -1], EXPECTED["last_logits"], atol=1e-3)


def test_an_adapter_gets_the_base_that_it_was_trained_on_even_after_saving_it_again(qat, tmp_path):
    base = gj.load(qat, quantize="int4")
    for index, model in enumerate([gj.load(qat, adapter=ADAPTER), base.with_adapter(ADAPTER)]):
        assert_is_the_trained_model(model)
        assert not np.array_equal(
            model.params.layers[0].mlp.up.codes, base.params.layers[0].mlp.up.codes
        )
        model.save(tmp_path / str(index), format="peft")
        assert_is_the_trained_model(gj.load(tmp_path / str(index)))


def test_a_merge_has_that_base_too(qat, tmp_path):
    gj.convert(qat, tmp_path / "merged", adapter=ADAPTER)
    assert_is_the_trained_model(gj.load(tmp_path / "merged"))


def test_an_engine_does_not_put_it_on_todays_base(qat):
    with pytest.raises(gj.GemmaJaxError, match="earlier release"):
        gj.Engine(gj.load(qat, quantize="int4"), adapters={"old": ADAPTER})


def test_a_stopped_training_run_resumes_and_its_adapter_reloads_as_trained(q4_0, tmp_path, capsys):
    run = shutil.copytree(FOLDER / "stopped-run", tmp_path / "run")
    rows = [{"text": "one two three four"}, {"text": "five six seven eight"}]
    settings = {"steps": 4, "rank": 2, "modules": "v_proj", "learning_rate": 0.02, "batch_size": 2}
    result = gj.finetune(gj.load(q4_0, quantize="int4"), rows, output=run, **settings)
    assert "Resuming after step 2" in capsys.readouterr().err
    assert result.losses == pytest.approx(EXPECTED["losses"], rel=1e-4)
    trained, reloaded = (model.params.layers[0].mlp.up for model in (result.model, gj.load(run)))
    np.testing.assert_array_equal(reloaded.dense(), trained.dense())


def test_a_stopped_batch_file_finishes_as_it_began(q4_0, tmp_path, capsys):
    finished = (FOLDER / "finished.jsonl").read_text().splitlines(keepends=True)
    output = tmp_path / "results.jsonl"
    output.write_text("".join(finished[:3]))
    prompts = FOLDER.with_name("version2") / "prompts.jsonl"
    flags = ["--model", q4_0, "--quantize", "int4", "--prompts", prompts, "--output", output]
    assert not main(["generate", *map(str, flags), "--max-new-tokens", "4"])
    assert "has 3 rows already" in capsys.readouterr().err
    for line, expected in zip(
        output.read_text().splitlines(), map(json.loads, finished), strict=True
    ):
        assert json.loads(line) == expected | {
            "logprobs": pytest.approx(expected["logprobs"], abs=1e-3)
        }
