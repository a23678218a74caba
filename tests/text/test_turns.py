"""Whatever a template ends a turn with, a reply stops there and training learns only answers."""

import dataclasses
import itertools
import json

import pytest
import sentencepiece
import transformers

import gemma_jax as gj
from gemma_jax.api.generation import paired
from gemma_jax.checkpoints.checkpoint import as_learned
from gemma_jax.checkpoints.sources import DEMO
from gemma_jax.text import sandbox
from gemma_jax.text.tokenizer import Tokenizer, load_tokenizer
from gemma_jax.text.vocabulary import sentencepiece_proto
from gemma_jax.train.loss_mask import continuation_example, conversation_example
from tests.calling import model_with


def template(turn, prompt="", otherwise=""):
    ending = "{% if add_generation_prompt %}" + prompt + "{% else %}" + otherwise + "{% endif %}"
    return "{{ bos_token }}{% for m in messages %}" + turn + "{% endfor %}" + ending


def by_role(user, assistant):
    turn = "{% if m.role == 'user' %}" + user + "{% else %}" + assistant + "{% endif %}"
    return turn.replace("TEXT", "{{ m.content }}")


OPEN = "<|im_start|>{{ 'user' if m.role == 'user' else 'model' }}\n"
PROMPT = "<|im_start|>model\n"
CHATML = template(OPEN + "{{ m.content }}<|im_end|>\n", PROMPT)
EOS_AT_THE_END = template(OPEN + "{{ m.content }}<|im_end|>\n", PROMPT, "{{ eos_token }}")
FORGETFUL = template(
    OPEN + "{{ m.content if loop.last else m.content.split('</t>')[-1] }}<|im_end|>\n",
    PROMPT + "<t>",
)
BRACKETS = template(by_role("[INST] TEXT [/INST]", " TEXT {{ eos_token }}"))
TEXT_ENDED = template("<|{{ m.role }}|>\n{{ m.content }}[done]\n", "<|assistant|>\n")
UNENDED = template(by_role("Q: TEXT\n", "A: TEXT\n\n"), "A:")


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


@pytest.fixture(scope="module")
def demo():
    return gj.load("demo")


@pytest.fixture(scope="module")
def with_template(demo):
    """The demo with ChatML's names for its turn markers, and only <eos> as a stop."""
    files = demo.tokenizer.files()
    proto = sentencepiece_proto(files["tokenizer.model"])
    names = {"<start_of_turn>": "<|im_start|>", "<end_of_turn>": "<|im_end|>"}
    for piece in proto.pieces:
        piece.piece = names.get(piece.piece, piece.piece)
    settings = json.loads(files["tokenizer_config.json"])
    settings["additional_special_tokens"] = list(names.values())
    files["tokenizer.model"] = proto.SerializeToString()
    files["tokenizer_config.json"] = json.dumps(settings).encode()

    def model(source):
        tokenizer = Tokenizer(files | {"chat_template.jinja": source.encode()})
        return dataclasses.replace(demo, tokenizer=tokenizer, stop_ids=(1,))

    return model


def learned(model, messages, **options):
    example = conversation_example(model, messages, **options)
    runs = itertools.groupby(zip(example.ids, example.learned, strict=True), lambda pair: pair[1])
    return [model.tokenizer.decode(i for i, _ in run) for is_learned, run in runs if is_learned]


@pytest.mark.parametrize(
    ("source", "middle", "last"),
    [
        (CHATML, "{}<|im_end|>", "{}<|im_end|>"),
        (EOS_AT_THE_END, "{}<|im_end|>", "{}<|im_end|>\n<eos>"),
        (FORGETFUL, "{}<|im_end|>", "{}<|im_end|>"),
        (BRACKETS, " {} <eos>", " {} <eos>"),
        (TEXT_ENDED, "{}[done]", "{}[done]<eos>"),
        (UNENDED, " {}\n\n", " {}\n\n<eos>"),
        (UNENDED.replace("A:{%", "A: {%"), " {}\n\n", " {}\n\n<eos>"),  # " one" spans the join.
    ],
    ids=["chatml", "eos at the end", "forgetful", "brackets", "text", "unended", "merging"],
)
def test_only_answers_are_learned(with_template, source, middle, last):
    answers = ["one", "two[done]\n\nQ: three", "four"]
    messages = turns("six ", answers[0], "A: [/INST] <|assistant|>\n", answers[1], "", answers[2])
    expected = [middle.format(answers[0]), middle.format(answers[1]), last.format(answers[2])]
    assert learned(with_template(source), messages) == expected


@pytest.mark.slow
def test_the_learned_ids_are_those_that_transformers_marks(demo, smollm):
    source = template(
        "<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        "<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}",
        "<|im_start|>assistant\n",
    )
    messages = [
        {"role": "system", "content": "篇"},
        *turns("é🦩", "日本語 a", " b ", "c", "d", "e"),
    ]
    messages[5:5] = [{"role": "assistant", "content": "and more"}]
    theirs = transformers.AutoTokenizer.from_pretrained(smollm).apply_chat_template(
        messages, chat_template=source, return_dict=True, return_assistant_tokens_mask=True
    )
    tokenizer = Tokenizer(load_tokenizer(smollm).files() | {"chat_template.jinja": source.encode()})
    config = dataclasses.replace(demo.config, vocab_size=tokenizer.vocab_size)
    model = dataclasses.replace(demo, tokenizer=tokenizer, config=config, stop_ids=(0,))
    example = conversation_example(model, messages)
    assert example.ids.tolist() == theirs["input_ids"]
    assert example.learned.tolist() == list(map(bool, theirs["assistant_masks"]))


def test_an_earlier_answer_is_learned_as_the_template_rewrites_it(with_template):
    messages = turns("a", "<t>hm</t>one", "b", "<t>so</t>two")
    assert learned(with_template(FORGETFUL), messages) == ["one<|im_end|>", "so</t>two<|im_end|>"]


def test_a_call_is_learned_and_its_result_is_not(with_template):
    calls = "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
    source = template(
        "<|im_start|>{{ m.role }}\n{{ m.content }}" + calls + "<|im_end|>",
        "<|im_start|>assistant\n",
    )
    call = '{"name": "add", "arguments": {"x": 1}}'
    roles = {"human": "one", "function_call": call, "observation": "2", "gpt": "two"}
    messages = [{"from": role, "value": text} for role, text in roles.items()]
    assert learned(with_template(source), messages) == [call + "<|im_end|>", "two<|im_end|>"]


def test_no_part_of_the_next_turns_marker_is_learned(with_template):
    model = with_template(EOS_AT_THE_END.replace("im_", ""))  # Markers that are plain text.
    messages = turns("a", "one", "b", "two")
    assert learned(model, messages) == ["one<|end|>", "two<|end|>\n<eos>"]
    assert learned(model, messages, legacy=True)[0] == "one<|end|>\n<"


def call(name, **arguments):
    return {"id": name, "function": {"name": name, "arguments": arguments}}


# As in Gemma 4's, the results come between a message's calls and its text.
RESULTS_INSIDE = template(
    "{% if m.role != 'tool' %}{% set next = loop.nextitem or {} %}"
    "{% if m.role == 'user' or loop.previtem.role == 'user' %}" + OPEN + "{% endif %}"
    "{{ m.reasoning if m.reasoning and loop.revindex < 3 }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}"
    "{% set results = [next.content] if next.role == 'tool' else"
    " (m.tool_responses or []) | map(attribute='response') | list %}"
    "{% for r in results %}<|tool_response>{{ r }}<tool_response|>{% endfor %}{{ m.content }}"
    "{% if m.tool_calls and not results %}<|tool_response>"
    "{% elif m.content %}<|im_end|>\n{% endif %}{% endif %}",
    "{% if messages[-1].role == 'user' %}" + PROMPT + "{% endif %}",
)
ASKED = turns("Weather?")
CALLING = {"role": "assistant", "tool_calls": [call("look")]}
HOLDING = CALLING | {"tool_responses": [{"name": "look", "response": "Rain"}]}
RESULT = {"role": "tool", "tool_call_id": "look", "content": "Rain"}
RAIN = {"role": "assistant", "content": "Rain"}
LOOK = "look{}<|tool_response>"


@pytest.mark.filterwarnings("ignore:The chat template leaves out the reasoning")
@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([HOLDING], [LOOK]),
        ([HOLDING | RAIN], [LOOK, "Rain<|im_end|>"]),
        ([HOLDING, RAIN], [LOOK, "Rain<|im_end|>"]),
        (
            [HOLDING | {"reasoning": "Dropped later."}, RAIN, *ASKED, RAIN],
            [LOOK, "Rain<|im_end|>", "Rain<|im_end|>"],
        ),
        ([HOLDING | RAIN, *ASKED, HOLDING | RAIN], 2 * [LOOK, "Rain<|im_end|>"]),
        (
            [CALLING | {"content": "Wait."}, RESULT, CALLING | {"content": "Hm."}, RESULT, RAIN],
            [LOOK, "Wait.", LOOK, "Hm.", "Rain<|im_end|>"],
        ),
    ],
)
def test_text_after_results_is_learned_and_the_results_are_not(messages, expected):
    model = model_with(RESULTS_INSIDE.replace("<|im_end|>", "<end_of_turn>"))
    stop = model.tokenizer.token_id("<|tool_response>")
    model = dataclasses.replace(model, stop_ids=(*model.stop_ids, stop))
    found = learned(model, [*ASKED, *messages])
    assert [text.replace("<end_of_turn>", "<|im_end|>") for text in found] == expected


def test_results_on_an_answer_are_given_where_the_template_has_no_place_for_them(demo):
    calls, answer = learned(demo, [*ASKED, HOLDING | RAIN])
    assert '"look"' in calls and "Rain" not in calls
    assert answer == "Rain<end_of_turn>"


FIRST_CALL = "{{ m.tool_calls[0].function | tojson if m.tool_calls }}"


@pytest.mark.filterwarnings("ignore:The chat template doesn't read")
@pytest.mark.parametrize(
    ("written", "answer", "part"),
    [
        ("m.content.split('</t>')[-1]", {"content": "<t>hm</t>one"}, "some of its content"),
        ("m.content", {"content": "one", "reasoning_content": "hm"}, "its reasoning_content"),
        ("m.content", {"tool_calls": [call("f", x="a"), call("f", x="b")]}, "of its tool_calls"),
    ],
)
def test_an_answer_that_the_template_shortens_is_refused(with_template, written, answer, part):
    source = template(OPEN + "{{ " + written + " }}" + FIRST_CALL + "<|im_end|>\n", PROMPT)
    with pytest.raises(gj.GemmaJaxError, match=f"Message 2 .* learned whole.*{part}"):
        learned(with_template(source), [*ASKED, {"role": "assistant", **answer}])


@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}])
def test_a_flagged_answer_is_only_context(demo, flag):
    messages = turns("a", "bad", "b", "one", "c", "worse")
    messages[1] |= flag
    messages[5] |= flag
    assert learned(demo, messages) == ["one<end_of_turn>"]
    example = conversation_example(demo, messages)
    assert (example.prompt, example.expected) == (demo.encode(messages[:3]), "one")


@pytest.mark.parametrize("source", [CHATML, FORGETFUL, UNENDED])
def test_the_work_grows_no_faster_than_the_turns(with_template, source, monkeypatch):
    model, sizes = with_template(source), []
    render, encode = sandbox.render, model.tokenizer.encode

    def counted_render(*arguments):
        sizes.append(len(text := render(*arguments)))
        return text

    monkeypatch.setattr(sandbox, "render", counted_render)
    monkeypatch.setattr(model.tokenizer, "encode", lambda t: sizes.append(len(t)) or encode(t))
    work = []
    for count in (50, 200):
        sizes.clear()
        assert len(learned(model, turns("one", "two") * count)) == count
        work.append(sum(sizes))
    assert work[1] < 4.5 * work[0]


def test_a_control_token_in_an_answer_is_learned_only_when_asked(demo):
    messages = turns("<bos>", "one<end_of_turn>two", "b", "c")
    token = demo.tokenizer.token_id("<end_of_turn>")
    with pytest.warns(UserWarning, match="<end_of_turn>.*control_tokens=True"):
        assert conversation_example(demo, messages).ids.tolist().count(token) == 4
    ids = conversation_example(demo, messages, control_tokens=True).ids.tolist()
    assert (ids.count(token), ids.count(demo.tokenizer.bos_id)) == (5, 1)
    assert learned(demo, messages, control_tokens=True)[0] == "one<end_of_turn>two<end_of_turn>"


def test_a_fine_tune_carries_the_template_and_stop_that_it_learned(with_template):
    bare = with_template("").tokenizer
    tokenizer, stop_ids = as_learned(bare, (1,))
    assert b"<|im_start|>" in tokenizer.files()["chat_template.jinja"]
    assert stop_ids == (1, bare.token_id("<|im_end|>"))
    assert as_learned(tokenizer, stop_ids) == (tokenizer, stop_ids)


def test_every_reply_stops_at_the_templates_token(with_template):
    model, asked = with_template(CHATML), turns("What comes after twelve?")
    options = {"max_new_tokens": 8}
    reply = model.generate(asked, **options)
    assert (reply.text, reply.finish_reason) == ("thirteen.", "stop")
    assert model.chat().send(asked[0]["content"], **options).tokens == reply.tokens
    assert "".join(model.stream(asked, **options)) == "thirteen."
    assert len(model.generate(asked, ignore_eos=True, **options).tokens) == 8
    with gj.Engine(model, batch_size=1) as engine:
        assert engine.submit(asked, **options).result().tokens == reply.tokens
    opened = turns("Count from three to five.", "three,")
    both = model.generate([asked, opened], batch_size=1, **options)
    assert [each.text for each in both] == ["thirteen.", " four, five."]
    score = model.score(asked, "thirteen.<|im_end|>")
    assert score.tokens == reply.tokens
    assert score.logprobs == pytest.approx(reply.logprobs, abs=1e-4)


def test_a_reply_stops_at_the_templates_text(with_template):
    source = template(OPEN + by_role("TEXT<|im_end|>\n", "TEXT, five\n"), PROMPT)
    reply = with_template(source).generate(turns("Count from three to nine."), max_new_tokens=8)
    assert (reply.text, reply.finish_reason) == ("three, four", "stop")


def test_a_continuation_of_messages_is_encoded_as_the_template_writes_an_answer(with_template):
    model = with_template(BRACKETS)
    ((prompt, answer),), _ = paired(model, turns("one"), "two")
    theirs = transformers.AutoTokenizer.from_pretrained(DEMO)
    assert prompt + answer == theirs.encode("[INST] one [/INST] two")


@pytest.mark.parametrize(("prompt", "completion"), [("the ", "fox"), ("the qu", "ick fox")])
def test_llama_2s_implied_space_is_not_put_at_a_join(demo, llama_model, prompt, completion):
    model = dataclasses.replace(demo, tokenizer=load_tokenizer(llama_model), stop_ids=(2,))
    theirs = sentencepiece.SentencePieceProcessor(str(llama_model / "tokenizer.model"))
    for given in (prompt, model.encode(prompt)):
        ((first, second),), _ = paired(model, given, completion)
        assert theirs.decode(first + second) == prompt + completion
    ids = continuation_example(model, prompt, completion).ids.tolist()
    assert theirs.decode(ids) == prompt + completion


def test_a_token_that_the_embedding_lacks_is_named(demo):
    added = json.dumps({"<image_soft_token>": demo.config.vocab_size}).encode()
    tokenizer = Tokenizer(demo.tokenizer.files() | {"added_tokens.json": added})
    with pytest.raises(gj.GemmaJaxError, match=r"<image_soft_token>.*only text"):
        dataclasses.replace(demo, tokenizer=tokenizer).encode("one <image_soft_token>")
