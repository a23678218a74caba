"""Rebuilds a tokenizer's files from the vocabulary inside a GGUF file."""

import json
from dataclasses import dataclass
from typing import Any

from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.tokenizer import JSON, SENTENCEPIECE, SETTINGS, TEMPLATE, Tokenizer
from gemma_jax.text.vocabulary import (
    BYTE,
    CONTROL,
    GEMMA4_SHOWN,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    sentencepiece_proto,
)

Step = dict[str, Any]  # A pre-tokenizer, as tokenizer.json describes it.

ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # Ours, and GGUF's.


@dataclass(frozen=True)
class PreTokenizer:
    """A rule for splitting text before BPE, and its names in `tokenizer.ggml.pre`."""

    names: tuple[str, ...]  # We write the first.
    steps: list[Step]
    ignore_merges: bool = False  # Whether a word that is in the vocabulary is taken whole.
    default_bos: bool = False  # For a file that doesn't say whether text starts with BOS.


def _byte_level(use_regex: bool) -> Step:
    settings = {"add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}
    return {"type": "ByteLevel", **settings}


def _words(pattern: str) -> list[Step]:
    settings = {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [{"type": "Split", **settings}, _byte_level(use_regex=False)]


GPT2 = _byte_level(use_regex=True)

_LETTERS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_LLAMA3 = _words("|".join([_LETTERS, r"\p{N}{1,3}", _PUNCTUATION, _SPACES]))
_QWEN2 = _words("|".join([_LETTERS, r"\p{N}", _PUNCTUATION, _SPACES]))

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_LETTERS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_TEKKEN = _words("|".join([_CASED_LETTERS, r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES]))

PRE_TOKENIZERS = (
    PreTokenizer(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2"),
        _LLAMA3,
        ignore_merges=True,
        default_bos=True,
    ),
    PreTokenizer(("smaug-bpe", "dbrx", "chatglm-bpe"), _LLAMA3),
    PreTokenizer(
        ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"),
        [{"type": "Digits", "individual_digits": True}, GPT2],
    ),
    PreTokenizer(
        ("gpt-2", "phi-2", "mpt", "olmo", "jais", "trillion", "granite-docling", "mellum"), [GPT2]
    ),
    PreTokenizer(("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez", "kormo"), _QWEN2),
    PreTokenizer(("tekken",), _TEKKEN, ignore_merges=True, default_bos=True),
)


def tokenizer_from_gguf(metadata: dict[str, Any]) -> Tokenizer:
    """From a file's `tokenizer.*` keys, as plain Python values."""
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    try:
        files = _files(fields)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise GemmaJaxError(
            f"The GGUF file's vocabulary is damaged or incomplete ({error!r:.200}). "
            "Fetch it again, or name a tokenizer with the option ",
            Option("tokenizer"),
            ".",
        ) from error
    return Tokenizer(files, "the GGUF file")


def _files(fields: dict[str, Any]) -> dict[str, bytes]:
    if fields["model"] not in ("llama", "gpt2", "gemma4"):
        raise _unsupported("kind of vocabulary", fields["model"])
    tokens = list(fields["tokens"])
    types = list(fields.get("token_type") or [NORMAL] * len(tokens))
    if len(types) != len(tokens):
        raise ValueError(f"{len(tokens)} tokens have {len(types)} types")
    ids = _role_ids(fields)
    settings: dict[str, Any] = {f"{role}_token": tokens[i] for role, i in ids.items()}
    pre_tokenizer = _pre_tokenizer_named(fields.get("pre"))
    default_bos = fields["model"] == "llama" or (
        pre_tokenizer is not None and pre_tokenizer.default_bos
    )
    settings["add_bos_token"] = bool(fields.get("add_bos_token", default_bos))
    if fields["model"] == "gemma4":  # Early files say otherwise, and llama.cpp overrules them too.
        settings["add_bos_token"] = "bos" in ids
    if fields["model"] == "llama":
        files = {SENTENCEPIECE: sentencepiece_file(fields | {"token_type": types})}
    else:
        bos = ids.get("bos") if settings["add_bos_token"] else None
        files = {JSON: _tokenizer_json(fields, tokens, types, bos)}
    if template := fields.get("tokenizer.chat_template"):
        files[TEMPLATE] = template.encode()
    return files | {SETTINGS: json.dumps(settings).encode()}


def _role_ids(fields: dict[str, Any]) -> dict[str, int]:
    ids = {role: fields.get(f"{key}_token_id", -1) for role, key in ROLES.items()}
    return {role: i for role, i in ids.items() if 0 <= i < len(fields["tokens"])}


def sentencepiece_file(fields: dict[str, Any]) -> bytes:
    """A tokenizer.model, from the keys under `tokenizer.ggml.`."""
    tokens, types, ids = fields["tokens"], fields["token_type"], _role_ids(fields)
    # SentencePiece wants exactly one unknown piece; converters often relabel it as a control.
    unknown = ids.get("unk")
    if unknown is None:
        unknown = types.index(UNKNOWN) if UNKNOWN in types else tokens.index("<unk>")
    types = [CONTROL if kind == UNKNOWN else kind for kind in types]
    types[unknown] = UNKNOWN

    model = sentencepiece_proto()
    seen = set()
    for index, (token, score, kind) in enumerate(zip(tokens, fields["scores"], types, strict=True)):
        piece = token.replace(" ", "▁")  # Converters write user-defined pieces with real spaces.
        if not piece or piece in seen:
            piece, kind = f"[PAD{index}]", UNUSED
        seen.add(piece)
        model.pieces.add(piece=piece, score=score, type=kind)

    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    trainer.model_type = trainer.BPE
    trainer.vocab_size = len(tokens)
    trainer.byte_fallback = BYTE in types
    for role, index in (dict.fromkeys(ROLES, -1) | ids | {"unk": unknown}).items():
        setattr(trainer, f"{role}_id", index)
        if index >= 0:
            setattr(trainer, f"{role}_piece", tokens[index])
    normalizer.name = "identity"
    # Early Gemma files lack the key, and no Gemma adds a space.
    normalizer.add_dummy_prefix = fields.get("add_space_prefix", "<bos>" not in seen)
    normalizer.remove_extra_whitespaces = fields.get("remove_extra_whitespaces", False)
    return model.SerializeToString()


def _tokenizer_json(
    fields: dict[str, Any], tokens: list[str], types: list[int], bos: int | None
) -> bytes:
    is_gemma4 = fields["model"] == "gemma4"
    before, decoder, settings = _gemma4_steps(fields) if is_gemma4 else _byte_level_steps(fields)
    if is_gemma4:
        pairs = zip(tokens, types, strict=True)
        types = [CONTROL if name in GEMMA4_SHOWN else kind for name, kind in pairs]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    description = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": tokens[i], "special": kind != USER_DEFINED, **flags}
            for i, kind in enumerate(types)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ],
        **before,
        "post_processor": None if bos is None else _prepend(tokens[bos], bos),
        "decoder": decoder,
        "model": {
            "type": "BPE",
            **settings,
            "vocab": {token: i for i, token in enumerate(tokens)},
            "merges": [merge.split(" ") for merge in fields["merges"]],
        },
    }
    return json.dumps(description, ensure_ascii=False).encode()


def _byte_level_steps(fields: dict[str, Any]) -> tuple[Step, Step, Step]:
    """What comes before the merges, the decoder, and the settings of the merges."""
    pre_tokenizer = _pre_tokenizer_named(fields.get("pre"))
    if pre_tokenizer is None:
        raise _unsupported("rule for splitting text", fields.get("pre"))
    splitter = {"type": "Sequence", "pretokenizers": pre_tokenizer.steps}
    return {"pre_tokenizer": splitter}, GPT2, {"ignore_merges": pre_tokenizer.ignore_merges}


def _gemma4_steps(fields: dict[str, Any]) -> tuple[Step, Step, Step]:
    """SentencePiece's pieces, joined by merges: the file's scores are all the same."""

    def replacing(old: str, new: str) -> Step:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    decoders = [replacing("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    unknown = _role_ids(fields).get("unk")
    settings = {
        "byte_fallback": True,
        "unk_token": None if unknown is None else fields["tokens"][unknown],
    }
    return {"normalizer": replacing(" ", "▁")}, {"type": "Sequence", "decoders": decoders}, settings


def _pre_tokenizer_named(name: object) -> PreTokenizer | None:
    return next((rule for rule in PRE_TOKENIZERS if name in rule.names), None)


def matching_pre_tokenizer(steps: list[Step], ignore_merges: bool) -> PreTokenizer | None:
    for rule in PRE_TOKENIZERS:
        if rule.ignore_merges == ignore_merges and _comparable(rule.steps) == _comparable(steps):
            return rule
    return None


def _comparable(steps: list[Step]) -> list[Step]:
    """Offsets change no id, and early files leave out use_regex."""
    return [{"use_regex": True} | step | {"trim_offsets": True} for step in steps]


def _prepend(name: str, token: int) -> dict[str, Any]:
    bos = {"SpecialToken": {"id": name, "type_id": 0}}
    first, second = ({"Sequence": {"id": text, "type_id": 0}} for text in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, bos, second],
        "special_tokens": {name: {"id": name, "ids": [token], "tokens": [name]}},
    }


def _unsupported(what: str, value: Any) -> GemmaJaxError:
    return GemmaJaxError(
        f"The GGUF file's {what} is {value!r:.60}, which isn't supported. "
        "Name the original model's tokenizer with the option ",
        Option("tokenizer"),
        ".",
    )
