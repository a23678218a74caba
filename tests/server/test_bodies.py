"""No body, however wrong, is a fault of the server's."""

import json
import tracemalloc

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from benchmarks.soak import CHAT, TEXT
from gemma_jax.api.embedding import EmbeddingOptions
from gemma_jax.api.options import GenerationOptions
from gemma_jax.server.app import ROUTES
from gemma_jax.server.options import MAX_BODY_DEPTH, MAX_BODY_VALUES
from tests import embedders

EMBEDDINGS = "/v1/embeddings"
SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/b"}, "c": {"anyOf": [{"enum": ["d"]}, {"type": "null"}]}},
    "required": ["a"],
    "$defs": {"b": {"type": "array", "items": {"type": "string", "maxLength": 2}}},
}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "F", "parameters": SCHEMA}}]
CALL = {"id": "i", "type": "function", "function": {"name": "f", "arguments": '{"a": []}'}}
MESSAGES = [
    {"role": "system", "content": "one"},
    {"role": "user", "content": [{"type": "text", "text": "two"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "i", "content": "three"},
]
ASKED = [{"role": "user", "content": "one"}]
NAMED = {"type": "function", "function": {"name": "f"}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
# With no new tokens, nothing is compiled.
GOOD = [
    (CHAT, {"max_tokens": 0, "messages": MESSAGES, "tools": TOOLS, "tool_choice": NAMED}),
    (CHAT, {"max_tokens": 0, "messages": ASKED, "response_format": FORMAT, **STREAMED}),
    (TEXT, {"max_tokens": 0, "prompt": ["a", [2, 3]], "stop": ["b"], "logit_bias": {"3": 1}}),
    (TEXT, {"max_tokens": 0, "prompt": "a", "choices": ["b", "c"], "echo": True}),
    ("/tokenize", {"messages": MESSAGES, "tools": TOOLS}),
    ("/tokenize", {"prompt": "a", "add_special_tokens": False}),
    ("/detokenize", {"tokens": [2, 3]}),
    (EMBEDDINGS, {"input": ["a", [2, 3]], "dimensions": 8}),
]
OURS = ["model", "stream", "stream_options", "echo", "logprobs", "prompt", "messages", "cache_salt"]
OURS += ["add_special_tokens", "reasoning_effort", "chat_template_kwargs", "encoding_format"]
OPTIONS = [*GenerationOptions.specs(), *GenerationOptions.RENAMED, *EmbeddingOptions.specs()]
INNER = ["type", "role", "content", "text", "name", "function", "arguments", "refusal", "strict"]
INNER += ["schema", "$ref", "allOf", "oneOf", "const", "format", "pattern", "additionalProperties"]
INFINITY = "1e999"  # JSON allows this number, and Python reads it as infinity.

scalars = st.sampled_from(
    [None, True, -1, 0, 0.5, 10**400, INFINITY, "", "\ud800", "\0", "#", "object", "[" * 3000]
)
deep = st.sampled_from([60, MAX_BODY_DEPTH - 10]).map(lambda n: json.loads("[" * n + "]" * n))
values = st.recursive(
    scalars | deep,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from([*INNER, "", "\ud800"]), inner, max_size=2)
    ),
    max_leaves=3,
)


def places(value, path=()):
    """The path to each value inside, and to a new entry in each list and object."""
    if path:
        yield path
    if isinstance(value, dict | list):
        yield (*path, None)
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


@st.composite
def damaged(draw, good):
    body = json.loads(json.dumps(good))
    *parents, key = draw(st.sampled_from([(None,), *places(body)]))
    holder = body
    for parent in parents:
        holder = holder[parent]
    if key is None and isinstance(holder, list):
        holder.append(draw(values))
    else:
        new_keys = st.sampled_from(INNER if parents else OURS + OPTIONS)
        holder[draw(new_keys) if key is None else key] = draw(values)
    if "max_tokens" in good:
        body["max_tokens"] = body["max_tokens"] or 0
    return json.dumps(body).replace(f'"{INFINITY}"', INFINITY).encode()


@pytest.fixture(scope="module")
def generator(serving):
    with serving("--batch-size=1", "--warm-up=0") as server:
        yield server


@pytest.fixture(scope="module")
def embedder(serving):
    with serving("--model", embedders.folder(), "--warm-up=0") as server:
        yield server


def test_each_route_that_takes_a_body_has_a_good_one_here(generator, embedder):
    assert {path for path, _ in GOOD} == {route.path for route in ROUTES if "POST" in route.methods}
    for path, body in GOOD:
        status, reply = (embedder if path == EMBEDDINGS else generator).ask(path, body)
        assert status == 200, reply


@pytest.mark.parametrize(
    "fields",
    [
        {
            "messages": [
                *MESSAGES[:2],
                MESSAGES[2] | {"tool_calls": [CALL | {"id": []}]},
                MESSAGES[3],
            ]
        },
        {"messages": [*MESSAGES[:3], MESSAGES[3] | {"tool_call_id": [[]]}]},
        {"messages": ASKED, "json_schema": {"maximum": 10**400}},
    ],
)
def test_an_id_that_is_a_list_or_a_number_past_any_float_is_refused(generator, fields):
    assert generator.ask(CHAT, fields)[0] == 400


@pytest.mark.parametrize(("path", "good"), GOOD, ids=[path for path, _ in GOOD])
@settings(max_examples=100, phases=[Phase.generate])
@given(data=st.data())
def test_a_wrong_value_at_any_depth_is_answered_or_refused(generator, embedder, path, good, data):
    server = embedder if path == EMBEDDINGS else generator
    status, reply = server.ask(path, data.draw(damaged(good)))
    assert status in (200, 400) or reply["error"]["code"] == "model_not_found", reply


def test_no_value_of_any_field_is_a_fault_of_the_servers(generator):
    wrong = (True, -1, 0.5, 10**400, "", "\ud800", [], [[]], [None], {}, {"type": []}, [{}])
    for path, usual in ((TEXT, {"prompt": "one"}), (CHAT, {"messages": ASKED})):
        for name in (*GenerationOptions.specs(), "response_format", *OURS):
            for value in wrong:
                status, reply = generator.ask(path, usual | {"max_new_tokens": 0, name: value})
                assert status in (200, 400, 404), (name, value, reply)


def test_nesting_is_refused_before_it_can_exhaust_the_stack(generator):
    for depth in (MAX_BODY_DEPTH, *range(900, 1000, 10)):
        body = b'{"messages": [{"content": %b}]}' % (b"[" * depth + b"]" * depth)
        status, reply = generator.ask(CHAT, body)
        assert status == 400
        assert "nested over" in reply["error"]["message"]


def test_brackets_and_quotes_in_a_string_are_only_text(generator):
    for text in ("[" * 200, '"[' * 200, '\\"[' * 200, '""' * MAX_BODY_VALUES):
        body = {"user": "\\", "unknown": text, "prompt": "one", "max_tokens": 0}
        assert generator.ask(TEXT, body)[0] == 200


@pytest.mark.parametrize("prompt", [b'"a"', b"[2]", b"{}"])
def test_millions_of_prompts_are_refused_without_being_parsed(generator, prompt):
    body = b'{"prompt": [%b"a"]}' % ((prompt + b",") * 3_000_000)
    tracemalloc.start()
    try:
        status, reply = generator.ask(TEXT, body)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (status, "Split the request" in reply["error"]["message"]) == (400, True)
    assert peak < 8 * len(body)
