"""Whole runs: what they write, how they resume and stop, and what they refuse."""

import dataclasses
import json
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import optax
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import gemma_jax as gj
from gemma_jax.api.adapters import check_adapter_base
from gemma_jax.checkpoints.sources import DEMO
from gemma_jax.cli.main import main
from gemma_jax.devices import placement
from gemma_jax.ops.weights import Int8
from gemma_jax.train.dataset import read_dataset
from gemma_jax.train.objectives.base import Task
from gemma_jax.train.objectives.sft import Supervised
from gemma_jax.train.options import TrainingOptions
from tests import spies, tiny

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
ROWS = [{"prompt": f"{a} {b}", "completion": f" {b}?"} for a in WORDS for b in WORDS]
HELD_OUT = ROWS[::7]
TRAIN = [row for row in ROWS if row not in HELD_OUT]
SETTINGS = {"steps": 60, "batch_size": 8, "learning_rate": 5e-3}
IDS = tiny.random_ids(40, vocab=512)


def logits(model):
    return gj.forward(model.config, model.params, [IDS])[0][0]


def metrics(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "loss" in line]


def transformers_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32
    )


@pytest.fixture(scope="module")
def run(demo, tmp_path_factory):
    """One whole run, and a copy of its folder as it was at step 40."""
    root, compiled = tmp_path_factory.mktemp("run"), []

    def watch(so_far):
        compiled.append(len(events))
        if len(so_far.losses) == 40:
            shutil.copytree(root / "whole", root / "stopped")

    options = {"eval_data": HELD_OUT, "eval_every": 20, "save_every": 15, "callback": watch}
    with spies.compilations() as events:
        result = gj.finetune(demo, TRAIN, output=root / "whole", **options, **SETTINGS)
    return SimpleNamespace(result=result, root=root, whole=root / "whole", compiled=compiled)


@pytest.fixture
def stopped(run, tmp_path):
    return shutil.copytree(run.root / "stopped", tmp_path / "stopped")


def test_training_teaches_a_format_that_the_base_fails_on_held_out_prompts(run):
    first, *_, last = evaluations = run.result.evaluations
    assert [evaluation.step for evaluation in evaluations] == [0, 20, 40, 60]
    assert first.exact_match == 0
    assert last.exact_match > 0.9


def test_later_evaluations_and_steps_compile_nothing(run):
    assert run.compiled[0] == run.compiled[-1] > 0


def test_peft_loads_the_adapter_with_the_same_logits_and_held_out_loss(run):
    reference = peft.PeftModel.from_pretrained(transformers_model(DEMO), run.whole)
    tiny.assert_same_logits(logits(run.result.model), tiny.reference_logits(reference, IDS))
    encode = transformers.AutoTokenizer.from_pretrained(DEMO)
    ids = torch.tensor(encode([f"{r['prompt']}{r['completion']}<eos>" for r in HELD_OUT]).input_ids)
    loss = reference(ids, labels=torch.where(torch.arange(ids.shape[1]) > 2, ids, -100)).loss
    assert run.result.evaluations[-1].loss == pytest.approx(loss.item(), rel=1e-3)


def test_the_folder_holds_only_the_result_and_loads_by_itself(run):
    names = {"adapter_config.json", "adapter_model.safetensors", "training.json"}
    assert {path.name for path in run.whole.iterdir()} == {*names, "metrics.jsonl"}
    assert json.loads((run.whole / "training.json").read_text())["losses"] == run.result.losses
    tiny.assert_same_logits(logits(gj.load(run.whole)), np.asarray(logits(run.result.model)))


def test_no_held_out_row_is_written_and_a_resumed_run_has_its_scores_again(demo, run, stopped):
    prompt = run.result.evaluations[0].samples[0]["prompt"]
    assert prompt == "<bos>one one"
    for path in (*run.whole.rglob("*"), *stopped.rglob("*")):
        assert path.is_dir() or b"one one" not in path.read_bytes()
    written = json.loads((run.whole / "training.json").read_text())["evaluations"]
    assert written == [
        {"step": each.step, "loss": each.loss, "exact_match": each.exact_match}
        for each in run.result.evaluations
    ]
    resumed = gj.finetune(
        demo, TRAIN, output=stopped, eval_data=HELD_OUT, eval_every=20, **SETTINGS
    )
    earlier = [dataclasses.replace(each, samples=[]) for each in run.result.evaluations[:2]]
    assert resumed.evaluations == earlier + run.result.evaluations[2:]


def test_an_answer_too_long_to_be_generated_is_not_counted_as_a_mismatch(run):
    model, options = run.result.model, TrainingOptions()
    rows = [*HELD_OUT, {"prompt": "one two", "completion": " two" * 65}]
    dataset = read_dataset(model, rows, options)
    evaluation = Supervised(Task(model, options, dataset, dataset)).evaluate(60, model, None)
    assert evaluation.exact_match == run.result.evaluations[-1].exact_match


def test_a_row_too_long_for_the_device_is_refused_before_any_step(shallow, tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "free_memory", lambda device: 20 << 20)
    rows = [TRAIN[0], {"prompt": "one", "completion": " two" * 2000}]
    with pytest.raises(gj.GemmaJaxError, match=r"row 2, has 2,003 tokens.*batch_size.*max_length"):
        gj.finetune(shallow, rows, output=tmp_path / "out", modules="v_proj")
    assert not any(tmp_path.iterdir())


def test_each_steps_metrics_are_in_a_file_as_soon_as_it_ends(run):
    lines = metrics(run.root / "stopped")
    assert [line["step"] for line in lines] == list(range(1, 41))
    assert [line["learning_rate"] for line in lines[:4]] == pytest.approx(
        [1.25e-3, 2.5e-3, 3.75e-3, 5e-3]
    )
    assert {line["tokens"] for line in lines} == {8 * 3}  # A word, "?" and the ending.
    assert all(line["grad_norm"] > 0 and line["seconds"] > 0 for line in lines)


def test_a_command_that_is_killed_resumes_to_the_same_weights(run, tmp_path, capsys):
    data, output = tmp_path / "data.jsonl", tmp_path / "out"
    data.write_text("\n".join(map(json.dumps, TRAIN)))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    command = ["finetune", f"--data={data}", f"--output={output}", *flags]
    started = [sys.executable, "-m", "gemma_jax", *command, "--save-every=1"]
    with subprocess.Popen(started, stderr=subprocess.DEVNULL) as process:
        while not any(output.glob("checkpoints/[3-9]")):
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (output / "adapter_config.json").exists()

    assert main(command) == 0
    out, err = capsys.readouterr()
    assert out == ""
    assert "Resuming after step" in err
    resumed, whole = (load_file(path / "adapter_model.safetensors") for path in (output, run.whole))
    jax.tree.map(np.testing.assert_array_equal, resumed, whole)
    assert [(line["step"], line["loss"]) for line in metrics(output)] == list(
        enumerate(run.result.losses, 1)
    )


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_checkpoint(demo, stopped):
    def files():
        return {path: path.read_bytes() for path in stopped.rglob("*/**/*") if path.is_file()}

    before, wild = files(), SETTINGS | {"learning_rate": 1e30, "resume": True}
    with pytest.raises(gj.GemmaJaxError, match=r"at step 32.* checkpoint of step 30 is kept"):
        gj.finetune(demo, TRAIN, output=stopped, save_every=1, **wild)
    assert files() == before


@pytest.mark.parametrize(
    ("data", "change", "message"),
    [
        (TRAIN, {"learning_rate": 0.1}, "differs in learning_rate.* resume"),
        (TRAIN[1:], {}, "differs in data"),
        (TRAIN, {"rank": 4, "resume": True}, "differs in rank, alpha.* it, or overwrite"),
    ],
)
def test_another_runs_checkpoint_is_not_resumed_silently(demo, stopped, data, change, message):
    with pytest.raises(gj.GemmaJaxError, match=message):
        gj.finetune(demo, data, output=stopped, **SETTINGS | change)


def test_a_damaged_checkpoint_is_reported(demo, stopped):
    shutil.rmtree(stopped / "checkpoints" / "30" / "state")
    with pytest.raises(gj.GemmaJaxError, match="30 is damaged"):
        gj.finetune(demo, TRAIN, output=stopped, **SETTINGS)


def test_a_model_is_never_overwritten_and_a_result_only_when_told(
    shallow, shallow_folder, run, tmp_path
):
    with pytest.raises(gj.GemmaJaxError, match=r"config\.json, which finetune didn't write"):
        gj.finetune(shallow, TRAIN, output=shallow_folder, overwrite=True)
    output = shutil.copytree(run.whole, tmp_path / "out")
    (output / "notes.txt").write_text("mine")
    with pytest.raises(gj.GemmaJaxError, match="finished run"):
        gj.finetune(shallow, TRAIN, output=output)

    model = gj.load(shallow_folder, dtype="bfloat16")
    result = gj.finetune(model, TRAIN, output=output, overwrite=True, full=True, learning_rate=1e-2)
    assert (output / "notes.txt").read_text() == "mine"
    assert not (output / "adapter_config.json").exists()
    assert result.losses[-1] < result.losses[0] / 2
    saved = transformers_model(output).model.layers[0].mlp.up_proj.weight.detach().numpy()
    np.testing.assert_array_equal(saved, np.float32(result.model.params.layers[0].mlp.up))
    assert (saved != np.float32(model.params.layers[0].mlp.up)).any()
    with pytest.raises(gj.GemmaJaxError, match="would name the wrong base"):
        gj.finetune(result.model, TRAIN, output=tmp_path / "lora")
    with pytest.raises(gj.GemmaJaxError, match="holds the base itself"):
        gj.finetune(gj.load(output), TRAIN, output=output, overwrite=True)


def test_a_quantised_base_stays_frozen_and_merges_into_a_model(shallow_folder, tmp_path):
    model = gj.load(shallow_folder, quantize="int8", dtype="bfloat16")
    options = SETTINGS | {
        "modules": "up_proj",
        "steps": 20,
        "learning_rate": 3e-2,
        "eval_data": [{"prompt": "one two"}],
        "eval_max_new_tokens": 4,
    }
    result = gj.finetune(model, TRAIN, output=tmp_path, format="orbax", **options)
    assert result.losses[-1] < result.losses[0] / 2
    last = result.evaluations[-1]
    assert (last.loss, last.exact_match, last.samples[0]["prompt"]) == (None, None, "<bos>one two")
    trained = result.model.params.layers[0].mlp.up
    assert isinstance(trained.base, Int8)
    assert trained.base.codes is model.params.layers[0].mlp.up.codes
    update = trained.scale * np.float32(trained.b) @ np.float32(trained.a)
    merged = gj.load(tmp_path).params.layers[0].mlp.up
    merged = merged.dense() if isinstance(merged, Int8) else np.float32(merged)
    assert np.linalg.norm(merged - trained.base.dense() - update) < np.linalg.norm(update) / 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 1}, "no option lr"),
        ({"steps": 0}, "steps must be a whole number"),
        ({"steps": 1, "epochs": 1}, "not both"),
        ({"learning_rate": 0}, "above 0"),
        ({"modules": ["lm_head"]}, "q_proj, k_proj"),
        ({"full": True, "rank": 4}, "rank is for LoRA"),
        ({"full": True, "dropout": 0.1}, "dropout is for LoRA"),
        ({"dropout": 1}, "below 1"),
        ({"full": True, "format": "peft"}, "makes no adapter"),
        ({"schedule": "step"}, "cosine, linear, constant"),
        ({"steps": 5, "warmup_steps": 5}, "fewer than"),
        ({"max_length": 5000}, "context of 4,096"),
        ({"eval_every": 5}, "eval_data"),
        ({"eval_data": ROWS, "eval_max_new_tokens": 5000}, "context of 4,096"),
        ({"eval_data": []}, "eval_data has no examples"),
        ({"output": "gs://bucket/run"}, "gs://"),
        ({"resume": True}, "no checkpoint"),
        ({"patience": 2}, "patience needs held-out rows"),
        ({"patience": 2, "eval_data": [{"prompt": "one"}]}, "rows that have answers"),
        ({"eval_data": 1.0}, "between 0 and 1"),
        ({"eval_data": 0.999}, "leaves none"),
        ({"template": "no slot"}, "has no slot"),
        ({"optimizer": optax.sgd}, "optimizer must be"),
        ({"optimizer": optax.sgd(1), "learning_rate": 1}, "Set it in optimizer"),
        ({"optimizer": optax.lbfgs(), "modules": "v_proj"}, "optimizer needs more"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(demo, tmp_path, options, message):
    with pytest.raises(gj.GemmaJaxError, match=message):
        gj.finetune(demo, TRAIN, **{"output": tmp_path / "out"} | options)
    assert not any(tmp_path.iterdir())


def test_no_adapter_is_written_for_a_base_that_its_name_would_not_load(run, tmp_path):
    merged = gj.load("demo", adapter=run.whole)
    with pytest.raises(gj.GemmaJaxError, match="would name the wrong base"):
        gj.finetune(merged, TRAIN, output=tmp_path)
    for format in ("hf", "orbax"):
        merged.save(tmp_path / format, format)
        check_adapter_base(gj.load(tmp_path / format))


def test_an_unmerged_adapter_goes_on_only_as_it_is(run, tmp_path):
    with pytest.raises(gj.GemmaJaxError, match="another rank, alpha or modules"):
        gj.finetune(run.result.model, TRAIN, output=tmp_path, rank=4)
    with pytest.raises(gj.GemmaJaxError, match="plain float weights"):
        gj.finetune(run.result.model, TRAIN, output=tmp_path, full=True)
