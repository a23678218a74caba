"""What limits a reply: its stop tokens, and the grammar of a schema, a regex, choices or tools.

`text.grammar` is imported only when a request needs it, which keeps llguidance out of the start.
"""

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING

from gemma_jax.api.loaded import LoadedModel, tokenizer_of
from gemma_jax.api.options import GenerationOptions
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.chat_template import ChatIds
from gemma_jax.text.messages import Json
from gemma_jax.text.template import (
    THINK,
    Channel,
    channel_of,
    open_thought,
    template_for_tools,
    template_of,
)
from gemma_jax.text.tool_parser import CallFormat, call_format
from gemma_jax.text.tools import Callables

if TYPE_CHECKING:
    from gemma_jax.text.grammar import AfterThought, Either, Matcher

_ANY_ARGUMENTS: Json = {"type": "object"}


def format_of_calls(model: LoadedModel) -> CallFormat:
    tokenizer = tokenizer_of(model, "The option tools")
    return call_format(tokenizer, template_for_tools(template_of(tokenizer, with_tools=True)))


def ending_tokens(
    model: LoadedModel, options: GenerationOptions, turn_ends: tuple[int, ...] = ()
) -> tuple[int, ...]:
    """The tokens that stop a reply: the model's own, the turn's end, and the end of tool calls."""
    if options.ignore_eos:
        return ()
    after_calls = format_of_calls(model).end_ids if options.tools else ()
    tokens = dict.fromkeys((*model.stop_ids, *turn_ends, *after_calls))
    return tuple(token for token in tokens if token < model.config.vocab_size)


def reply_matcher(
    model: LoadedModel, prompt: list[int], options: GenerationOptions, stop_ids: tuple[int, ...]
) -> "Matcher | Either | AfterThought | None":
    """The grammar of the whole reply: the answer, after a thought if the model may think first."""
    answer = _answer_matcher(model, options, stop_ids)
    channel = thought_channel(model, prompt, options)
    if answer is None or channel is None:
        return answer
    from gemma_jax.text.grammar import AfterThought

    tokenizer = tokenizer_of(model, "A thought")
    is_open = bool(open_thought(tokenizer, channel, prompt))
    allows_any_text = options.constraint == "tools" and not options.callables.required
    if not (is_open or allows_any_text or _requests_thinking(model, prompt)):
        return answer
    return AfterThought(answer, channel, {*tokenizer.control_ids, *stop_ids}, is_open)


def _answer_matcher(
    model: LoadedModel, options: GenerationOptions, stop_ids: tuple[int, ...]
) -> "Matcher | Either | None":
    """The answer's grammar, which is shared, so each sequence needs a copy of it."""
    name = options.constraint
    if name is None:
        return None
    from gemma_jax.text import grammar

    tokenizer = tokenizer_of(model, f"The option {name}")
    if not stop_ids:
        raise GemmaJaxError(
            Option(name), " needs an ending token. Set eos_token_id in the model's config."
        )
    if name == "tools":
        return _calls_matcher(model, options.callables, stop_ids, with_text=True)
    source = grammar.GRAMMARS[name](getattr(options, name))
    answer = grammar.matcher_for(tokenizer, model.config.vocab_size, stop_ids, source, name)
    if not options.callables.schemas:
        return answer
    calls = _calls_matcher(model, options.callables, stop_ids, with_text=False)
    return calls if options.callables.required else grammar.Either([calls, answer])


def _calls_matcher(
    model: LoadedModel, callables: Callables, stop_ids: tuple[int, ...], with_text: bool
) -> "Matcher":
    """The grammar of tool calls. `with_text` also allows plain text, unless a call is required."""
    from gemma_jax.text.grammar import matcher_for
    from gemma_jax.text.tool_grammar import calls_grammar

    tokenizer, call_syntax = tokenizer_of(model, "The option tools"), format_of_calls(model)
    if clashes := call_syntax.tokens() & set(stop_ids):
        raise GemmaJaxError(
            Option("tools"),
            f" can't be used: the chat template writes {tokenizer.piece(min(clashes))} within a "
            "call, and that token ends a reply. Take it out of eos_token_id in the model's config.",
        )
    size = model.config.vocab_size
    free = None
    if with_text and not callables.required:
        free = {token for token in tokenizer.control_ids if token < size}
        free -= {*call_syntax.tokens(), *stop_ids, *(channel_of(tokenizer) or ())}

    def matcher(schemas: dict[str, Json]) -> "Matcher":
        source = calls_grammar(call_syntax, replace(callables, schemas=schemas), free)
        return matcher_for(tokenizer, size, stop_ids, source, "tools")

    with contextlib.suppress(GemmaJaxError):
        return matcher(callables.schemas)
    # Some schema can't be a grammar. Unless it is strict, its calls are validated afterwards.
    schemas = dict(callables.schemas)
    for name, schema in callables.schemas.items():
        try:
            matcher({name: schema})
        except GemmaJaxError as error:
            if name in callables.strict:
                raise GemmaJaxError(f"For the function {name}, ", error) from None
            schemas[name] = _ANY_ARGUMENTS
    with contextlib.suppress(GemmaJaxError):
        return matcher(schemas)
    # Each schema fits in a grammar, but together they are too large.
    return matcher(schemas | dict.fromkeys(schemas.keys() - callables.strict, _ANY_ARGUMENTS))


def thought_channel(
    model: LoadedModel, prompt: list[int], options: GenerationOptions
) -> Channel | None:
    """The tokens that enclose a thought. None if the whole reply is text, as for a plain prompt."""
    is_split = isinstance(prompt, ChatIds) or options.thinking
    return channel_of(model.tokenizer) if is_split else None


def _requests_thinking(model: LoadedModel, prompt: list[int]) -> bool:
    if isinstance(prompt, ChatIds) and prompt.thinking:
        return True
    return model.tokenizer is not None and model.tokenizer.token_id(THINK) in prompt


def check_thinking(model: LoadedModel, prompt: list[int], options: GenerationOptions) -> None:
    if options.thinking and not _requests_thinking(model, prompt):
        raise GemmaJaxError(
            Option("thinking"),
            f" can't change a prompt that is given as ids, and this one has no {THINK}. Give "
            "text or messages.",
        )
