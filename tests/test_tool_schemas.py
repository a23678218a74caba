"""The schemas that agents send. The jsonschema package says which arguments fit."""

import datetime
import json
import random
from typing import Literal

import jsonschema
import pydantic
import pytest

import gemma_jax as gj
from gemma_jax.data.record import Fields
from gemma_jax.data.rows import read_example
from gemma_jax.train.loss_mask import conversation_example
from tests.calling import TEMPLATES, NotAllowedError, function, model_with, written

pytestmark = pytest.mark.filterwarnings("ignore:A tool call breaks")
each_notation = pytest.mark.parametrize("kind", ["none", "gemma", "gemma as text"])


def in_gemmas_notation(value, quote):
    if isinstance(value, str):
        return quote + value + quote
    if isinstance(value, dict):
        members = (f"{key}:{in_gemmas_notation(item, quote)}" for key, item in value.items())
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(in_gemmas_notation(item, quote) for item in value) + "]"
    return json.dumps(value)


def call_text(kind, arguments):
    if kind == "gemma":
        return "<|tool_call>call:f" + in_gemmas_notation(arguments, '<|"|>') + "<tool_call|>"
    if kind == "gemma as text":
        return "<go>call:f" + in_gemmas_notation(arguments, "<q>") + "<done>"
    call = json.dumps({"name": "f", "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def called(kind, parameters, arguments, strict=False):
    """The call of a model that wants to write `arguments`, or None if the grammar forbids it."""
    tools = [{"name": "f", "parameters": parameters, "strict": strict}]
    try:
        out, _ = written(model_with(TEMPLATES[kind]), call_text(kind, arguments), tools=tools)
    except NotAllowedError:
        return None
    (call,) = out.tool_calls
    assert call["function"]["arguments"] == arguments
    return call


def taking(schema):
    return function("f", {"x": schema}, ["x"])["function"]["parameters"]


KEYS = ["a", "b", "ab", "two words", "src/x.py", "og:title", "q[0]", "é"]
SCALARS = [None, True, False, 0, 1, 2, -3, 12, 0.5, 2.25, 1e-05, "", "a", "ab", "b a", 'é"\n']
BOUNDS = [
    *({"type": kind} for kind in ("string", "number", "integer", "array", "object")),
    *({"type": ["string", "null"]}, {"minimum": 0}, {"exclusiveMaximum": 2}, {"multipleOf": 2}),
    *({"minLength": 1}, {"maxLength": 2}, {"pattern": "^a|a$"}, {"pattern": "^(?!b)"}),
    *({"minItems": 1}, {"maxItems": 2}, {"uniqueItems": True}, {"minProperties": 1}),
    *({"format": "uri"}, {"additionalProperties": False}, {"$ref": "#/$defs/tree"}),
]
TREE = {"items": {"$ref": "#/$defs/tree"}, "properties": {"a": {"type": "integer"}}}


def random_value(rng, depth=2):
    shape = rng.choice(["scalar", "list", "dict"]) if depth else "scalar"
    if shape == "list":
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if shape == "dict":
        return {key: random_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(4))}
    return rng.choice(SCALARS)


def random_schema(rng, depth=2):
    def inner():
        return random_schema(rng, depth - 1)

    composed = [
        lambda: {"enum": [random_value(rng, 1) for _ in range(4)]},
        lambda: {"properties": {key: inner() for key in rng.sample(KEYS, 4)}},
        lambda: {"required": rng.sample(KEYS, 1)},
        lambda: {rng.choice(["items", "additionalProperties", "not"]): inner()},
        lambda: {"patternProperties": {"^a": inner()}},
        lambda: {rng.choice(["anyOf", "allOf", "oneOf", "prefixItems"]): [inner(), inner()]},
        lambda: {rng.choice(["anyOf", "allOf"]): [inner(), inner()]},
    ]
    schema = {}
    for _ in range(rng.randint(1, 2)):
        schema |= rng.choice(composed)() if depth and rng.random() < 0.7 else rng.choice(BOUNDS)
    return schema


def check_random_schemas(kind, seeds):
    """Gives how many calls were valid, were forbidden and were reported."""
    counts = {"valid": 0, "forbidden": 0, "reported": 0}
    for seed in seeds:
        rng = random.Random(seed)
        parameters = taking(random_schema(rng)) | {"$defs": {"tree": TREE}}
        fits = jsonschema.Draft202012Validator(parameters).is_valid
        calls = [{"x": random_value(rng)} for _ in range(60)]
        for arguments in [*filter(fits, calls)][:3]:
            call = called(kind, parameters, arguments)
            assert call and "error" not in call, (seed, parameters, arguments)
            counts["valid"] += 1
        for arguments in [each for each in calls if not fits(each)][:3]:
            call = called(kind, parameters, arguments)
            counts["reported" if call else "forbidden"] += 1
            if call:
                assert "error" in call, (seed, parameters, arguments)
                with pytest.raises(gj.GemmaJaxError, match="take strict out"):
                    called(kind, parameters | {"format": None}, arguments, strict=True)
    return counts


@each_notation
def test_a_valid_call_is_never_forbidden_and_any_other_is_forbidden_or_reported(kind):
    assert min(check_random_schemas(kind, range(25)).values()) > 3


@each_notation
@pytest.mark.parametrize("strict", [False, True])
def test_arguments_come_in_any_order_but_none_is_missing_or_unknown(kind, strict):
    parameters = function("f", {key: {"type": "integer"} for key in "abc"}, "b")
    parameters = parameters["function"]["parameters"]
    for keys in ("b", "ba", "cba", "acb"):
        assert called(kind, parameters, dict.fromkeys(keys, 1), strict)
    for keys in ("", "ac", "bd"):
        assert not called(kind, parameters, dict.fromkeys(keys, 1), strict)


@each_notation
@pytest.mark.parametrize("listed", [{}, {"properties": {}}, {"properties": {"a": {}}}])
def test_an_open_object_takes_any_keys(kind, listed):
    free = dict.fromkeys(KEYS, 1) | {"http://host:80/": [1], "12:30": "a"}
    assert called(kind, taking({"type": "object"} | listed), {"x": free})


@each_notation
def test_an_object_of_hundreds_of_properties_takes_them_in_any_order(kind):
    parameters = {"properties": {f"p{i}": {"type": "integer"} for i in range(700)}}
    assert called(kind, parameters | {"required": ["p500"]}, {"p699": 1, "p3": 2, "p500": 3})
    assert not called(kind, parameters | {"required": ["p500"]}, {"p699": 1})


@each_notation
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string", "format": "uri"}, "wiki/Köln"),
        ({"type": "string", "format": "date-time"}, datetime.datetime(2024, 2, 29).isoformat()),
        ({"type": "string", "nullable": True}, None),
        ({"type": "number", "multipleOf": 0.01}, 19.99),
        ({"type": "number", "minimum": 0}, 1e-05),
        ({"type": "integer", "maximum": 1.7e308}, 7),
    ],
)
def test_what_tools_expect_is_allowed(kind, schema, value):
    assert "error" not in called(kind, taking(schema), {"x": value})


@each_notation
def test_a_date_is_a_date(kind):
    assert not called(kind, taking({"type": "string", "format": "date"}), {"x": "2024-04-31"})


def test_a_call_that_breaks_its_schema_says_how():
    with pytest.warns(UserWarning, match="breaks a part of its schema"):
        call = called("none", taking({"uniqueItems": True}), {"x": [1, 1]})
    assert call["error"] == "$.x: [1, 1] has non-unique elements"


@pytest.mark.parametrize("schema", [{"type": "dict"}, {"$ref": "other.json"}, {"properties": 3}])
def test_a_schema_that_isnt_valid_doesnt_fail_the_request(schema):
    with pytest.warns(UserWarning, match="checked only by the grammar"):
        assert "error" not in called("gemma", taking(schema), {"x": {"a": 1}})


def test_the_check_opens_no_url(tmp_path):
    other = tmp_path / "other.json"
    other.write_text('{"type": "string"}')
    with pytest.warns(UserWarning, match="checked only by the grammar"):
        assert "error" not in called("none", taking({"$ref": other.as_uri()}), {"x": 1})


def test_a_schema_too_large_for_a_grammar_is_only_checked():
    unions = [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(30)]
    assert "error" in called("none", taking({"allOf": unions}), {"x": {}})


def test_definitions_that_intersect_without_end_dont_overflow_the_grammars_stack():
    rings = {
        f"{size}-{i}": {"prefixItems": [True] * 15 + [{"$ref": f"#/$defs/{size}-{(i + 1) % size}"}]}
        for size in (17, 19)
        for i in range(size)
    }
    both = {"allOf": [{"$ref": "#/$defs/17-0"}, {"$ref": "#/$defs/19-0"}], "title": "x" * 50_000}
    assert called("none", taking(both) | {"$defs": rings}, {"x": [1]})


class Address(pydantic.BaseModel):
    street: str
    forward_to: "Address | None" = None


class Parcel(pydantic.BaseModel):
    to: Address
    speed: Literal["express", "cheap"] | None = None
    boxes: Literal[11, 22]
    label: Address | Literal["blank"]


def test_a_template_that_reads_no_references_is_shown_what_they_hold():
    shown = (
        "{% macro show(s) %}({{ s.type }}{{ '?' if s.nullable }}{{ s.description }}"
        "{{ s.enum if s.type == 'string' }}{% for k, y in (s.properties or {}).items() %}"
        " {{ k }}{{ show(y) }}{% endfor %}){% endmacro %}"
        "{% for t in tools or [] %}{{ t.function.name }}"
        "{{ show(t.function.parameters) }}{% endfor %}"
    )
    tools = [{"name": "send", "parameters": Parcel.model_json_schema()}]
    model = model_with(TEMPLATES["gemma"].replace("{{ tools | tojson }}", shown))
    prompt = model.tokenizer.decode(model.encode("Go.", tools))
    assert " to(object street(string) forward_to(object?))" in prompt
    assert " speed(string?['express', 'cheap']) boxes(integerOne of [11, 22].)" in prompt
    assert "blank" in prompt
    whole = model_with(TEMPLATES["gemma"])
    assert json.dumps(tools[0]) in whole.tokenizer.decode(whole.encode("Go.", tools))


@pytest.mark.parametrize("key", ["parameters", "input_schema", "inputSchema"])
def test_training_and_generation_show_a_tool_alike(key):
    model, tools = model_with(TEMPLATES["tags"]), [{"name": "f", key: taking({})}]
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "No."}]
    row = read_example(Fields({"messages": messages, "tools": json.dumps(tools)}), False)
    example = conversation_example(model, row.messages, tools=row.tools)
    assert example.prompt == model.encode("Go.", tools)
    assert example.prompt == model.encode("Go.", [function("f", {"x": {}}, ["x"])])
