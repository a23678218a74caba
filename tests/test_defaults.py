"""What a checkpoint's generation_config.json does, and what a seed does to a repeated prompt."""

import json
import shutil

import pytest
import torch
import transformers

import gemma_jax as gj

DEMO = gj.__path__[0] + "/demo"
PROMPT = "one, two, three,"
FOUR, COMMA, FIVE = 309, 478, 328


def demo_with(folder, **settings):
    shutil.copytree(DEMO, folder, dirs_exist_ok=True)
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return gj.load(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"bad_words_ids": [[FOUR]]},
        {"bad_words_ids": [[FOUR, COMMA, FIVE]]},
        {"begin_suppress_tokens": [FOUR]},
        {"no_repeat_ngram_size": 1},
        {"repetition_penalty": 30.0},
        {"sequence_bias": [[[FIVE], -50.0]]},
        {"stop_strings": ["six"]},
        {"max_new_tokens": 3},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_checkpoints_settings_change_greedy_decoding_as_in_transformers(settings, tmp_path):
    ours = demo_with(tmp_path, **{"max_new_tokens": 8} | settings)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="eager"
    )
    ids = ours.encode(PROMPT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.generate(torch.tensor([ids]), do_sample=False, tokenizer=tokenizer)
    expected = expected[0, len(ids) :].tolist()
    assert expected != gj.load("demo").generate(PROMPT, max_new_tokens=8).tokens
    assert ours.generate(PROMPT).tokens == expected
    with gj.Engine(ours) as engine:
        assert engine.submit(PROMPT).result().tokens == expected


def test_a_call_overrides_the_checkpoint_and_stays_greedy(tmp_path):
    settings = {"stop_strings": ["five"], "repetition_penalty": 30.0, "min_new_tokens": 20}
    model = demo_with(tmp_path, do_sample=True, temperature=9.0, **settings)
    out = model.generate(PROMPT, stop=[], repetition_penalty=1.0, max_new_tokens=5)
    assert out.text == " four, five, six"
    assert model.generate(PROMPT, choices=[" four, five"], max_new_tokens=9).text == " four, five"


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({"guidance_scale": 2.0}, {}, "sets guidance_scale"),
        ({"no_repeat_ngram_size": 2}, {"draft": "prompt"}, "which draft doesn't support"),
        ({"stop_strings": ["x"]}, {"num_beams": 2}, "generation_config.json sets stop"),
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused(settings, options, cause, tmp_path):
    with pytest.raises(gj.GemmaJaxError, match=cause):
        demo_with(tmp_path, **settings).generate(PROMPT, **options)


def test_copies_of_a_prompt_get_the_samples_of_num_return():
    model, options = gj.load("demo"), {"temperature": 5.0, "seed": 1, "max_new_tokens": 6}
    expected = [out.tokens for out in model.generate(PROMPT, num_return=4, **options)]
    assert len(set(map(tuple, expected))) == 4
    first, _, second, third = model.generate([PROMPT, "ten,", PROMPT, PROMPT], **options)
    assert [first.tokens, second.tokens, third.tokens] == expected[:3]
    pairs = model.generate([PROMPT, PROMPT], num_return=2, **options)
    assert [out.tokens for pair in pairs for out in pair] == expected
