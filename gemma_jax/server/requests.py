"""Reads the fields of a chat or a completion as prompts and as the options of `generate`.

An error names a field as the client spelled it.
"""

import json

from gemma_jax.api.generation_config import default_options, options_for
from gemma_jax.api.model import Model
from gemma_jax.api.options import GenerationOptions
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.server.options import (
    MAX_CHARACTERS_PER_TOKEN,
    MAX_SALT_CHARACTERS,
    MAX_SEQUENCES,
    MAX_STOP_CHARACTERS,
    OPTION_LIMITS,
)
from gemma_jax.server.protocol import TOO_LONG, APIError, bad_field, boolean_field, rejected
from gemma_jax.text.messages import Json
from gemma_jax.text.schemas import response_schema

# Gemma 4 has one effort, so every level but none means the same.
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_THINKING_FIELDS = {  # With the values that each takes.
    "thinking": 'true, false or {"type": "enabled"}',
    "enable_thinking": "true or false",
    "reasoning_effort": f"one of none, {', '.join(_EFFORTS)}",
    "chat_template_kwargs": '{"enable_thinking": true}, or that with false',
}

# Other servers' fields, which would change the output. Each is accepted only at its neutral values.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "do_sample": (),
    "function_call": ("none",),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    **dict.fromkeys(("repeat_penalty", "tfs", "tfs_z", "typical_p", "guidance_scale"), (1,)),
    **dict.fromkeys(
        ("dry_multiplier", "dynatemp_range", "epsilon_cutoff", "eta_cutoff", "mirostat"), (0,)
    ),
    **dict.fromkeys(
        ("mirostat_mode", "n_probs", "no_repeat_ngram_size", "top_a", "xtc_probability"), (0,)
    ),
    **dict.fromkeys(("early_stopping", "include_stop_str_in_output", "no_stop_trim"), (False,)),
    **dict.fromkeys(("return_tokens_as_token_ids", "think", "use_beam_search"), (False,)),
    **dict.fromkeys(
        ("bad_words", "bad_words_ids", "documents", "functions", "lora", "stop_token_ids"), ([],)
    ),
    **dict.fromkeys(("chat_template", "ebnf", "grammar", "guided_grammar", "suffix"), ("",)),
    **dict.fromkeys(("adapter", "adapter_id", "lora_path", "lora_request"), ()),
    **dict.fromkeys(("audio", "moderation", "reasoning", "web_search_options"), ()),
    **dict.fromkeys(("eos_token_id", "max_length", "n_predict", "num_predict"), ()),
    **dict.fromkeys(("allowed_token_ids", "logits_processors", "structured_outputs"), ()),
    **dict.fromkeys(("prompt_embeds", "prompt_logprobs", "truncate_prompt_tokens"), ()),
}
_ADVICE = {
    "do_sample": "Pass temperature=0 for greedy decoding.",
    **dict.fromkeys(("reasoning", "think"), "Pass reasoning_effort."),
    "repeat_penalty": "Pass repetition_penalty.",
    "stop_token_ids": "Pass the tokens' text as stop.",
    "use_beam_search": "Pass num_beams.",
    **dict.fromkeys(("functions", "function_call"), "Pass tools and tool_choice."),
    **dict.fromkeys(("max_length", "n_predict", "num_predict"), "Pass max_tokens."),
    **dict.fromkeys(
        ("adapter", "adapter_id", "lora", "lora_path", "lora_request"),
        "Pass the name of a --lora adapter as model.",
    ),
    **dict.fromkeys(
        ("ebnf", "grammar", "guided_grammar", "structured_outputs"),
        "Pass response_format, regex or choices.",
    ),
}

_DEFAULT_MAX_TOKENS = 16  # OpenAI's default.
_OPENAI_NAMES = {
    "json_schema": "response_format",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return": "n",
}


class CompletionParams:
    """All the fields of a chat or a completion but its model and its prompts."""

    def __init__(self, fields: Json, model: Model, chat: bool) -> None:
        self.chat = chat
        self.stream = boolean_field(fields, "stream")
        self.echo = boolean_field(fields, "echo")
        self.adds_bos = not chat and boolean_field(fields, "add_special_tokens", default=True)
        self.cache_salt = _cache_salt(fields)
        streaming = fields.get("stream_options", {})
        if not isinstance(streaming, dict):
            raise bad_field("stream_options", 'must look like {"include_usage": true}.')
        self.usage_at_end = boolean_field(streaming, "include_usage")
        self.usage_throughout = self.usage_at_end and boolean_field(
            streaming, "continuous_usage_stats"
        )

        self._field_names: dict[str, str] = {}  # The field that gave each option.
        self.logprobs = (
            boolean_field(fields, "logprobs") if chat else _is_count(fields.get("logprobs"))
        )
        self.repeats = 1  # Choices that are read from each sequence. Greedy ones are all alike.
        try:
            given = self._read_options(fields)
            self.open_ended = chat and "max_new_tokens" not in default_options(model) | given
            self.options = self._checked(model, given)
        except GemmaJaxError as error:
            raise self.api_error(error) from None

    def api_error(self, error: GemmaJaxError, where: str | None = None) -> APIError:
        """`where` is the field at fault if the error names no option, such as "prompt[2]"."""
        settable = GenerationOptions.specs()
        if at_fault := [name for name in error.option_names() if name in settable]:
            return rejected(error, self.field_of(at_fault[0]), self.field_of)
        if where is None:
            return rejected(error, None, self.field_of)
        return rejected(type(error)(f"In {where}: ", error), where.partition("[")[0], self.field_of)

    def field_of(self, option: str) -> str:
        return self._field_names.get(option) or _OPENAI_NAMES.get(option, option)

    def _read_options(self, fields: Json) -> Json:
        specs = GenerationOptions.specs()
        given: Json = {}
        for field, value in fields.items():
            name = GenerationOptions.RENAMED.get(field, field)
            if field == "response_format":
                value = response_schema(value)
            elif field == "logprobs" and not self.chat and self.logprobs:
                name = "top_logprobs"
            if name not in specs or value is None or field in _THINKING_FIELDS:
                continue
            if name in given and given[name] != value:
                raise bad_field(field, f"and {self._field_names[name]} disagree. Keep one of them.")
            given[name], self._field_names[name] = value, field
        if enabling := thinking_field(fields):
            if not self.chat:
                raise bad_field(enabling, "needs a chat template. Use /v1/chat/completions.")
            given["thinking"], self._field_names["thinking"] = True, enabling
        return given

    def _checked(self, model: Model, given: Json) -> GenerationOptions:
        _normalize(given)
        with_defaults = default_options(model) | given
        if given.get("num_beams", 1) == 1:
            given.setdefault("temperature", 1.0)
        if self.open_ended:  # A placeholder, since the room that is left depends on the prompt.
            minimum = GenerationOptions.specs()["min_new_tokens"].checked(
                "min_new_tokens", with_defaults.get("min_new_tokens", 0)
            )
            given["max_new_tokens"] = minimum or 1
        elif "max_new_tokens" not in with_defaults:
            given["max_new_tokens"] = _DEFAULT_MAX_TOKENS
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
        for name, limit in OPTION_LIMITS.items():
            value = given.get(name)
            if isinstance(value, list | dict) and len(value) > limit:
                raise GemmaJaxError(Option(name), f" can have at most {limit:,} entries.")
            if isinstance(value, int) and value > limit:
                raise GemmaJaxError(Option(name), f" can be at most {limit:,}.")


def chat_messages(fields: Json, context: int) -> list[Json]:
    messages = fields.get("messages", [])
    is_list = isinstance(messages, list) and messages
    if not is_list or not all(isinstance(message, dict) for message in messages):
        raise bad_field("messages", 'must be a list like [{"role": "user", "content": "Hello"}].')
    last = messages[-1]
    awaits_answer = last.get("tool_responses") and not last.get("content")
    continues = last.get("role") == "assistant" and not awaits_answer
    neutral: dict[str, tuple[object, ...]] = {
        "add_generation_prompt": (not continues,),
        "add_special_tokens": (False,),
        "best_of": (1, fields.get("n")),
        "continue_final_message": (continues,),
        "echo": (False,),
        "prompt": (),
    }
    refuse_unsupported(fields, neutral)
    _refuse_far_too_long("messages", len(json.dumps(messages, ensure_ascii=False)), context)
    return messages


def completion_prompts(fields: Json, context: int) -> dict[str, object]:
    """Each text or list of ids, by its place in the request, such as "prompt[2]"."""
    neutral: dict[str, tuple[object, ...]] = {
        "best_of": (1, fields.get("n")),
        "messages": (),
        "tools": ([],),
    }
    refuse_unsupported(fields, neutral)
    given = fields.get("prompt")
    prompts: dict[str, object] = {"prompt": given}
    if isinstance(given, list) and given and isinstance(given[0], str | list):
        if len(given) > MAX_SEQUENCES:
            limit = f"the limit is {MAX_SEQUENCES:,}"
            raise bad_field("prompt", f"has {len(given):,} entries; {limit}. Split the request.")
        # lm-eval sends an empty text as no ids.
        prompts = {f"prompt[{i}]": "" if each == [] else each for i, each in enumerate(given)}
    for prompt in prompts.values():
        is_ids = isinstance(prompt, list) and prompt and type(prompt[0]) is int
        if not isinstance(prompt, str | list) or not (is_ids or isinstance(prompt, str)):
            raise bad_field("prompt", "must be a string, a list of token ids, or a list of either.")
        _refuse_far_too_long("prompt", len(prompt), context)
    return prompts


def refuse_unsupported(fields: Json, neutral_here: dict[str, tuple[object, ...]]) -> None:
    """`neutral_here` has the fields whose neutral values depend on the route or the request."""
    for name, neutral in (_NEUTRAL | neutral_here).items():
        if name in fields and fields[name] not in neutral:
            only = f" but as {json.dumps(neutral[0])}" if neutral else ""
            advice = _ADVICE.get(name, "Leave it out.")
            raise bad_field(name, f"isn't supported here{only}. {advice}")


def thinking_field(fields: Json) -> str | None:
    """The first field that turns thinking on, if any does."""
    given = {
        name: _enables_thinking(name, fields[name]) for name in _THINKING_FIELDS if name in fields
    }
    enabling = [name for name, enabled in given.items() if enabled]
    disabling = [name for name, enabled in given.items() if enabled is False]
    if enabling and disabling:
        raise bad_field(enabling[0], f"and {disabling[0]} disagree. Keep one of them.")
    return enabling[0] if enabling else None


def _enables_thinking(name: str, value: object) -> bool | None:
    match name, value:
        case "thinking" | "enable_thinking", bool(enabled):
            return enabled
        case "thinking", {"type": "enabled" | "disabled" as kind, **others} if not others:
            return kind == "enabled"
        case "reasoning_effort", str(effort) if effort in ("none", *_EFFORTS):
            return effort != "none"
        case "chat_template_kwargs", {"enable_thinking": bool(enabled), **others} if not others:
            return enabled
        case "chat_template_kwargs", {**others} if not others:
            return None
    raise bad_field(name, f"must be {_THINKING_FIELDS[name]} here, not {value!r:.80}.")


def _refuse_far_too_long(field: str, length: int, context: int) -> None:
    if length > MAX_CHARACTERS_PER_TOKEN * context:
        message = f"{field} is far past this model's context of {context:,} tokens. Shorten it."
        raise APIError(400, message, field, TOO_LONG)


def _cache_salt(fields: Json) -> str | None:
    salt = fields.get("cache_salt")
    if salt is None or (isinstance(salt, str) and 0 < len(salt) <= MAX_SALT_CHARACTERS):
        return salt
    raise bad_field("cache_salt", f"must be a string of 1 to {MAX_SALT_CHARACTERS:,} characters.")


def _is_count(logprobs: object) -> bool:
    """Some clients send false to /v1/completions, for none."""
    return logprobs is not None and logprobs is not False


def _normalize(given: Json) -> None:
    """Rewrite values that clients send, such as top_k=-1, in the way that `generate` takes them."""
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
