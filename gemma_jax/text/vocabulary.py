"""SentencePiece and Hugging Face's tokenizers library, behind one interface."""

import codecs
import functools
import importlib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

# Gemma's own files mark these as ordinary pieces, but they structure a conversation.
_MARKERS = (
    *("<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>"),
    *("<start_function_declaration>", "<end_function_declaration>", "<escape>"),
    *("<start_function_call>", "<end_function_call>"),
    *("<start_function_response>", "<end_function_response>"),
    *("<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *("<|tool_response>", "<tool_response|>"),
)
GEMMA4_TURN = "<|turn>"  # No other vocabulary has it.
# GGUF types these as user-defined, so that llama.cpp's parser of replies is shown them.
GEMMA4_USER_DEFINED = (
    *("<|channel>", "<channel|>", '<|"|>'),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
)
_GEMMA4_MARKERS = (
    *(GEMMA4_TURN, "<turn|>", "<|think|>", "<|channel>", "<channel|>", "<|video|>"),
    *("<|image>", "<|image|>", "<image|>", "<|audio>", "<|audio|>", "<audio|>"),
)

# Types of piece, in SentencePiece and in GGUF.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

# For a tokenizer.json that comes with no settings. Later names win.
_USUAL_ROLES = {
    **dict.fromkeys(("<s>", "<|begin_of_text|>", "<bos>"), "bos_token"),
    **dict.fromkeys(("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>"), "eos_token"),
}

BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level BPE writes a printable byte as itself, and the others as U+0100 and onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + index): byte for index, byte in enumerate(_OTHERS)}


class AddedToken(NamedTuple):
    """A token that is looked for in a text before any merging, with tokenizer.json's flags."""

    content: str
    normalized: bool = False  # Whether its "▁" stands for a space in the text.
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class Vocabulary(Protocol):
    size: int
    controls: dict[str, int]
    added: dict[int, AddedToken]  # The control tokens are among them.
    defaults: dict[str, Any]  # What the file implies for the fields of tokenizer_config.json.
    leading_id: int | None  # The token that the file itself puts before every text.

    def encode(self, text: str) -> list[int]:
        """Ids for `text`, in which a control token's name stands for that token."""

    def encode_literal(self, text: str) -> list[int]:
        """Ids for `text`, with no control token among them."""

    def token_id(self, piece: str) -> int | None: ...

    def piece(self, token: int) -> str: ...

    def spelling(self, token: int, first: bool) -> bytes:
        """The bytes that `token` adds to a text. The first token may drop an implied space."""


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    """A pattern that captures the longest of `names`."""
    ordered = sorted(filter(None, names), key=len, reverse=True)
    alternatives = "|".join(map(re.escape, ordered)) or "(?!)"  # The latter matches nothing.
    return re.compile(f"({alternatives})")


def _markers(vocabulary: Vocabulary) -> tuple[str, ...]:
    is_gemma4 = vocabulary.token_id(GEMMA4_TURN) is not None
    return _MARKERS + _GEMMA4_MARKERS if is_gemma4 else _MARKERS


def _controls(marked: dict[str, int | None]) -> dict[str, int]:
    """White space is text, even where a converter marked it as special."""
    return {name: i for name, i in marked.items() if i is not None and name.strip("▁ \t\r\n")}


def sentencepiece_proto(data: bytes = b"") -> Any:
    """The editable form of a tokenizer.model."""
    schema = importlib.import_module("sentencepiece.sentencepiece_model_pb2")
    return schema.ModelProto.FromString(data)


class SentencePieceVocabulary:
    """A tokenizer.model, plus the tokens that the files beside it add or rename."""

    leading_id: int | None = None

    def __init__(self, data: bytes, added: dict[int, str], special: set[str], legacy: bool):
        self._parse = functools.partial(sentencepiece_proto, data)
        self._processors: dict[tuple[bool, bool], Any] = {}
        model = self._parse()
        if not model.pieces:
            raise ValueError("it has no pieces")
        self._prefix = model.normalizer_spec.add_dummy_prefix
        self._prefix_after_controls = self._prefix and legacy
        self._library = self._processor(self._prefix, literal=False)
        self._library_size = len(model.pieces)
        self.size = max(self._library_size, max(added, default=0) + 1)
        self._renamed = {token: name for token, name in added.items() if name}
        self._renamed_ids = {name: token for token, name in self._renamed.items()}

        reserved: dict[str, int | None] = {}
        user_defined: dict[int, str] = {}
        for token, piece in enumerate(model.pieces):
            if piece.type == USER_DEFINED:
                user_defined[token] = piece.piece
            elif piece.type in (UNKNOWN, CONTROL):
                reserved[self.piece(token)] = token
        named = {name: self.token_id(name) for name in (*special, *_markers(self))}
        self.controls = _controls(reserved | named)

        # SentencePiece finds its user-defined pieces in a text; the rest are up to us.
        self._matched_by_us = {
            name: token
            for name, token in (self._renamed_ids | self.controls).items()
            if user_defined.get(token) != name.replace(" ", "▁")
        }
        self._split = any_of(self._matched_by_us).split
        self._split_literal = any_of(self._matched_by_us.keys() - self.controls.keys()).split
        self.added = {
            token: AddedToken(name, normalized="▁" in name) for token, name in user_defined.items()
        }
        self.added |= {token: AddedToken(name) for name, token in self._matched_by_us.items()}
        self.defaults = self._implied_settings()

    def _implied_settings(self) -> dict[str, Any]:
        ids = {
            "bos_token": self._library.bos_id(),
            "eos_token": self._library.eos_id(),
            "unk_token": self._library.unk_id(),
            "pad_token": self._library.pad_id(),
        }
        roles = {role: self.piece(token) for role, token in ids.items() if token >= 0}
        return {**roles, "add_bos_token": True, "tokenizer_class": "PreTrainedTokenizerFast"}

    def _processor(self, prefix: bool, literal: bool) -> Any:
        import sentencepiece

        if (prefix, literal) not in self._processors:
            model = self._parse()
            if prefix != self._prefix:
                model.normalizer_spec.add_dummy_prefix = prefix
                model.normalizer_spec.remove_extra_whitespaces = False
            if literal:  # SentencePiece never takes a piece of this type from a text.
                for token in self.controls.values():
                    if token < self._library_size and model.pieces[token].type != UNKNOWN:
                        model.pieces[token].type = CONTROL
            processor = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
            self._processors[prefix, literal] = processor
        return self._processors[prefix, literal]

    def _encode(self, parts: list[str], literal: bool) -> list[int]:
        ids = []
        for index, part in enumerate(parts):
            is_token = index % 2 == 1  # Splitting gives texts and matches in turn.
            if is_token:
                ids.append(self._matched_by_us[part])
            elif part:
                prefix = self._prefix_after_controls if index else self._prefix
                ids += self._processor(prefix, literal).encode(part)
        return ids

    def encode(self, text: str) -> list[int]:
        return self._encode(self._split(text), literal=False)

    def encode_literal(self, text: str) -> list[int]:
        return self._encode(self._split_literal(text), literal=True)

    def token_id(self, piece: str) -> int | None:
        token = self._renamed_ids.get(piece, self._library.piece_to_id(piece))
        return token if piece and self.piece(token) == piece else None

    def piece(self, token: int) -> str:
        if token in self._renamed or token >= self._library_size:
            return self._renamed.get(token, "")
        return self._library.id_to_piece(token)

    def spelling(self, token: int, first: bool) -> bytes:
        piece = self.piece(token)
        byte = BYTE_PIECE.fullmatch(piece)
        if byte and token < self._library_size:
            return bytes.fromhex(byte[1])
        if first and self._prefix:
            piece = piece.removeprefix("▁")
        return piece.replace("▁", " ").encode()


class JsonVocabulary:
    """A tokenizer.json, plus the tokens that the files beside it add."""

    def __init__(self, data: bytes, added: dict[int, str], special: set[str]):
        import tokenizers

        data, kind = data.removeprefix(codecs.BOM_UTF8), tokenizers.Tokenizer
        # Only a str will do for version 1. Gemma's, with its emoji, takes 0.16 GB more as one.
        takes_bytes = hasattr(kind, "from_buffer")
        source = kind.from_buffer(data) if takes_bytes else kind.from_str(data.decode())
        self._compiles = hasattr(source, "compile")  # Version 1 edits one object and runs another.
        self._library = self._runnable(source)
        new = [name for _, name in sorted(added.items()) if self.token_id(name) is None]
        listed = self._library.get_added_tokens_decoder().values()
        flagged = {token.content for token in listed if token.special}
        # The file's own flags win: transformers can list every user-defined piece as special.
        unlisted = special - {token.content for token in listed}
        wanted = unlisted | set(_markers(self))
        present = {name for name in wanted if name in new or self.token_id(name) is not None}
        to_flag = present - flagged
        if new or to_flag:
            source.add_tokens([tokenizers.AddedToken(name, normalized=False) for name in new])
            source.add_special_tokens(sorted(to_flag))
            self._library = self._runnable(source)
        self.controls = _controls({name: self.token_id(name) for name in flagged | present})
        self.added = {
            token: AddedToken(*(getattr(theirs, field) for field in AddedToken._fields))
            for token, theirs in self._library.get_added_tokens_decoder().items()
        }
        last_control = max(self.controls.values(), default=0)
        self.size = max(self._library.get_vocab_size(), last_control + 1)

        plain = self.encode("a")
        framed = self._library.encode("a").ids
        has_leading_token = framed[: len(plain)] != plain
        self.leading_id: int | None = framed[0] if has_leading_token else None
        self._anchor = plain[-1:] or [0]  # A token to decode after, so that no space is dropped.
        self.defaults = self._implied_settings()

    def _implied_settings(self) -> dict[str, Any]:
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
        for name, role in _USUAL_ROLES.items():
            if self.token_id(name) is not None:
                settings[role] = name
        if self.leading_id is not None:
            settings["bos_token"] = self.piece(self.leading_id)
        return settings

    def _runnable(self, source: Any) -> Any:
        """A trainer's padding and truncation, left in the file, must not touch a prompt."""
        if self._compiles:
            source.padding = source.truncation = None
            return source.compile()
        source.no_padding()
        source.no_truncation()
        return source

    def encode(self, text: str) -> list[int]:
        return list(self._library.encode(text, add_special_tokens=False).ids)

    @functools.cached_property
    def _literal(self) -> Any:
        if self._compiles:
            return functools.partial(self._library.encode, encode_special_tokens=True)
        # A switch on `_library` would race with other threads.
        twin = type(self._library).from_str(self._library.to_str())
        twin.encode_special_tokens = True
        return twin.encode

    def encode_literal(self, text: str) -> list[int]:
        ids = []
        for token in self._literal(text, add_special_tokens=False).ids:
            piece = self.piece(token)
            if piece in self.controls and piece in text:  # The merges themselves can build one.
                for character in piece:
                    ids += self._literal(character, add_special_tokens=False).ids
            else:
                ids.append(token)
        return ids

    def token_id(self, piece: str) -> int | None:
        return self._library.token_to_id(piece)

    def piece(self, token: int) -> str:
        return self._library.id_to_token(token) or ""

    def spelling(self, token: int, first: bool) -> bytes:
        before = [] if first else self._anchor
        decode = functools.partial(self._library.decode, skip_special_tokens=False)
        start = len(decode(before))
        text = decode([*before, token])[start:]
        if "\ufffd" in text:  # Part of a character: the library has no way to return the bytes.
            piece = self.piece(token)
            if byte := BYTE_PIECE.fullmatch(piece):
                return bytes.fromhex(byte[1])
            if all(character in _BYTE_OF for character in piece):
                return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()
