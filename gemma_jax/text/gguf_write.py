"""A tokenizer as the `tokenizer.*` keys of a GGUF file, such that llama.cpp gives the same ids."""

import json
from collections.abc import Sequence
from typing import Any

from gemma_jax.errors import GemmaJaxError, warn
from gemma_jax.text.gguf_read import ROLES, Step, matching_pre_tokenizer, tokenizer_from_gguf
from gemma_jax.text.tokenizer import JSON, SENTENCEPIECE, Tokenizer
from gemma_jax.text.vocabulary import (
    BYTE,
    BYTE_PIECE,
    CONTROL,
    GEMMA4_SHOWN,
    GEMMA4_TURN,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    sentencepiece_proto,
)

Fields = dict[str, Any]

_STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# llama.cpp stops at these wherever a vocabulary has them.
_STOPS_BY_NAME = (
    "<eos>",
    "</s>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
)
_SAMPLE = (
    "The naïve café's 1234567 cats,  and\tDOGS!\n\n\ndef f(x):\n        return '<b>x</b>'  \n"
    "日本語 🦩 Ａ ﬁ e\u0301 3.14"
)


def vocabulary_fields(tokenizer: Tokenizer, rows: int) -> Fields:
    """Keys under `tokenizer.ggml.`, with one token for each of the embedding's `rows`."""
    files = tokenizer.files()
    if JSON in files:
        fields = _from_json(tokenizer, json.loads(files[JSON]))
    else:
        fields = _from_sentencepiece(tokenizer, files[SENTENCEPIECE])
    _mark_added(fields, tokenizer)
    _resize(fields, rows)
    for role, key in ROLES.items():
        token = tokenizer.token_id(tokenizer.special_tokens.get(f"{role}_token", ""))
        if token is not None and token < rows:
            fields[f"{key}_token_id"] = token
    if tokenizer.bos_id is not None:
        fields["bos_token_id"] = tokenizer.bos_id
    return fields | {"add_bos_token": tokenizer.bos_id is not None, "add_eos_token": False}


def stop_fields(tokenizer: Tokenizer | None, stop_ids: Sequence[int]) -> Fields:
    """llama.cpp has three keys for stops. A template's `eos_token` is the first of them."""
    if not stop_ids:
        return {}
    eos = tokenizer.eos_id if tokenizer and tokenizer.eos_id is not None else stop_ids[0]
    others = [token for token in stop_ids if token != eos]
    keyed = [eos, *stops_of_unknown_name(tokenizer, others)]
    named = [token for token in others if token not in keyed]
    if len(keyed) > len(_STOP_KEYS):
        raise GemmaJaxError(
            f"GGUF has room for {len(_STOP_KEYS)} stop tokens, but this model needs {keyed}. "
            "List fewer as eos_token_id in its generation_config.json, or use the hf format."
        )
    fields: Fields = dict(zip(_STOP_KEYS, keyed + named, strict=False))
    return fields | {"eos_token_ids": list(stop_ids)}  # Ollama's own engine reads this list.


def stops_of_unknown_name(tokenizer: Tokenizer | None, stop_ids: Sequence[int]) -> list[int]:
    """Those at which llama.cpp stops only if the file tells it to."""
    return [i for i in stop_ids if not tokenizer or tokenizer.piece(i) not in _STOPS_BY_NAME]


def check_same_ids(tokenizer: Tokenizer, metadata: Fields) -> None:
    """Refuse if plain text gets other ids, or a token's flags would be lost."""
    rebuilt = tokenizer_from_gguf(metadata)
    if rebuilt.encode(_SAMPLE) != tokenizer.encode(_SAMPLE):
        raise _inexpressible("settings: they give other ids for a sample text")
    if rebuilt.bos_id != tokenizer.bos_id:
        raise _inexpressible("lack of BOS, with which llama.cpp starts every Gemma 4 prompt")
    vocabulary = tokenizer.vocabulary
    added = vocabulary.added.values()
    if flagged := [
        each.content for each in added if each.lstrip or each.rstrip or each.single_word
    ]:
        raise _inexpressible(f"lstrip, rstrip or single_word of {', '.join(flagged[:3])}")
    if metadata.get("tokenizer.ggml.add_space_prefix") and vocabulary.controls:
        after_control = tokenizer.encode(next(iter(vocabulary.controls)) + "a")[1:]
        if after_control != tokenizer.encode("a"):
            warn(
                "llama.cpp puts a space after each special token in a prompt, and this tokenizer "
                "doesn't (legacy is false), so the next word may get other ids there."
            )


def _from_sentencepiece(tokenizer: Tokenizer, data: bytes) -> Fields:
    model = sentencepiece_proto(data)
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    if trainer.model_type != trainer.BPE:
        raise _inexpressible(f"{trainer.ModelType.Name(trainer.model_type).lower()} model")
    if normalizer.precompiled_charsmap:
        raise _inexpressible(f"normalizer, {normalizer.name}")
    if normalizer.remove_extra_whitespaces:
        raise _inexpressible("remove_extra_whitespaces")
    if not trainer.byte_fallback:
        raise _inexpressible("lack of byte fallback")
    beyond = tokenizer.vocab_size - len(model.pieces)
    return {
        "model": "llama",
        "pre": "default",
        "tokens": [piece.piece for piece in model.pieces] + [""] * beyond,
        "scores": [piece.score for piece in model.pieces] + [0.0] * beyond,
        "token_type": [piece.type for piece in model.pieces] + [UNUSED] * beyond,
        "add_space_prefix": normalizer.add_dummy_prefix,
    }


def _from_json(tokenizer: Tokenizer, description: Fields) -> Fields:
    model = description["model"]
    if model.get("type", "BPE") != "BPE" or "merges" not in model:
        raise _inexpressible(f"{model.get('type', 'kind of')} model")
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(setting):
            raise _inexpressible(setting)
    tokens = [""] * max(tokenizer.vocab_size, max(model["vocab"].values()) + 1)
    for name, token in model["vocab"].items():
        tokens[token] = name
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.pop("merges")]
    normalizers = _steps(description.get("normalizer"), "normalizers")
    splitters = _steps(description.get("pre_tokenizer"), "pretokenizers")

    if not any(step["type"] == "ByteLevel" for step in splitters):
        fields = _as_sentencepiece(model, tokens, merges, normalizers + splitters)
        if tokenizer.token_id(GEMMA4_TURN) is not None and not fields["add_space_prefix"]:
            fields |= {"model": "gemma4", "pre": "gemma4", "merges": merges}
        return fields
    if normalizers:
        raise _inexpressible(f"normalizer, {normalizers[0]['type']}")
    pre_tokenizer = matching_pre_tokenizer(splitters, bool(model.get("ignore_merges")))
    if pre_tokenizer is None:
        raise _inexpressible(f"pre-tokenizer, {json.dumps(splitters):.300}")
    return {
        "model": "gpt2",
        "pre": pre_tokenizer.names[0],
        "tokens": tokens,
        "token_type": [NORMAL] * len(tokens),
        "merges": merges,
    }


def _steps(step: Step | None, inner: str) -> list[Step]:
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    return [each for child in step[inner] for each in _steps(child, inner)]


def _as_sentencepiece(
    model: Fields, tokens: list[str], merges: list[str], steps: list[Step]
) -> Fields:
    """SentencePiece merges the pair with the best score first, so a merge's rank is its score."""
    marks_spaces = adds_space = False
    for step in steps:
        kind, is_of_spaces = step["type"], step.get("pattern") == {"String": " "}
        if kind == "Replace" and is_of_spaces and step["content"] == "▁":
            marks_spaces = True
        elif kind == "Prepend" and step["prepend"] == "▁":
            adds_space = True
        elif kind == "Metaspace" and step["replacement"] == "▁":
            marks_spaces = True
            never = step.get("prepend_scheme") == "never" or step.get("add_prefix_space") is False
            adds_space = adds_space or not never
        elif not (kind == "Split" and is_of_spaces and marks_spaces):  # No space is left by then.
            raise _inexpressible(f"normalizer or pre-tokenizer, {kind}")
    if not marks_spaces or not model.get("byte_fallback"):
        raise _inexpressible("kind of BPE, which has neither SentencePiece's bytes nor GPT-2's")

    scores = [-float(len(merges))] * len(tokens)
    for rank, merge in reversed(list(enumerate(merges))):
        scores[model["vocab"][merge.replace(" ", "", 1)]] = -float(rank)
    types = [BYTE if BYTE_PIECE.fullmatch(name) else NORMAL for name in tokens]
    if model.get("unk_token") in model["vocab"]:
        types[model["vocab"][model["unk_token"]]] = UNKNOWN
    return {
        "model": "llama",
        "pre": "default",
        "tokens": tokens,
        "scores": scores,
        "token_type": types,
        "add_space_prefix": adds_space,
    }


def _mark_added(fields: Fields, tokenizer: Tokenizer) -> None:
    """llama.cpp looks for these in the raw text, so they are spelled with real spaces."""
    tokens, types = fields["tokens"], fields["token_type"]
    for token, added in tokenizer.vocabulary.added.items():
        tokens[token] = added.content
        if added.content in GEMMA4_SHOWN:
            types[token] = USER_DEFINED
        elif added.content in tokenizer.vocabulary.controls:
            types[token] = UNKNOWN if types[token] == UNKNOWN else CONTROL
        elif types[token] == BYTE:
            continue
        elif "▁" not in added.content or fields["model"] == "gpt2":
            types[token] = USER_DEFINED
        elif added.normalized and fields["model"] == "llama":
            tokens[token] = added.content.replace("▁", " ")
            types[token] = USER_DEFINED
        else:  # It matches no real space, so only merges lead to it.
            types[token] = NORMAL


def _resize(fields: Fields, rows: int) -> None:
    """Cut or pad to `rows`. llama.cpp needs each token's name to be its own."""
    for key, filler in {"tokens": "", "token_type": UNUSED, "scores": 0.0}.items():
        if key in fields:
            fields[key] = fields[key][:rows] + [filler] * (rows - len(fields[key]))
    tokens, seen = fields["tokens"], set()
    for index, name in enumerate(tokens):
        if not name or name in seen:
            tokens[index] = f"[PAD{index}]"
            fields["token_type"][index] = UNUSED
        seen.add(name)


def _inexpressible(what: str) -> GemmaJaxError:
    return GemmaJaxError(
        f"GGUF can't express this tokenizer's {what}. llama.cpp would give other ids than the "
        "model was trained on. Use the hf format."
    )
