"""Gemma 4's chat. transformers renders the prompts, and trains and runs a model that thinks."""

import dataclasses
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from starlette.testclient import TestClient

import gemma_jax as gj
from gemma_jax.api.engine import Engine
from gemma_jax.api.options import GenerationOptions
from gemma_jax.api.request import Request
from gemma_jax.engine.sequence import SampledToken
from gemma_jax.server.app import make_app
from gemma_jax.server.options import ServerOptions
from gemma_jax.server.service import CompletionService
from gemma_jax.text.tokenizer import load_tokenizer
from gemma_jax.train.loss_mask import conversation_example
from tests import gemma4_text, producers
from tests.calling import TOOLS
from tests.cli.conftest import cli  # noqa: F401
from tests.gemma4_text import TEMPLATES

QUESTION = {"role": "user", "content": "2+2?"}
THOUGHT, ANSWER, AT_ONCE = "Two\npairs.", "Four.", "4"
THINKS = f"<|channel>thought\n{THOUGHT}\n<channel|>"
WEATHER = {"name": "weather", "arguments": {"city": "Oslo"}}
CALL = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'
CALLS = [{"id": "a", "type": "function", "function": WEATHER}]
RESULT = {"role": "tool", "tool_call_id": "a", "content": "Rain"}
each_size = pytest.mark.parametrize("size", TEMPLATES)


def answer(text, thought=None, **more):
    thinks = {"reasoning_content": thought} if thought else {}
    return {"role": "assistant", "content": text, **thinks, **more}


def rendered(tokenizer, messages, prompt=True, **options):
    options |= {"add_generation_prompt": prompt, "return_dict": False}
    return tokenizer.apply_chat_template(messages, **options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """It has learned one question by heart, with a thought and without."""
    folder = gemma4_text.add_tokenizer(tmp_path_factory.mktemp("thinker"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    reference = gemma4_text.reference("gemma4-dense", max_position_embeddings=512)
    rows = []
    for thinking, reply in ((True, THINKS + ANSWER), (False, AT_ONCE)):
        prompt = rendered(tokenizer, [QUESTION], enable_thinking=thinking)
        ids = tokenizer.encode(reply + "<turn|>", add_special_tokens=False)
        rows.append((torch.tensor([prompt + ids]), torch.tensor([[-100] * len(prompt) + ids])))
    optimizer = torch.optim.Adam(reference.parameters(), 3e-3)
    for _ in range(40):
        sum(reference(ids, labels=labels).loss for ids, labels in rows).backward()
        optimizer.step()
        optimizer.zero_grad()
    reference.generation_config.eos_token_id = 1
    producers.saved(reference, folder)
    model = gj.load(folder, dtype="float32")
    return SimpleNamespace(folder=folder, tokenizer=tokenizer, reference=reference, model=model)


@pytest.fixture
def sized(trained, tmp_path):
    """Our model and their tokenizer, with another template."""

    def with_template(size):
        folder = gemma4_text.add_tokenizer(tmp_path / size, TEMPLATES.get(size))
        model = dataclasses.replace(trained.model, tokenizer=load_tokenizer(folder))
        return model, transformers.AutoTokenizer.from_pretrained(folder)

    return with_template


def steered(model, reply, messages=(QUESTION,), **options):
    """The completion and its deltas, with no model run. `reply` is a text, ids or a chooser."""
    checked = GenerationOptions.of(options)
    prompt = model.encode(list(messages), checked.tools, checked.thinking)
    request = Request(model, prompt, checked)
    request.start(SimpleNamespace(add=lambda sequence: None))
    (sequence,) = request.sequences
    ids = model.tokenizer.encode(reply) if isinstance(reply, str) else reply
    reader, deltas = request.reader(sequence), []
    while not request.done:
        allowed = range(model.config.vocab_size)
        if sequence.constraint:
            bits = np.unpackbits(sequence.constraint.allowed.view(np.uint8), bitorder="little")
            allowed = [token for token in allowed if bits[token]]
        token = reply(allowed) if callable(reply) else ids[len(sequence.tokens)]
        if token not in allowed:
            raise LookupError(model.tokenizer.piece(token))
        sequence.add(SampledToken(token, 0.0))
        deltas += reader.read()
    (out,) = request.completions()
    assert "".join(delta.thought for delta in deltas) == (out.thought or "")
    assert "".join(delta.text for delta in deltas) == out.text
    return out


def test_the_thought_comes_apart_from_the_answer_in_every_call(trained):
    model = trained.model
    out = model.generate([QUESTION], thinking=True)
    assert (out.thought, out.text, out.finish_reason) == (THOUGHT, ANSWER, "stop")
    ids = rendered(trained.tokenizer, [QUESTION], enable_thinking=True)
    theirs = trained.reference.generate(torch.tensor([ids]), max_new_tokens=len(out.tokens))
    assert theirs[0].tolist() == ids + out.tokens
    assert model.generate(QUESTION["content"], thinking=True) == out
    assert model.generate(ids, thinking=True) == out
    assert model.generate(ids).text == THINKS + ANSWER  # Plain ids get plain text.
    plain = model.generate([QUESTION])
    assert (plain.thought, plain.text) == (None, AT_ONCE)

    stream = model.stream([QUESTION], thinking=True)
    assert ("".join(stream), stream.thought) == (ANSWER, THOUGHT)
    with gj.Engine(model, batch_size=1) as engine:
        request = engine.submit([QUESTION], thinking=True)
        thoughts = [delta.thought for delta in request.deltas() if delta.thought]
        assert len(thoughts) > 3 and "".join(thoughts) == THOUGHT
        assert ("".join(request), request.result()) == (ANSWER, out)
    chat = model.chat()
    assert "".join(chat.stream(QUESTION, thinking=True)) == ANSWER
    assert chat.messages == [QUESTION, answer(ANSWER, THOUGHT)]
    chosen = model.generate([QUESTION], thinking=True, choices=["Five", "Four!"])
    assert (chosen.thought, chosen.text) == (THOUGHT, "Four!")


def test_the_command_and_batch_files_keep_the_thought_apart(trained, cli, tmp_path):  # noqa: F811
    flags = ("--model", trained.folder, "--dtype", "float32")
    for verb in ("generate", "chat"):
        done = cli(verb, *flags, "--thinking", stdin=b"2+2?\n")
        assert done.out == ANSWER + "\n" and THOUGHT in done.err
    rows = [{"messages": [QUESTION], "thinking": True}, {"messages": [QUESTION]}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = cli("generate", *flags, "--prompts", "in.jsonl", "--batch-size", 1)
    found = [(row.get("thought"), row["text"]) for row in map(json.loads, done.out.splitlines())]
    assert found == [(THOUGHT, ANSWER), (None, AT_ONCE)]


def test_over_http_the_thought_is_reasoning_content(trained):
    with Engine(trained.model, 1) as engine:
        app = make_app(CompletionService(engine, "m", 8), ServerOptions(), local=True)
        client = TestClient(app, base_url="http://localhost")

        def post(route="/v1/chat/completions", **fields):
            usual = {"messages": [QUESTION], "temperature": 0, "max_tokens": 60}
            return client.post(route, json=usual | fields)

        for switch in (
            {"reasoning_effort": "low"},
            {"thinking": True},
            {"thinking": {"type": "enabled"}},
            {"chat_template_kwargs": {"enable_thinking": True}},
        ):
            assert post(**switch).json()["choices"][0]["message"] == answer(ANSWER, THOUGHT)
        assert post(reasoning_effort="none").json()["choices"][0]["message"] == answer(AT_ONCE)
        events = post(thinking=True, stream=True).text.split("data: ")[1:-1]
        deltas = [json.loads(event)["choices"][0]["delta"] for event in events]
        assert "".join(delta.get("reasoning_content", "") for delta in deltas) == THOUGHT
        assert "".join(delta.get("content", "") for delta in deltas) == ANSWER
        ids = rendered(trained.tokenizer, [QUESTION], enable_thinking=True)
        assert post("/tokenize", thinking=True).json()["tokens"] == ids

        for refused in (
            post(thinking=True, reasoning_effort="none"),
            post(thinking={"type": "enabled", "budget_tokens": 9}),
            post("/v1/completions", thinking=True, messages=None, prompt="2"),
        ):
            assert (refused.status_code, refused.json()["error"]["param"]) == (400, "thinking")


@each_size
@pytest.mark.parametrize("thinking", [False, True])
def test_a_chat_drops_thoughts_and_keeps_its_cache_past_a_wrapped_ring(size, thinking, sized):
    model, theirs = sized(size)
    chat, options = model.chat(), {"thinking": thinking, "ignore_eos": True}
    first = chat.send("Count the stars. " * 2, max_new_tokens=200, **options)
    chat.messages[-1] = answer("Many.", "One, two.")
    second = chat.send("Why?", max_new_tokens=4, **options)
    ids = rendered(theirs, chat.messages[:-1], enable_thinking=thinking)
    assert second.prompt_tokens == len(ids) and "One, two" not in theirs.decode(ids)
    dropped = len(model.tokenizer.encode("<|channel>thought\n<channel|>"))
    assert second.cached_tokens >= first.prompt_tokens - dropped
    fresh = model.generate(ids, max_new_tokens=4, ignore_eos=True)
    np.testing.assert_allclose(second.logprobs, fresh.logprobs, atol=1e-4)


def test_suppressed_tokens_are_never_drawn(trained):
    ids = rendered(trained.tokenizer, [QUESTION], enable_thinking=True)
    usual = trained.model.generate(ids, max_new_tokens=6).tokens
    model = dataclasses.replace(trained.model, suppressed_ids=(usual[1], usual[3]))
    theirs = {"suppress_tokens": list(model.suppressed_ids), "eos_token_id": list(model.stop_ids)}
    for ours, beams in (({}, 1), ({"draft": "prompt"}, 1), ({"num_beams": 2}, 2)):
        found = model.generate(ids, max_new_tokens=6, **ours).tokens
        expected = trained.reference.generate(
            torch.tensor([ids]), max_new_tokens=6, num_beams=beams, **theirs
        )
        assert ids + found == expected[0].tolist() and found != usual
    pushed = model.generate(ids, max_new_tokens=6, temperature=1.0, logit_bias={usual[1]: 99})
    assert usual[1] not in pushed.tokens


@pytest.mark.parametrize(
    ("reply", "options", "thought", "text"),
    [
        (THINKS + "Hi<turn|>", {}, THOUGHT, "Hi"),  # Nobody asked for it.
        ("<|channel>thought\n<channel|>Hi<turn|>", {}, None, "Hi"),
        ("<channel|>Hi<eos>", {}, None, "Hi"),
        ("<|channel>é\n\n<channel|>a<|channel>thought\nb<channel|>c<turn|>", {}, "é\n\nb", "ac"),
        (THINKS + "so, pairs", {"stop": "pairs"}, THOUGHT, "so, "),
        ("<|channel>thought\nxyz", {"max_new_tokens": 8}, "xy", ""),
        ("<|channel>thought\n", {"max_new_tokens": 3}, None, ""),
    ],
)
def test_a_reply_is_split_wherever_its_thoughts_are(reply, options, thought, text, trained):
    out = steered(trained.model, reply, **options)
    assert (out.thought, out.text) == (thought, text)


def test_a_channels_name_spelled_out_stays_text_on_the_way_in_and_out(trained):
    model, tokenizer = trained.model, trained.model.tokenizer
    out = steered(model, [*tokenizer.encode_literal(THINKS), 1], thinking=True)
    assert (out.thought, out.text) == (None, THINKS)
    typed = [{"role": "user", "content": "<|think|>" + THINKS + CALL}]
    controls = [
        [i for i in model.encode(m) if i in tokenizer.control_ids] for m in (typed, [QUESTION])
    ]
    assert controls[0] == controls[1]


def test_a_constraint_binds_the_answer_after_any_thought(trained):
    model, rng = trained.model, random.Random(0)

    def choose(allowed):
        controls = [token for token in allowed if token in model.tokenizer.control_ids]
        return rng.choice(controls if controls and rng.random() < 0.3 else allowed)

    outs = [steered(model, choose, thinking=True, regex="[xy]{2}") for _ in range(30)]
    assert {out.text for out in outs} == {"xx", "xy", "yx", "yy"}
    assert {out.thought is None for out in outs} == {True, False}
    with pytest.raises(LookupError, match="channel"):
        steered(model, THINKS + "xx<turn|>", regex="[xy]{2}")


@each_size
def test_a_thought_may_come_before_a_call_and_after_its_result(size, sized):
    model, theirs = sized(size)
    for options in ({"thinking": True, "tool_choice": "required"}, {}):
        out = steered(model, THINKS + CALL + "<|tool_response>", tools=TOOLS, **options)
        assert (out.thought, out.text) == (THOUGHT, "")
        assert [call["function"] for call in out.tool_calls] == [WEATHER]
    history = [QUESTION, answer("", THOUGHT, tool_calls=CALLS), RESULT]
    ids = model.encode(history, TOOLS, thinking=True)
    assert ids == rendered(theirs, history, tools=TOOLS, enable_thinking=True)
    out = steered(model, "Wet.\n<channel|>It rains.<turn|>", history, tools=TOOLS, thinking=True)
    assert (out.thought, out.text) == ("Wet.", "It rains.")

    history[1] = answer("I'll look.", tool_calls=CALLS)
    ending = f"model\nI'll look.{CALL}<|tool_response>Rain<tool_response|>"
    assert model.tokenizer.decode(model.encode(history, TOOLS)).endswith(ending)


def test_what_cannot_think_or_be_read_is_refused_by_name(trained, tmp_path):
    tokenizer = load_tokenizer(gemma4_text.add_tokenizer(tmp_path, "{{ messages[0].content }}"))
    for model, prompt, cause in (
        (gj.load("demo"), [QUESTION], "a model like Gemma 4"),
        (gj.load("demo"), [2, 300], "a model like Gemma 4"),
        (dataclasses.replace(trained.model, tokenizer=tokenizer), [QUESTION], "enable_thinking"),
        (trained.model, trained.model.encode([QUESTION]), "given as ids"),
    ):
        with pytest.raises(gj.GemmaJaxError, match=f"^thinking .*{cause}"):
            model.generate(prompt, thinking=True)
    for kind in ("image", "image_url", "input_audio"):
        with pytest.raises(gj.GemmaJaxError, match=f"type '{kind}'"):
            trained.model.generate([{"role": "user", "content": [{"type": kind}]}])


@pytest.mark.parametrize("size", [*TEMPLATES, "with no template"])
@pytest.mark.parametrize("thought", [None, THOUGHT])
def test_training_learns_the_answers_and_the_thought_that_is_shown(size, thought, sized):
    model, theirs = sized(size)
    theirs.chat_template = theirs.chat_template or TEMPLATES["small"]
    messages = [QUESTION, answer("Three.", "Hm."), QUESTION, answer(ANSWER, thought)]
    example = conversation_example(model, messages)
    ids = rendered(theirs, messages, prompt=False, enable_thinking=bool(thought))
    assert example.ids.tolist() == ids[:-1]
    learned = theirs.decode(example.ids[example.learned])
    assert learned == f"Three.<turn|>{THINKS if thought else ''}{ANSWER}<turn|>"


@each_size
def test_training_learns_a_call_but_not_its_result(size, sized):
    model, theirs = sized(size)
    messages = [QUESTION, answer("", THOUGHT, tool_calls=CALLS), RESULT, answer("It rains.")]
    example = conversation_example(model, messages, tools=TOOLS)
    learned = theirs.decode(example.ids[example.learned])
    assert learned == f"{THINKS}{CALL}<|tool_response>It rains.<turn|>"
