"""Conversations as 0.2.0 rendered them, only for finishing a training run that it stopped.

Such a run must get the examples that it began with, so the faults of that release are kept here:

- A tool's `input_schema` isn't renamed, and its `$ref`s aren't inlined.
- What the template leaves out stays out: `tool_responses`, and text beside a tool call.
- Text that comes after a call's results isn't learned, and a turn can end inside a marker.
"""

from collections.abc import Sequence

from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.assistant_spans import AssistantSpans
from gemma_jax.text.chat_template import PreparedChat, select_template, with_results_named
from gemma_jax.text.messages import Json, Message
from gemma_jax.text.normalize import reshape
from gemma_jax.text.template import common_prefix
from gemma_jax.text.tokenizer import Tokenizer
from gemma_jax.text.tools import tool_list


def prepare_legacy_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    prompt: bool,
    tools: object,
    control_tokens: bool,
    thinking: bool,
) -> PreparedChat:
    """In place of `prepare_chat`."""
    schemas = list(map(_tool, tool_list(tools))) or None
    template = select_template(tokenizer, messages, schemas, thinking)
    try:
        messages = reshape(template, messages, prompt, schemas)
    except GemmaJaxError:
        messages = reshape(template, with_results_named(messages), prompt, schemas)
    return PreparedChat.escaping(tokenizer, template, messages, schemas, control_tokens)


def _tool(tool: object) -> Json:
    if not isinstance(tool, dict):
        raise GemmaJaxError(Option("tools"), f" must be a list of objects, but has {tool!r:.80}.")
    if "function" in tool:
        return tool
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}


class LegacyAssistantSpans(AssistantSpans):
    _shared_prefix = staticmethod(common_prefix)

    def _has_results(self, message: Message) -> bool:
        return False

    def _has_text_beside_calls(self, message: Message) -> bool:
        return False
