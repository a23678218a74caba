"""A result as JSON, and the layout of a row of the output file."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gemma_jax.api.options import GenerationOptions
from gemma_jax.api.outputs import Completion
from gemma_jax.data.record import Record
from gemma_jax.errors import GemmaJaxError, Option, counted

# Some readers also split lines at the first three, and UTF-8 can't hold a lone surrogate.
_UNSAFE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")

# The keys of a reply, in the order in which they are written, and when each one is.
_REPLY_KEYS: dict[str, Callable[[GenerationOptions], object]] = {
    **dict.fromkeys(("text", "finish_reason", "tokens", "logprobs"), lambda options: True),
    "top_logprobs": lambda options: options.top_logprobs,
    "score": lambda options: options.num_beams > 1,
    "tool_calls": lambda options: options.tools,
    "thought": lambda options: options.thinking,
}

_MAX_SHOWN_ERRORS = 5

OutputRow = dict[str, Any]


def as_json(completions: Sequence[Completion], options: GenerationOptions) -> dict[str, Any]:
    """The result of one prompt."""
    names = _reply_keys(options)
    objects = [{name: getattr(completion, name) for name in names} for completion in completions]
    return objects[0] if options.num_return is None else {"completions": objects}


def cut_error(options: GenerationOptions, texts: Sequence[str | None]) -> GemmaJaxError | None:
    """The failure, if any, of a prompt whose replies `texts` were ended by `max_new_tokens`."""
    name = options.constraint
    if name is None or (name == "tools" and not options.callables.schemas):
        return None
    if not options.max_new_tokens or all(_is_whole_choice(text, options) for text in texts):
        return None
    return GemmaJaxError(
        f"The reply was cut at {counted(options.max_new_tokens, 'token')}, before it was whole "
        "under ",
        Option(name),
        ". Run it again with a higher ",
        Option("max_new_tokens"),
        ".",
    )


def _is_whole_choice(text: str | None, options: GenerationOptions) -> bool:
    """A classifier is often given room for its label, and none for the ending token."""
    return [choice for choice in options.choices or () if choice.startswith(text or "")] == [text]


def json_line(value: object) -> str:
    """`value` as JSON that every reader takes for one line."""
    text = strict_json(value)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def strict_json(value: object, sort_keys: bool = False) -> str:
    """JSON has no NaN or infinity, so each becomes null."""
    text = json.dumps(value, ensure_ascii=False, sort_keys=sort_keys)
    if "NaN" in text or "Infinity" in text:
        text = json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
    return text


def _reply_keys(options: GenerationOptions) -> list[str]:
    return [name for name, is_written in _REPLY_KEYS.items() if is_written(options)]


@dataclass(frozen=True)
class NumberedRecord(Record):
    """Under a seed, the copies of a prompt take its samples in the order of the file."""

    first_sample: int = 0
    prompt_hash: int | None = None  # It covers the seed too. Those copies share it.


@dataclass
class Tally:
    """What the output holds, earlier runs' rows included."""

    rows: int = 0
    errors: int = 0
    cut: int = 0  # Rows with no error, but with a reply that `max_new_tokens` ended.
    first_errors: list[str] = field(default_factory=list)

    def count(self, row: OutputRow) -> None:
        self.rows += 1
        if "error" in row:
            self.errors += 1
            if self.errors <= _MAX_SHOWN_ERRORS:
                self.first_errors.append(f"line {row['line']}: {row['error']}")
        elif any(each["finish_reason"] == "length" and each["tokens"] for each in _replies(row)):
            self.cut += 1


class RowFormat:
    """Builds output rows, and recognises those that an earlier run wrote."""

    def __init__(self, runs: list[str], options: GenerationOptions) -> None:
        """New rows get the first of `runs`. Those in the file may have any."""
        self.runs = runs
        self._digest, _, self._limit = runs[0].partition("-")
        self.legacy = not self._limit  # The ids of 0.1.0 and 0.2.0 have no limit.
        result_keys = _reply_keys(options) if options.num_return is None else ["completions"]
        self._reserved = {"line", "run", "error", "text", *result_keys}
        # For a row whose own options add to its result.
        self._all_reserved = self._reserved | {*_REPLY_KEYS, "completions"}

    def row(self, record: Record, result: dict[str, Any]) -> OutputRow:
        reserved = self._reserved if result.keys() <= self._reserved else self._all_reserved
        return {"line": record.line, **_inputs(record, reserved), **result, "run": self.runs[0]}

    def accepts(self, row: OutputRow) -> bool:
        """Whether it is from this run, or from one whose only difference was a lower token limit.

        Of the latter, a result must be one that the limit didn't touch. An error is tried again.
        """
        if row["run"] in self.runs:
            return True
        earlier = re.fullmatch(rf"{self._digest}-(\d+)", row["run"])
        if self.legacy or earlier is None or int(earlier[1]) > int(self._limit):
            return False
        return "error" in row or all(map(_ended_by_itself, _replies(row)))

    def has_fields_of(self, row: OutputRow, record: Record) -> bool:
        if record.error is not None:
            return row.get("error") == record.error
        for reserved in (self._reserved, self._all_reserved):
            copied = {name: value for name, value in row.items() if name not in reserved}
            inputs = _inputs(record, reserved)
            # They are compared as JSON, since in Python 1 would equal True.
            if strict_json(copied, sort_keys=True) == strict_json(inputs, sort_keys=True):
                return True
        return False


def _replies(row: OutputRow) -> list[OutputRow]:
    """The replies in a row with no error. Beside `text`, `completions` is an input's field."""
    return [row] if "text" in row else row.get("completions", [])


def _ended_by_itself(reply: OutputRow) -> bool:
    # The best beam depends on the limit. Its score comes after `logprobs`, and an input's before.
    names = list(reply)
    is_beam = "score" in names[names.index("logprobs") :]
    return reply["finish_reason"] == "stop" and not is_beam


def _inputs(record: Record, reserved: set[str]) -> dict[str, Any]:
    fields = record.fields or {}
    if record.plain:
        return {"prompt": fields["text"]}
    return kept_fields(fields, reserved)


def kept_fields(fields: dict[str, Any], reserved: set[str]) -> dict[str, Any]:
    """The input's fields. One that has a name of ours gets the prefix `input_`."""
    kept = {}
    for name, value in fields.items():
        key = name
        while key in reserved or (key != name and key in fields) or key in kept:
            key = f"input_{key}"
        kept[key] = value
    return kept
