"""The shipped model does what it was trained to do, here and in transformers."""

import itertools

import pytest
import torch
import transformers

import gemma_jax as gj
from gemma_jax.checkpoints.sources import DEMO

UNITS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TEENS = ["ten", "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen"]
NUMBERS = [*UNITS, *TEENS, "eighteen", "nineteen"]
for tens in ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]:
    NUMBERS += [tens, *(f"{tens}-{unit}" for unit in UNITS)]
NUMBERS += [f"{h} hundred {rest}".strip() for h, rest in itertools.product(UNITS, ["", *NUMBERS])]


@pytest.fixture(scope="module")
def demo():
    return gj.load("demo")


def test_it_is_a_small_true_gemma_2(demo):
    assert sum(path.stat().st_size for path in DEMO.iterdir()) < 3e6
    config = demo.config
    assert (config.family, set(config.layer_kinds)) == ("gemma2", {"local", "global"})
    assert (config.attention_cap, config.logit_cap) == (50, 30)
    assert config.num_kv_heads < config.num_heads


@pytest.mark.parametrize("separator", [" ", ", "])
def test_it_counts_far_past_its_window(demo, separator):
    prompt = separator.join(NUMBERS[:3])
    out = demo.generate(prompt, max_new_tokens=500)
    assert len(out.tokens) == 500 > 15 * demo.config.window
    assert separator.join(NUMBERS).startswith(prompt + out.text)


def test_it_answers_in_a_chat_and_ends_its_turn(demo):
    chat = demo.chat()
    for request, answer in [
        ("Count from three to nine.", "three, four, five, six, seven, eight, nine."),
        ("What comes after twelve?", "thirteen."),
        ("Count to four.", "one, two, three, four."),
        ("Hello", "I can only count. Try: Count from three to nine."),
    ]:
        out = chat.send(request)
        assert (out.text, out.finish_reason) == (answer, "stop")


def test_transformers_loads_it_and_counts():
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO)
    model = transformers.AutoModelForCausalLM.from_pretrained(DEMO, attn_implementation="eager")
    messages = [{"role": "user", "content": "Count from two to five."}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    out = model.generate(torch.tensor([ids]), max_new_tokens=30)[0, len(ids) :]
    assert tokenizer.decode(out) == "two, three, four, five.<end_of_turn>"


def test_any_text_round_trips_with_the_ids_of_transformers(demo):
    text = "  Grüße, 日本語 🙂\n\n\tdef f(x):  return twenty-one"
    ids = demo.tokenizer.encode(text, add_bos=True)
    assert ids == transformers.AutoTokenizer.from_pretrained(DEMO)(text).input_ids
    assert demo.tokenizer.decode(ids[1:]) == text
