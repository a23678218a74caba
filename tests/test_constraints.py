"""Constrained output, judged by the jsonschema package and by `re`."""

import dataclasses
import json
import re

import jsonschema
import pydantic
import pytest

import gemma_jax as gj
from gemma_jax.api.options import GenerationOptions
from gemma_jax.text.tokenizer import Tokenizer
from gemma_jax.text.vocabulary import sentencepiece_proto
from tests.calling import model_with, written

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "年齢": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["ü", "🙂", 'a"b']}, "maxItems": 2},
    },
    "required": ["name", "年齢", "tags"],
    "additionalProperties": False,
}
HOT = {"temperature": 50.0, "seed": 0, "num_return": 8, "max_new_tokens": 200}


@pytest.fixture(scope="module")
def demo():
    return gj.load("demo")


def test_json_fits_its_schema_when_every_token_is_as_likely_as_another(demo):
    outs = demo.generate("Who?", json_schema=PERSON, **HOT)
    for out in outs:
        assert out.finish_reason == "stop"
        jsonschema.validate(json.loads(out.text), PERSON)
    assert len({out.text for out in outs}) == 8


@pytest.mark.parametrize("regex", [r"\d{3}-[\w.]{2}/x", r"(да|нет) \p{Han}?", r"^<eos>\n[^a]$"])
def test_text_matches_its_regex(demo, regex):
    in_python = regex.replace(r"\p{Han}", r"[\u2e80-\U0003ffff]")
    for out in demo.generate("Who?", regex=regex, **HOT):
        assert out.finish_reason == "stop"
        assert re.fullmatch(in_python, out.text)


def test_top_k_samples_among_fewer_allowed_tokens_than_k(demo):
    choices = [" yes", "no", 'é"\\\x7f\n', "🙂"]
    texts = set()
    for seed in range(4):
        outs = demo.generate("Who?", choices=choices, top_k=100, **HOT | {"seed": seed})
        texts |= {out.text for out in outs}
    assert texts == set(choices)


def test_white_space_cant_run_on_even_if_the_schema_allows_it(demo):
    class Answer(pydantic.BaseModel):
        value: bool

    loosened = Answer.model_json_schema() | {"x-guidance": {"whitespace_pattern": r"\s+"}}
    spaces = [i for i in range(512) if demo.tokenizer.decode([i]).isspace()]
    options = {"logit_bias": dict.fromkeys(spaces, 100), "max_new_tokens": 60}
    for schema in (Answer, loosened):
        text = demo.generate("Who?", json_schema=schema, **options).text
        assert re.match(r'\s{0,9}\{\s{1,9}"value"\s{1,9}:\s{1,9}(true|false)', text)


def test_each_ending_token_waits_until_the_json_is_whole(demo):
    assert len(demo.stop_ids) == 2
    for stop in demo.stop_ids:
        schema = {"type": "string", "minLength": 3, "maxLength": 8}
        out = demo.generate("Who?", json_schema=schema, logit_bias={stop: 100})
        assert out.tokens[-1] == stop
        jsonschema.validate(json.loads(out.text), schema)


def test_constrained_and_free_requests_share_a_batch_and_change_nothing(demo):
    common = {"temperature": 1.0, "seed": 5, "max_new_tokens": 40}
    kinds = [{}, {"json_schema": PERSON}, {"regex": "[a-z ]{20}"}, {"presence_penalty": 2}] * 2
    prompts = [f"Story {number}:" for number in range(8)]
    with gj.Engine(demo) as engine:
        sent = [engine.submit(p, **common, **kind) for p, kind in zip(prompts, kinds, strict=True)]
        texts = ["".join(request) for request in sent]
    for prompt, kind, request, text in zip(prompts, kinds, sent, texts, strict=True):
        alone = demo.generate(prompt, **common, **kind)
        assert (request.result().tokens, text) == (alone.tokens, alone.text)


def test_a_chat_and_a_stream_take_a_constraint(demo):
    assert demo.chat().send("Hello", choices=["Oslo"]).text == "Oslo"
    assert "".join(demo.stream("Hello", regex="a{3}é")) == "aaaé"


def test_a_tokenizer_that_adds_a_leading_space_still_spells_what_is_dictated(demo):
    files = demo.tokenizer.files()
    proto = sentencepiece_proto(files["tokenizer.model"])
    proto.normalizer_spec.add_dummy_prefix = True
    tokenizer = Tokenizer(files | {"tokenizer.model": proto.SerializeToString()})
    spaced = dataclasses.replace(demo, tokenizer=tokenizer)
    for text in ("the end", " the end"):
        assert spaced.chat().send("Hello", choices=[text]).text == text


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


def chained(count):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(count)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(count): {"type": "null"}}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"oneOf": [{"const": 1}, {"const": 1.0}]}}, "oneOf may overlap"),
        ({"json_schema": {"type": "json_schema", "json_schema": {"type": "null"}}}, "must be"),
        ({"json_schema": "{type"}, "isn't valid JSON"),
        ({"json_schema": {"const": {1}}}, "plain JSON"),
        ({"json_schema": nested(101)}, "nested over 100"),
        ({"json_schema": "[" * 100_000}, "nested over 100"),
        ({"json_schema": {"title": "x" * 300_000}}, "the limit is 256,000"),
        ({"json_schema": chained(7_000)}, r"7,001 different \$refs"),
        ({"json_schema": {"properties": dict.fromkeys(range(2_001), True)}}, "2,001 optional"),
        ({"json_schema": {"maximum": 10**400}}, "can't be read"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "no text"),
        ({"choices": "yes"}, "must be a list"),
        ({"choices": []}, "must be a list"),
        ({"choices": ["a"], "regex": "a"}, "regex doesn't support choices"),
        ({"regex": "ab", "stop": "b"}, "regex doesn't support stop"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"regex": "a", "num_beams": 2}, "num_beams doesn't support regex"),
    ],
)
def test_what_cant_be_enforced_is_refused_by_name(demo, options, message):
    with pytest.raises(gj.GemmaJaxError, match=message):
        demo.check("Who?", **options)


def test_a_schema_as_deep_as_the_limit_is_taken(demo):
    demo.check("Who?", json_schema=nested(99))
    demo.check("Who?", json_schema=chained(330))


def test_a_one_of_whose_branches_exclude_each_other_is_enforced(demo):
    schema = {"oneOf": [{"const": 1}, {"enum": [2, 3]}, {"type": "null"}]}
    outs = demo.generate("Who?", json_schema=schema, **HOT)
    assert {json.loads(out.text) for out in outs} <= {1, 2, 3, None}


def test_an_object_of_many_optional_properties_can_be_written():
    schema = {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(700)}}
    text = '{"p3": 1, "p699": 2}'
    assert written(model_with(None), text, tools=None, json_schema=schema)[0].text == text


@pytest.mark.parametrize(
    ("response_format", "schema"),
    [
        ({"type": "json_object", "schema": PERSON}, PERSON),
        ({"type": "json_schema", "schema": PERSON, "name": "person"}, PERSON),
        ({"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}, PERSON),
        ({"format": {"type": "json_schema", "name": "person", "schema": PERSON}}, PERSON),
        ({"type": "json_schema", "json_schema": {"name": "anything"}}, {"type": "object"}),
        ({"type": "json_object"}, {"type": "object"}),
    ],
)
def test_each_spelling_of_a_response_format_gives_its_schema(response_format, schema):
    assert json.loads(GenerationOptions(json_schema=response_format).json_schema) == schema
