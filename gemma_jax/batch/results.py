"""The JSON form of what `generate` returns, for one prompt and for batch files."""

import json
import re
from collections.abc import Sequence
from typing import Any

from gemma_jax.api.options import GenerationOptions
from gemma_jax.api.outputs import Completion
from gemma_jax.errors import GemmaJaxError, Option, counted

# Some readers also split lines at the first three, and UTF-8 can't hold a lone surrogate.
_UNSAFE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")

EVERY_RESULT_NAME = {
    "text",
    "finish_reason",
    "tokens",
    "logprobs",
    "top_logprobs",
    "score",
    "tool_calls",
    "thought",
    "completions",
}


def result_names(options: GenerationOptions) -> list[str]:
    """The keys of a result under these options."""
    return _completion_names(options) if options.num_return is None else ["completions"]


def as_json(completions: Sequence[Completion], options: GenerationOptions) -> dict[str, Any]:
    """The result of one prompt."""
    names = _completion_names(options)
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
    """One line for every reader."""
    text = strict_json(value)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def strict_json(value: object, sort_keys: bool = False) -> str:
    """JSON has no NaN or infinity, so each becomes null."""
    text = json.dumps(value, ensure_ascii=False, sort_keys=sort_keys)
    if "NaN" in text or "Infinity" in text:
        text = json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
    return text


def _completion_names(options: GenerationOptions) -> list[str]:
    names = ["text", "finish_reason", "tokens", "logprobs"]
    if options.top_logprobs:
        names.append("top_logprobs")
    if options.num_beams > 1:
        names.append("score")
    if options.tools:
        names.append("tool_calls")
    if options.thinking:
        names.append("thought")
    return names
