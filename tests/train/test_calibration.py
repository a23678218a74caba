"""`convert(calibrate=...)`."""

import json
import random

import jax
import numpy as np
import pytest

import gemma_jax as gj
from gemma_jax.cli.main import main
from gemma_jax.ops.weights import Int4
from gemma_jax.train import calibration
from tests import producers, tiny

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]


def texts(count, seed):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=40)) for _ in range(count)]


ROWS = [{"text": text} for text in texts(120, seed=0)]


def held_out_divergence(source, original="demo"):
    def logprobs(model):
        tokens = [model.encode(text)[:32] for text in texts(16, seed=1)]
        return jax.nn.log_softmax(gj.forward(model.config, model.params, tokens)[0])

    exact = logprobs(gj.load(original))
    found = logprobs(gj.load(source, dtype="float32"))
    return float((np.exp(exact) * (exact - found)).sum(-1).mean())


def test_calibration_halves_the_divergence_and_gives_an_ordinary_checkpoint(tmp_path, capsys):
    gj.convert("demo", tmp_path / "rounded", quantize="int4")
    gj.convert("demo", tmp_path / "calibrated", quantize="int4", calibrate=ROWS)
    assert "held-out KL" in capsys.readouterr().err
    rounded, calibrated = (gj.load(tmp_path / name).params for name in ("rounded", "calibrated"))
    assert jax.tree.map(jax.typeof, calibrated) == jax.tree.map(jax.typeof, rounded)
    assert isinstance(calibrated.layers[0].mlp.up, Int4)
    before, after = (held_out_divergence(tmp_path / name) for name in ("rounded", "calibrated"))
    assert after < before / 2
    assert gj.verify("demo", tmp_path / "calibrated").problems == []


def test_the_command_writes_a_calibrated_q4_0_file(shallow_folder, tmp_path):
    (tmp_path / "texts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    gj.convert(shallow_folder, tmp_path / "rounded.gguf", quantize="q4_0")
    flags = ["--quantize", "q4_0", "--calibrate", str(tmp_path / "texts.jsonl")]
    assert not main(["convert", str(shallow_folder), str(tmp_path / "calibrated.gguf"), *flags])
    rounded, calibrated = tmp_path / "rounded.gguf", tmp_path / "calibrated.gguf"
    assert calibrated.stat().st_size == rounded.stat().st_size
    before, after = (held_out_divergence(path, shallow_folder) for path in (rounded, calibrated))
    assert after < before / 2


def test_distillation_alone_lowers_the_divergence(shallow_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "_with_error_feedback", lambda _, __, rounded, *rest: rounded)
    rounded, tuned = tmp_path / "rounded", tmp_path / "tuned"
    gj.convert(shallow_folder, rounded, quantize="int4")
    gj.convert(shallow_folder, tuned, quantize="int4", calibrate=ROWS)
    before, after = (held_out_divergence(path, shallow_folder) for path in (rounded, tuned))
    assert after < 0.9 * before


def test_weights_that_are_on_a_grid_stay_on_it(shallow_folder, tmp_path):
    gj.load(shallow_folder, quantize="int4").save(tmp_path / "qat", format="hf")
    gj.convert(tmp_path / "qat", tmp_path / "int4", quantize="int4", calibrate=ROWS)
    expected, found = producers.values(tmp_path / "qat"), producers.values(tmp_path / "int4")
    np.testing.assert_array_equal(found["layers.0.mlp.down"], expected["layers.0.mlp.down"])


def test_gemma_4s_experts_shared_keys_and_per_layer_inputs_calibrate(tmp_path):
    fields = {"vocab_size": 512, "vocab_size_per_layer_input": 512, "num_kv_shared_layers": 1}
    fields |= {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
    # With the demo's shapes, attention's matrices are rounded by programs that exist already.
    fields |= {"num_attention_heads": 4, "num_global_key_value_heads": 2}
    source = producers.saved(tiny.reference("gemma4", **fields), tmp_path / "hf")
    producers.add_demo_tokenizer(source)
    gj.convert(source, tmp_path / "rounded", quantize="int4")
    gj.convert(source, tmp_path / "calibrated", quantize="int4", calibrate=ROWS[:30])
    rounded, calibrated = (producers.values(tmp_path / name) for name in ("rounded", "calibrated"))
    for name in ("layers.0.mlp.up", "layers.1.attention.query"):
        assert (
            0
            < np.linalg.norm(calibrated[name] - rounded[name]) / np.linalg.norm(rounded[name])
            < 0.2
        )


def test_error_feedback_gives_the_codes_of_the_papers_algorithm():
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(16, 64)).astype(np.float32)
    inputs = rng.normal(size=(512, 64)) @ (np.eye(64) + 0.2 * rng.normal(size=(64, 64)))
    hessian = inputs.T @ inputs / len(inputs)
    start = np.abs(weight).reshape(16, 2, 32).max(-1) / 8
    codes, scales = calibration.round_with_feedback(weight, start, hessian, 2.0**40)

    diagonal = np.diag(hessian)
    inverse = np.linalg.inv(hessian + np.diag(0.01 * (diagonal + np.median(diagonal))))
    steps = np.asarray(scales, np.float64).repeat(32, 1)
    left, expected = weight.astype(np.float64), np.zeros(weight.shape)
    for j in np.argsort(-diagonal):  # Equations 2 and 3 of Frantar et al.
        expected[:, j] = np.clip(np.rint(left[:, j] / steps[:, j]), -8, 7)
        left -= np.outer((left[:, j] - expected[:, j] * steps[:, j]) / inverse[j, j], inverse[j])
        inverse -= np.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    np.testing.assert_array_equal(codes, expected)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"quantize": None}, "calibrate is for four bits.*quantize='int4'"),
        ({"quantize": "int8"}, "calibrate is for four bits"),
        ({"quantize": None, "format": "hf"}, "orbax or gguf"),
        ({"calibrate": "absent.jsonl"}, "absent.jsonl"),
        ({"calibrate": []}, "no "),
        ({"calibrate": [{"text": "one two"}]}, f"at least {calibration.MIN_TOKENS}"),
    ],
)
def test_what_cannot_be_calibrated_is_refused_and_nothing_is_written(options, named, tmp_path):
    with pytest.raises(gj.GemmaJaxError, match=named):
        gj.convert("demo", tmp_path / "out", **{"quantize": "int4", "calibrate": ROWS} | options)
    assert not list(tmp_path.iterdir())


def test_a_source_that_is_in_four_bits_already_is_refused(tmp_path):
    gj.convert("demo", tmp_path / "m.gguf", quantize="q4_0")
    with pytest.raises(gj.GemmaJaxError, match="nothing to calibrate"):
        gj.convert(tmp_path / "m.gguf", tmp_path / "out", quantize="int4", calibrate=ROWS)
