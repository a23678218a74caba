"""Nothing is lost: signals, a second run, a full disk, a user's own files and a changed base."""

import dataclasses
import datetime
import json
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest

import gemma_jax as gj
from gemma_jax.train import finetune
from gemma_jax.train.checkpoint import RunFolder, check_same_run
from gemma_jax.train.dataset import read_dataset
from gemma_jax.train.objectives.base import Task
from gemma_jax.train.objectives.sft import Supervised
from gemma_jax.train.options import TrainingOptions
from gemma_jax.train.trainer import Trainer

ROWS = [{"prompt": word, "completion": "two"} for word in ("one", "six", "ten")]
SETTINGS = {"steps": 6, "modules": "v_proj", "rank": 2, "learning_rate": 0.02, "dropout": 0.3}
SETTINGS |= {"chat": True, "batch_size": 1}
DATED = (
    "{{ bos_token }}{{ strftime_now('%d') }}{% for m in messages %}<start_of_turn>{{ m.role }}\n"
    "{{ m.content }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>assistant\n{% endif %}"
)


def signal_in_step(patch, number, step):
    take_step, calls = Trainer.step, []

    def signalled(*args):
        calls.append(take_step(*args))  # The old state is gone by now, and the new not yet stored.
        if len(calls) == step:
            signal.raise_signal(number)
        return calls[-1]

    patch.setattr(Trainer, "step", signalled)


@pytest.fixture(scope="module")
def runs(shallow_folder, tmp_path_factory):
    """A whole run, and the same run stopped by Ctrl-C in its third step."""
    root = tmp_path_factory.mktemp("runs")
    shutil.copytree(shallow_folder, root / "base")
    (root / "base" / "chat_template.jinja").write_text(DATED)
    model = gj.load(root / "base")
    whole = gj.finetune(model, ROWS, output=root / "whole", **SETTINGS)
    with pytest.MonkeyPatch.context() as patch:
        signal_in_step(patch, signal.SIGINT, 3)
        with pytest.raises(KeyboardInterrupt):
            gj.finetune(model, ROWS, output=root / "stopped", **SETTINGS)
    return SimpleNamespace(root=root, model=model, whole=whole)


@pytest.fixture
def stopped(runs, tmp_path):
    return shutil.copytree(runs.root / "stopped", tmp_path / "stopped")


def test_after_ctrl_c_a_run_resumes_exactly_with_its_base_moved_and_a_day_later(
    runs, stopped, tmp_path, monkeypatch, capsys
):
    class Tomorrow(datetime.datetime):
        @classmethod
        def now(cls):
            return super().now() + datetime.timedelta(days=1)

    monkeypatch.setattr(finetune, "datetime", SimpleNamespace(datetime=Tomorrow))
    moved = shutil.copytree(runs.root / "base", tmp_path / "moved")
    with (stopped / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "loss": 0.0}\n{"step": 5, "lo')
    result = gj.finetune(gj.load(moved), ROWS, output=stopped, **SETTINGS)
    assert "Resuming after step 3" in capsys.readouterr().err
    assert result.losses == runs.whole.losses
    jax.tree.map(np.testing.assert_array_equal, result.model.params, runs.whole.model.params)
    lines = map(json.loads, (stopped / "metrics.jsonl").read_text().splitlines())
    assert [line["loss"] for line in lines] == result.losses
    written = json.loads((stopped / "adapter_config.json").read_text())
    assert (written["base_model_name_or_path"], written["lora_dropout"]) == (str(moved), 0.3)
    assert json.loads((stopped / "training.json").read_text())["settings"]["model"] == "moved"


def test_dropout_differs_from_step_to_step_and_is_off_afterwards(runs):
    model, options = runs.model, TrainingOptions(**SETTINGS)
    objective = Supervised(Task(model, options, read_dataset(model, ROWS, options)))
    trainer = Trainer(model.config, model.params, model.target, options, objective.loss)
    batches, _ = objective.batches(0, None)

    def loss_at(step):
        state = trainer.start()
        state = state._replace(trainable=jax.tree.map(lambda x: x + 0.1, state.trainable))
        return trainer.step(state, batches, step, 0.0)[1]["loss"]

    assert loss_at(0) == loss_at(0) != loss_at(1)
    assert runs.whole.model.params.layers[0].attention.value.dropout is None


def test_sigterm_keeps_a_checkpoint_says_so_and_then_has_its_usual_effect(
    runs, tmp_path, monkeypatch, capsys
):
    signal_in_step(monkeypatch, signal.SIGTERM, 2)
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        with pytest.raises(SystemExit, match="143"):
            gj.finetune(runs.model, ROWS, output=tmp_path, progress=False, **SETTINGS)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert "Stopped after step 2 of 6. Its checkpoint is saved" in capsys.readouterr().err
    assert RunFolder(tmp_path).steps() == [2]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_ends_a_callback_at_once_and_keeps_its_step(runs, tmp_path):
    def interrupted(so_far):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The callback went on.")

    with pytest.raises(KeyboardInterrupt):
        gj.finetune(
            runs.model, ROWS, output=tmp_path, callback=interrupted, eval_every=4, **SETTINGS
        )
    assert RunFolder(tmp_path).steps() == [4]


@pytest.mark.parametrize("failure", [ZeroDivisionError, SystemExit])
def test_a_callback_that_raises_loses_no_step(runs, tmp_path, failure):
    def fail(so_far):
        raise failure

    with pytest.raises(failure):
        gj.finetune(runs.model, ROWS, output=tmp_path, callback=fail, eval_every=4, **SETTINGS)
    assert RunFolder(tmp_path).steps() == [4]
    assert gj.finetune(runs.model, ROWS, output=tmp_path, **SETTINGS).losses == runs.whole.losses


def test_a_stopped_run_loads_and_converts_as_it_stands_and_still_resumes(runs, stopped, tmp_path):
    seen = []
    gj.finetune(
        runs.model, ROWS, output=tmp_path / "again", callback=seen.append, eval_every=3, **SETTINGS
    )
    expected = seen[0].model.params.layers[0].attention.value
    loaded = runs.model.with_adapter(stopped).params.layers[0].attention.value
    np.testing.assert_array_equal(loaded.b, expected.b)
    gj.convert(stopped, tmp_path / "merged", progress=False)
    merged = expected.base + expected.scale * expected.b @ expected.a
    for source in (stopped, tmp_path / "merged"):
        value = gj.load(source).params.layers[0].attention.value
        np.testing.assert_allclose(value, merged, atol=1e-6)
    assert gj.finetune(runs.model, ROWS, output=stopped, **SETTINGS).losses == runs.whole.losses


def test_stop_ends_a_run_with_its_result_and_on_step_has_had_every_line(runs, tmp_path):
    lines = []
    steering = {"callback": gj.Finetuned.stop, "eval_every": 2, "on_step": lines.append}
    run = gj.finetune(runs.model, ROWS, output=tmp_path, eval_data=0.3, **steering, **SETTINGS)
    assert [(line["step"], "eval_loss" in line) for line in lines] == [
        (0, True),
        (1, False),
        (2, False),
        (2, True),
    ]
    written = list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))
    assert lines == written == run.metrics
    assert len(run.evaluations[0].samples) == 1
    assert json.loads((tmp_path / "training.json").read_text())["examples"] == 2
    assert not (tmp_path / "checkpoints").exists()


def test_patience_keeps_the_best_though_the_run_was_stopped_after_it(runs, tmp_path):
    """The optimiser learns for two steps, and then climbs."""
    optimizer = optax.adam(lambda step: 0.02 - 0.04 * (step >= 2))
    options = SETTINGS | {"learning_rate": None, "optimizer": optimizer, "steps": 50}
    options |= {"eval_data": ROWS, "eval_every": 1, "eval_max_new_tokens": 0, "patience": 3}
    models = []

    def fail_at_three(run):
        models.append(run.model)
        assert len(run.losses) < 3

    with pytest.raises(AssertionError):
        gj.finetune(runs.model, ROWS, output=tmp_path, callback=fail_at_three, **options)
    run = gj.finetune(runs.model, ROWS, output=tmp_path, **options)
    assert (len(run.losses), run.best_step) == (5, 2)
    for model in (run.model, runs.model.with_adapter(tmp_path)):
        jax.tree.map(np.testing.assert_array_equal, model.params, models[1].params)


def test_a_second_run_into_the_folder_is_refused(runs, tmp_path):
    def second(so_far):
        with pytest.raises(gj.GemmaJaxError, match="Another run is writing"):
            gj.finetune(runs.model, ROWS, output=tmp_path, overwrite=True, **SETTINGS)
        refused.append(True)

    refused = []
    result = gj.finetune(runs.model, ROWS, output=tmp_path, callback=second, **SETTINGS)
    assert refused
    assert result.losses == runs.whole.losses


@pytest.mark.parametrize("change", [lambda x: 2 * x, lambda x: -x, lambda x: x[::-1]])
def test_a_base_whose_weights_changed_is_refused(runs, stopped, change):
    params = runs.model.params
    changed = dataclasses.replace(params, embedding=change(np.asarray(params.embedding)))
    with pytest.raises(gj.GemmaJaxError, match="differs in the model's weights"):
        gj.finetune(
            runs.model.replace(params=changed), ROWS, output=stopped, resume=True, **SETTINGS
        )


def test_only_a_quantised_run_of_the_first_release_may_go_from_bfloat16_to_float32(tmp_path):
    saved = {"model": "demo", "dtype": "bfloat16", "quantize": "int8", "steps": 8}
    current = saved | {"dtype": "float32", "weights": "12"}
    check_same_run(tmp_path, 4, saved, current, False)
    for before, now in [
        (saved | {"quantize": None}, current | {"quantize": None}),
        (saved | {"dtype": "float32"}, current | {"dtype": "bfloat16"}),
        (saved | {"weights": "34"}, current),
    ]:
        with pytest.raises(gj.GemmaJaxError, match=r"differs in dtype\."):
            check_same_run(tmp_path, 4, before, now, False)


def test_overwriting_leaves_the_users_own_files(runs, stopped):
    mine = ["checkpoints/3-best/state", "checkpoints/7/notes", "checkpoints/notes", "data.jsonl"]
    for name in mine:
        (stopped / name).parent.mkdir(exist_ok=True)
        (stopped / name).write_text("mine")
    for _ in range(2):
        gj.finetune(runs.model, ROWS, output=stopped, overwrite=True, **SETTINGS)
        assert all((stopped / name).read_text() == "mine" for name in mine)
    with pytest.raises(gj.GemmaJaxError, match="finished run"):
        gj.finetune(runs.model, ROWS, output=stopped, **SETTINGS)


def test_an_overwritten_adapter_gives_way_to_a_gguf_file(runs, tmp_path):
    output = shutil.copytree(runs.root / "whole", tmp_path / "out")
    gj.finetune(runs.model, ROWS, output=output, overwrite=True, format="gguf", **SETTINGS)
    names = {"model.gguf", "training.json", "metrics.jsonl"}
    assert {path.name for path in output.iterdir()} == names
    merged = gj.load(runs.root / "whole").params.layers[0].attention.value
    np.testing.assert_allclose(gj.load(output).params.layers[0].attention.value, merged, atol=1e-6)


@pytest.mark.parametrize("name", ["training.json", "metrics.jsonl", "checkpoints"])
def test_a_users_file_with_one_of_our_names_is_refused(runs, tmp_path, name):
    (tmp_path / name).write_text('{"files": ["data.jsonl"]}')
    with pytest.raises(gj.GemmaJaxError, match=f"{name}, which finetune didn't write"):
        gj.finetune(runs.model, ROWS, output=tmp_path, overwrite=True, **SETTINGS)


FULL_DISK = """
import resource, sys, numpy as np
from gemma_jax import GemmaJaxError
from gemma_jax.train.checkpoint import RunFolder
folder = RunFolder(sys.argv[1])
state = {str(i): np.random.default_rng(i).random(9000) for i in range(20)}
folder.begin([])
resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))
try:
    folder.save(4, {"state": state}, {})
except GemmaJaxError as error:
    print(error)
"""


def test_a_full_disk_is_reported_and_leaves_the_last_checkpoint(stopped):
    """In a process of its own, since the limit can't be kept to one thread."""
    # Without -B, the limit would also cut short any bytecode that an import caches.
    command = [sys.executable, "-B", "-c", FULL_DISK, stopped]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.startswith(f"Can't write to {stopped}")
    assert RunFolder(stopped).steps() == [3]
