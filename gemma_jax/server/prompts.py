"""The prompts in a request's fields."""

import json
from typing import Any

from gemma_jax.server.options import MAX_CHARACTERS_A_TOKEN, MAX_SEQUENCES
from gemma_jax.server.unsupported import refuse_unsupported
from gemma_jax.server.wire import TOO_LONG, APIError, bad_field
from gemma_jax.text.messages import Json


def chat_prompts(fields: Json, context: int) -> dict[str, Any]:
    """The one conversation, under its field's name."""
    messages = conversation(fields)
    last = messages[-1]
    awaits_answer = last.get("tool_responses") and not last.get("content")
    goes_on = last.get("role") == "assistant" and not awaits_answer
    neutral: dict[str, tuple[object, ...]] = {
        "add_generation_prompt": (not goes_on,),
        "add_special_tokens": (False,),
        "best_of": (1, fields.get("n")),
        "continue_final_message": (goes_on,),
        "echo": (False,),
        "prompt": (),
    }
    refuse_unsupported(fields, neutral)
    _refuse_far_too_long("messages", len(json.dumps(messages, ensure_ascii=False)), context)
    return {"messages": messages}


def conversation(fields: Json) -> list[Json]:
    messages = fields.get("messages", [])
    is_list = isinstance(messages, list) and messages
    if not is_list or not all(isinstance(message, dict) for message in messages):
        raise bad_field("messages", 'must be a list like [{"role": "user", "content": "Hello"}].')
    return messages


def completion_prompts(fields: Json, context: int) -> dict[str, Any]:
    """Each text or list of ids, under the name of its place in the request."""
    neutral: dict[str, tuple[object, ...]] = {
        "best_of": (1, fields.get("n")),
        "messages": (),
        "tools": ([],),
    }
    refuse_unsupported(fields, neutral)
    given = fields.get("prompt")
    prompts = {"prompt": given}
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


def _refuse_far_too_long(field: str, length: int, context: int) -> None:
    if length > MAX_CHARACTERS_A_TOKEN * context:
        message = f"{field} is far past this model's context of {context:,} tokens. Shorten it."
        raise APIError(400, message, field, TOO_LONG)
