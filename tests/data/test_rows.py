"""Each documented format, as plain values. tests/train/test_data.py takes them on to ids."""

import json

import pytest

from gemma_jax import GemmaJaxError
from gemma_jax.data.record import fields_of
from gemma_jax.data.rows import (
    Continuation,
    Conversation,
    Segments,
    Tokens,
    read_example,
    read_prompt,
    read_templated_example,
)
from gemma_jax.data.template import PromptTemplate

S, U, A = ({"role": role, "content": role[0]} for role in ("system", "user", "assistant"))
FUNCTION = {"name": "f", "parameters": {}}
TOOLS = [{"type": "function", "function": FUNCTION}]
NAN = float("nan")


@pytest.mark.parametrize(
    ("given", "expected", "unused"),
    [
        ({"System Prompt": "s", "messages": [U, A]}, Conversation([S, U, A]), []),
        ({"system": "other", "messages": [S, U, A]}, Conversation([S, U, A]), ["system"]),
        ({"prompt": "u", "messages": [U, A], "answer": "4"}, Conversation([U, A]), ["answer"]),
        ({"messages": [U, A, U], "completion": "a"}, Conversation([U, A, U, A], first=3), []),
        ({"conversation": [U, A]}, Conversation([U, A]), []),
        ({"prompt": json.dumps([U]), "completion": str([A])}, Conversation([U, A], first=1), []),
        ({"messages": [U, A], "tools": json.dumps(TOOLS)}, Conversation([U, A], TOOLS), []),
        ({"messages": [U, A], "functions": [FUNCTION]}, Conversation([U, A], [FUNCTION]), []),
        ({"messages": [U, A], "tools": "[]", "images": []}, Conversation([U, A]), []),
        (
            {"messages": [U, A], "chat_template_kwargs": {"a": 1}},
            Conversation([U, A]),
            ["chat_template_kwargs"],
        ),
        ({"input": "i", "context": "c", "output": "o"}, Continuation("c\n\ni", "o"), []),
        (
            {"system_prompt": "s", "question": "q", "response": "r"},
            Continuation("s\n\nq", "r"),
            [],
        ),
        ({"prompt": "p", "generation": "g", "input": NAN}, Continuation("p", "g"), []),
        ({"prompt": "p", "output": "o", "tools": TOOLS}, Continuation("p", "o"), ["tools"]),
        ({"prompt": "p", "output": json.dumps([U])}, Continuation("p", json.dumps([U])), []),
        ({"question": "q", "choices": ["a"], "answer": 0}, Continuation("q", "0"), ["choices"]),
        ({"text": "t", "input_ids": [5]}, Continuation(None, "t"), ["input_ids"]),
        ({"prompt": [2, 5], "completion": [6]}, Tokens([2, 5, 6], [False, False, True]), []),
        (
            {"input_ids": [0, 2, 5, 6], "attention_mask": [0, 1, 1, 1], "labels": [0, 2, -100, 6]},
            Tokens([2, 5, 6], [True, False, True]),
            [],
        ),
        (
            {"input_ids": "[2, 5, 6]", "completion_mask": [0, 1, 1], "assistant_masks": [1, 1, 0]},
            Tokens([2, 5, 6], [False, True, False]),
            [],
        ),
        ({"segments": [{"label": True, "text": "a"}]}, Segments([("a", True)]), []),
    ],
)
def test_a_field_is_used_or_is_left_to_be_named(given, expected, unused):
    fields = fields_of(given)
    assert read_example(fields, chat=False) == expected
    assert fields.unused() == unused


def test_the_answers_of_a_history_are_learned_too():
    given = {"instruction": "u", "output": "a", "system": "s", "history": [["u", "a"]]}
    assert read_example(fields_of(given), chat=True) == Conversation([S, U, A, U, A])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prompt": "p", "chosen": "a", "rejected": "b"}, "preference pair"),
        ({"chosen": [U, A], "rejected": [U, A]}, "preference pair"),
        ({"conversations": [U], "chosen": A, "rejected": A}, "preference pair"),
        ({"input": {"messages": [U]}, "preferred_output": [A]}, "preference pair"),
        ({"prompt": "p", "completions": ["a"], "labels": [True]}, "stepwise"),
        ({"messages": [U, A], "images": ["a.png"]}, "images, but the model is given only text"),
        ({"instruction": "i", "output": "o", "history": [["u", "a"]]}, "history .* chat=True"),
        ({"Prompt": "a", "prompt": "b", "output": "o"}, "both 'Prompt' and 'prompt'"),
        ({"prompt": json.dumps([U])[:-1], "output": "o"}, "list of messages in JSON"),
        ({"prompt": [U], "output": json.dumps([A])[:-1]}, "list of messages in JSON"),
        ({"prompt": "p", "context": ["a"], "output": "o"}, "context should be text"),
        ({"input_ids": [2, 5, 6], "labels": [5, 6, -100]}, "Don't shift"),
        ({"input_ids": [2, 5], "labels": [2]}, "2 input_ids, but 1 in labels"),
        ({"input_ids": [2, 5, 2, 6], "seq_lengths": [2, 2]}, "packed"),
        ({"input_ids": [2, 5, 2, 6], "position_ids": [0, 1, 0, 1]}, "packed"),
        ({"prompt": [U, A], "output": "o"}, "ends with an answer"),
        ({"segments": [{"text": "a"}]}, "segments must look like"),
        ({"contents": [{"role": "user", "parts": []}]}, "Gemini"),
        ({"url": "/v1/embeddings", "body": {"input": "a"}}, "request to '/v1/embeddings'"),
    ],
)
def test_what_cannot_be_learned_is_named(given, message):
    with pytest.raises(GemmaJaxError, match=message):
        read_example(fields_of(given), chat=False)


@pytest.mark.parametrize(
    "wrapped",
    [
        {"url": "/v1/chat/completions", "method": "POST", "body": {"messages": [S, U], "n": 1}},
        {"url": "/v1/responses", "body": {"input": "u", "instructions": "s"}},
        {"params": {"system": "s", "messages": [U]}},
    ],
)
def test_a_request_of_a_hosted_api_is_its_conversation(wrapped):
    fields = fields_of({"custom_id": "7", **wrapped})
    assert read_prompt(fields, chat=False) == Conversation([S, U])
    assert fields.unused() == ["custom_id"]


@pytest.mark.parametrize(
    ("chat", "expected"), [(False, Continuation("u", "a")), (True, Conversation([U, A]))]
)
def test_a_template_makes_the_prompt_and_the_answer_comes_from_its_field(chat, expected):
    given = {"Question Text": "u", "answer": "a", "topic": "t"}
    row, fields = read_templated_example(PromptTemplate("{Question Text}"), given, chat)
    assert (row, fields.unused()) == (expected, ["topic"])
