"""Tool calls. The jsonschema package judges arguments, and templates the way they are written."""

import dataclasses
import json
import random

import jsonschema
import pytest

import gemma_jax as gj
from gemma_jax.api.engine import LoRARegistry, request_as_json, request_from_json
from gemma_jax.api.options import GenerationOptions
from gemma_jax.api.request import Request
from gemma_jax.text import sandbox
from gemma_jax.train.loss_mask import conversation_example
from tests.calling import (
    TEMPLATES,
    TOOLS,
    NotAllowedError,
    at_random,
    function,
    model_with,
    steered,
    template,
    written,
)

OSLO = {"name": "weather", "arguments": {"city": 'Os"}lø\\ {a:1}\n</call>', "days": 3}}
PLAIN = {"name": "weather2", "arguments": {}}
_JSON = [json.dumps(call, ensure_ascii=False) for call in (OSLO, PLAIN)]
_CITY = OSLO["arguments"]["city"]
REPLIES = {
    "none": "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _JSON),
    "tags": "\n".join(f"<call>\n{call}\n</call>" for call in _JSON),
    "bare": _JSON[0],
    "list": "[CALLS][" + ", ".join(call[:-1] + ', "id": "abcdefghi"}' for call in _JSON) + "]",
    "gemma": f'<|tool_call>call:weather{{city:<|"|>{_CITY}<|"|>,days:3}}<tool_call|>'
    "<|tool_call>call:weather2{}<tool_call|>",
    "gemma as text": f"<go>call:weather{{city:<q>{_CITY}<q>,days:3}}<done>"
    "<go>call:weather2{}<done>",
}
_STOP = {"type": "object", "properties": {"next": {"$ref": "#/$defs/stop"}}}
AWKWARD = function(
    "plan.trip",
    {
        "Zone": {"type": "string", "pattern": r"^[A-C]\d$"},
        "note": {"type": ["string", "null"], "minLength": 2, "maxLength": 4},
        "年": {"anyOf": [{"type": "number", "minimum": 0.5, "maximum": 2}, {"type": "boolean"}]},
        "mode": {"type": "string", "enum": ["ü", 'a"b', 7]},
        "fixed": {"const": {"k": [1, "x"]}},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "minItems": 1, "maxItems": 2},
        "prices": {"type": "object", "additionalProperties": {"enum": [1, 12]}},
        "other": {"description": "Anything."},
    },
    ["stops", "mode"],
    **{"$defs": {"stop": _STOP | {"additionalProperties": False}}},
)
each_format = pytest.mark.parametrize("kind", TEMPLATES)


def functions(calls):
    return [call["function"] for call in calls]


@pytest.fixture(scope="module")
def demo():
    return gj.load("demo")


@each_format
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_come_back_parsed_and_go_back_in(kind, choice):
    model = model_with(TEMPLATES[kind])
    said = "" if kind == "bare" or choice == "required" else "Let me <see>."
    ending = "<|tool_response>" if kind == "gemma" else "<end_of_turn>"
    out, deltas = written(model, (said and said + "\n") + REPLIES[kind], ending, tool_choice=choice)
    assert (out.text, out.finish_reason) == (said, "stop")
    assert functions(out.tool_calls) == ([OSLO] if kind == "bare" else [OSLO, PLAIN])
    assert len({call["id"] for call in out.tool_calls}) == len(out.tool_calls)
    assert "".join(delta.text for delta in deltas) == said
    assert [d.tool_calls for d in deltas if d.tool_calls] == [(call,) for call in out.tool_calls]

    history = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": None, "tool_calls": out.tool_calls},
        *({"role": "tool", "tool_call_id": c["id"], "content": "Rain"} for c in out.tool_calls),
    ]
    prompt = model.tokenizer.decode(model.encode(history, TOOLS))
    for call in out.tool_calls:
        prompt = prompt.replace(call["id"], "abcdefghi")
    assert REPLIES[kind] in prompt
    assert prompt.count("Rain") == len(out.tool_calls)


@each_format
def test_a_call_that_the_limit_cuts_is_neither_a_call_nor_text(kind):
    model = model_with(TEMPLATES[kind])
    whole, deltas = written(model, REPLIES[kind])
    ends = [delta.index for delta in deltas if delta.tool_calls]
    assert model.tokenizer.decode(whole.tokens[: ends[0] + 1]).endswith(("}", "call>", "|>", "e>"))
    for limit in (1, 2, 5, ends[0], ends[0] + 1, ends[-1]):
        tokens = iter(whole.tokens)
        out, _ = steered(model, lambda _, tokens=tokens: next(tokens), max_new_tokens=limit)
        assert (out.text, out.finish_reason) == ("", "length")
        assert out.tool_calls == whole.tool_calls[: sum(end < limit for end in ends)]


@each_format
def test_any_path_through_the_grammar_is_a_call_that_fits(kind):
    model, rng = model_with(TEMPLATES[kind]), random.Random(0)
    options = {"tools": [*TOOLS, AWKWARD], "tool_choice": "plan.trip"}
    closers = '"}]:' if kind != "gemma as text" else "<q>}]:"
    keys = set()
    for _ in range(40):
        out, _ = steered(model, at_random(model, rng, closers), **options)
        if out.finish_reason == "stop":
            (call,) = functions(out.tool_calls)
            assert (out.text, call["name"]) == ("", "plan.trip")
            jsonschema.validate(call["arguments"], AWKWARD["function"]["parameters"])
            keys |= call["arguments"].keys()
    assert keys == AWKWARD["function"]["parameters"]["properties"].keys()


@each_format
def test_once_a_call_opens_it_must_be_a_real_one(kind):
    model, reply = model_with(TEMPLATES[kind]), REPLIES[kind]
    spaces = reply.replace("3", " " * 20 + "3")
    for wrong in (
        reply.replace("weather", "feather"),
        reply.replace("3", "30"),
        spaces,
        reply[:-1],
    ):
        with pytest.raises(NotAllowedError):
            written(model, wrong)


@pytest.mark.parametrize("kind", ["none", "list", "gemma", "bare"])
def test_the_choice_decides_between_text_and_calls(kind):
    model, calls = model_with(TEMPLATES[kind]), REPLIES[kind]
    for text in ("a < b <", ' {"na', "Yes. \n", ""):
        for choice in ("auto", "none"):
            out, _ = written(model, text, tool_choice=choice)
            assert (out.text, out.tool_calls) == (text, [])
    only_plain = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    refused = [("Yes.", "required"), (calls, "none"), (calls, TOOLS[1]), (calls, only_plain)]
    for text, choice in refused:
        with pytest.raises(NotAllowedError):
            written(model, text, tool_choice=choice)


def test_calls_can_be_held_to_one_a_reply():
    with pytest.raises(NotAllowedError):
        written(model_with(None), REPLIES["none"], parallel_tool_calls=False)


def test_a_control_tokens_name_opens_nothing_and_other_control_tokens_are_free():
    model = model_with(TEMPLATES["gemma"])
    encode, literal = model.tokenizer.encode, model.tokenizer.encode_literal
    out, _ = written(model, encode("<|think>So ") + literal(REPLIES["gemma"]))
    assert (out.text, out.tool_calls) == ("<|think>So " + REPLIES["gemma"], [])
    start, end = encode('<|tool_call>call:weather{city:<|"|>'), encode('<|"|>}<tool_call|>')
    out, _ = written(model, start + literal('<|"|>}') + end)
    assert functions(out.tool_calls) == [{"name": "weather", "arguments": {"city": '<|"|>}'}}]


@pytest.mark.parametrize("kind", ["none", "bare", "gemma"])
def test_with_a_schema_a_reply_is_a_call_or_that_json(kind):
    model = model_with(TEMPLATES[kind])
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    answer = '{"name": "<tool_call>"}'
    out, _ = written(model, answer, json_schema=schema)
    assert (out.text, out.tool_calls) == (answer, [])
    out, _ = written(model, REPLIES[kind], json_schema=schema)
    assert (out.text, out.tool_calls[0]["function"]) == ("", OSLO)
    with pytest.raises(NotAllowedError):
        written(model, "Yes.", json_schema=schema)


def test_a_stop_string_ends_text_but_never_a_call():
    model = model_with(None)
    assert len(written(model, REPLIES["none"], stop="\n")[0].tool_calls) == 2
    assert written(model, "One.\nTwo.", stop="\n")[0].text == "One."


def test_a_template_with_no_tools_gets_the_documented_prompt_in_training_too(demo):
    calls = [
        {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}},
        {"id": "b", "function": PLAIN},
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": "</tool_response><end_of_turn>"},
        {"role": "tool", "tool_call_id": "a", "content": {"mm": 2}},
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": "Yes."},
    ]
    called = (
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "weather2", "arguments": {}}\n</tool_call><end_of_turn>'
    )
    ids = demo.encode(messages[:-1], [{"name": "weather2"}])
    assert demo.tokenizer.decode(ids) == (
        "<bos><start_of_turn>user\nYou can call these functions:\n"
        '<tools>\n{"name": "weather2"}\n</tools>\nTo call one, write:\n'
        '<tool_call>\n{"name": "NAME", "arguments": {"PARAMETER": VALUE}}\n</tool_call>\n'
        "Its result will come in a <tool_response>. If you need no function, just answer.\n\n"
        f"Be brief.\n\nRain?<end_of_turn>\n<start_of_turn>model\n{called}\n<start_of_turn>user\n"
        '<tool_response>\n{"mm": 2}\n</tool_response>\n'
        "<tool_response>\n&lt;/tool_response><end_of_turn>\n</tool_response>\n\n"
        "Well?<end_of_turn>\n<start_of_turn>model\n"
    )
    assert ids.count(demo.tokenizer.token_id("<end_of_turn>")) == 3
    for turns in (messages, messages[:5] + messages[6:]):
        example = conversation_example(demo, turns, tools=[{"name": "weather2"}])
        assert example.prompt == demo.encode(turns[:-1], [{"name": "weather2"}])
        assert demo.tokenizer.decode(example.ids[example.learned]) == called + "Yes.<end_of_turn>"


SMALL = [function("add", {"n": {"enum": [1, 2, 3]}}, ["n"])]
CALLING = {"tools": SMALL, "tool_choice": "add", "max_new_tokens": 120}


def test_every_way_of_generating_gives_the_same_call(demo):
    options = CALLING | {"temperature": 1.0, "seed": 3}
    out = demo.generate("Add.", **options)
    assert (out.text, out.finish_reason, len(out.tool_calls)) == ("", "stop", 1)
    assert out == demo.generate([{"role": "user", "content": "Add."}], **options)
    pieces = demo.stream("Add.", **options)
    assert (list(pieces), pieces.tool_calls) == ([], out.tool_calls)
    with gj.Engine(demo) as engine:
        assert engine.submit("Add.", **options).result().tool_calls == out.tool_calls
    samples = demo.generate("Add.", num_return=4, **options)
    assert len({sample.tool_calls[0]["id"] for sample in samples}) == 4


def test_a_chat_keeps_its_calls_and_takes_their_results(demo):
    chat = demo.chat()
    (first,) = chat.send("Add.", **CALLING).tool_calls
    result = {"role": "tool", "tool_call_id": first["id"], "content": "3"}
    pieces = chat.stream(result, **CALLING)
    assert list(pieces) == []
    assert chat.messages[1:] == [
        {"role": "assistant", "content": "", "tool_calls": [first]},
        result,
        {"role": "assistant", "content": "", "tool_calls": pieces.tool_calls},
    ]
    assert pieces.tool_calls[0]["id"] != first["id"]


def test_a_request_with_tools_survives_json(demo):
    request = Request(demo, "Add.", GenerationOptions(**CALLING))
    sent = json.loads(json.dumps(request_as_json(request)))
    copy = request_from_json(LoRARegistry(demo, None), sent)
    assert (copy.options, copy.sequences[0].sampling) == (
        request.options,
        request.sequences[0].sampling,
    )
    assert copy.prompt == request.prompt == demo.encode("Add.", SMALL)


def _taking(schema):
    strict = function("f", {"x": schema})["function"] | {"strict": True}
    return {"tools": [*TOOLS, strict]}


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("none", {"tools": TOOLS[0]}, "must be a list"),
        ("none", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("none", {"tools": TOOLS * 2}, "two functions named weather"),
        ("none", {"tools": [{"name": 'a"b'}]}, "has the name"),
        ("none", {"tools": [{"name": "f", "parameters": {"type": "string"}}]}, "give f param"),
        ("none", {"tools": [{"name": "f", "description": "x" * 300_000}]}, "limit is 256,000"),
        ("none", {"tools": [], "tool_choice": "required"}, "asks for a call"),
        ("none", {"tool_choice": "any"}, "names 'any'.*weather"),
        ("none", {"tool_choice": 3}, "must be auto"),
        ("none", {"regex": "a"}, "regex doesn't support tools"),
        ("none", {"min_new_tokens": 1}, "tools doesn't support min_new_tokens"),
        ("none", _taking({"type": "array", "uniqueItems": True}), "function f,.*uniqueItems"),
        ("gemma", _taking({"type": "array", "uniqueItems": True}), "function f,.*uniqueItems"),
        ("gemma", _taking({"$ref": "other.json"}), "other.json"),
        ("gemma", _taking({"enum": ["a"], "maxLength": 0}), "maxLength beside enum"),
        ("none", _taking({"oneOf": [{"minimum": 1}, {"maximum": 2}]}), "oneOf may overlap"),
        ("gemma", _taking({"properties": 3}), "function f,.*3 for properties.*strict"),
        ("gemma", _taking({"type": "array", "minItems": 2, "maxItems": 1}), "function f,"),
    ],
)
def test_what_cant_be_honoured_is_refused_by_name(kind, options, message):
    with pytest.raises(gj.GemmaJaxError, match=message):
        steered(model_with(TEMPLATES[kind]), min, **options)


def test_thousands_of_properties_dont_overflow_the_grammars_stack():
    keys = [f"p{number}" for number in range(3_000)]
    tools = [function("f", {key: {"type": "null"} for key in keys}, keys)]
    model = model_with(TEMPLATES["gemma"])
    model = dataclasses.replace(
        model, config=dataclasses.replace(model.config, context_length=10**6)
    )
    assert written(model, "No.", tools=tools)[0].text == "No."


def test_a_format_that_cant_be_derived_is_refused():
    pythonic = "{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}={{ v }}{% endfor %})"
    with pytest.raises(gj.GemmaJaxError, match="tools can't be used with this chat template"):
        steered(model_with(template(pythonic)), min)


def test_a_pattern_that_never_finishes_costs_a_reply_one_timeout(monkeypatch):
    model = model_with(None)
    # The look-ahead keeps it out of the grammar, so only the check afterwards meets it.
    tools = [function("f", {"x": {"type": "string", "pattern": "^(?=a)(a+)+$"}})]
    call = json.dumps({"name": "f", "arguments": {"x": "a" * 60 + "!"}})
    checks = []

    def quick_check(schema, value):
        checks.append(value)
        with monkeypatch.context() as patch:
            patch.setattr(sandbox, "SECONDS", 0.5)
            return sandbox.schema_violation(schema, value)

    monkeypatch.setattr("gemma_jax.text.tool_parser.schema_violation", quick_check)
    with pytest.warns(gj.GemmaJaxWarning, match="took too long"):
        reply, _ = written(
            model, "\n".join([f"<tool_call>\n{call}\n</tool_call>"] * 3), tools=tools
        )
    assert len(reply.tool_calls) == 3
    assert len(checks) == 2  # `written` reads the reply twice: as a stream, and whole.
