"""`Chat`: a conversation whose turns share one KV cache."""

import copy
import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Unpack

from gemma_jax.api.generation_config import options_for
from gemma_jax.api.loaded import LoadedModel, check_engine_can_run, tokenizer_of, weights_of
from gemma_jax.api.options import NOT_STREAMED, GenerationKeywords, GenerationOptions
from gemma_jax.api.outputs import Completion, Delta, ReplyStream
from gemma_jax.api.request import Request, assign_seeds, check_streamable, fresh_seeds
from gemma_jax.engine.core import EngineCore
from gemma_jax.errors import GemmaJaxError, counted
from gemma_jax.option_table import shows_options
from gemma_jax.text.chat_template import render_chat
from gemma_jax.text.messages import THOUGHT_KEYS, Json, Message, read_messages
from gemma_jax.text.template import channel_of, template_of

History = Iterable[Mapping[str, object] | Message]
Turn = str | Mapping[str, object] | Message | History


class Chat:
    """A conversation with a model. `Model.chat` makes one.

    Each turn renders the whole history, and reuses the KV cache as far as its tokens still match.
    Turns from several threads run one after the other.

    Attributes:
        messages: The history, as a list of dicts with a "role" and a "content". You may edit it.

    Example:
        >>> chat = model.chat()
        >>> reply = chat.send("What comes after twelve?")
        >>> chat.messages[-1]
        {'role': 'assistant', 'content': 'thirteen.'}
    """

    def __init__(self, model: LoadedModel, system: str | None, messages: History | None) -> None:
        self._model, self._tokenizer = model, tokenizer_of(model, "A chat")
        self._core: EngineCore | None = None
        self._current: Request | None = None
        self._lock = threading.Lock()
        self.messages: list[Json] = _copied(() if messages is None else messages)
        if system is not None:
            self.messages.insert(0, {"role": "system", "content": system})
        if self.messages:  # Refuse a malformed history now, not at the first turn.
            answered = read_messages(self.messages)[-1].role not in ("user", "tool")
            self._render([{"role": "user", "content": "?"}] if answered else [])

    @shows_options(GenerationOptions, without=["num_return"])
    def send(self, text: Turn, **options: Unpack[GenerationKeywords]) -> Completion:
        """Add a turn and the model's reply to the history, and return the reply.

        After an error or Ctrl-C, the history is unchanged.

        Args:
            text: The user's text, a message, or a list of messages such as tool results.
            {options}

        Example:
            >>> model.chat().send("Count from three to nine.").text
            'three, four, five, six, seven, eight, nine.'
        """
        checked = options_for(self._model, options)
        if checked.num_return is not None:
            raise GemmaJaxError(
                "A chat keeps one reply, so it can't take num_return. Use generate."
            )
        with self._lock:
            new = _as_messages(text)
            request = self._begin(new, checked, streamed=False)
            self._run_until(lambda: request.done)
            (reply,) = request.completions()
            self.messages += [
                *new,
                self._reply_message(reply.text or "", reply.tool_calls, reply.thought),
            ]
        return reply

    @shows_options(GenerationOptions, without=NOT_STREAMED)
    def stream(self, text: Turn, **options: Unpack[GenerationKeywords]) -> ReplyStream:
        """Add a turn, and yield the reply's text as it is generated.

        The history holds as much of the reply as has been read.

        Args:
            text: The user's text, a message, or a list of messages such as tool results.
            {options}

        Example:
            >>> "".join(model.chat().stream("What comes after twelve?"))
            'thirteen.'
        """
        checked = options_for(self._model, options)
        check_streamable(checked)
        with self._lock:
            new = _as_messages(text)
            request = self._begin(new, checked, streamed=True)
        return ReplyStream(self._recorded(request, new))

    def _recorded(self, request: Request, new: list[Json]) -> Generator[Delta, None, None]:
        """Yield the reply's deltas, and keep the history up to date with them."""
        stream = request.stream(self._run_until)
        deltas, text = stream.deltas(), ""
        answer: Json = {}
        while True:
            with self._lock:
                if self._current is not request:
                    raise GemmaJaxError(
                        "This stream belongs to an earlier turn; the chat has moved on."
                    )
                delta = next(deltas, None)
                text += delta.text if delta else ""
                if text or delta is None:  # A thought alone is no reply yet.
                    if not answer:
                        self.messages += [*new, answer]
                    calls = [] if delta else stream.tool_calls
                    answer |= self._reply_message(text, calls, stream.thought)
            if delta is None:
                yield Delta(None, "", finish_reason=stream.finish_reason)
                return
            yield delta

    def _begin(self, new: list[Json], options: GenerationOptions, streamed: bool) -> Request:
        check_engine_can_run(self._model)
        request: Request = Request(
            self._model,
            self._render(new, options.tools, options.thinking),
            options,
            streamed=streamed,
            subject="The chat",
            remedy="The history is kept: remove early messages, start a new chat",
        )
        assign_seeds([request], fresh_seeds())
        # The history drops the thought, so the next turn rolls back further than a sliding-window
        # cache can. A snapshot of the prompt's cache lets it.
        can_think = channel_of(self._tokenizer) is not None
        self._core = self._core or EngineCore(weights_of(self._model), 1, cache_prompts=can_think)
        request.check_room(self._core)
        if self._current:
            self._current.abort()
        self._current = request
        request.start(self._core)
        return request

    def _run_until(self, condition: Callable[[], bool]) -> None:
        # After Ctrl-C the KV cache is in an unknown state, so the engine is only kept on success.
        core, self._core = self._core, None
        assert core
        core.run_until(condition)
        self._core = core

    def _render(
        self, new: list[Json], tools: str | None = None, thinking: bool = False
    ) -> list[int]:
        return render_chat(self._tokenizer, self.messages + new, tools=tools, thinking=thinking)

    def _reply_message(self, text: str, calls: list[Json], thought: str | None) -> Json:
        """The reply as a message. It has the thought only if the chat template reads thoughts."""
        answer: Json = {"role": "assistant", "content": text}
        if thought and THOUGHT_KEYS[0] in template_of(self._tokenizer).source:
            answer[THOUGHT_KEYS[0]] = thought
        if calls:
            answer["tool_calls"] = copy.deepcopy(calls)
        return answer

    def __repr__(self) -> str:
        return f"<Chat with {self._model.name}: {counted(len(self.messages), 'message')}>"


def _copied(messages: History) -> list[Json]:
    if not isinstance(messages, Iterable):
        raise GemmaJaxError(f"messages must be a list, not {messages!r:.60}.")
    copies = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping | Message):
            raise GemmaJaxError(
                f'Message {index} must be like {{"role": "user", "content": "Hello"}}, '
                f"not {message!r}."
            )
        copies.append(message.as_dict() if isinstance(message, Message) else dict(message))
    return copies


def _as_messages(turn: Turn) -> list[Json]:
    if isinstance(turn, str):
        return [{"role": "user", "content": turn}]
    if isinstance(turn, Mapping | Message):
        return _copied([turn])
    if isinstance(turn, list | tuple) and all(isinstance(m, Mapping | Message) for m in turn):
        return _copied(turn)
    raise GemmaJaxError(
        f"A chat message must be a string, not a {type(turn).__name__}. A tool's result is "
        '{"role": "tool", "tool_call_id": ..., "content": ...}.'
    )
