"""One real server, with real clients. Expected values come from transformers and peft."""

import collections
import contextlib
import functools
import json
import os
import random
import re
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
import torch
import transformers
from openai.lib.streaming.chat import ChatCompletionStreamState

import gemma_jax as gj
from benchmarks import soak
from benchmarks.server_process import answer, events, started, until
from benchmarks.soak import CHAT, SCHEMA, TEXT
from gemma_jax.checkpoints.sources import DEMO
from gemma_jax.harness import HarnessModel
from gemma_jax.server.app import ROUTES
from gemma_jax.server.options import MAX_BODY_BYTES
from tests import producers
from tests import test_harness as harness

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's name for completions.

KEY = "sk-test"
PAGE = "http://localhost:3000"
COUNT = [{"role": "user", "content": "Count from three to six."}]
COUNTED = "three, four, five, six."
ENDS = ["<eos>", "<end_of_turn>"]
PROMPT = "one, two, three,"
LONG = " ".join(soak.WORDS * 32)  # It fills the demo's sliding-window cache twice.
ENDLESS = {"prompt": "one two", "max_tokens": 900, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(DEMO)


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    """By the name that each is served under: transformers' model, and any adapter's folder."""
    base = transformers.AutoModelForCausalLM.from_pretrained(DEMO, attn_implementation="eager")
    found = {"demo": (base, None)}
    for name, rank in (("a", 2), ("b", 8)):
        folder = tmp_path_factory.mktemp(name)
        adapted = producers.adapted(base, folder, seed=rank, size=0.03, r=rank, lora_alpha=rank)
        found[name] = adapted.merge_and_unload(), folder
    return found


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log"


@pytest.fixture(scope="module")
def server(references, log):
    """The demo with two adapters and a key."""
    flags = [f"--lora={name}={folder}" for name, (_, folder) in references.items() if folder]
    flags += ["--batch-size=8", "--allow-origin", PAGE, "--allow-host", "gemma.example"]
    environment = os.environ | {"GEMMA_JAX_API_KEY": KEY}
    with log.open("w") as file, started(*flags, key=KEY, env=environment, stderr=file) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    options = {"max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, **options) as strict:
        yield strict


@pytest.fixture
def chat(client):
    return functools.partial(
        client.chat.completions.create, model="demo", messages=COUNT, temperature=0
    )


@pytest.fixture
def complete(client):
    return functools.partial(client.completions.create, model="demo", prompt=PROMPT, temperature=0)


def first_choice(server, path=TEXT, **body):
    """For echoes and streamed completions, whose nulls OpenAI's own types refuse when strict."""
    status, reply = server.ask(path, {"temperature": 0, **body})
    assert status == 200, reply
    return [chunk["choices"][0] for chunk in reply] if body.get("stream") else reply["choices"][0]


def reference_logprobs(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def reference_greedy(model, ids, count):
    return model.generate(torch.tensor([ids]), max_new_tokens=count)[0, len(ids) :].tolist()


def chat_ids(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_once_it_is_ready_200_ordinary_requests_compile_nothing(server, chat, complete):
    samplers = [{"temperature": 0}, {}, {"top_p": 0.9}, {"top_k": 5, "min_p": 0.1}]
    processors = [{}, {"presence_penalty": 1}, {"logit_bias": {"9": 1}}, {"regex": "[a-z ]+"}]
    outputs = [{}, {"logprobs": 5}, {"stream": True}, {"echo": True, "logprobs": 1}]
    chooser = random.Random(0)

    def ordinary():
        words = chooser.choices(soak.WORDS, k=chooser.choice([1, 10, 30, 450]))
        sizes = {"n": chooser.choice([1, 1, 3, 8]), "max_tokens": chooser.randint(1, 6)}
        body = {"model": chooser.choice(["demo", "a"]), "prompt": " ".join(words), **sizes}
        for options in (samplers, processors, outputs):
            body |= chooser.choice(options)
        return body

    for clients in (1, 2, 5, 12):
        with ThreadPoolExecutor(clients) as threads:
            bodies = [ordinary() for _ in range(50)]
            replies = threads.map(functools.partial(server.ask, TEXT), bodies)
        assert [reply for status, reply in replies if status != 200] == []
    chat(model="a", temperature=0.7, top_p=0.9, n=3, presence_penalty=1)
    chat(response_format={"type": "json_object"}, max_tokens=4)
    complete(prompt=[LONG, PROMPT], model="b")
    complete(max_tokens=300, extra_body={"ignore_eos": True})
    assert server.metric("gemma_jax_compilations_total") == 0
    complete(max_tokens=2, extra_body={"num_beams": 2})  # This is unusual.
    assert server.metric("gemma_jax_compilations_total") > 0


def test_a_chat_equals_transformers(chat, references, tokenizer):
    reply = chat(logprobs=True, top_logprobs=3)
    (choice,), ids = reply.choices, chat_ids(tokenizer, COUNT)
    new = reference_greedy(references["demo"][0], ids, 30)
    assert (choice.message.content, choice.finish_reason) == (COUNTED, "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), len(new))
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == COUNTED
    expected = reference_logprobs(references["demo"][0], ids + new)[len(ids) - 1 : -2].topk(3)
    for entry, values in zip(entries, expected.values.tolist(), strict=True):
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(values, abs=1e-3)
        assert entry.logprob == entry.top_logprobs[0].logprob


def test_a_stream_has_usage_only_when_asked_and_the_role_with_its_first_text(chat):
    plain = list(chat(stream=True))
    assert all(chunk.choices and not chunk.usage for chunk in plain)
    assert plain[0].choices[0].delta.to_dict() == {"role": "assistant", "content": "three"}
    assert "".join(chunk.choices[0].delta.content or "" for chunk in plain) == COUNTED
    assert [chunk.choices[0].finish_reason for chunk in plain[-2:]] == [None, "stop"]
    *chunks, last = chat(stream=True, stream_options={"include_usage": True})
    assert all(chunk.choices and not chunk.usage for chunk in chunks)
    assert (last.choices, last.usage.total_tokens) == ([], chat().usage.total_tokens)
    options = {"include_usage": True, "continuous_usage_stats": True}
    counts = [c.usage.completion_tokens for c in chat(stream=True, stream_options=options)]
    assert counts[:3] == [1, 2, 3]


def test_the_defaults_are_openais_and_null_is_absent(client, chat, complete):
    assert complete().usage.completion_tokens == 16
    unset = dict.fromkeys(("temperature", "top_p", "stop", "n", "logprobs", "max_tokens", "suffix"))
    harmless = {"user": "me", "extra_body": {"unheard_of": 1, "top_k": -1, "best_of": 1}}
    sample = functools.partial(complete, prompt="", seed=-1)
    assert sample(**unset, **harmless).choices == sample(temperature=1).choices != sample().choices
    cut = chat(max_completion_tokens=3, max_tokens=None)
    assert (cut.usage.completion_tokens, cut.choices[0].finish_reason) == (3, "length")
    unlimited = chat(extra_body={"min_tokens": 300}, logit_bias={"1": 100})  # It ends when it may.
    assert unlimited.usage.completion_tokens == 301


def test_lists_of_prompts_and_samples_come_in_order(complete, tokenizer):
    prompts = [PROMPT, "six, seven,"]
    as_ids = [tokenizer(prompt).input_ids for prompt in prompts]
    for given in (prompts, as_ids):
        reply = complete(prompt=given, n=2, max_tokens=1)
        texts = [(choice.index, choice.text) for choice in reply.choices]
        assert texts == list(enumerate([" four", " four", " eight", " eight"]))
        assert reply.usage.prompt_tokens == sum(map(len, as_ids))
        assert reply.usage.completion_tokens == 4


def test_a_seed_gives_the_same_samples_beside_others_and_in_a_stream(server, chat):
    sample = functools.partial(chat, temperature=3, seed=42, n=2, max_tokens=12)
    alone = [choice.message.content for choice in sample().choices]
    assert alone[0] != alone[1]
    with contextlib.closing(
        server.send(TEXT, ENDLESS | {"temperature": 1, "stream": True})
    ) as other:
        next(events(other.getresponse()))
        streamed = ["", ""]
        for chunk in sample(stream=True):
            streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == alone


def test_a_repeated_prompt_gets_the_seeds_next_sample(complete):
    def texts(**fields):
        reply = complete(temperature=5, seed=1, max_tokens=8, **fields)
        return [choice.text for choice in reply.choices]

    samples = texts(n=4)
    assert len(set(samples)) == 4
    assert texts() == samples[:1]
    assert texts(prompt=[PROMPT, "six", PROMPT])[::2] == samples[:2]
    assert texts(prompt=[PROMPT, PROMPT], n=2) == samples


def test_a_reply_that_is_cut_under_a_constraint_says_length(client, chat):
    class Answer(pydantic.BaseModel):
        word: str

    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(
            model="demo", messages=COUNT, response_format=Answer, max_tokens=3
        )
    tools = [{"type": "function", "function": {"name": "ab"}}]
    for fields in ({"tools": tools, "tool_choice": "required"}, {"extra_body": {"regex": "x{99}"}}):
        (choice,) = chat(max_tokens=3, **fields).choices
        assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
        *_, last = chat(max_tokens=3, stream=True, **fields)
        assert last.choices[0].finish_reason == "length"


def test_a_stop_string_is_held_back_and_given_up_at_the_limit(server):
    def pieces(**body):
        chunks = first_choice(server, prompt=PROMPT, stream=True, **body)
        return "".join(chunk["text"] for chunk in chunks), chunks[-1]["finish_reason"]

    assert pieces(stop=["ve, s"]) == (" four, fi", "stop")
    assert pieces(stop=["five sky", ""], max_tokens=3) == (" four, five", "length")


@pytest.mark.parametrize(("limit", "text"), [(20, "🙂🙂"), (6, "🙂\ufffd\ufffd")])
def test_two_streams_of_byte_tokens_give_whole_characters(server, limit, text):
    body = {"prompt": PROMPT, "regex": "🙂🙂", "max_tokens": limit}
    for connection in [server.send(TEXT, body | {"stream": True}) for _ in range(2)]:
        assert "".join(chunk["choices"][0]["text"] for chunk in answer(connection)[1]) == text
    whole = first_choice(server, logprobs=0, **body)
    assert (whole["text"], whole["logprobs"]["tokens"][0]) == (text, r"bytes:\xf0")


def test_text_parts_are_in_the_prompt_for_every_role(server, chat):
    def turn(role, *texts):
        return {"role": role, "content": [{"type": "text", "text": text} for text in texts]}

    messages = [
        turn("system", "A1", "A2"),
        turn("user", "B1"),
        turn("assistant", "C1", "C2"),
        *COUNT,
    ]
    ids = server.ask("/tokenize", {"messages": messages})[1]["tokens"]
    text = server.ask("/detokenize", {"tokens": ids})[1]["prompt"]
    places = [text.index(part) for part in ("A1", "A2", "B1", "C1", "C2")]
    assert places == sorted(places)
    assert chat(messages=messages, max_tokens=1).usage.prompt_tokens == len(ids)


def test_tokenising_equals_transformers(server, tokenizer):
    for special in (True, False):
        reply = server.ask("/tokenize", {"prompt": "Grüße 🙂", "add_special_tokens": special})[1]
        assert reply["tokens"] == tokenizer("Grüße 🙂", add_special_tokens=special).input_ids
    assert server.ask("/tokenize", {"messages": COUNT})[1]["tokens"] == chat_ids(tokenizer, COUNT)
    for path, body in [("/tokenize", {"prompt": 3}), ("/detokenize", {"tokens": [512]})]:
        status, reply = server.ask(path, body)
        assert (status, reply["error"]["param"]) == (400, *body)


def test_each_adapter_equals_its_merged_model_and_no_prefix_crosses(
    client, complete, references, tokenizer
):
    assert [model.id for model in client.models.list()] == list(references)
    assert client.models.retrieve("b").id == "b"
    ids = tokenizer("nine " + LONG).input_ids
    cached, firsts = [], set()
    for name in ("a", "b", "demo", "a"):
        salted = {"extra_body": {"cache_salt": "mine"}}
        reply = complete(model=name, prompt=ids, max_tokens=4, logprobs=2, **salted)
        model = references[name][0]
        new = reference_greedy(model, ids, 4)
        rated = reference_logprobs(model, ids + new)[len(ids) - 1 : -1]
        expected = rated.max(-1).values
        found = reply.choices[0].logprobs.token_logprobs
        assert (reply.model, found) == (name, pytest.approx(expected.tolist(), abs=1e-4))
        cached.append(reply.usage.prompt_tokens_details.cached_tokens)
        runner_up = min(reply.choices[0].logprobs.top_logprobs[0].values())
        assert runner_up == pytest.approx(float(rated[0].topk(2).values[1]), abs=1e-3)
        firsts.add(round(runner_up, 2))
    assert (cached, len(firsts)) == ([0, 0, 0, len(ids) - 1], 3)


def test_only_a_salted_request_is_told_what_was_cached_and_no_prefix_crosses_salts(
    complete, tokenizer
):
    ids, cached = tokenizer("eight " + LONG).input_ids, []
    for salt in (None, None, "one", "other", "one"):
        reply = complete(prompt=ids, max_tokens=1, extra_body={"cache_salt": salt})
        cached.append(reply.usage.prompt_tokens_details.cached_tokens)
    assert cached == [None, None, 0, 0, len(ids) - 1]


def test_the_metrics_count_a_cached_prompt_as_they_do_a_new_one(server, complete):
    def counts():
        until(server.is_idle)
        with contextlib.closing(server.send("/metrics")) as connection:
            lines = connection.getresponse().read().decode().splitlines()
        pairs = [line.split() for line in lines if re.match(r"\w+_(tokens|steps)_total ", line)]
        return collections.Counter({name: float(value) for name, value in pairs})

    changes = []
    for _ in range(2):
        before = counts()
        usage = complete(prompt="seven " + LONG, max_tokens=1).usage
        changes.append(counts() - before)
    assert changes[0] == changes[1]
    assert changes[0]["gemma_jax_prompt_tokens_total"] == usage.prompt_tokens


def test_a_wrapped_prompt_that_is_repeated_extended_or_changed_equals_a_cold_run(
    complete, references, tokenizer
):
    ids, model = tokenizer("ten " + LONG).input_ids, references["demo"][0]
    for prompt in (ids, ids, ids + ids[5:25], ids[:170] + ids[175:]):
        found = complete(prompt=prompt, max_tokens=1, logprobs=3).choices[0].logprobs.top_logprobs
        expected = reference_logprobs(model, prompt)[-1].topk(3).values.tolist()
        assert list(found[0].values()) == pytest.approx(expected, abs=1e-3)


def test_an_echo_rates_every_prompt_token_but_the_first_whatever_is_cached(
    server, references, tokenizer
):
    one, other = (tokenizer(LONG[:300] + end).input_ids for end in (" one", " nine"))
    for ids, limit in [(one, 1), (other, 0), (other, 1), (one, 0), (one[:1], 0)]:
        choice = first_choice(server, prompt=ids, echo=True, logprobs=1, max_tokens=limit)
        expected = reference_logprobs(references["demo"][0], ids)[range(len(ids) - 1), ids[1:]]
        first, *rest = choice["logprobs"]["token_logprobs"]
        assert (first, len(rest)) == (None, len(ids) - 1 + limit)
        assert rest[: len(ids) - 1] == pytest.approx(expected.tolist(), abs=1e-3)


def test_ids_get_a_bos_that_no_echo_shows_unless_they_decline_it(server, references, tokenizer):
    def rated(prompt, **fields):
        body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0, **fields}
        choice = first_choice(server, **body)
        found = choice["logprobs"]
        assert "".join(found["tokens"]) == choice["text"] == PROMPT
        assert all(map(PROMPT.startswith, found["tokens"], found["text_offset"]))
        assert len(found["text_offset"]) == len(found["top_logprobs"]) == len(bare)
        return found["token_logprobs"]

    def expected(ids):
        logprobs = reference_logprobs(references["demo"][0], ids)
        return pytest.approx(logprobs[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-3)

    bos, *bare = tokenizer(PROMPT).input_ids
    assert rated(bare) == expected([bos, *bare])
    for prompt in (bare, PROMPT):
        first, *rest = rated(prompt, add_special_tokens=False)
        assert (first, rest) == (None, expected(bare))


def test_offsets_count_the_prompt_plain_and_streamed(server):
    body = {"prompt": PROMPT, "echo": True, "logprobs": 1, "max_tokens": 4}
    whole, chunks = first_choice(server, **body), first_choice(server, stream=True, **body)
    assert whole["text"] == "".join(chunk["text"] for chunk in chunks) == PROMPT + " four, five,"
    for name in ("tokens", "text_offset"):
        assert [x for chunk in chunks for x in chunk["logprobs"][name]] == whole["logprobs"][name]
    tokens, offsets = whole["logprobs"]["tokens"], whole["logprobs"]["text_offset"]
    assert (tokens[0], offsets[0]) == ("<bos>", 0)
    assert all(map(whole["text"].startswith, tokens[1:], offsets[1:]))


@pytest.mark.parametrize("options", [{"temperature": 0.01, "top_p": 0.3}, {"choices": ["x"]}])
def test_logprobs_are_finite_however_few_tokens_are_allowed(server, options):
    body = {"prompt": PROMPT, "logprobs": 5, **options}  # The client refuses NaN and Infinity.
    for choice in (first_choice(server, **body), first_choice(server, stream=True, **body)[0]):
        assert len(choice["logprobs"]["top_logprobs"][0]) >= 5


@pytest.mark.parametrize("pushed", [" \n", *ENDS])
def test_json_is_whole_whatever_is_pushed(client, tokenizer, pushed):
    class Answer(pydantic.BaseModel):
        word: str = pydantic.Field(max_length=5)
        count: int = pydantic.Field(ge=0, le=9)

    texts = pushed if pushed.isspace() else [pushed]
    bias = {str(tokenizer.encode(text, add_special_tokens=False)[0]): 100 for text in texts}
    reply = client.chat.completions.parse(
        model="demo",
        messages=COUNT,
        response_format=Answer,
        logit_bias=bias,
        max_tokens=200,
        seed=0,
    )
    assert isinstance(reply.choices[0].message.parsed, Answer)
    assert "<e" not in reply.choices[0].message.content


@pytest.mark.parametrize("names", [["ab"], ["ab", "cd"]])
def test_streamed_calls_are_numbered_and_rebuilt_apart(client, chat, tokenizer, names):
    """With its ending tokens banned, the model makes calls until the limit."""
    options = {
        "tools": [{"type": "function", "function": {"name": name}} for name in names],
        "tool_choice": "required",
        "logit_bias": dict.fromkeys(map(str, tokenizer.convert_tokens_to_ids(ENDS)), -1000),
        "frequency_penalty": 20,
        "max_tokens": 300,
    }
    rebuilt, indexes = ChatCompletionStreamState(), []
    for chunk in chat(stream=True, **options):
        rebuilt.handle_chunk(chunk)
        indexes += [call.index for call in chunk.choices[0].delta.tool_calls or ()]
    calls = rebuilt.current_completion_snapshot.choices[0].message.tool_calls
    assert indexes == list(range(len(calls)))
    assert len({call.id for call in calls}) == len(calls) > 1
    assert {call.function.name for call in calls} == set(names)
    whole = chat(**options).choices[0].message.tool_calls
    assert [(c.id, c.function.arguments) for c in whole] == [(c.id, "{}") for c in calls]


def test_a_call_comes_back_with_its_arguments_as_text_and_goes_back_in(server, chat):
    city = {"type": "object", "properties": {"city": {"enum": ["Oslø"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
    named = {"type": "function", "function": {"name": "weather"}}
    (choice,) = chat(tools=tools, tool_choice=named, max_tokens=200).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert json.loads(call.function.arguments) == {"city": "Oslø"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    history = [*COUNT, choice.message.model_dump(), result]
    ids = server.ask("/tokenize", {"messages": history, "tools": tools})[1]["tokens"]
    prompt = server.ask("/detokenize", {"tokens": ids})[1]["prompt"]
    assert prompt.index('"arguments": {"city": "Oslø"}') < prompt.index("Rain")
    assert chat(messages=history, tools=tools, max_tokens=1).usage.prompt_tokens == len(ids)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else SCHEMA


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [2, -1]}, "prompt"),
        ({"prompt": [[2], [512]]}, "prompt"),
        ({"prompt": [2, 10**30]}, "prompt"),
        ({"prompt": COUNT}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": None}, "prompt"),
        ({"prompt": "\ud800"}, "prompt"),
        ({"prompt": ["a"] * 1025}, "prompt"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"logit_bias": {"512": 1}}, "logit_bias"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_completion_tokens": "3"}, "max_completion_tokens"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_completion_tokens"),
        ({"min_tokens": 17}, "min_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"n": 129}, "n"),
        ({"n": 0}, "n"),
        ({"logprobs": 33}, "logprobs"),
        ({"logprobs": 32, "n": 128, "max_tokens": 4000}, "logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"stop": list("x" * 65)}, "stop"),
        ({"stop": "x" * 1001}, "stop"),
        ({"stream": "yes"}, "stream"),
        ({"stream": True, "num_beams": 2}, "num_beams"),
        ({"draft": "demo"}, "draft"),
        ({"assistant_model": "demo"}, "assistant_model"),
        ({"tools": [{"name": "a"}]}, "tools"),
        ({"messages": COUNT, "tool_choice": "required"}, "tool_choice"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"lora_path": "."}, "lora_path"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "guided_json"),
        ({"json_schema": nested(101)}, "json_schema"),
        ({"json_schema": {"description": "x" * 256_000}}, "json_schema"),
        ({"messages": []}, "messages"),
        ({"messages": [2, 3]}, "messages"),
        ({"messages": [*COUNT, 3]}, "messages"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "messages"),
        ({"messages": COUNT, "logprobs": 2}, "logprobs"),
        ({"messages": COUNT, "min_tokens": "x"}, "min_tokens"),
        ({"messages": COUNT, "reasoning_effort": "high"}, "reasoning_effort"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_refused_under_the_clients_own_name(server, fields, param):
    path, usual = (CHAT, {}) if "messages" in fields else (TEXT, {"prompt": PROMPT})
    status, reply = server.ask(path, usual | fields)
    assert (status, reply["error"]["param"]) == (400, param)
    assert param in reply["error"]["message"]
    assert "new_tokens" not in reply["error"]["message"]


def test_a_generator_refuses_to_embed(server):
    status, body = server.ask("/v1/embeddings", {"input": "one"})
    assert status == 400
    assert "generates text" in body["error"]["message"]


def test_a_request_past_the_context_has_openais_code(chat):
    def saying(text):
        return {"messages": [{"role": "user", "content": text}]}

    for fields in ({"max_tokens": 4096}, saying("one " * 5000), saying("x" * 200_000)):
        with pytest.raises(openai.BadRequestError, match="context of 4,096") as raised:
            chat(**fields)
        assert raised.value.code == "context_length_exceeded"
        assert raised.value.code in str(raised.value)  # Where LangChain looks.


def test_a_bad_body_has_its_status_and_a_byte_order_mark_is_harmless(server):
    for body in (b"", b"[]", b'{"prompt": "a", "top_p": NaN}', b"\xff\xfe\xfd", b"[" * 100_000):
        assert server.ask(TEXT, body)[0] == 400
    assert server.ask(TEXT, b"", **{"Content-Length": str(MAX_BODY_BYTES + 1)})[0] == 413
    assert server.ask(TEXT, iter([b" " * (MAX_BODY_BYTES + 1)]))[0] == 413
    assert [server.ask(path)[0] for path in ("/v1/other", TEXT)] == [404, 405]
    assert server.ask(TEXT, b'\xef\xbb\xbf{"prompt": "a", "max_tokens": 0}')[0] == 200


def test_a_request_cannot_name_anything_to_open(server, references):
    for name in (str(references["a"][1]), gj.__path__[0] + "/demo"):
        status, reply = server.ask(TEXT, {"prompt": PROMPT, "model": name})
        assert (status, reply["error"]["code"]) == (404, "model_not_found")
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/x"
        image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
        assert server.ask(CHAT, {"messages": [image]})[0] == 400
        assert server.ask(CHAT, {"messages": COUNT, "json_schema": {"$ref": url}})[0] == 400
        assert select.select([bait], [], [], 0)[0] == []


def test_every_route_but_health_needs_the_key_and_so_would_a_new_one(server):
    for path in [*(route.path_format for route in ROUTES), "/v1/new", "/health/"]:
        for header in ("", "Bearer wrong", "Bearer é", server.key, f"Basic {server.key}"):
            for body in (None, {}):
                status = server.ask(path, body, Authorization=header)[0]
                assert (status == 401) == (path != "/health"), (path, header)


def test_other_sites_are_refused_unless_they_were_allowed(server):
    def ask(**headers):
        with contextlib.closing(server.send("/tokenize", {"prompt": "a"}, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.getheader("Access-Control-Allow-Origin")

    for host in ("site.example", "localhost.site.example:80", "127.0.0.1.site.example", "box", ""):
        assert ask(Host=host) == (403, None)
    for origin in ("https://site.example", "null", "http://localhost:3001"):
        assert ask(Origin=origin) == (403, None)
    for host in (f"LocalHost:{server.port}", "127.0.0.1", "[::1]:1", "gemma.example"):
        assert ask(Host=host) == (200, None)
    assert ask(Origin="http://localhost:3000") == (200, "http://localhost:3000")


def test_a_client_that_stops_reading_or_writing_delays_no_other(server, complete):
    body = ENDLESS | {"stream": True, "logprobs": 32, "n": 16, "echo": True, "max_tokens": 1}
    before = server.metric("gemma_jax_requests_total", route="completions", status="200")
    unread = server.send(TEXT, body | {"prompt": LONG})  # Megabytes, which fill the buffers.
    unfinished = server.send(TEXT, b"{", **{"Content-Length": "100"})
    response = unread.getresponse()
    until(server.is_idle)
    assert complete(max_tokens=2).choices[0].text == " four,"
    assert (
        server.metric("gemma_jax_requests_total", route="completions", status="200") == before + 1
    )
    assert len(list(events(response))) == 32
    unread.close()
    unfinished.close()


@pytest.mark.parametrize("backend", ["auto", "huggingface"])
def test_lm_eval_over_http_scores_with_one_bos(server, references, tokenizer, monkeypatch, backend):
    def logprob_of(text):
        ids = tokenizer(text).input_ids
        logprobs = reference_logprobs(references["demo"][0], ids)
        return float(logprobs[range(len(ids) - 1), ids[1:]].sum())

    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    tasks = [harness.choice, harness.rolling, harness.writing]
    remote = {"base_url": server.url + TEXT, "auth_token": server.key, "batch_size": 8}
    if backend == "huggingface":
        remote |= {"tokenizer_backend": backend, "tokenizer": harness.DEMO}
    theirs = harness.responses("local-completions", remote | {"model": "demo"}, tasks)
    ours = harness.responses(
        HarnessModel("demo", batch_size=1), None, [harness.choice, harness.writing]
    )
    assert theirs["writing"] == ours["writing"]
    expected = [logprob_of(row["question"] + " one") for row in harness.QUESTIONS]
    assert theirs["rolling"] == pytest.approx(expected, rel=1e-4)
    assert {is_greedy for _, is_greedy in ours["choice"]} == {True, False}
    for found, (logprob, is_greedy) in zip(theirs["choice"], ours["choice"], strict=True):
        assert found == (pytest.approx(logprob, rel=1e-4, abs=1e-4), is_greedy)


def test_a_small_soak_finds_no_fault_and_the_metrics_count_it(server):
    tokens, firsts = map(
        server.metric, ("gemma_jax_new_tokens_total", "gemma_jax_first_token_seconds_count")
    )
    assert soak.soak(server, requests=150, distinct=30, clients=8).faults == []
    assert server.metric("gemma_jax_new_tokens_total") > tokens + 150
    assert server.metric("gemma_jax_first_token_seconds_count") >= firsts + 150
    assert server.metric("gemma_jax_requests_total", status="499") > 0


def test_nothing_of_a_request_is_logged(server, log):
    secret = "secret \x1b[2J"
    server.ask(CHAT, {"messages": [{"role": secret, "content": secret}]})
    server.ask(CHAT, {"messages": [COUNT[0] | {secret: secret}], "max_tokens": 0})
    server.ask(TEXT + "?secret=%1b", {"prompt": secret, "model": secret})
    server.ask(TEXT, {"prompt": secret})
    with socket.create_connection(("127.0.0.1", server.port)) as raw:
        raw.sendall(secret.encode() + b"\r\n\r\n")
        assert b"400" in raw.recv(100)
    assert select.select([server.process.stdout], [], [], 0)[0] == []
    said = [line.split()[0] for line in log.read_text().splitlines()]
    assert set(said) <= {"Using", "Loading", "Compiling..."}
