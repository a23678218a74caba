import contextlib
import inspect
import json
import os
import re
import signal
import subprocess
import sys

import pytest

import gemma_jax as gj
from gemma_jax.api.outputs import Delta, ReplyStream
from gemma_jax.cli.command import VERBS
from gemma_jax.cli.main import main

SHORT = ("--max-new-tokens", 6)


def test_help_lists_every_verb(cli):
    result = cli()
    assert result.status == 0
    assert all(verb in result.out for verb in VERBS)


def test_every_option_of_load_and_generate_is_a_flag(cli):
    usage = cli("generate", "--help").out
    for function in (gj.load, gj.Model.generate):
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY:
                assert f"--{name.replace('_', '-')} " in usage


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("sing", "invalid choice: 'sing'"),
        ("generate a --temp 1", "unrecognized arguments: --temp"),
        ("generate a --temperature -1", "--temperature must be"),
        ("generate a --length-penalty 2", "--length-penalty only ranks beams. Pass --num-beams 2 "),
        ("finetune --data a --output b --epochs 1e308", "--epochs must be between"),
        ("finetune --data a --output b --batch-size 1000000000", "--batch-size can be at most"),
        ("finetune --data a --output b --resume --overwrite", "Give --resume or --overwrite,"),
        ("bench --batch 1000000000", "--batch can be at most"),
        (f"plan gemma2-2b --batch {10**305}", "--batch can be at most"),
        ("generate a --model ./nowhere", "nowhere"),
        ("generate a --model demo --max-new-tokens 5000", "pass --max-new-tokens 409"),
        ("generate a --top-logprobs 2", "Add --json"),
        ("generate a --output out", "--output goes with --prompts"),
        ("generate a --overwrite", "only applies to --output"),
        ("generate a --prompts b", "not allowed with"),
        ("generate --prompt-file nothing", "nothing: No such file"),
        ("generate a --template Q:", "no slot"),
        ("generate a --template {prompt}{answer}", "slot {answer}"),
        ("generate a --process-id 1", "go together"),
        ("chat --num-return 2", "unrecognized arguments"),
        ("info ./nowhere", "nowhere"),
    ],
)
def test_a_users_error_is_one_message(cli, argv, message):
    result = cli(*argv.split())
    assert result.status in (1, 2) and result.out == ""
    assert message in result.err and result.err.count("\n") == 1


def test_a_users_own_text_is_quoted_intact(cli):
    assert "Can't read my seed=1.txt" in cli("generate", "--prompts", "my seed=1.txt").err


def test_info_describes_a_checkpoint_or_a_preset(cli):
    demo = cli("info")
    assert "window of 32" in demo.out and "demo model" in demo.err
    facts = json.loads(cli("info", "gemma2-9b", "--json").out)
    assert (facts["parameters"], facts["config"]["window"]) == (9_241_705_984, 4096)


def test_escape_sequences_reach_a_pipe_but_never_a_terminal(cli, terminal, monkeypatch):
    pieces = ["a\x1b", "]0;title\x07\x9b2J\rb\n"]
    deltas = [Delta(index, piece) for index, piece in enumerate(pieces)]
    monkeypatch.setattr(gj.Model, "stream", lambda *_, **__: ReplyStream(iter(deltas)))
    assert cli("generate", "x").out == "".join(pieces) + "\n"
    with os.fdopen(terminal.device, "w", closefd=False) as out, contextlib.redirect_stdout(out):
        assert main(["generate", "x"]) == 0
    assert terminal.until("\n") == r"a\u001b]0;title\u0007\u009b2J\u000db" + "\r\n"
    assert r"\u001b[2J" in cli("generate", "--prompt-file", "\x1b[2J").err


def test_a_second_run_compiles_nothing(spawn, tmp_path):
    settings = {"GEMMA_JAX_CACHE": str(tmp_path / "kept"), "JAX_EXPLAIN_CACHE_MISSES": "1"}
    first, second = (
        spawn("generate", prompt, *SHORT, env=os.environ | settings).communicate()
        for prompt in ("one, two, three,", "six, seven, eight,")
    )
    assert b"PERSISTENT COMPILATION CACHE MISS" in first[1]
    assert b"PERSISTENT COMPILATION CACHE MISS" not in second[1]
    assert (first[0], second[0]) == (b" four, five, six,\n", b" nine, ten, eleven,\n")


def test_an_unusable_cache_folder_is_only_a_warning(cli, monkeypatch):
    monkeypatch.setenv("GEMMA_JAX_CACHE", "stdin/not a folder")
    result = cli("generate", "one, two, three,", *SHORT)
    assert (result.status, result.out) == (0, " four, five, six,\n")
    assert "warning: Compiled programs can't be kept" in result.err


@pytest.mark.parametrize(
    ("ending", "status", "said"), [("pipe", 141, b""), ("Ctrl-C", 130, b"Interrupted.")]
)
def test_a_run_that_is_cut_short_has_no_traceback(spawn, ending, status, said):
    process = spawn("generate", "one two", "--model", "demo", "--max-new-tokens", 4000)
    assert process.stdout.read(6) == b" three"
    if ending == "pipe":
        process.stdout.close()
    else:
        process.send_signal(signal.SIGINT)
    notices = rb"Loading demo\.\.\.\n|Compiling\.\.\.\n"  # On a slow machine.
    assert (re.sub(notices, b"", process.stderr.read()).strip(), process.wait()) == (said, status)


# Ctrl-C arrives as JAX starts to load, in code that would swallow a KeyboardInterrupt.
EARLY_INTERRUPT = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)

class Interrupter:
    def find_spec(self, name, *_):
        if name == "jax":
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                pass

sys.meta_path.insert(0, Interrupter())
runpy.run_module("gemma_jax", run_name="__main__")
"""


def test_ctrl_c_during_start_up_has_no_traceback():
    result = subprocess.run([sys.executable, "-c", EARLY_INTERRUPT, "info"], capture_output=True)
    assert (result.returncode, result.stderr.strip()) == (130, b"Interrupted.")


def test_every_public_name_is_listed_and_can_be_imported():
    assert set(gj.__all__) <= set(dir(gj))
    assert [getattr(gj, name).__name__ for name in gj.__all__] == gj.__all__
    assert not hasattr(gj, "generate")
