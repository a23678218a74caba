import json
import re
import shutil
from pathlib import Path

import pytest
import transformers

from tests import tiny

SHORT = ("--max-new-tokens", 6)


def shown_ids(result):
    return [int(token) for token in re.findall(r'^ *(\d+)  "', result.err, re.MULTILINE)]


def test_the_default_model_is_the_demo_and_says_so(cli):
    result = cli("generate", "one, two, three,", *SHORT)
    assert (result.status, result.out) == (0, " four, five, six,\n")
    assert "demo model" in result.err and "--model google/" in result.err
    assert cli("generate", "one, two,", "--model", "demo", "--stop", "four").err == ""


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_cut_reply_gets_a_line_and_under_a_constraint_fails(cli, flags):
    free = cli("generate", "one, two,", *SHORT, *flags)
    assert free.status == 0 and "cut at 6 tokens" in free.err
    schema = json.dumps({"const": "x" * 20})
    broken = cli("generate", "one", "--json-schema", schema, *SHORT, *flags)
    assert broken.status == 1 and "higher --max-new-tokens" in broken.err


def test_a_whole_choice_needs_no_room_for_the_ending_token(cli):
    command = ("generate", "one", "--choices", "x", "--max-new-tokens", 1)
    assert (cli(*command).status, cli(*command, "--choices", "xx").status) == (0, 1)


def test_a_checkpoints_settings_are_defaults_that_a_flag_overrides(cli, demo_folder):
    shutil.copytree(demo_folder, "model")
    settings = {"eos_token_id": 1, "max_new_tokens": 3}
    Path("model/generation_config.json").write_text(json.dumps(settings))
    for flags, text in (([], " three, four"), (["--max-new-tokens", 1], " three")):
        command = ("generate", "--model", "model", *flags)
        assert cli(*command, "one, two,").out == text + "\n"
        assert json.loads(cli(*command, "--prompts", "-", stdin=b"one, two,").out)["text"] == text


def test_json_has_the_tokens_that_transformers_generates(cli, demo_folder, reference_tokenizer):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        demo_folder, attn_implementation="eager"
    )
    expected = tiny.reference_greedy(theirs, reference_tokenizer.encode("ten, eleven,"), 6)
    out = json.loads(cli("generate", "ten, eleven,", "--json", "--top-logprobs", 2, *SHORT).out)
    assert (out["tokens"], out["text"]) == (expected, reference_tokenizer.decode(expected))
    assert out["finish_reason"] == "length"
    assert out["top_logprobs"][0][str(expected[0])] == pytest.approx(out["logprobs"][0])


def test_beams_give_the_best_text_or_a_list(cli):
    command = ("generate", "one, two, three,", "--num-beams", 2, *SHORT)
    assert cli(*command).out == " four, five, six,\n"
    best, second = json.loads(cli(*command, "--num-return", 2, "--json").out)["completions"]
    assert best["score"] > second["score"]
    assert cli(*command, "--num-return", 2).out == f"{best['text']}\n{second['text']}\n"


def test_a_draft_model_is_loaded_by_name(cli):
    assert (
        cli("generate", "one, two, three,", "--draft", "demo", *SHORT).out == " four, five, six,\n"
    )
    assert "nowhere" in cli("generate", "one", "--draft", "./nowhere").err


def test_chat_wraps_the_prompt_in_a_turn(cli, reference_tokenizer):
    assert cli("generate", "--chat", "Count to four.").out == "one, two, three, four.\n"
    result = cli("generate", "Hi", "--system", "Count.", "--show-tokens", "--max-new-tokens", 0)
    assert shown_ids(result) == reference_tokenizer.apply_chat_template(
        [{"role": "user", "content": "Count.\n\nHi"}], add_generation_prompt=True, return_dict=False
    )


@pytest.mark.parametrize(
    ("argv", "stdin", "prompt"),
    [
        ([], b"one\ntwo\n", "one\ntwo"),
        (["-"], b"\xef\xbb\xbfone\r\n\r\n", "one\n"),
        (["--prompt-file", "stdin"], "篇\r\n".encode("utf-16"), "篇"),
        (["<bos>one"], b"ignored", "one"),
        ([r"a\nb"], b"", r"a\nb"),
        ([r"a\nb\\n\t篇\d", "--escapes"], b"", "a\nb\\n\t篇\\d"),
        (
            ["a", "--template", r"### Q:\n{prompt}\n### A:\n", "--escapes"],
            b"",
            "### Q:\na\n### A:\n",
        ),
        (["{prompt}", "--template", '{"a": 1} {{b}} {Prompt}'], b"", '{"a": 1} {b} {prompt}'),
        (["--template", "Q: {instruction}"], b"a\n", "Q: a"),
        (["a", "--template", "Q: {}"], b"", "Q: a"),
    ],
)
def test_show_tokens_lists_what_the_model_gets(cli, reference_tokenizer, argv, stdin, prompt):
    result = cli("generate", *argv, "--show-tokens", "--max-new-tokens", 0, stdin=stdin)
    assert shown_ids(result) == reference_tokenizer.encode(prompt)
    assert ("Pass --escapes" in result.err) == (prompt == r"a\nb")


def test_a_stop_string_cuts_the_streamed_text(cli):
    assert (
        cli("generate", "one, two, three,", "--stop", "never", "--stop", "e, si").out
        == " four, fiv\n"
    )
