import dataclasses
import itertools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest
import torch
import transformers

import gemma_jax as gj
from gemma_jax.api.generation import core_for, make_requests
from gemma_jax.api.options import GenerationOptions
from gemma_jax.ops.target import Program
from tests import tiny

DEMO = gj.__path__[0] + "/demo"
QUESTIONS = ["Count from three to nine.", "What comes after twelve?", "Count to twenty."]


@pytest.fixture(scope="module")
def demo():
    return gj.load("demo")


@pytest.fixture(scope="module")
def babbler(demo):
    """The demo's tokenizer on random weights: any wrong key changes its text."""
    rng = np.random.default_rng(0)
    noise = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype("f"), demo.params)
    noise = dataclasses.replace(noise, final_norm=noise.final_norm * 20)
    # Placed as the demo's are, these weights run on the demo's compiled programs.
    return demo.replace(params=jax.device_put(noise, demo.params.final_norm.sharding))


def test_text_is_continued_as_transformers_does_with_one_bos(demo):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(DEMO, attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO)
    ids = tokenizer("one two three").input_ids
    assert demo.encode("one two three") == demo.encode("<bos>one two three") == ids
    out = demo.generate("one two three", max_new_tokens=100)
    assert out.tokens == tiny.reference_greedy(theirs, ids, 100)
    assert out.text == tokenizer.decode(out.tokens)
    with torch.no_grad():
        whole = torch.tensor([ids + out.tokens])
        loss = theirs(whole, labels=whole).loss.exp().item()
    assert demo.perplexity("one two three" + out.text) == pytest.approx(loss, rel=1e-4)
    assert demo.score("one two three", out.text).tokens == out.tokens


def test_results_take_the_shape_of_the_request(demo):
    ids, few = demo.encode("one two"), {"max_new_tokens": 3}
    one = demo.generate("one two", **few)
    assert demo.generate(np.array(ids), **few) == one
    assert [out.text for out in demo.generate(["one two", ids], **few)] == [one.text] * 2
    assert demo.generate("one two", num_return=1, **few) == [one]
    assert demo.generate([ids], num_return=1, **few) == [[one]]
    assert demo.generate([]) == []
    assert demo.generate("", **few) == demo.generate([demo.tokenizer.bos_id], **few)
    assert demo.generate("one", max_new_tokens=0) == gj.Completion("", [], [], "length")


@pytest.mark.parametrize("seed", range(4))
def test_pieces_join_to_generates_text(babbler, seed):
    options = {"max_new_tokens": 70, "temperature": 2.0, "seed": seed}
    out = babbler.generate("one", **options)
    assert "".join(babbler.stream("one", **options)) == out.text
    assert len(out.text) > 20


def test_the_first_piece_comes_after_one_step_and_no_more_is_computed_unasked(demo):
    (request,) = make_requests(
        demo, [demo.encode("one two three")], GenerationOptions(), streamed=True
    )
    core = core_for(demo, [request], 1)
    request.start(core)
    assert next(request.stream(core.run_until)) == " four"
    assert core.stats()["row_steps"] == 1


@pytest.mark.parametrize("draft", [None, "prompt"])
def test_a_stop_string_across_tokens_is_cut_exactly(demo, draft):
    options = {"stop": "ve si", "draft": draft}
    out = demo.generate("one two three", **options)
    assert (out.text, out.finish_reason) == (" four fi", "stop")
    assert demo.tokenizer.decode(out.tokens) == " four five six"
    assert len(out.logprobs) == len(out.tokens)
    assert "".join(demo.stream("one two three", **options)) == " four fi"
    outs = demo.generate(["one two three", "five six seven"], max_new_tokens=4, **options)
    assert [out.text for out in outs] == [" four fi", " eight nine ten eleven"]


def test_a_chat_answers_and_prefills_only_each_turns_new_tokens(demo):
    chat = demo.chat()
    reply = chat.send(QUESTIONS[0])
    assert (reply.text, reply.finish_reason) == (
        "three, four, five, six, seven, eight, nine.",
        "stop",
    )
    assert reply.tokens[-1] == demo.tokenizer.token_id("<end_of_turn>")
    chat.send(QUESTIONS[2])
    reply = chat.send(QUESTIONS[1])
    assert reply.text == "thirteen."
    turn = (
        f"<end_of_turn>\n<start_of_turn>user\n{QUESTIONS[1]}<end_of_turn>\n<start_of_turn>model\n"
    )
    assert reply.prompt_tokens - reply.cached_tokens == len(demo.tokenizer.encode(turn))
    assert [message["role"] for message in chat.messages] == ["user", "assistant"] * 3


def abandon(chat, question):
    pieces = chat.stream(question)
    read = next(pieces) + next(pieces)
    assert chat.messages[-1]["content"] == read


def interrupt(chat, question):
    """Ctrl-C comes just after the second call, whose donated cache is then lost."""
    before, call, count = list(chat.messages), Program.__call__, itertools.count(1)

    def interrupted(program, *args):
        result = call(program, *args)
        if next(count) == 2:
            raise KeyboardInterrupt
        return result

    with mock.patch.object(Program, "__call__", interrupted), pytest.raises(KeyboardInterrupt):
        chat.send(question)
    assert chat.messages == before


def edit(chat, question):
    chat.messages[0]["content"] = question


ENDINGS = {
    "stop token or length": lambda chat, question: chat.send(question, max_new_tokens=60),
    "length": lambda chat, question: chat.send(question, max_new_tokens=3),
    "stop string": lambda chat, question: chat.send(question, stop=["n", "e,"]),
    "beams": lambda chat, question: chat.send(question, num_beams=2, max_new_tokens=5),
    "speculation": lambda chat, question: chat.send(question, draft="prompt", max_new_tokens=40),
    "abandoned": abandon,
    "interrupted": interrupt,
    "edited": edit,
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("which", ["demo", "babbler"])
def test_a_turn_equals_a_fresh_run_however_the_last_one_ended(request, which, ending):
    model = request.getfixturevalue(which)
    chat = model.chat()
    chat.send(QUESTIONS[2], max_new_tokens=50)
    for question in QUESTIONS[::2]:
        ENDINGS[ending](chat, question)
        fresh = model.chat(messages=chat.messages).send(QUESTIONS[1], max_new_tokens=9)
        reply = chat.send(QUESTIONS[1], max_new_tokens=9)
        assert reply.tokens == fresh.tokens
        np.testing.assert_allclose(reply.logprobs, fresh.logprobs, atol=1e-3)


def test_a_stream_from_an_earlier_turn_cannot_disturb_the_chat(demo):
    chat = demo.chat()
    old = chat.stream(QUESTIONS[2])
    next(old)
    chat.send(QUESTIONS[1])
    with pytest.raises(gj.GemmaJaxError, match="earlier turn"):
        next(old)


def test_a_full_context_is_an_error_that_keeps_the_history(demo):
    chat = demo.chat(system="Be brief.")
    chat.send(QUESTIONS[1], max_new_tokens=9)
    before = list(chat.messages)
    with pytest.raises(gj.GemmaJaxError, match=r"context of 4,096\. The history is kept"):
        chat.send("one " * 4000)
    assert chat.messages == before
    assert chat.send(QUESTIONS[1], max_new_tokens=9).tokens


def test_two_user_messages_in_a_row_are_joined_and_an_unknown_role_is_refused(demo):
    history = [{"role": "user", "content": "a"}, {"role": "user", "content": "b"}]
    reply = demo.chat(messages=history[:1]).send(history[1], max_new_tokens=3)
    assert reply == demo.chat().send("a\n\nb", max_new_tokens=3)
    assert demo.chat(messages=history).messages == history
    with pytest.raises(gj.GemmaJaxError, match=r"(?i)message"):
        demo.chat(messages=[{"role": "narrator", "content": "a"}])


def test_turns_from_several_threads_are_taken_one_after_the_other(babbler):
    chat = babbler.chat(messages=None)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda text: chat.send(text, max_new_tokens=np.uint8(5)), QUESTIONS * 2))
    replayed = babbler.chat()
    for question in chat.messages[::2]:
        replayed.send(question["content"], max_new_tokens=5)
    assert len(chat.messages) == 12 and chat.messages == replayed.messages


def test_a_model_shared_by_threads_gives_each_its_own_text(demo):
    with ThreadPoolExecutor(4) as threads:
        prompts = ["one two three", "five six seven"] * 4
        outs = threads.map(lambda prompt: demo.generate(prompt, max_new_tokens=2), prompts)
    assert [out.text for out in outs] == [" four five", " eight nine"] * 4
