"""A checkpoint's defaults for decoding are read whole, checked, and kept by exports."""

import pytest
import transformers

import gemma_jax as gj
from gemma_jax.checkpoints.resolve import open_checkpoint
from tests.producers import edit_json

DEFAULTS = {
    "repetition_penalty": 1.2,
    "bad_words_ids": [[7], [8, 9]],
    "sequence_bias": [[[7, 8], -2.5], [[9], float("-inf")]],
    "suppress_tokens": [10],
    "begin_suppress_tokens": [11],
    "stop_strings": ["six"],
    "min_length": 3,
    "min_new_tokens": 2,
    "max_new_tokens": 9,
    "no_repeat_ngram_size": 2,
    "num_beams": 2,
    "length_penalty": 0.5,
    "early_stopping": "never",
    "forced_bos_token_id": 2,
    "forced_eos_token_id": [1, 4],
    "exponential_decay_length_penalty": [4, 1.5],
    "guidance_scale": 1.5,
}


def test_transformers_finds_the_same_defaults_in_an_export(folder, tmp_path):
    transformers.GenerationConfig(**DEFAULTS).save_pretrained(folder)
    assert open_checkpoint(folder).sampling == DEFAULTS
    gj.convert(folder, tmp_path / "ours", format="orbax")
    gj.convert(tmp_path / "ours", tmp_path / "theirs", format="hf")
    read = transformers.GenerationConfig.from_pretrained(tmp_path / "theirs")
    assert {key: getattr(read, key) for key in DEFAULTS} == DEFAULTS


def test_a_gguf_file_keeps_the_defaults_that_it_has_no_key_for(tmp_path):
    defaults = DEFAULTS | {"do_sample": False, "repetition_penalty": 1.25}
    gj.convert("demo", tmp_path / "source", format="hf")
    edit_json(tmp_path / "source" / "generation_config.json", **defaults)
    with pytest.warns(UserWarning, match=r"bad_words_ids.*llama\.cpp has no key"):
        gj.convert(tmp_path / "source", tmp_path / "m.gguf")
    assert open_checkpoint(tmp_path / "m.gguf").sampling == defaults


def test_config_json_gives_the_defaults_only_if_there_is_no_generation_config(folder):
    edit_json(folder / "config.json", repetition_penalty=1.3)
    assert "repetition_penalty" not in open_checkpoint(folder).sampling
    (folder / "generation_config.json").unlink()
    assert open_checkpoint(folder).sampling == {"repetition_penalty": 1.3}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("do_sample", "false"),
        ("temperature", float("nan")),
        ("repetition_penalty", "1.1"),
        ("bad_words_ids", [7, 8]),
        ("sequence_bias", {"(7,)": -1.0}),
        ("stop_strings", [1]),
        ("min_new_tokens", -1),
        ("exponential_decay_length_penalty", [4]),
        ("eos_token_id", "<eos>"),
    ],
)
def test_a_bad_default_is_refused_by_file_and_key(folder, key, value):
    edit_json(folder / "generation_config.json", **{key: value})
    with pytest.raises(gj.GemmaJaxError, match=rf"generation_config\.json: {key} must be"):
        open_checkpoint(folder)
