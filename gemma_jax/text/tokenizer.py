"""A checkpoint's tokenizer: tokenizer.json or tokenizer.model, with the files beside it.

A control token's name in a user's data must stay text, or a message with "<end_of_turn>" in it
could end its own turn. So the name is `escaped` before a template is rendered, and
`encode_rendered` then encodes it as ordinary characters.
"""

import codecs
import contextlib
import functools
import json
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.vocabulary import JsonVocabulary, SentencePieceVocabulary, Vocabulary, any_of

JSON, SENTENCEPIECE, SETTINGS = "tokenizer.json", "tokenizer.model", "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
_COMPANIONS = (
    SETTINGS,
    "special_tokens_map.json",
    "added_tokens.json",
    TEMPLATE,
    "chat_template.json",
)
FILE_NAMES = (JSON, SENTENCEPIECE, *_COMPANIONS)

MAX_FILE_BYTES = 256 * 2**20  # Gemma 3's tokenizer.json, the largest in use, has 33 MB.

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_TIKTOKEN = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")  # A line of base64 bytes and their rank.
_UNMERGED = "\ue000"  # For private use, so no piece joins it to the text after it.
_STRAY_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")

Span = tuple[int, int]  # A start and an end.

# Unicode sets U+FDD0 aside for a program's own use. An escape is a token's id between two of them.
_MARK = "\ufdd0"
_ESCAPE = re.compile(f"{_MARK}([0-9]{{0,9}}){_MARK}")


class Tokenizer:
    """Converts text to token ids and back. A loaded model has one as `model.tokenizer`.

    Args:
        files: The contents of a checkpoint's tokenizer files, by file name.
        origin: What error messages call the place that the files came from.

    Attributes:
        vocab_size: The number of tokens. The model's embedding may have spare rows beyond it.
        bos_id: The token that starts a prompt, or None if the model uses none.
        eos_id: The end-of-sequence token, or None.
        chat_template: The checkpoint's Jinja chat template, or None.

    Example:
        >>> model.tokenizer.decode(model.tokenizer.encode("one two"))
        'one two'
    """

    def __init__(self, files: Mapping[str, bytes], origin: str = "the checkpoint"):
        self._files = dict(files)
        self._origin = origin
        settings = self._json("special_tokens_map.json") | self._json(SETTINGS)
        with self._reading("added_tokens.json"):
            added = {int(i): name for name, i in self._json("added_tokens.json").items()}
        with self._reading(SETTINGS):
            listed = settings.get("added_tokens_decoder") or {}
            added |= {int(i): token["content"] for i, token in listed.items()}
            special = _special_names(settings)
            template = (self._json("chat_template.json") | settings).get("chat_template")
            templates = _named_templates(template)
            self.chat_template = templates.get("default")
            self.tool_template = templates.get("tool_use")
        if TEMPLATE in files:
            with self._reading(TEMPLATE):
                self.chat_template = files[TEMPLATE].decode("utf-8-sig")

        # transformers prefers tokenizer.json too: only it is sure to hold a fine-tune's edits.
        self.vocabulary: Vocabulary
        with self._reading(JSON if JSON in files else SENTENCEPIECE):
            if JSON in files:
                self.vocabulary = JsonVocabulary(files[JSON], added, special)
            else:
                data = files[SENTENCEPIECE]
                self._refuse_tiktoken(data)
                legacy = bool(settings.get("legacy"))
                self.vocabulary = SentencePieceVocabulary(data, added, special, legacy)

        settings = self.vocabulary.defaults | {k: v for k, v in settings.items() if v is not None}
        self.special_tokens = {role: _name(settings[role]) for role in _ROLES if role in settings}
        self.vocab_size = self.vocabulary.size
        self.eos_id = self.token_id(self.special_tokens.get("eos_token", ""))
        self.bos_id = self.vocabulary.leading_id
        bos = self.special_tokens.get("bos_token", "")
        if self.bos_id is None and settings.get("add_bos_token", bos == "<bos>"):
            self.bos_id = self.token_id(bos)
        self.control_pattern = any_of(self.vocabulary.controls)
        self.control_ids = frozenset(self.vocabulary.controls.values())

    def __repr__(self) -> str:
        return f"Tokenizer({self.vocab_size:,} pieces)"

    def __reduce__(self) -> tuple[object, ...]:
        return Tokenizer, (self._files,)

    def encode(self, text: str, add_bos: bool = False) -> list[int]:
        """Encode text. A name such as `<bos>` in it stands for that control (special) token.

        Args:
            text: The text to encode.
            add_bos: Whether to start the ids with exactly one BOS, if the model uses one.

        Example:
            >>> model.tokenizer.encode("one two", add_bos=True)[0] == model.tokenizer.bos_id
            True
        """
        ids = self.vocabulary.encode(checked_text(text))
        if not add_bos or self.bos_id is None:
            return ids
        start = next((i for i, token in enumerate(ids) if token != self.bos_id), len(ids))
        return [self.bos_id, *ids[start:]]

    def encode_prompt(self, text: str) -> list[int]:
        """The same as `encode` with `add_bos=True`."""
        return self.encode(text, add_bos=True)

    def encode_after(self, ids: Sequence[int], text: str) -> list[int]:
        """Ids for `text` that follow `ids`, without the space that Llama 2's puts before a text."""
        plain = self.encode(text)
        if not ids or not self._implies_a_space:
            return plain
        before = self.piece(ids[-1]) if ids[-1] in self.control_ids else _UNMERGED
        head, whole = self.encode(before), self.encode(before + text)
        return whole[len(head) :] if whole[: len(head)] == head else plain

    @functools.cached_property
    def _implies_a_space(self) -> bool:
        return b"".join(map(self.spelling, self.encode("a"))).startswith(b" ")

    def encode_literal(self, text: str) -> list[int]:
        """Like `encode`, but a control token's name stays text."""
        return self.vocabulary.encode_literal(checked_text(text))

    def decode(self, ids: Iterable[int]) -> str:
        """Decode ids, control tokens included. An id outside the vocabulary gives no text.

        Args:
            ids: The token ids of one text.

        Example:
            >>> model.tokenizer.decode(model.encode("one two"))
            '<bos>one two'
        """
        step = self.decoder()
        return "".join(map(step, ids)) + step(None)

    def decode_batch(self, tokens: ArrayLike, mask: ArrayLike | None = None) -> list[str]:
        """Decode each row of generated tokens, to the text that `generate` would give for it.

        A row is read as the continuation of a prompt, so a leading space is kept. If its last token
        is EOS or another control token, such as `<end_of_turn>`, that token is left out. All other
        tokens are decoded, as in `decode`.

        Args:
            tokens: Token ids of shape [batch, time], in a NumPy or JAX array.
            mask: Of the same shape, and true where a token counts. By default all of them do.

        Example:
            >>> ids = model.generate("one two three", max_new_tokens=2).tokens
            >>> model.tokenizer.decode_batch(np.array([ids, ids]), np.array([[1, 1], [1, 0]]))
            [' four five', ' four']
        """
        rows = _matrix("tokens", tokens)
        keep = np.ones(rows.shape, bool) if mask is None else _matrix("mask", mask).astype(bool)
        if keep.shape != rows.shape:
            raise GemmaJaxError(f"mask has the shape {keep.shape}, but tokens has {rows.shape}.")
        texts = []
        for row, row_mask in zip(rows, keep, strict=True):
            ids = row[row_mask].tolist()
            if ids and (ids[-1] == self.eos_id or ids[-1] in self.control_ids):
                ids.pop()
            step = self.decoder(continuing=True)
            texts.append("".join(map(step, ids)) + step(None))
        return texts

    def decoder(self, continuing: bool = False) -> Callable[[int | None], str]:
        """A function from each next id to the characters that it completes. None ends the text."""
        # As in their libraries, byte fallback marks each stray byte and byte-level BPE each run.
        errors = "replace" if self.token_id("<0x80>") is None else "surrogateescape"
        utf8 = codecs.getincrementaldecoder("utf-8")(errors)

        def step(token: int | None) -> str:
            nonlocal continuing
            data = b""
            if token is not None and self.piece(token):
                data = self.vocabulary.spelling(int(token), first=not continuing)
                continuing = True
            return utf8.decode(data, final=token is None).translate(_STRAY_BYTES)

        return step

    def spelling(self, token: int) -> bytes:
        """The bytes that `token` adds in the middle of a text; none for a spare row."""
        return self.vocabulary.spelling(token, first=False) if self.piece(token) else b""

    def token_id(self, piece: str) -> int | None:
        """The id of the token with this name, or None if the vocabulary has no such token."""
        return self.vocabulary.token_id(piece)

    def piece(self, token: int) -> str:
        """The vocabulary's name for `token`, or "" for a spare row of the embedding."""
        try:
            token = operator.index(token)
        except TypeError:
            raise GemmaJaxError(f"A token id is a whole number, not {token!r}.") from None
        return self.vocabulary.piece(token) if 0 <= token < self.vocab_size else ""

    def files(self) -> dict[str, bytes]:
        """The files of a folder that loads as this tokenizer, here and in transformers."""
        settings = self._json(SETTINGS)
        if "tokenizer_class" in settings:
            return dict(self._files)
        implied = self.vocabulary.defaults | self.special_tokens
        implied["add_bos_token"] = self.bos_id is not None
        return self._files | {SETTINGS: json.dumps(implied | settings, indent=2).encode()}

    def _refuse_tiktoken(self, data: bytes) -> None:
        if _TIKTOKEN.match(data):
            raise GemmaJaxError(
                f"The {SENTENCEPIECE} of {self._origin} is in tiktoken's format, as Meta's Llama 3 "
                "has it, which leaves out the special tokens and the rule for splitting text. Name "
                f"the {JSON} of the model's Hugging Face release with the option ",
                Option("tokenizer"),
                ".",
            )

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except GemmaJaxError:
            raise
        except Exception as error:  # The libraries raise plain Exception for a damaged file.
            lfs = self._files.get(name, b"").startswith(b"version https://git-lfs")
            cause = "it is a Git LFS pointer; run `git lfs pull`" if lfs else str(error)[:200]
            raise GemmaJaxError(
                f"Can't read {name} of {self._origin} ({cause}). "
                "Fetch it again, or name another with the option ",
                Option("tokenizer"),
                ".",
            ) from error

    def _json(self, name: str) -> dict[str, Any]:
        with self._reading(name):
            value = json.loads(self._files.get(name, b"{}"))
            if not isinstance(value, dict):
                raise ValueError("it isn't a JSON object")
            return value


def load_tokenizer(source: str | os.PathLike[str]) -> Tokenizer | None:
    """The tokenizer in a folder (None if it has none), or in a file and those beside it."""
    path = Path(source).expanduser()
    if not path.exists():
        raise GemmaJaxError(
            f"There is no tokenizer at {path}. Name a {SENTENCEPIECE}, a {JSON} or their folder."
        )
    if path.is_dir():
        if not any((path / name).exists() for name in (JSON, SENTENCEPIECE)):
            return None
        return Tokenizer(_read_present(path, FILE_NAMES), str(path))
    files = {}
    if path.name in (JSON, SENTENCEPIECE):  # Any other is not part of the checkpoint around it.
        files = _read_present(path.parent, _COMPANIONS)
    data = _read(path)
    is_json = data.lstrip().startswith(b"{")
    files[JSON if is_json else SENTENCEPIECE] = data
    return Tokenizer(files, str(path))


def checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise GemmaJaxError(f"Expected text, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise GemmaJaxError(
            f"The text isn't valid Unicode at character {error.start + 1} "
            f"({text[error.start]!a}). Save it as UTF-8."
        ) from None
    return text


def _matrix(name: str, given: ArrayLike) -> np.ndarray:
    expected = f"{name} must be an array of shape [batch, time]"
    try:
        array = np.asarray(given)
    except ValueError:
        raise GemmaJaxError(f"{expected}, but its rows differ in length. Pad them.") from None
    if array.ndim != 2:
        raise GemmaJaxError(f"{expected}, not {array.shape}.")
    return array


def _read_present(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    return {name: _read(folder / name) for name in names if (folder / name).exists()}


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise GemmaJaxError(f"{path} is over {MAX_FILE_BYTES >> 20} MB: it is no tokenizer.")
        data = path.read_bytes()
    except OSError as error:
        raise GemmaJaxError(f"Can't read {path}: {error.strerror}.") from error
    return data.removeprefix(codecs.BOM_UTF8)  # transformers can't read a file that has one.


def _name(token: object) -> str:
    """A token in a settings file is its name, or an object that has it."""
    return str(token.get("content", "") if isinstance(token, dict) else token)


def _special_names(settings: dict[str, Any]) -> set[str]:
    tokens = [settings[role] for role in _ROLES if settings.get(role)]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = settings.get(key) or []
        tokens += extra.values() if isinstance(extra, dict) else extra
    tokens += (t for t in (settings.get("added_tokens_decoder") or {}).values() if t.get("special"))
    return set(map(_name, tokens))


def _named_templates(given: Any) -> dict[str, str | None]:
    if isinstance(given, list):
        given = {entry["name"]: entry["template"] for entry in given}
    templates = given if isinstance(given, dict) else {"default": given}
    if not all(isinstance(template, str | None) for template in templates.values()):
        raise ValueError("its chat_template isn't text")
    return templates


def escaped(tokenizer: Tokenizer, value: Any, keep_tokens: bool = False) -> Any:
    """`value` with the control tokens escaped in each of its strings, unless `keep_tokens`."""

    def escape(item: Any) -> Any:
        return escaped(tokenizer, item, keep_tokens)

    if isinstance(value, dict):
        return {escape(key): escape(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(escape, value))
    if not isinstance(value, str):
        return value
    text = value.replace(_MARK, 2 * _MARK)
    if keep_tokens:
        return text
    return tokenizer.control_pattern.sub(
        lambda name: f"{_MARK}{tokenizer.token_id(name[0])}{_MARK}", text
    )


def encode_rendered(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encode a template's output. Between control tokens, text that has an escape is literal."""
    if _MARK not in text:
        return tokenizer.encode(text)
    ids, pending = [], ""
    for part in tokenizer.control_pattern.split(text):
        if _MARK in part:
            original = _ESCAPE.sub(lambda m: tokenizer.piece(int(m[1])) if m[1] else _MARK, part)
            ids += tokenizer.encode(pending) + tokenizer.encode_literal(original)
            pending = ""
        else:
            pending += part
    return ids + tokenizer.encode(pending)


def encode_with_literal(tokenizer: Tokenizer, text: str, literal: Sequence[Span]) -> list[int]:
    """As `encode_prompt`, but a control token's name stays text if it overlaps a `literal` span."""
    rendered, copied = "", 0
    for name in tokenizer.control_pattern.finditer(text) if literal else ():
        if any(start < name.end() and name.start() < end for start, end in literal):
            rendered += escaped(tokenizer, text[copied : name.start()], keep_tokens=True)
            rendered += escaped(tokenizer, name[0])
            copied = name.end()
    if not copied:
        return tokenizer.encode_prompt(text)
    rendered += escaped(tokenizer, text[copied:], keep_tokens=True)
    ids = encode_rendered(tokenizer, rendered)
    return ids if ids[0] == tokenizer.bos_id else tokenizer.encode_prompt("") + ids
