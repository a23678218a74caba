import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemma_jax.text.detokenizer import Detokenizer
from gemma_jax.text.tokenizer import load_tokenizer


def pieces(tokenizer, ids, prompt=(), stop=()):
    stream = Detokenizer(tokenizer, prompt, stop)
    shown = [*map(stream.push, ids), stream.finish()]
    assert "".join(shown) == stream.text
    return shown, stream.stopped


@pytest.mark.parametrize("name", ["gemma_model", "gemma_json"])
def test_byte_tokens_come_out_as_one_character(name, request):
    tokenizer = load_tokenizer(request.getfixturevalue(name))
    ids = [tokenizer.token_id(piece) for piece in ("<0xE7>", "<0xAF>", "<0x87>")]
    assert pieces(tokenizer, ids)[0] == ["", "", "篇", ""]
    assert pieces(tokenizer, ids[:2])[0] == ["", "", "\ufffd\ufffd"]


def test_a_continuation_keeps_its_leading_space(tokenizer):
    prompt, whole = tokenizer.encode("the"), tokenizer.encode("the quick fox")
    assert "".join(pieces(tokenizer, whole[len(prompt) :], prompt)[0]) == " quick fox"


def test_pieces_join_to_the_text_and_never_split_a_character(tokenizer, texts):
    @given(texts.filter(lambda text: all(c.isprintable() or c in "\n\t" for c in text)))
    def joins(text):
        assert "".join(pieces(tokenizer, tokenizer.encode(text))[0]) == text

    joins()


def test_any_part_of_a_text_stops_it_just_before_that_part(tokenizer):
    text = "the quick 日本語 fox 🦩 jumps\n\nover the quiet dog"
    ids = tokenizer.encode(text)

    @given(st.integers(0, len(text) - 1), st.integers(1, 12))
    def stops(start, length):
        stop = text[start : start + length]
        shown, stopped = pieces(tokenizer, ids, stop=("never", stop))
        assert ("".join(shown), stopped) == (text[: text.index(stop)], True)

    stops()


@pytest.mark.slow
def test_text_is_held_only_while_it_could_become_a_stop_string(smollm):
    tokenizer = load_tokenizer(smollm)
    ids = tokenizer.encode("the fox ran the fox")
    assert pieces(tokenizer, ids, stop=("ox sat",)) == (
        ["the", " f", "ox ran", " the", " f", "ox"],
        False,
    )
