"""A request's fields as the options of `generate`, and errors in the client's own words."""

import json
from collections.abc import Iterator

from gemma_jax.api.defaults import default_options, options_for
from gemma_jax.api.model import Model
from gemma_jax.api.options import GenerationOptions
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.server.options import MAX_SALT_CHARACTERS, MAX_STOP_CHARACTERS, OPTION_LIMITS
from gemma_jax.server.thinking import THINKING_FIELDS, thinking_field
from gemma_jax.server.wire import APIError, bad_field, flag
from gemma_jax.text.messages import Json
from gemma_jax.text.schemas import response_schema

_COMPLETION_TOKENS = 16  # OpenAI's default.
_OPENAI_NAMES = {
    "json_schema": "response_format",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return": "n",
}


class CompletionRequest:
    """What a request to either route asks for, but for its model and its prompts."""

    def __init__(self, fields: Json, model: Model, chat: bool) -> None:
        self.chat = chat
        self.stream = flag(fields, "stream")
        self.echo = flag(fields, "echo")
        self.adds_bos = not chat and flag(fields, "add_special_tokens", default=True)
        self.cache_salt = _cache_salt(fields)
        streaming = fields.get("stream_options", {})
        if not isinstance(streaming, dict):
            raise bad_field("stream_options", 'must look like {"include_usage": true}.')
        self.usage_at_end = flag(streaming, "include_usage")
        self.usage_throughout = self.usage_at_end and flag(streaming, "continuous_usage_stats")

        self._names: dict[str, str] = {}  # The field that gave each option.
        self.logprobs = flag(fields, "logprobs") if chat else _is_count(fields.get("logprobs"))
        given = self._given(fields)
        self.open_ended = chat and "max_new_tokens" not in default_options(model) | given
        self.repeats = 1  # Choices that are read from each sequence.
        try:
            self.options = self._checked(model, given)
        except GemmaJaxError as error:
            raise self.refusal(error) from None

    def refusal(self, error: GemmaJaxError, where: str | None = None) -> APIError:
        """`where` is the field at fault if the error names no option, such as "prompt[2]"."""
        message = error.spelled(self._spell)
        if at_fault := next(_options_in(error), None):
            return APIError(400, message, self.field_of(at_fault.name))
        if where is None:
            return APIError(400, message)
        return APIError(400, f"In {where}: {message}", where.partition("[")[0])

    def field_of(self, option: str) -> str:
        return self._names.get(option) or _OPENAI_NAMES.get(option, option)

    def _spell(self, option: Option) -> str:
        field = self.field_of(option.name)
        return field if option.value is None else f"{field}={json.dumps(option.value, default=str)}"

    def _given(self, fields: Json) -> Json:
        specs = GenerationOptions.specs()
        given: Json = {}
        for field, value in fields.items():
            name = GenerationOptions.RENAMED.get(field, field)
            if field == "response_format":
                value = self._schema_of(value)
            elif field == "logprobs" and not self.chat and self.logprobs:
                name = "top_logprobs"
            if name not in specs or value is None or field in THINKING_FIELDS:
                continue
            if name in given and given[name] != value:
                raise bad_field(field, f"and {self._names[name]} disagree. Keep one of them.")
            given[name], self._names[name] = value, field
        if asking := thinking_field(fields):
            if not self.chat:
                raise bad_field(asking, "needs a chat template. Use /v1/chat/completions.")
            given["thinking"], self._names["thinking"] = True, asking
        return given

    def _schema_of(self, response_format: object) -> object:
        try:
            return response_schema(response_format)
        except GemmaJaxError as error:
            raise self.refusal(error) from None

    def _checked(self, model: Model, given: Json) -> GenerationOptions:
        _respell(given)
        with_defaults = default_options(model) | given
        if given.get("num_beams", 1) == 1:
            given.setdefault("temperature", 1.0)
        if self.open_ended:  # For now. The room that is left depends on the prompt.
            least = GenerationOptions.specs()["min_new_tokens"].checked(
                "min_new_tokens", with_defaults.get("min_new_tokens", 0)
            )
            given["max_new_tokens"] = least or 1
        elif "max_new_tokens" not in with_defaults:
            given["max_new_tokens"] = _COMPLETION_TOKENS
        self._check_limits(given)
        greedy = given.get("temperature") == 0 and given.get("num_beams", 1) == 1
        if greedy and type(given.get("num_return")) is int and given["num_return"] > 1:
            self.repeats = given.pop("num_return")
        options = options_for(model, given)
        if options.draft not in (None, "prompt"):
            raise GemmaJaxError(Option("draft"), ' can only be "prompt" here.')
        if any(len(stop) > MAX_STOP_CHARACTERS for stop in options.stop):
            limit = f"{MAX_STOP_CHARACTERS:,} characters"
            raise GemmaJaxError(Option("stop"), f" has a string of over {limit}. Shorten it.")
        if options.top_logprobs and not self.logprobs:
            raise GemmaJaxError(Option("top_logprobs"), " needs logprobs too. Add that.")
        if options.num_beams > 1 and self.stream:
            raise GemmaJaxError(Option("num_beams"), " can't be streamed. Leave one out.")
        return options

    def _check_limits(self, given: Json) -> None:
        if isinstance(given.get("logit_bias"), str):  # Only a flag gives it as text.
            raise GemmaJaxError(Option("logit_bias"), ' must be an object, such as {"42": -1.5}.')
        for name, most in OPTION_LIMITS.items():
            value = given.get(name)
            if isinstance(value, list | dict) and len(value) > most:
                raise GemmaJaxError(Option(name), f" can have at most {most:,} entries.")
            if isinstance(value, int) and value > most:
                raise GemmaJaxError(Option(name), f" can be at most {most:,}.")


def _cache_salt(fields: Json) -> str | None:
    salt = fields.get("cache_salt")
    if salt is None or (isinstance(salt, str) and 0 < len(salt) <= MAX_SALT_CHARACTERS):
        return salt
    raise bad_field("cache_salt", f"must be a string of 1 to {MAX_SALT_CHARACTERS:,} characters.")


def _is_count(logprobs: object) -> bool:
    """Some clients send false to /v1/completions, for none."""
    return logprobs is not None and logprobs is not False


def _respell(given: Json) -> None:
    """Values that clients send and the options don't take, for things that the options can say."""
    if given.get("top_k") in (0, -1):
        del given["top_k"]
    if type(given.get("seed")) is int and given["seed"] < 0:
        given["seed"] %= 2**64
    if isinstance(stop := given.get("stop"), str | list):
        given["stop"] = [text for text in ([stop] if isinstance(stop, str) else stop) if text != ""]
    if given.get("tools", []) == []:
        given.pop("tools", None)
        given.pop("parallel_tool_calls", None)
        if given.get("tool_choice") in ("auto", "none"):
            del given["tool_choice"]


def _options_in(error: GemmaJaxError) -> Iterator[Option]:
    """Those that a request can set."""
    for part in error.args:
        if isinstance(part, GemmaJaxError):
            yield from _options_in(part)
        elif isinstance(part, Option) and part.name in GenerationOptions.specs():
            yield part
