"""A tokenizer's files for an export, with all that other tools would otherwise guess wrongly.

llama.cpp's converter takes a SentencePiece vocabulary only from tokenizer.model, and learns which
pieces to match whole only from the `added_tokens_decoder` of tokenizer_config.json. Gemma 4's it
takes from tokenizer.json.
"""

import contextlib
import json
from typing import Any

from gemma_jax.errors import GemmaJaxError
from gemma_jax.text.gguf import sentencepiece_file, vocabulary_fields
from gemma_jax.text.tokenizer import JSON, SENTENCEPIECE, SETTINGS, Tokenizer
from gemma_jax.text.vocabulary import GEMMA4_TURN

_GENERIC = "PreTrainedTokenizerFast"
_LOCAL_PATHS = ("vocab_file", "tokenizer_file", "special_tokens_map_file", "name_or_path")


def portable_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """The tokenizer's files, written so that transformers 4 and 5 both read them."""
    files = tokenizer.files()
    settings = json.loads(files[SETTINGS])
    settings = {key: value for key, value in settings.items() if key not in _LOCAL_PATHS}
    if isinstance(settings.get("extra_special_tokens"), list):  # Version 4 needs an object there.
        extra = settings.pop("extra_special_tokens")
        listed = settings.get("additional_special_tokens") or []
        settings["additional_special_tokens"] = listed + [t for t in extra if t not in listed]
    if settings["tokenizer_class"] == "TokenizersBackend":
        settings["tokenizer_class"] = _GENERIC
    if JSON not in files and settings["tokenizer_class"] == _GENERIC:
        settings["tokenizer_class"] = _sentencepiece_class(tokenizer)
        settings |= _sentencepiece_settings(tokenizer, settings)
    if _adds_space(tokenizer) and tokenizer.bos_id is not None:  # Their defaults for it differ.
        after_bos = tokenizer.encode(tokenizer.piece(tokenizer.bos_id) + "a")[1:]
        settings["legacy"] = after_bos == tokenizer.encode("a")
    return files | {SETTINGS: json.dumps(settings, indent=2).encode()}


def exported_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    files = portable_files(tokenizer)
    has_bytes = tokenizer.token_id("<0x80>") is not None
    by_merges = tokenizer.token_id(GEMMA4_TURN) is not None
    if has_bytes and not by_merges and SENTENCEPIECE not in files:
        with contextlib.suppress(GemmaJaxError):  # No tokenizer.model would give the same ids.
            fields = vocabulary_fields(tokenizer, tokenizer.vocab_size)
            if fields["model"] == "llama" and "unknown_token_id" in fields:
                files[SENTENCEPIECE] = sentencepiece_file(fields)

    settings = json.loads(files[SETTINGS]) | tokenizer.special_tokens
    settings["add_bos_token"] = tokenizer.bos_id is not None
    if SENTENCEPIECE in files:
        settings |= _sentencepiece_settings(tokenizer, settings)
    if isinstance(settings.get("chat_template"), str):  # The converter prefers it to a newer file.
        settings["chat_template"] = tokenizer.chat_template
    return files | {SETTINGS: json.dumps(settings, indent=2).encode()}


def _sentencepiece_settings(tokenizer: Tokenizer, settings: dict[str, Any]) -> dict[str, Any]:
    """What other tools don't take from a tokenizer.model itself."""
    listed = {
        str(i): token._asdict() | {"special": token.content in tokenizer.vocabulary.controls}
        for i, token in sorted(tokenizer.vocabulary.added.items())
    }
    return {
        "add_prefix_space": _adds_space(tokenizer),
        "added_tokens_decoder": listed | (settings.get("added_tokens_decoder") or {}),
    }


def _sentencepiece_class(tokenizer: Tokenizer) -> str:
    """transformers 4 reads a lone tokenizer.model only as the class of some model."""
    try:
        vocabulary_fields(tokenizer, tokenizer.vocab_size)
    except GemmaJaxError:  # Both classes assume what GGUF does: plain BPE with byte fallback.
        return _GENERIC
    first_pieces = [tokenizer.piece(token) for token in range(3)]
    if first_pieces == ["<pad>", "<eos>", "<bos>"] and not _adds_space(tokenizer):
        return "GemmaTokenizer"
    return "LlamaTokenizer" if first_pieces == ["<unk>", "<s>", "</s>"] else _GENERIC


def _adds_space(tokenizer: Tokenizer) -> bool:
    return tokenizer.piece(tokenizer.encode("a")[0]).startswith("▁")
