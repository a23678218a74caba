"""Tokenising, in the form that vLLM gave it and lm-eval expects."""

from gemma_jax.api.loaded import as_ids, tokenizer_of
from gemma_jax.api.model import Model
from gemma_jax.errors import GemmaJaxError
from gemma_jax.server.prompts import chat_prompts
from gemma_jax.server.thinking import thinking_field
from gemma_jax.server.wire import APIError, bad_field, flag
from gemma_jax.text.chat_template import render_chat, render_prompt
from gemma_jax.text.messages import Json


def tokenize(model: Model, fields: Json) -> Json:
    tokenizer, context = tokenizer_of(model, "Tokenising"), model.config.context_length
    field = "messages" if "messages" in fields else "prompt"
    tools, thinking = fields.get("tools"), thinking_field(fields) is not None
    try:
        if field == "prompt":
            add_bos = flag(fields, "add_special_tokens", default=True)
            ids = tokenizer.encode(fields.get("prompt"), add_bos)  # type: ignore[arg-type]
        elif flag(fields, "add_generation_prompt", default=True):
            ids = render_prompt(tokenizer, _messages(fields, context), tools, thinking)
        else:
            ids = render_chat(tokenizer, _messages(fields, context), False, tools, thinking)
    except GemmaJaxError as error:
        raise APIError(400, f"In {field}: {error}", field) from None
    return {"tokens": ids, "count": len(ids), "max_model_len": context}


def detokenize(model: Model, fields: Json) -> Json:
    tokens = fields.get("tokens")
    if not isinstance(tokens, list) or any(type(token) is not int for token in tokens):
        raise bad_field("tokens", "must be a list of token ids.")
    try:
        ids = as_ids(model.config, tokens)
    except GemmaJaxError as error:
        raise APIError(400, f"In tokens: {error}", "tokens") from None
    return {"prompt": tokenizer_of(model, "Tokenising").decode(ids)}


def tokenizer_info(model: Model) -> Json:
    tokenizer = tokenizer_of(model, "Tokenising")
    return {"eos_token": None, **tokenizer.special_tokens, "chat_template": tokenizer.chat_template}


def _messages(fields: Json, context: int) -> list[Json]:
    others = {name: value for name, value in fields.items() if name != "add_generation_prompt"}
    return chat_prompts(others, context)["messages"]
