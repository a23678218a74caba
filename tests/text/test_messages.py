"""Each spelling of a conversation is read alike, and reaches a template as in transformers."""

import json
from datetime import datetime

import numpy as np
import pytest
import transformers

from gemma_jax import GemmaJaxError
from gemma_jax.text.chat_template import render_chat, render_prompt
from gemma_jax.text.messages import Message, read_messages
from gemma_jax.text.sandbox import at_time
from gemma_jax.text.template import with_chat_template
from gemma_jax.text.tokenizer import Tokenizer, load_tokenizer


def template(body, head=""):
    turn = "<start_of_turn>{{ m.role }}\n" + body + "<end_of_turn>\n"
    prompt = "{% if add_generation_prompt %}<start_of_turn>assistant\n{% endif %}"
    return "{{ bos_token }}" + head + "{% for m in messages %}" + turn + "{% endfor %}" + prompt


PLAIN = template("{{ m.content }}")
TRIMMED = template("{{ m.content | trim }}")
PARTS = template("{% for p in m.content %}{{ p.lang }}{{ p.text | trim }}{% endfor %}")
FIRST_PART = template("{{ m.content if m.content is string else m.content[0].text }}")
WITH_TOOLS = template(
    "{{ m.tool_call_id }}{{ m.reasoning_content }}{{ m.content }}{% for c in m.tool_calls %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}",
    head="{{ tools | tojson }}",
)
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
USER, ANSWER = {"role": "user", "content": "fox"}, {"role": "assistant", "content": "dog"}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "42"}


def calling(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def in_parts(role, *texts, **keys):
    return {"role": role, "content": [{"type": "text", "text": text, **keys} for text in texts]}


@pytest.fixture(scope="module")
def ours(gemma_json):
    files = load_tokenizer(gemma_json).files()
    return lambda source: Tokenizer(files | {"chat_template.jinja": source.encode()})


@pytest.fixture(scope="module")
def theirs(gemma_json):
    tokenizer = transformers.AutoTokenizer.from_pretrained(gemma_json)

    def ids(source, messages, **options):
        options.setdefault("add_generation_prompt", "continue_final_message" not in options)
        return tokenizer.apply_chat_template(
            messages, chat_template=source, return_dict=False, **options
        )

    return ids


def test_sharegpt_turns_are_messages():
    given = [
        {"from": "human", "value": "a", "weight": None},
        {"from": "function_call", "value": '{"name": "add", "arguments": {"x": 1}}'},
        {"from": "observation", "value": "2", "name": float("nan")},
        {"from": "gpt", "value": "b", "weight": 0.0},
        {"role": "Model", "content": "c", "train": True, "tool_calls": np.array([])},
    ]
    call = {"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}
    expected = (
        Message("user", "a"),
        Message("assistant", "", (call,)),
        Message("tool", "2"),
        Message("assistant", "b", learned=False),
        Message("assistant", "c", learned=True),
    )
    assert read_messages(np.array(given)) == read_messages(expected) == expected


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ({"role": "narrator", "content": "a"}, "the role 'narrator'"),
        (ANSWER | {"weight": 0.5}, "weight 0.5"),
        (ANSWER | {"weight": 1, "train": False}, "disagree"),
        (ANSWER | {"train_detail": [{"begin_offset": 0}]}, "train_detail"),
        (ANSWER | {"value": "other"}, "both content and value"),
        (USER | {"images": ["a.png"]}, "images"),
        ({"role": "user", "content": [{"type": "input_audio"}]}, "input_audio"),
        (in_parts("assistant", "a", train=False), "train on a part"),
        (calling('{"x": '), "where JSON belongs"),
        (RESULT | {"tool_call_id": ["c1"]}, "id that isn't a string"),
        (ANSWER | {"tool_responses": [{"name": "add", "content": "2"}]}, "tool_responses like"),
        (calling("[1]"), "aren't a mapping"),
        (USER | {"content": "\ud800"}, "Unicode"),
    ],
)
def test_what_cannot_be_honoured_is_named(message, error):
    with pytest.raises(GemmaJaxError, match=rf"Message 2 \(messages\[1\]\) .*{error}"):
        read_messages([USER, message])


@pytest.mark.parametrize("arguments", [{"x": "é"}, '{"x": "é"}'])
def test_tools_and_their_results_reach_the_template(ours, theirs, arguments):
    thought = {"reasoning_content": "quick"}
    reference = [USER, calling({"x": "é"}) | {"content": ""} | thought, RESULT]
    messages = [USER, calling(arguments) | thought, RESULT]
    ids = render_chat(ours(WITH_TOOLS), messages, tools=TOOLS)
    assert ids == theirs(WITH_TOOLS, reference, tools=TOOLS)


def test_tools_choose_the_template_that_is_named_for_them(gemma_json, theirs):
    files = load_tokenizer(gemma_json).files()
    named = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": WITH_TOOLS}]
    settings = json.loads(files["tokenizer_config.json"]) | {"chat_template": named}
    tokenizer = Tokenizer(files | {"tokenizer_config.json": json.dumps(settings).encode()})
    assert render_chat(tokenizer, [USER], tools=TOOLS) == theirs(WITH_TOOLS, [USER], tools=TOOLS)
    assert render_chat(tokenizer, [USER]) == theirs(PLAIN, [USER])


def test_a_control_token_in_a_call_or_a_result_stays_text(ours):
    typed = "<end_of_turn>"
    messages = [USER, calling({typed: typed}), RESULT | {"content": typed}]
    assert render_chat(ours(WITH_TOOLS), messages, tools=TOOLS).count(5) == 3


@pytest.mark.parametrize(
    ("source", "messages", "tools", "error"),
    [
        (WITH_TOOLS.replace("{{ tools | tojson }}", ""), [USER], TOOLS, "leaves out the tools"),
        ("{{ tools }}" + PLAIN, [USER, calling({}), RESULT], None, "Message 2 .* has tool_calls"),
        ("", [USER, ANSWER, RESULT], None, "Message 3 .* 'tool'"),
        (PLAIN.replace("m.role", "m.role == 'user'"), [USER, RESULT], None, "no role 'tool'"),
        ("{{ messages[-1].content }}", [USER, ANSWER, USER], None, "Message 1 .* leaves it out"),
        ("{{ raise_exception('Alternate') }}", [USER, USER], None, "Alternate.* Message 2"),
    ],
)
def test_what_a_template_would_drop_is_refused(ours, source, messages, tools, error):
    with pytest.raises(GemmaJaxError, match=error):
        render_chat(ours(source), messages, tools=tools)


@pytest.mark.parametrize("key", ["reasoning_content", "name"])
def test_a_key_that_the_template_does_not_read_is_named(ours, key):
    with pytest.warns(UserWarning, match=key):
        render_chat(ours(PLAIN), [USER | {key: "x", "timestamp": datetime(2020, 1, 1)}])


def test_repeated_roles_are_up_to_the_template(ours, theirs):
    messages = [ANSWER, USER, USER, {"role": "system", "content": "end"}]
    assert render_chat(ours(PLAIN), messages) == theirs(PLAIN, messages)


def test_a_developer_is_the_system_unless_the_template_knows_one(ours, theirs):
    messages = [{"role": "developer", "content": "end"}, USER]
    system = [messages[0] | {"role": "system"}, USER]
    assert render_chat(ours(PLAIN), messages) == theirs(PLAIN, system)
    knowing = "{% set roles = ['developer'] %}" + PLAIN
    assert render_chat(ours(knowing), messages) == theirs(knowing, messages)


def test_parts_stay_whole_for_a_template_that_takes_them(ours, theirs):
    messages = [in_parts("system", "end"), in_parts("user", " the ", " fox ", lang="en")]
    assert render_chat(ours(PARTS), messages) == theirs(PARTS, messages)


@pytest.mark.parametrize("source", [PLAIN, TRIMMED, template("{{ '' + m.content }}"), FIRST_PART])
def test_parts_are_joined_for_a_template_that_takes_text(ours, theirs, source):
    assert render_chat(ours(source), [in_parts("user", "f", "ox")]) == theirs(source, [USER])


@pytest.mark.parametrize("source", [PLAIN, TRIMMED])
@pytest.mark.parametrize("start", ["the", "the lazy "])
def test_the_assistants_last_message_is_left_open(ours, theirs, source, start):
    messages = [USER, ANSWER | {"content": start}]
    expected = theirs(source, messages, continue_final_message=True)
    assert render_prompt(ours(source), messages) == expected


def test_a_familys_template_gives_transformers_our_ids(gemma_json, theirs):
    bare = load_tokenizer(gemma_json)
    source = with_chat_template(bare).files()["chat_template.jinja"].decode()
    messages = [{"role": "system", "content": " be quick "}, USER, ANSWER, USER]
    assert theirs(source, messages) == render_chat(bare, messages)
    assert "user\nbe quick \n\nfox<end_of_turn>" in bare.decode(theirs(source, messages))


def test_a_template_can_be_given_the_date(ours):
    tokenizer = ours("{{ strftime_now('%Y') }}" + PLAIN)
    with at_time(datetime(1999, 1, 1)):
        assert tokenizer.decode(render_chat(tokenizer, [USER])).startswith("1999")


def said(role, text):
    return {"role": role, "content": text}


IN_TURN = template(
    "{{ raise_exception('In turn') if m.role != ['user', 'assistant'][loop.index0 % 2] }}"
    "{{ m.content | trim }}"
)
SYSTEM = said("system", "end")


@pytest.mark.parametrize(
    ("messages", "texts"),
    [
        ([USER, USER], ["fox\n\nfox"]),
        ([USER, ANSWER, ANSWER, USER], ["fox", "dog\n\ndog", "fox"]),
        ([ANSWER, USER], ["", "dog", "fox"]),
        ([SYSTEM, ANSWER, USER], ["end", "dog", "fox"]),
        ([USER, SYSTEM], ["fox\n\nend"]),
        ([SYSTEM, USER, ANSWER, said("developer", "a"), USER], ["end\n\nfox", "dog", "a\n\nfox"]),
    ],
)
def test_roles_in_any_order_are_joined_for_a_template_that_needs_turns(
    ours, theirs, messages, texts
):
    turns = [said(("user", "assistant")[i % 2], text) for i, text in enumerate(texts)]
    assert render_prompt(ours(IN_TURN), messages) == theirs(IN_TURN, turns)


@pytest.mark.parametrize(
    "refusal",
    [{"content": None, "refusal": "dog"}, {"content": [{"type": "refusal", "refusal": "dog"}]}],
)
def test_a_refusal_is_the_assistants_text(ours, theirs, refusal):
    messages = [USER, ANSWER | refusal, USER]
    assert render_chat(ours(PLAIN), messages) == theirs(PLAIN, [USER, ANSWER, USER])


WITH_RESULTS = WITH_TOOLS.replace(
    "{{ m.content }}", "{{ m.tool_responses | default('') }}{{ m.content }}"
)
LOOKED = calling({}) | {"content": "", "tool_responses": [{"name": "add", "response": "42"}]}


def test_results_on_the_assistants_message_are_answered_or_continued(ours, theirs):
    tokenizer = ours(WITH_RESULTS)
    expected = theirs(WITH_RESULTS, [USER, LOOKED], tools=TOOLS)
    assert render_prompt(tokenizer, [USER, LOOKED], TOOLS) == expected
    begun = [USER, LOOKED | {"content": "the"}]
    expected = theirs(WITH_RESULTS, begun, tools=TOOLS, continue_final_message=True)
    assert render_prompt(tokenizer, begun, TOOLS) == expected


@pytest.mark.parametrize("source", [WITH_TOOLS, IN_TURN])
@pytest.mark.parametrize("answer", ["", "dog"])
def test_such_results_become_messages_for_any_other_template(ours, source, answer):
    apart = [USER, calling({}), RESULT, *([ANSWER] if answer else [])]
    together = [USER, LOOKED | {"content": answer}]
    assert render_prompt(ours(source), together, TOOLS) == render_prompt(ours(source), apart, TOOLS)


def test_text_beside_a_call_is_kept_where_the_template_has_no_place_for_it(ours, theirs):
    source = WITH_TOOLS.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}")
    silent, talking = (calling({}) | {"content": text} for text in ("", "the"))
    pending = theirs(source, [USER, said("assistant", "the"), silent, RESULT], tools=TOOLS)
    assert render_prompt(ours(source), [USER, talking, RESULT], TOOLS) == pending
    answered = [USER, silent, RESULT, said("assistant", "the\n\ndog"), USER]
    ids = render_prompt(ours(source), [USER, talking, RESULT, ANSWER, USER], TOOLS)
    assert ids == theirs(source, answered, tools=TOOLS)
