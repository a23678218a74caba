"""A tokenizer as the `tokenizer.*` keys of a GGUF file, such that llama.cpp gives the same ids.

`tokenizer_from_gguf` reads the keys, and `vocabulary_fields` and `stop_fields` write them.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gemma_jax.errors import GemmaJaxError, Option, warn
from gemma_jax.text.tokenizer import JSON, SENTENCEPIECE, SETTINGS, TEMPLATE, Tokenizer
from gemma_jax.text.vocabulary import (
    BYTE,
    BYTE_PIECE,
    CONTROL,
    GEMMA4_TURN,
    GEMMA4_USER_DEFINED,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    sentencepiece_proto,
)

Fields = dict[str, Any]  # GGUF's keys and their values.
Step = dict[str, Any]  # A normalizer, pre-tokenizer or decoder, as tokenizer.json describes it.
_Pipeline = tuple[Step, Step, Step]  # What comes before BPE, the decoder, and BPE's settings.

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # Ours, and GGUF's.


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


@dataclass(frozen=True)
class _PreTokenizer:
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


_GPT2 = _byte_level(use_regex=True)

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

_PRE_TOKENIZERS = (
    _PreTokenizer(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2"),
        _LLAMA3,
        ignore_merges=True,
        default_bos=True,
    ),
    _PreTokenizer(("smaug-bpe", "dbrx", "chatglm-bpe"), _LLAMA3),
    _PreTokenizer(
        ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"),
        [{"type": "Digits", "individual_digits": True}, _GPT2],
    ),
    _PreTokenizer(
        ("gpt-2", "phi-2", "mpt", "olmo", "jais", "trillion", "granite-docling", "mellum"), [_GPT2]
    ),
    _PreTokenizer(("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez", "kormo"), _QWEN2),
    _PreTokenizer(("tekken",), _TEKKEN, ignore_merges=True, default_bos=True),
)


def tokenizer_from_gguf(metadata: Fields) -> Tokenizer:
    """Rebuild the tokenizer from a file's `tokenizer.*` keys, given as plain Python values."""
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


def _files(fields: Fields) -> dict[str, bytes]:
    kind = fields["model"]
    if kind not in ("llama", "gpt2", "gemma4"):
        raise _unsupported("kind of vocabulary", kind)
    tokens = list(fields["tokens"])
    types = list(fields.get("token_type") or [NORMAL] * len(tokens))
    if len(types) != len(tokens):
        raise ValueError(f"{len(tokens)} tokens have {len(types)} types")
    ids = _role_ids(fields)
    if kind == "llama":
        add_bos = bool(fields.get("add_bos_token", True))
        files = {SENTENCEPIECE: sentencepiece_file(fields | {"token_type": types})}
    else:
        if kind == "gemma4":
            add_bos = "bos" in ids  # Early files say otherwise, and llama.cpp overrules them too.
            pipeline = _gemma4_pipeline(tokens[ids["unk"]] if "unk" in ids else None)
            pairs = zip(tokens, types, strict=True)
            types = [CONTROL if name in GEMMA4_USER_DEFINED else own for name, own in pairs]
        else:
            rule = _pre_tokenizer_named(fields.get("pre"))
            add_bos = bool(fields.get("add_bos_token", rule.default_bos))
            pipeline = _byte_level_pipeline(rule)
        bos = ids.get("bos") if add_bos else None
        files = {JSON: _tokenizer_json(pipeline, tokens, types, fields["merges"], bos)}
    if template := fields.get("tokenizer.chat_template"):
        files[TEMPLATE] = template.encode()
    roles = {f"{role}_token": tokens[i] for role, i in ids.items()}
    return files | {SETTINGS: json.dumps({**roles, "add_bos_token": add_bos}).encode()}


def _role_ids(fields: Fields) -> dict[str, int]:
    ids = {role: fields.get(f"{key}_token_id", -1) for role, key in _ROLES.items()}
    return {role: i for role, i in ids.items() if 0 <= i < len(fields["tokens"])}


def sentencepiece_file(fields: Fields) -> bytes:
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
    for role, index in (dict.fromkeys(_ROLES, -1) | ids | {"unk": unknown}).items():
        setattr(trainer, f"{role}_id", index)
        if index >= 0:
            setattr(trainer, f"{role}_piece", tokens[index])
    normalizer.name = "identity"
    # Early Gemma files lack the key, and no Gemma adds a space.
    normalizer.add_dummy_prefix = fields.get("add_space_prefix", "<bos>" not in seen)
    normalizer.remove_extra_whitespaces = fields.get("remove_extra_whitespaces", False)
    return model.SerializeToString()


def _tokenizer_json(
    pipeline: _Pipeline, tokens: list[str], types: list[int], merges: list[str], bos: int | None
) -> bytes:
    before, decoder, settings = pipeline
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
            "merges": [merge.split(" ") for merge in merges],
        },
    }
    return json.dumps(description, ensure_ascii=False).encode()


def _byte_level_pipeline(rule: _PreTokenizer) -> _Pipeline:
    splitter = {"type": "Sequence", "pretokenizers": rule.steps}
    return {"pre_tokenizer": splitter}, _GPT2, {"ignore_merges": rule.ignore_merges}


def _gemma4_pipeline(unknown: str | None) -> _Pipeline:
    """SentencePiece's pieces, joined by merges: the file's scores are all the same."""

    def replacing(old: str, new: str) -> Step:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    decoders = [replacing("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    settings = {"byte_fallback": True, "unk_token": unknown}
    return {"normalizer": replacing(" ", "▁")}, {"type": "Sequence", "decoders": decoders}, settings


def _pre_tokenizer_named(name: object) -> _PreTokenizer:
    for rule in _PRE_TOKENIZERS:
        if name in rule.names:
            return rule
    raise _unsupported("rule for splitting text", name)


def _prepend(name: str, token: int) -> dict[str, Any]:
    bos = {"SpecialToken": {"id": name, "type_id": 0}}
    first, second = ({"Sequence": {"id": text, "type_id": 0}} for text in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, bos, second],
        "special_tokens": {name: {"id": name, "ids": [token], "tokens": [name]}},
    }


def _unsupported(what: str, value: object) -> GemmaJaxError:
    return GemmaJaxError(
        f"The GGUF file's {what} is {value!r:.60}, which isn't supported. "
        "Name the original model's tokenizer with the option ",
        Option("tokenizer"),
        ".",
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
    for role, key in _ROLES.items():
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
    """The `stop_ids` at which llama.cpp stops only if the file tells it to."""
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
    wanted = _comparable(splitters), bool(model.get("ignore_merges"))
    rules = [r for r in _PRE_TOKENIZERS if (_comparable(r.steps), r.ignore_merges) == wanted]
    if not rules:
        raise _inexpressible(f"pre-tokenizer, {json.dumps(splitters):.300}")
    return {
        "model": "gpt2",
        "pre": rules[0].names[0],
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


def _comparable(steps: list[Step]) -> list[Step]:
    """Offsets change no id, and early files leave out use_regex."""
    return [{"use_regex": True} | step | {"trim_offsets": True} for step in steps]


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
        if added.content in GEMMA4_USER_DEFINED:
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
