"""Constrained decoding: the tokens that keep a text within a JSON schema, a regex or choices."""

import copy
import functools
import json
import re
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import llguidance
import numpy as np

from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.messages import Json
from gemma_jax.text.schemas import has_exclusive_branches, nodes_of
from gemma_jax.text.template import Channel
from gemma_jax.text.tokenizer import Tokenizer

# The limit for one object. Compiling takes quadratic time: 0.9 s for 3,000, and 17 s for 9,000.
MAX_OPTIONAL_PROPERTIES = 2_000

# llguidance's settings. They overrule a schema's own "x-guidance", which could loosen it.
_JSON_RULES: Any = {
    "whitespace_flexible": True,
    "whitespace_pattern": r" |\n[ ]{0,8}",  # Enough to indent, but no way to run on.
    "item_separator": ",",
    "key_separator": ":",
    "lenient": False,
}
# The defaults are met only once a reply is under way, as by an object of 600 optional properties.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=50_000,
    step_max_items=10_000_000,
    step_lexer_fuel=20_000_000,
    verbose_errors=False,
)
# llguidance's words, which are about a grammar or an option that users don't have, and ours.
_CAUSES = {
    "grammar.symbols.len()": "it has too many parts",
    "NoExtension": "no text that the model can write fits it",
    "coerce_one_of": "the branches of a oneOf may overlap, which needs an anyOf",
    **dict.fromkeys(
        ("left-recursive", "Too many items", "too many expressions", "too many states"),
        "it allows too many continuations at once",
    ),
}
_PLACE_IN_GRAMMAR = re.compile(r"\Aat \d+\(\d+\): |\n *\d+ \| .*", re.DOTALL)  # Users never see it.

_vocabularies: weakref.WeakKeyDictionary[Tokenizer, dict[object, "_Vocabulary"]]
_vocabularies = weakref.WeakKeyDictionary()


def _schema_grammar(schema: str) -> str:
    root = json.loads(schema)
    if (count := max(map(_optional_properties, nodes_of(root)))) > MAX_OPTIONAL_PROPERTIES:
        raise GemmaJaxError(
            Option("json_schema"),
            f" has an object of {count:,} optional properties; the limit is "
            f"{MAX_OPTIONAL_PROPERTIES:,}. Use additionalProperties, or split the object.",
        )
    # llguidance can't tell that some branches exclude each other, such as different numbers.
    unions = (node for node in nodes_of(root) if isinstance(node.get("oneOf"), list))
    exclusive = all(has_exclusive_branches(root, union) for union in unions)
    rules = _JSON_RULES | {"coerce_one_of": exclusive}
    try:
        return llguidance.LLMatcher.grammar_from_json_schema(schema, overrides=rules)
    except ValueError as error:  # As for a number that no float holds.
        cause = f" can't be read: {error!s:.200}. Fix it."
        raise GemmaJaxError(Option("json_schema"), cause) from None


def _optional_properties(node: Json) -> int:
    listed, required = node.get("properties"), node.get("required")
    if not isinstance(listed, dict):
        return 0
    return len(listed) - (len(required) if isinstance(required, list) else 0)


def _regex_grammar(regex: str) -> str:
    r"""\d and \w are ASCII, as in a schema's pattern. Else a date could come in Tamil digits."""
    return f"start: /{llguidance.regex_to_lark(regex, 'dw')}/"


def _choices_grammar(choices: Iterable[str]) -> str:
    return "start: CHOICE\nCHOICE: " + " | ".join(map(quoted, choices))


def quoted(text: str) -> str:
    """`text` as a literal in a grammar."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


# By the name of the option that gives the argument.
GRAMMARS: dict[str, Callable[[Any], str]] = {
    "json_schema": _schema_grammar,
    "regex": _regex_grammar,
    "choices": _choices_grammar,
}


class Matcher:
    """Follows one text through a grammar. An ending token is allowed only where the text fits."""

    def __init__(self, matcher: llguidance.LLMatcher, option: str) -> None:
        self._matcher, self._option = matcher, option
        self.allowed = self._next_tokens()

    def copy(self) -> "Matcher":
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.allowed = self._next_tokens()

    def _next_tokens(self) -> np.ndarray:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            cause = " ".join(_PLACE_IN_GRAMMAR.sub("", self._matcher.get_error()).split())
            cause = next((ours for theirs, ours in _CAUSES.items() if theirs in cause), cause)
            raise GemmaJaxError(
                Option(self._option), f" can't be enforced: {cause:.400}. Simplify or fix it."
            )
        return np.frombuffer(mask, np.uint32)


class Either:
    """Follows a text through several grammars, and drops each one that it leaves."""

    def __init__(self, matchers: list[Matcher]) -> None:
        self._matchers = matchers
        self.allowed = self._next_tokens()

    def copy(self) -> "Either":
        return Either([matcher.copy() for matcher in self._matchers])

    def advance(self, token: int) -> None:
        word, bit = divmod(token, 32)
        self._matchers = [each for each in self._matchers if int(each.allowed[word]) >> bit & 1]
        for matcher in self._matchers:
            matcher.advance(token)
        self.allowed = self._next_tokens()

    def _next_tokens(self) -> np.ndarray:
        return np.bitwise_or.reduce([matcher.allowed for matcher in self._matchers])


def matcher_for(
    tokenizer: Tokenizer, vocab_size: int, stop_ids: tuple[int, ...], grammar: str, option: str
) -> Matcher:
    """A shared matcher at the start of `grammar`. Copy it to use it. Its errors name `option`."""
    known = _vocabularies.setdefault(tokenizer, {})
    if (vocab_size, stop_ids) not in known:
        known[vocab_size, stop_ids] = _Vocabulary(tokenizer, vocab_size, stop_ids)
    return known[vocab_size, stop_ids].start(grammar, option)


class AfterThought:
    """Allows a free thought before a constrained answer.

    A thought has no control token, so it can end only by closing, and an answer always follows.
    """

    def __init__(
        self, answer: Matcher | Either, channel: Channel, banned: Iterable[int], is_open: bool
    ) -> None:
        self._answer, self._channel = answer, channel
        self._in_thought = ~_bits(set(banned) - {channel.closing}, len(answer.allowed))
        self._is_open, self._may_open = is_open, not is_open
        either = answer.allowed | _bits([channel.opening], len(answer.allowed))
        self.allowed = self._in_thought if is_open else either

    def copy(self) -> "AfterThought":
        twin = copy.copy(self)
        twin._answer = self._answer.copy()
        return twin

    def advance(self, token: int) -> None:
        if self._is_open:
            self._is_open = token != self._channel.closing
        elif self._may_open and token == self._channel.opening:
            self._is_open = True
        else:
            self._answer.advance(token)
        self._may_open = False
        self.allowed = self._in_thought if self._is_open else self._answer.allowed


def _bits(tokens: Iterable[int], words: int) -> np.ndarray:
    return np.packbits(np.isin(np.arange(32 * words), list(tokens)), bitorder="little").view("<u4")


class _Vocabulary:
    """A tokenizer as llguidance wants it, which takes seconds for Gemma's."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_ids: tuple[int, ...]) -> None:
        self._tokenizer = weakref.proxy(tokenizer)  # Or the cache would keep its own key alive.
        self.tokens = [tokenizer.spelling(token) for token in range(vocab_size)]
        special = {*tokenizer.control_ids, *stop_ids}
        self.special_token_ids = [token for token in special if token < vocab_size]
        self.bos_token_id, self.eos_token_id = tokenizer.bos_id, stop_ids[0]
        self._byte_ids = {text[0]: i for i, text in enumerate(self.tokens) if len(text) == 1}
        wrapped = llguidance.TokenizerWrapper(self)
        self._library = llguidance.LLTokenizer(wrapped, eos_token=list(stop_ids))
        self.start = functools.lru_cache(maxsize=32)(self._start)

    def __call__(self, data: bytes) -> list[int]:
        """Ids that spell exactly `data`, for the parts of a text that a grammar dictates."""
        encode, text = self._tokenizer.encode_literal, data.decode()
        # After a line end, no tokenizer adds its leading space.
        for ids in (encode(text), encode("\n" + text)[len(encode("\n")) :]):
            if max(ids, default=0) < len(self.tokens) and self._spelled(ids) == data:
                return ids
        return [self._byte_ids[byte] for byte in data if byte in self._byte_ids]

    def _spelled(self, ids: list[int]) -> bytes:
        return b"".join(self.tokens[token] for token in ids)

    def _start(self, grammar: str, option: str) -> Matcher:
        matcher = llguidance.LLMatcher(self._library, grammar, log_level=0, limits=_LIMITS)
        return Matcher(matcher, option)
