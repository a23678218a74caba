import json
import pickle
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

import gemma_jax as gj
from gemma_jax import GemmaJaxError
from gemma_jax.text.tokenizer import load_tokenizer

SAMPLE = "the  quick<table>    fox\n篇 🦩 naïve"


@pytest.fixture
def copy_of(request, tmp_path):
    def copy(name, **files):
        folder = shutil.copytree(request.getfixturevalue(name), tmp_path / "日本 語")
        for stem, value in files.items():
            (folder / f"{stem}.json").write_text(json.dumps(value))
        return folder

    return copy


@pytest.mark.parametrize("name", ["gemma_model", "llama_model"])
def test_a_tokenizer_model_agrees_with_sentencepiece(name, request, texts):
    folder = request.getfixturevalue(name)
    ours = load_tokenizer(folder)
    theirs = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))

    @given(texts, st.lists(st.integers(4, 349), max_size=12))
    def agrees(text, ids):
        assert ours.encode(text) == theirs.encode(text)
        assert ours.encode(text, add_bos=True) == theirs.encode(text, add_bos=True)
        assert ours.decode(ids) == theirs.decode(ids)

    agrees()


@pytest.mark.parametrize("name", ["gemma_json", pytest.param("smollm", marks=pytest.mark.slow)])
def test_a_tokenizer_json_agrees_with_tokenizers(name, request, texts):
    folder = request.getfixturevalue(name)
    ours, theirs = (
        load_tokenizer(folder),
        tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json"),
    )

    @given(texts)
    def agrees(text):
        ids = theirs.encode(text).ids
        assert ours.encode_prompt(text) == ids
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=False)

    agrees()


@pytest.mark.slow
def test_any_byte_level_ids_decode_as_in_tokenizers(smollm):
    ours, theirs = (
        load_tokenizer(smollm),
        tokenizers.Tokenizer.from_file(f"{smollm}/tokenizer.json"),
    )
    rng = np.random.default_rng(0)
    for ids in (rng.integers(0, 260, 2000), rng.integers(0, 49152, 2000)):
        assert ours.decode(ids) == theirs.decode(ids.tolist(), skip_special_tokens=False)


@pytest.mark.parametrize("name", ["gemma_model", "gemma_json"])
def test_control_tokens_are_recognised_and_a_prompt_has_one_bos(name, request):
    ours = load_tokenizer(request.getfixturevalue(name))
    fox = ours.encode("fox")
    assert ours.encode("<bos><start_of_turn>fox<end_of_turn><eos>") == [2, 4, *fox, 5, 1]
    for text in ("fox", "<bos>fox", "<bos><bos>fox"):
        assert ours.encode_prompt(text) == [2, *fox]
    assert ours.encode_prompt("") == [2]
    assert (ours.bos_id, ours.eos_id, ours.token_id("<end_of_turn>")) == (2, 1, 5)
    assert ours.token_id("<no such piece>") is None


@pytest.mark.slow
def test_a_model_that_takes_no_bos_gets_none(smollm):
    ours = load_tokenizer(smollm)
    assert ours.bos_id is None
    assert ours.encode_prompt("Hi") == transformers.AutoTokenizer.from_pretrained(smollm).encode(
        "Hi"
    )


def test_an_id_with_no_piece_decodes_to_nothing(tokenizer):
    ids = tokenizer.encode("the fox")
    assert tokenizer.decode([tokenizer.vocab_size, *ids, 2**40, -1]) == "the fox"


@pytest.mark.parametrize("name", ["gemma_model", "gemma_json"])
def test_added_tokens_extend_the_vocabulary(name, copy_of):
    new = 350 if name == "gemma_model" else 351  # transformers adds <mask>.
    listed = {new + 1: {"content": "<|tool|>", "special": True}}
    settings = {"added_tokens_decoder": listed}
    ours = load_tokenizer(copy_of(name, tokenizer_config=settings, added_tokens={"[NEW]": new}))
    assert ours.vocab_size == new + 2
    assert ours.encode("[NEW]fox<|tool|>") == [new, *ours.encode("fox"), new + 1]
    assert ours.decode([new, new + 1]) == "[NEW]<|tool|>"
    assert {new, new + 1} & set(ours.encode_literal("[NEW]<|tool|>")) == {new}


def test_padding_and_truncation_left_by_a_trainer_do_not_touch_a_prompt(copy_of):
    path = copy_of("gemma_json") / "tokenizer.json"
    theirs = tokenizers.Tokenizer.from_file(str(path))
    expected = theirs.encode(SAMPLE).ids
    theirs.enable_truncation(3)
    theirs.enable_padding(length=64)
    theirs.save(str(path))
    assert load_tokenizer(path).encode_prompt(SAMPLE) == expected


def test_its_files_reload_here_and_in_transformers(tokenizer, tmp_path):
    for name, data in tokenizer.files().items():
        (tmp_path / name).write_bytes(data)
    text = SAMPLE + tokenizer.piece(tokenizer.eos_id)
    ids = tokenizer.encode_prompt(text)
    assert load_tokenizer(tmp_path).encode_prompt(text) == ids
    assert pickle.loads(pickle.dumps(tokenizer)).encode_prompt(text) == ids
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text) == ids


def test_files_saved_on_windows_load_the_same(gemma_json, copy_of):
    folder = copy_of("gemma_json")
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert load_tokenizer(folder).encode_prompt(SAMPLE) == load_tokenizer(gemma_json).encode_prompt(
        SAMPLE
    )


def test_a_file_of_any_name_is_known_by_its_content(gemma_model, gemma_json, tmp_path):
    assert load_tokenizer(tmp_path) is None
    expected = load_tokenizer(gemma_model).encode_prompt(SAMPLE)
    for source in (gemma_model / "tokenizer.model", gemma_json / "tokenizer.json"):
        assert (
            load_tokenizer(shutil.copy(source, tmp_path / "a.spm")).encode_prompt(SAMPLE)
            == expected
        )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.model", b"", "tokenizer.model"),
        ("tokenizer.model", b"\n\xff\xff", "tokenizer.model"),
        ("tokenizer.json", b'{"model": ', "tokenizer.json"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer_config.json", b"[]", "tokenizer_config.json"),
        ("tokenizer_config.json", b'{"chat_template": 3}', "chat_template"),
        ("added_tokens.json", b'{"a": "b"}', "added_tokens.json"),
    ],
)
def test_a_damaged_file_is_named(name, content, message, copy_of):
    folder = copy_of("gemma_model")
    (folder / name).write_bytes(content)
    with pytest.raises(GemmaJaxError, match=message):
        load_tokenizer(folder)


@pytest.mark.parametrize(("text", "message"), [("ab\udce9", "character 3"), (b"ab", "bytes")])
def test_what_is_not_text_is_refused(tokenizer, text, message):
    with pytest.raises(GemmaJaxError, match=message):
        tokenizer.encode(text)


def test_decode_batch_gives_the_text_of_generate():
    model = gj.load("demo")
    question = model.encode([{"role": "user", "content": "Count to two."}])
    completions = model.generate(["one, two,", "ten", list(question)], max_new_tokens=8)
    assert {completion.finish_reason for completion in completions} == {"stop", "length"}
    tokens = jnp.array([(each.tokens + [7] * 8)[:8] for each in completions])
    mask = jnp.arange(8) < jnp.array([[len(each.tokens)] for each in completions])
    assert model.tokenizer.decode_batch(tokens, mask) == [each.text for each in completions]


def test_decode_batch_keeps_a_leading_space_and_all_but_a_last_control_token(llama_model):
    ours = load_tokenizer(llama_model)
    ids = [*ours.encode("the fox"), ours.eos_id, ours.eos_id]
    assert ours.decode_batch(np.array([ids])) == [" the fox</s>"]
    assert ours.decode_batch(np.array([ids]), np.zeros((1, len(ids)), bool)) == [""]


@pytest.mark.parametrize(
    ("tokens", "mask", "message"),
    [
        ([5, 6], None, r"\[batch, time\], not \(2,\)"),
        ([[5, 6], [5]], None, "differ in length"),
        ([[5, 6]], [[True]], "mask has the shape"),
        ([[5.5, 6.5]], None, "whole number"),
    ],
)
def test_decode_batch_refuses_what_is_no_batch_of_ids(gemma_model, tokens, mask, message):
    with pytest.raises(GemmaJaxError, match=message):
        load_tokenizer(gemma_model).decode_batch(tokens, mask)
