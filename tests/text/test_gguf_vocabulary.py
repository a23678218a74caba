import hashlib
import json

import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import given
from sentencepiece import sentencepiece_model_pb2

from gemma_jax import GemmaJaxError
from gemma_jax.text.gguf import tokenizer_from_gguf
from gemma_jax.text.tokenizer import load_tokenizer
from tests import real

CODE = "def f(x):\n    if x:\n\t\treturn '<table>   <td>篇 🦩</td>'  # it's 12345\n\n\n"


def metadata(**fields):
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def from_sentencepiece(folder, **fields):
    """With the losses of llama.cpp's converter: scores, the types of controls, real spaces."""
    model = sentencepiece_model_pb2.ModelProto.FromString((folder / "tokenizer.model").read_bytes())
    pieces = model.pieces
    return metadata(
        model="llama",
        tokens=[p.piece.replace("▁", " ") if p.type == 4 else p.piece for p in pieces],
        scores=[p.score if p.type in (1, 6) else -1000.0 for p in pieces],
        token_type=[3 if p.type == 2 or "_of_turn" in p.piece else p.type for p in pieces],
        bos_token_id=model.trainer_spec.bos_id,
        eos_token_id=model.trainer_spec.eos_id,
    ) | metadata(**fields)


def from_byte_level(folder, **fields):
    model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [3] * 3 + [1] * (len(tokens) - 3)
    return metadata(model="gpt2", tokens=tokens, token_type=types, merges=model["merges"], **fields)


@pytest.mark.parametrize("name", ["gemma_model", "llama_model"])
def test_a_sentencepiece_vocabulary_gives_sentencepieces_ids(name, request, texts):
    folder = request.getfixturevalue(name)
    ours = tokenizer_from_gguf(from_sentencepiece(folder))
    theirs = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))

    @given(texts)
    def agrees(text):
        for sample in (text, text + CODE + "<end_of_turn>" + text):
            assert ours.encode_prompt(sample) == theirs.encode(sample, add_bos=True)

    agrees()


def test_turn_markers_that_a_file_types_as_ordinary_pieces_are_still_control_tokens(gemma_model):
    """As has been reported of Google's Gemma 3 QAT files."""
    right = from_sentencepiece(gemma_model)
    pairs = zip(right["tokenizer.ggml.tokens"], right["tokenizer.ggml.token_type"], strict=True)
    wrong = right | metadata(token_type=[1 if "_of_turn" in name else kind for name, kind in pairs])
    text = "<start_of_turn>user\nHello<end_of_turn>\n"
    assert tokenizer_from_gguf(wrong).encode(text) == tokenizer_from_gguf(right).encode(text)


def test_it_exports_files_that_transformers_reads(gemma_model, tmp_path):
    ours = tokenizer_from_gguf(from_sentencepiece(gemma_model) | {"tokenizer.chat_template": "T"})
    for name, data in ours.files().items():
        (tmp_path / name).write_bytes(data)
    theirs, text = transformers.AutoTokenizer.from_pretrained(tmp_path), CODE + "<end_of_turn>"
    assert theirs.encode(text) == ours.encode_prompt(text)
    assert theirs.chat_template == ours.chat_template == "T"


@pytest.mark.slow
def test_smollms_vocabulary_gives_its_own_tokenizers_ids(smollm, texts):
    ours = tokenizer_from_gguf(from_byte_level(smollm, pre="smollm", bos_token_id=1))
    theirs = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))

    @given(texts)
    def agrees(text):
        text += CODE + "<|im_end|>"
        assert ours.encode_prompt(text) == theirs.encode(text).ids

    agrees()


@pytest.mark.slow
def test_llama_3s_rule_splits_as_transformers_does(smollm):
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ours = tokenizer_from_gguf(from_byte_level(smollm, pre="llama-bpe", bos_token_id=1))
    theirs, split = (
        tokenizers.Tokenizer.from_file(f"{smollm}/tokenizer.json"),
        tokenizers.pre_tokenizers,
    )
    words = split.Split(tokenizers.Regex(TikTokenConverter().pattern), "isolated")
    theirs.pre_tokenizer = split.Sequence([words, split.ByteLevel(False, use_regex=False)])
    assert ours.encode_prompt(CODE) == [1, *theirs.encode(CODE).ids]
    assert ours.encode(CODE) != load_tokenizer(smollm).encode(CODE)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("smaug-bpe", ["iPad", "'S", "Ġ", "123", "4"]),
        ("qwen2", ["iPad", "'S", "Ġ", "1", "2", "3", "4"]),
        ("tekken", ["i", "Pad", "'S", "Ġ", "1", "2", "3", "4"]),
        ("starcoder", ["iPad", "'", "S", "Ġ", "1", "2", "3", "4"]),
        ("olmo", ["iPad", "'", "S", "Ġ1234"]),
    ],
)
def test_each_named_rule_splits_in_its_own_way(pre, words):
    ours = tokenizer_from_gguf(metadata(model="gpt2", pre=pre, tokens=["a"], merges=[]))
    library = tokenizers.Tokenizer.from_str(ours.files()["tokenizer.json"].decode())
    assert [word for word, _ in library.pre_tokenizer.pre_tokenize_str("iPad'S 1234")] == words


@pytest.mark.parametrize(
    ("fields", "digest"),
    [
        ({"model": "gpt2", "pre": "llama-bpe"}, "d20b5a184a9f"),
        ({"model": "gpt2", "pre": "smollm"}, "8301edee0f02"),
        ({"model": "gpt2", "pre": "gpt-2"}, "d146c48e47ea"),
        ({"model": "llama"}, "788f6e2eb9b3"),
    ],
)
def test_the_files_that_a_stopped_batch_has_hashed_stay_the_same(fields, digest):
    """The digests are from release 0.1.0."""
    pieces = {"tokens": ["<unk>", "<s>", "a", "b", "ab", "  "], "token_type": [2, 3, 1, 1, 1, 4]}
    rest = {"scores": [0.0] * 6, "merges": ["a b"], "bos_token_id": 1}
    files = tokenizer_from_gguf(metadata(**pieces, **rest, **fields)).files()
    assert (
        hashlib.sha256(b"".join(files[name] for name in sorted(files))).hexdigest()[:12] == digest
    )


@pytest.mark.slow
def test_the_real_gemma_3_vocabulary(gemma3):
    assert gemma3.encode_prompt("The capital of France is") == [2, 818, 5279, 529, 7001, 563]
    assert gemma3.encode_prompt("def fibonacci(n):") == [
        2,
        2063,
        10779,
        78113,
        236769,
        236749,
        1473,
    ]
    # User-defined pieces: five spaces, <table>, two newlines, a tab.
    assert gemma3.encode("     <table>\n\n\t<end_of_turn>") == [141, 168, 108, 255968, 106]
    assert gemma3.decode(gemma3.encode(CODE)) == CODE


@pytest.mark.slow
def test_the_real_gemma_3_tokenizer_json_agrees_with_transformers():
    ours = load_tokenizer(real.gemma3_folder())
    theirs = transformers.AutoTokenizer.from_pretrained(real.gemma3_folder())
    text = CODE + "<start_of_turn>"
    assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)
    assert ours.decode(ours.encode_prompt(text)) == "<bos>" + text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": "bert"}, "'bert', which isn't supported"),
        ({"model": "gpt2", "pre": "viking"}, "'viking', which isn't supported"),
        ({"scores": [0.0]}, "damaged"),
        ({"token_type": [1]}, "damaged"),
        ({"tokens": 3}, "damaged"),
    ],
)
def test_a_vocabulary_that_cannot_be_rebuilt_is_refused(gemma_model, fields, message):
    with pytest.raises(GemmaJaxError, match=message):
        tokenizer_from_gguf(from_sentencepiece(gemma_model, **fields))
