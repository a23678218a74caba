"""Small templates with tools, and replies that are steered through a grammar with no model run."""

import dataclasses
import functools
import json
from types import SimpleNamespace

import numpy as np

import gemma_jax as gj
from gemma_jax.api.options import GenerationOptions
from gemma_jax.api.request import Request
from gemma_jax.engine.sequence import SampledToken
from gemma_jax.text.tokenizer import Tokenizer


def function(name, properties, required=(), **more):
    parameters = {"type": "object", "properties": properties, "required": list(required), **more}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


_CITY, _DAYS = {"type": "string", "maxLength": 30}, {"type": "integer", "minimum": 1, "maximum": 9}
TOOLS = [function("weather", {"city": _CITY, "days": _DAYS}, ["city"]), function("weather2", {})]


def template(calls, after_calls="<end_of_turn>\n", head=""):
    return (
        head + "{{ bos_token }}{{ tools | tojson }}{% for m in messages %}"
        "<start_of_turn>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}"
        "{% for c in m.tool_calls %}{% set f = c.function %}" + calls + "{% endfor %}"
        "{{ " + json.dumps(after_calls) + " }}{% else %}<end_of_turn>\n{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>assistant\n{% endif %}"
    )


def _gemma(opening, quote, closing, ending):
    value = (
        "{% macro v(x) %}{% if x is string %}Q{{ x }}Q{% elif x is mapping %}{{ '{' }}"
        "{% for k, y in x | dictsort %}{{ k }}:{{ v(y) }}{{ '' if loop.last else ',' }}{% endfor %}"
        "}{% elif x is sequence %}[{% for y in x %}{{ v(y) }}{{ '' if loop.last else ',' }}"
        "{% endfor %}]{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
        "{% for m in messages if m.role == 'tool' and not m.name %}"
        "{{ raise_exception('A result needs a name') }}{% endfor %}"
    )
    call = opening + "call:{{ f.name }}{{ v(f.arguments) }}" + closing
    return template(call, ending, value.replace("Q", quote))


_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
TEMPLATES = {
    "none": None,
    "tags": template("{{ '' if loop.first else '\\n' }}<call>\n" + _OBJECT + "}\n</call>"),
    "bare": template("{{ raise_exception('One') if not loop.first }}" + _OBJECT + "}"),
    "list": template(
        "{{ raise_exception('Nine') if c.id | length != 9 or not c.id.isalnum() }}"
        "{{ '[CALLS][' if loop.first else ', ' }}" + _OBJECT + ', "id": "{{ c.id }}"}',
        "]<end_of_turn>\n",
    ),
    "gemma": _gemma("<|tool_call>", '<|"|>', "<tool_call|>", "<|tool_response>"),
    "gemma as text": _gemma("<go>", "<q>", "<done>", "<end_of_turn>\n"),
}
_CONTROLS = ("[CALLS]", "<|tool_call>", '<|"|>', "<tool_call|>", "<|tool_response>", "<|think>")


@functools.cache
def model_with(source, controls=_CONTROLS):
    """The demo with more tokens than its weights have, so it can't be run."""
    demo = _demo()
    files, size = demo.tokenizer.files(), demo.config.vocab_size
    added = {size + i: {"content": name, "special": True} for i, name in enumerate(controls)}
    settings = json.loads(files["tokenizer_config.json"]) | {"added_tokens_decoder": added}
    files["tokenizer_config.json"] = json.dumps(settings).encode()
    if source:
        files["chat_template.jinja"] = source.encode()
    config = dataclasses.replace(demo.config, vocab_size=size + len(controls), context_length=2**16)
    return dataclasses.replace(demo, tokenizer=Tokenizer(files), config=config)


@functools.cache
def _demo():
    return gj.load("demo")


def steered(model, choose, **options):
    """The completion, and the deltas of its stream. `choose` gets the ids that are allowed."""
    checked = GenerationOptions.of({"tools": TOOLS, "max_new_tokens": 400} | options)
    request = Request(model, model.encode("Hello", checked.tools), checked)
    request.start(SimpleNamespace(add=lambda sequence: None))
    (sequence,) = request.sequences
    reader, deltas = request.reader(sequence), []
    while not request.done:
        bits = np.unpackbits(sequence.constraint.allowed.view(np.uint8), bitorder="little")
        sequence.add(
            SampledToken(choose(np.flatnonzero(bits[: model.config.vocab_size]).tolist()), 0.0)
        )
        deltas += reader.read()
    return request.completions()[0], deltas


class NotAllowedError(Exception):
    pass


def written(model, text, ending="<end_of_turn>", **options):
    """As `steered`, for a reply that is `text` or these ids, if the grammar lets it be."""
    tokenizer = model.tokenizer
    ids = tokenizer.encode(text) if isinstance(text, str) else text
    units = []  # Control tokens, and the single bytes of the others.
    for token in [*ids, tokenizer.token_id(ending)]:
        spelled = [bytes([byte]) for byte in tokenizer.spelling(token)]
        units += [token] if token in tokenizer.control_ids else spelled

    def follows(token):
        if token in tokenizer.control_ids:
            return int(units[0] == token)
        spelled = [bytes([byte]) for byte in tokenizer.spelling(token)]
        return len(spelled) if units[: len(spelled)] == spelled else 0

    def choose(allowed):
        token = max(allowed, key=follows)
        if not follows(token):
            raise NotAllowedError(units)
        del units[: follows(token)]
        return token

    return steered(model, choose, **options)


def at_random(model, rng, closers='"}]'):
    """Any allowed token, with a leaning to those that let a value end."""
    tokenizer = model.tokenizer
    ending = {*tokenizer.control_ids, *(tokenizer.encode(text)[0] for text in closers)}

    def choose(allowed):
        closing = sorted(ending.intersection(allowed))
        return rng.choice(closing if closing and rng.random() < 0.3 else allowed)

    return choose
