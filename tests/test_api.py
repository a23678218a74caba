import contextlib
import dataclasses
import subprocess
import sys
import typing
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas
import pytest
import transformers

import gemma_jax as gj
from gemma_jax.api.options import GenerationKeywords, GenerationOptions
from gemma_jax.cli.main import main
from tests import tiny
from tests.spies import compilations


@pytest.fixture(scope="module")
def demo():
    return gj.load("demo")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([5, 256], {}, "256 is outside"),
        ([5, -1], {}, "-1 is outside"),
        ([5, 10**30], {}, "is outside"),
        ([5, 1.5], {}, "string or a list of token ids"),
        (None, {}, "string or a list of token ids"),
        ([{"role": "user"}], {}, "conversation needs a tokenizer"),
        (pandas.Series(["a", "b"]), {}, r"Series, pass list\(prompts\)"),
        ((text for text in "ab"), {}, r"generator, pass list\(prompts\)"),
        ([5], {"batch_size": 0}, "batch_size must be"),
        ([5], {"progress": "yes"}, "True or False"),
        ([[]], {}, "no token"),
        ("text", {}, "needs a tokenizer"),
        ([5], {"stop": "x"}, "needs a tokenizer"),
        ([5] * 250, {}, r"\(250 tokens\) plus max_new_tokens \(10\).* 256.*max_new_tokens=6"),
        ([[5], [5] * 256], {}, "Prompt 1"),
        ([5], {"temperature": -0.1}, "temperature must be"),
        ([5], {"temperature": float("nan")}, "finite"),
        ([5], {"top_p": 1.1}, "between 0 and 1"),
        ([5], {"top_k": 2.5}, "whole number"),
        ([5], {"repetition_penalty": 0}, "repetition_penalty"),
        ([5], {"max_new_tokens": -1}, "at least 0"),
        ([5], {"stop": [""]}, "non-empty"),
        ([5], {"top_logprobs": 300}, "vocabulary"),
        ([5], {"num_return": 2}, "Greedy decoding has one result"),
        ([5], {"length_penalty": 2}, "only ranks beams"),
        ([5], {"num_beams": 2, "num_return": 3}, "as many beams"),
        ([5], {"num_beams": 2, "temperature": 1}, "doesn't support temperature"),
        ([5], {"num_beams": 2, "top_p": 0.5, "stop": "x"}, "top_p or stop"),
        ([5], {"num_beams": 2, "draft": "prompt"}, "draft"),
        ([5], {"draft": "gemma2-2b"}, "a loaded Model"),
        ([5], {"max_tokens": 2}, "Did you mean max_new_tokens"),
    ],
)
def test_a_bad_request_is_refused_before_any_compute(prompt, options, message):
    _, model = tiny.pair("gemma2", intermediate_size=8)  # No other test compiles for it.
    with compilations() as events, pytest.raises(gj.GemmaJaxError, match=message):
        model.generate(prompt, **{"max_new_tokens": 10, **options})
    assert not events


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"num_return": 1}, {"top_logprobs": 1}])
def test_a_stream_refuses_at_once_what_it_could_not_show(demo, options):
    with pytest.raises(gj.GemmaJaxError, match="Use generate"):
        demo.stream("one", **options)


@pytest.mark.parametrize(
    "option",
    [
        {"dtype": "float16"},
        {"quantize": "int3"},
        {"cache_dtype": "int4"},
        {"attention": "flash"},
        {"attention": "fused"},
        {"mesh": "model=16"},
        {"mesh": 4},
    ],
    ids=str,
)
def test_load_refuses_an_option_that_it_cannot_honour(option):
    with pytest.raises(gj.GemmaJaxError, match=next(iter(option))):
        gj.load("demo", **option)


def test_replace_leaves_the_old_model_as_it_was():
    _, model = tiny.pair("gemma2")
    before = model.generate([5, 6], max_new_tokens=8)
    other = model.replace(params=jax.tree.map(lambda leaf: -leaf, model.params))
    assert other.generate([5, 6], max_new_tokens=8).tokens != before.tokens
    assert model.generate([5, 6], max_new_tokens=8) == before


def test_a_model_shows_as_a_short_summary_in_which_its_name_is_text():
    model = dataclasses.replace(gj.load("demo", quantize="int8"), name="<script>x</script>")
    assert "int8" in repr(model)
    assert len(repr(model)) < 200
    assert "&lt;script&gt;" in model._repr_html_()
    assert "<script" not in model._repr_html_()


def test_importing_touches_no_device_option_or_heavy_library():
    code = """
import sys, jax
options = dict(jax.config.values)
import gemma_jax
gemma_jax.load
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
assert options == jax.config.values
heavy = "torch transformers flax optax orbax gguf huggingface_hub jinja2 jax.experimental.pallas"
assert not sys.modules.keys() & heavy.split(), sys.modules.keys() & heavy.split()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_long_list_shows_progress_only_when_asked(capsys):
    model = gj.load("demo")
    model.generate(["one", "two"], max_new_tokens=1)
    assert capsys.readouterr().err in ("", "Compiling...\n")
    model.generate(["one", "two"], max_new_tokens=1, progress=True)
    assert "2/2" in capsys.readouterr().err


def test_auto_keeps_a_float32_checkpoints_precision_beside_quantised_weights():
    assert gj.load("demo", quantize="int8").params.final_norm.dtype == "float32"


def test_the_keywords_that_a_type_checker_sees_are_the_options():
    assert {*GenerationKeywords.__annotations__, "num_return"} == set(GenerationOptions.specs())


def test_pad_gives_what_transformers_gives_with_padding_on_the_left(demo):
    prompts = ["one two three", "", "forty-one, forty-two,"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(gj.__path__[0] + "/demo")
    expected = tokenizer(prompts, padding=True, padding_side="left", return_tensors="np")
    tokens, mask = demo.pad(prompts)
    assert (tokens.dtype, mask.dtype) == (np.int32, bool)
    np.testing.assert_array_equal(tokens, expected.input_ids)
    np.testing.assert_array_equal(mask, expected.attention_mask)


def test_pad_takes_every_kind_of_prompt_and_never_mistakes_a_token_for_padding(demo):
    prompts = [[{"role": "user", "content": "one"}], [0, 0, 7], np.array([5])]
    rows = [row[real].tolist() for row, real in zip(*demo.pad(prompts), strict=True)]
    assert rows == [demo.encode(prompt) for prompt in prompts]
    assert demo.pad("one two")[0].tolist() == [demo.encode("one two")]
    with pytest.raises(gj.GemmaJaxError, match="no prompt"):
        demo.pad([])


METHODS = {
    "generate": lambda model, prompt: model.generate(prompt),
    "stream": lambda model, prompt: model.stream(prompt),
    "score": lambda model, prompt: model.score(prompt, " two"),
    "continuation": lambda model, prompt: model.score("one", prompt),
    "perplexity": lambda model, prompt: model.perplexity(prompt),
    "embed": lambda model, prompt: model.embed(prompt),
    "inspect": gj.inspect,
    "chat": lambda model, prompt: model.chat().send(prompt),
    "engine": lambda model, prompt: gj.Engine(model),
}
USE_THE_PURE_FUNCTIONS = r"gj\.sample to generate, gj\.token_logprobs to score"


@pytest.mark.parametrize("name", METHODS)
def test_a_method_under_jit_or_grad_says_what_to_use_instead(demo, name):
    with pytest.raises(gj.GemmaJaxError, match=USE_THE_PURE_FUNCTIONS):
        jax.jit(lambda: METHODS[name](demo, "one"))()
    with pytest.raises(gj.GemmaJaxError, match=USE_THE_PURE_FUNCTIONS):
        jax.grad(lambda params: METHODS[name](demo.replace(params=params), "one"))(demo.params)


@pytest.mark.parametrize("name", ["generate", "stream", "score", "continuation", "perplexity"])
def test_a_traced_prompt_says_what_to_use_instead(demo, name):
    with pytest.raises(gj.GemmaJaxError, match=USE_THE_PURE_FUNCTIONS):
        jax.vmap(lambda ids: METHODS[name](demo, ids))(np.ones((2, 3), np.int32))


def test_a_traced_option_says_what_to_use_instead(demo):
    with pytest.raises(gj.GemmaJaxError, match=USE_THE_PURE_FUNCTIONS):
        jax.vmap(lambda seed: demo.generate("one", seed=seed))(np.arange(2))


def test_generating_inside_grad_says_what_to_use_even_if_nothing_given_is_traced(demo):
    with pytest.raises(gj.GemmaJaxError, match=USE_THE_PURE_FUNCTIONS):
        jax.grad(lambda x: x * len(demo.generate("one").tokens))(1.0)


def test_a_caller_can_tell_errors_apart(demo):
    kinds = [gj.ContextLengthError, gj.CancelledError, gj.EngineError, gj.NonFiniteError]
    assert all(kind.__bases__ == (gj.GemmaJaxError,) for kind in kinds)
    long = [5] * 5000
    for too_long in (
        lambda: demo.generate([[5], long]),
        lambda: demo.stream(long),
        lambda: demo.score(long, [5]),
        lambda: demo.chat().send("one", max_new_tokens=5000),
    ):
        with pytest.raises(gj.ContextLengthError):
            too_long()
    with pytest.raises(gj.GemmaJaxError) as bad_option:
        demo.generate("one", top_k=0)
    assert bad_option.type is gj.GemmaJaxError

    norm = np.full(demo.config.width, np.nan, np.float32)
    norm = jax.device_put(norm, demo.params.final_norm.sharding)
    damaged = demo.replace(params=dataclasses.replace(demo.params, final_norm=norm))
    with pytest.raises(gj.NonFiniteError):
        damaged.generate(["one", "two"], max_new_tokens=1)


def test_a_cancelled_request_and_a_closed_engine_raise_errors_of_their_own(demo):
    with gj.Engine(demo) as engine:
        request = engine.submit("one", max_new_tokens=400, ignore_eos=True)
        request.cancel()
        with pytest.raises(gj.CancelledError):
            request.result()
    with pytest.raises(gj.EngineError):
        engine.submit("one")


def test_a_warning_has_our_category_and_points_at_the_callers_line(demo):
    edits = {f"layers.{n}.output": lambda x, _: x * n for n in range(2)}  # noqa: B023
    with warnings.catch_warnings(record=True, action="always") as caught:
        demo.with_edits(edits)
    assert [(each.category, each.filename) for each in caught] == [(gj.GemmaJaxWarning, __file__)]
    assert issubclass(gj.GemmaJaxWarning, UserWarning)


def test_no_module_warns_without_our_category():
    sources = Path(gj.__path__[0]).rglob("*.py")
    direct = [path.name for path in sources if "warnings.warn(" in path.read_text("utf-8")]
    assert direct == ["errors.py"]


def test_the_version_is_the_changelogs_newest_and_the_commands(capsys):
    changelog = (Path(__file__).parent.parent / "CHANGELOG.md").read_text("utf-8")
    assert changelog.split("\n## ")[1].split()[0] == gj.__version__
    with contextlib.suppress(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out.split() == [gj.__version__]


def test_what_a_method_returns_has_an_exported_type(demo):
    stream = demo.stream("one two three", max_new_tokens=2)
    with gj.Engine(demo) as engine:
        request = engine.submit("one", max_new_tokens=0)
    returned = {
        gj.Model: demo,
        gj.ModelConfig: demo.config,
        gj.Params: demo.params,
        gj.Tokenizer: demo.tokenizer,
        gj.Chat: demo.chat(),
        gj.Completion: demo.generate("one two three", max_new_tokens=2),
        gj.ReplyStream: stream,
        gj.Delta: next(stream.deltas()),
        gj.Request: request,
    }
    assert list(map(type, returned.values())) == list(returned)


@pytest.mark.parametrize("name", ["finetune", "verify", "inspect", "init_cache", "sample"])
def test_a_functions_return_type_is_exported(name):
    returned = typing.get_type_hints(getattr(gj, name))["return"]
    assert getattr(gj, returned.__name__) is (typing.get_origin(returned) or returned)
