"""Tokenizers on their way out: as the keys of a GGUF file, and as the files of an hf export."""

import base64
import json
import shutil

import gguf
import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import given, settings
from sentencepiece import sentencepiece_model_pb2

import gemma_jax as gj
from gemma_jax.text.exported import exported_files, portable_files
from gemma_jax.text.gguf import check_same_ids, tokenizer_from_gguf, vocabulary_fields
from gemma_jax.text.tokenizer import load_tokenizer
from tests.producers import edit_json
from tests.text.test_gguf_vocabulary import CODE, from_sentencepiece, metadata

TYPES = gguf.TokenType


def library_of(folder):
    if (folder / "tokenizer.json").exists():
        library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        return lambda text: library.encode(text, add_special_tokens=False).ids
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode


def export(tokenizer, folder):
    for name, data in exported_files(tokenizer).items():
        (folder / name).write_bytes(data)
    return json.loads((folder / "tokenizer_config.json").read_text())


@pytest.mark.parametrize("name", ["gemma_model", "gemma_json", "llama_model", "smollm"])
def test_the_keys_give_the_ids_of_the_tokenizers_own_library(name, request, texts):
    folder = request.getfixturevalue(name)
    source, expected = load_tokenizer(folder), library_of(folder)
    rebuilt = tokenizer_from_gguf(metadata(**vocabulary_fields(source, source.vocab_size)))
    assert (rebuilt.bos_id, rebuilt.eos_id) == (source.bos_id, source.eos_id)

    @settings(max_examples=30)
    @given(texts)
    def agrees(text):
        assert rebuilt.encode(text + CODE) == expected(text + CODE)

    agrees()


def test_added_tokens_and_padding_rows_get_their_types(gemma_model, tmp_path):
    shutil.copy(gemma_model / "tokenizer.model", tmp_path)
    added = {"350": {"content": "<|im_end|>", "special": True}, "351": {"content": "<think>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    fields = vocabulary_fields(load_tokenizer(tmp_path), 354)
    types = dict(zip(fields["tokens"], fields["token_type"], strict=True))
    assert fields["tokens"][350:] == ["<|im_end|>", "<think>", "[PAD352]", "[PAD353]"]
    assert len(fields["scores"]) == len(types) == 354
    assert types["<|im_end|>"] == types["<end_of_turn>"] == types["<bos>"] == TYPES.CONTROL
    assert types["<think>"] == types["<table>"] == types["    "] == TYPES.USER_DEFINED
    assert (types["[PAD353]"], types["<0x0A>"]) == (TYPES.UNUSED, TYPES.BYTE)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"normalizer": {"type": "NFKC"}}, "normalizer, NFKC"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "pre-tokenizer, Whitespace"),
        (
            {
                "pre_tokenizer": {
                    "type": "ByteLevel",
                    "add_prefix_space": True,
                    "trim_offsets": True,
                }
            },
            "pre-tokenizer.*add_prefix_space",
        ),
    ],
)
def test_a_tokenizer_json_that_llama_cpp_has_no_rule_for_is_refused(
    change, named, smollm, tmp_path
):
    shutil.copy(smollm / "tokenizer.json", tmp_path)
    edit_json(tmp_path / "tokenizer.json", **change)
    with pytest.raises(gj.GemmaJaxError, match=named):
        vocabulary_fields(load_tokenizer(tmp_path), 49152)


def test_a_unigram_model_is_refused(gemma_model, tmp_path):
    data = (gemma_model / "tokenizer.model").read_bytes()
    model = sentencepiece_model_pb2.ModelProto.FromString(data)
    model.trainer_spec.model_type = model.trainer_spec.UNIGRAM
    (tmp_path / "tokenizer.model").write_bytes(model.SerializeToString())
    with pytest.raises(gj.GemmaJaxError, match="unigram"):
        vocabulary_fields(load_tokenizer(tmp_path), 350)


def test_keys_that_give_other_ids_are_refused_and_a_space_after_a_token_is_named(llama_model):
    tokenizer = load_tokenizer(llama_model)
    fields = vocabulary_fields(tokenizer, 350)
    with pytest.warns(UserWarning, match="a space after each special token"):
        check_same_ids(tokenizer, metadata(**fields))
    with pytest.raises(gj.GemmaJaxError, match="other ids"):
        check_same_ids(tokenizer, metadata(**fields | {"add_space_prefix": False}))


@pytest.mark.parametrize("name", ["gemma_model", "llama_model"])
def test_transformers_gives_the_same_ids_from_an_export_of_a_gguf(name, request, tmp_path):
    folder = request.getfixturevalue(name)
    source = tokenizer_from_gguf(from_sentencepiece(folder))
    export(source, tmp_path)
    text = CODE + "a      b<end_of_turn>"
    expected = [source.bos_id, *library_of(folder)(text)]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text) == expected
    assert load_tokenizer(tmp_path).encode_prompt(text) == expected


def test_an_export_lists_the_pieces_that_the_converter_must_match_whole(gemma_model, tmp_path):
    listed = export(load_tokenizer(gemma_model), tmp_path)["added_tokens_decoder"].values()
    special = {token["content"]: token["special"] for token in listed}
    assert special["<start_of_turn>"] and not special["<table>"] and not special["▁▁"]


def test_an_export_of_a_lone_tokenizer_json_gains_a_tokenizer_model(gemma_json, tmp_path):
    export(load_tokenizer(gemma_json), tmp_path)
    made = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    expected = library_of(gemma_json)(CODE)
    assert made.encode(CODE) == expected
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs.encode(CODE, add_special_tokens=False) == expected


def test_the_converter_finds_the_eos_and_the_template_in_use(tmp_path):
    gj.convert("demo", tmp_path / "source")
    (tmp_path / "source" / "chat_template.jinja").write_text("{{ messages[0].content }}")
    gj.convert(tmp_path / "source", tmp_path / "hf", format="hf")
    found = gguf.SpecialVocab(tmp_path / "hf")
    assert (found.special_token_ids["eos"], found.add_special_token["bos"]) == (1, True)
    assert found.chat_template == "{{ messages[0].content }}"


@pytest.mark.parametrize("files_of", [exported_files, portable_files])
def test_what_transformers_5_saved_is_spelled_for_version_4_too(files_of, gemma_json, tmp_path):
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(gemma_json / "tokenizer.json"), extra_special_tokens=["<new>"]
    )
    theirs.save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", vocab_file="/home/me/tokenizer.model")
    for name, data in files_of(load_tokenizer(tmp_path)).items():
        (tmp_path / name).write_bytes(data)
    written = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert written["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert written["additional_special_tokens"] == ["<new>"]
    assert not {"extra_special_tokens", "vocab_file"} & written.keys()
    assert "<new>" in transformers.AutoTokenizer.from_pretrained(tmp_path).all_special_tokens


@pytest.mark.parametrize(
    ("name", "expected"), [("gemma_model", "GemmaTokenizer"), ("llama_model", "LlamaTokenizer")]
)
def test_a_lone_tokenizer_model_gets_a_class_that_transformers_4_reads_it_with(
    name, expected, request, tmp_path
):
    source = tokenizer_from_gguf(from_sentencepiece(request.getfixturevalue(name)))
    written = export(source, tmp_path)
    assert written["tokenizer_class"] == expected
    assert json.loads(portable_files(source)["tokenizer_config.json"]) == written


def test_a_token_that_strips_spaces_is_refused_for_gguf(gemma_json, tmp_path):
    library = tokenizers.Tokenizer.from_file(str(gemma_json / "tokenizer.json"))
    library.add_special_tokens([tokenizers.AddedToken("<gap>", lstrip=True)])
    library.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    with pytest.raises(gj.GemmaJaxError, match=r"lstrip.*<gap>"):
        check_same_ids(tokenizer, metadata(**vocabulary_fields(tokenizer, tokenizer.vocab_size)))


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_a_tiktoken_file_is_named_with_the_way_out(ending, tmp_path):
    lines = [b"%s %d" % (base64.b64encode(bytes([byte])), byte) for byte in range(256)]
    (tmp_path / "tokenizer.model").write_bytes(ending.join(lines))
    with pytest.raises(gj.GemmaJaxError, match=r"tiktoken's format.*tokenizer\.json"):
        load_tokenizer(tmp_path)
