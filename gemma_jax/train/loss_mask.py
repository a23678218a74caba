"""The ids of a conversation or a continuation, and their loss mask."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gemma_jax.api.loaded import LoadedModel, tokenizer_of
from gemma_jax.errors import GemmaJaxError, warn
from gemma_jax.text.assistant_spans import AssistantSpans, token_spans
from gemma_jax.text.chat_template import ChatIds, TurnEnd, prepare_chat
from gemma_jax.text.messages import THOUGHT_KEYS, Message, message_name, read_messages
from gemma_jax.text.sandbox import TEMPLATE_ADVICE
from gemma_jax.text.template import can_think, template_of
from gemma_jax.text.tokenizer import Span, Tokenizer, encode_rendered, encode_with_literal

_THOUGHT_KEYS = (*THOUGHT_KEYS, "thinking")
_THOUGHT_END = re.compile(r"</\w+>|<channel\|>")
_MARKER = re.compile(r"<[^<>\s]+>")
_PIECE = re.compile(r"\w+|\S")
_PLAIN_WORD = re.compile(r"[A-Za-z0-9]+")  # No notation for calls escapes these.


@dataclass(frozen=True)
class Example:
    ids: np.ndarray
    learned: np.ndarray  # The loss mask.
    prompt_length: int = 0  # Where the last answer starts; 0 for plain text.
    expected: str | None = None  # That answer; None for a row that is only a prompt.
    turn_end: TurnEnd | None = None  # Only a conversation has one.
    where: str = ""  # Its place in the data, such as "line 3".
    columns: Mapping[str, object] = field(default_factory=dict)  # For reward functions.

    @property
    def input_length(self) -> int:
        """The last id is only predicted."""
        return len(self.ids) - 1

    @property
    def is_prompt(self) -> bool:
        return self.prompt_length == len(self.ids)

    @property
    def prompt(self) -> list[int]:
        """What to generate the last answer from."""
        ids = self.ids[: self.prompt_length].tolist()
        return ids if self.turn_end is None else ChatIds(ids, self.turn_end)

    def followed_by(self, answer: Sequence[int]) -> "Example":
        """Its prompt, and then just these ids to learn."""
        ids = np.array([*self.prompt, *answer], np.int32)
        return replace(self, ids=ids, learned=np.arange(len(ids)) >= self.prompt_length)

    def truncated(self, length: int) -> "Example":
        prompt_length = self.prompt_length if self.prompt_length < length else 0
        ids, learned = self.ids[:length], self.learned[:length]
        return replace(self, ids=ids, learned=learned, prompt_length=prompt_length)


def continuation_example(
    model: LoadedModel,
    prompt: str | None,
    completion: str | None,
    *,
    literal: Sequence[Span] = (),
    control_tokens: bool = False,
) -> Example:
    """The completion is learned, with an ending token. With no prompt, it is plain text.

    A control token's name stays text in the prompt's `literal` spans, and in the
    completion unless `control_tokens`. Elsewhere, as in plain text, it stands for the token.
    """
    tokenizer = tokenizer_of(model, "Training")
    start = model.encode(encode_with_literal(tokenizer, prompt, literal)) if prompt else []
    if completion is None:
        return Example(np.array(start, np.int32), np.zeros(len(start), bool), len(start))
    body = _without_closing(model, start, completion) if prompt and not control_tokens else ""
    if name := tokenizer.control_pattern.search(body):
        _warn_of_literal(name[0])
        closing = completion[len(body) :]
        ids = start + tokenizer.encode_literal(body) + tokenizer.encode(closing)
    else:
        ids = encode_with_literal(tokenizer, (prompt or "") + completion, literal)
        if ids[: len(start)] != start:  # A piece spans the join, which it won't when generating.
            ids = start + tokenizer.encode_after(start, completion)
    if ids[-1] not in model.stop_ids:
        ids.append(_ending(model))
    learned = np.arange(len(ids)) >= max(len(start), 1)
    return Example(np.array(model.encode(ids), np.int32), learned, len(start), completion)


def _without_closing(model: LoadedModel, prompt: Sequence[int], completion: str) -> str:
    """A completion may end with EOS, or close a turn with a token that its prompt has too."""
    tokenizer = tokenizer_of(model, "Training")
    closers = {tokenizer.eos_id, *prompt} - {tokenizer.bos_id}
    parts = tokenizer.control_pattern.split(completion)  # Text, a name, text, ... text.
    while len(parts) > 1 and not parts[-1].strip() and tokenizer.token_id(parts[-2]) in closers:
        del parts[-2:]
    return "".join(parts)


def conversation_example(
    model: LoadedModel,
    messages: object,
    *,
    tools: object = None,
    first: int = 0,
    control_tokens: bool = False,
    legacy: bool = False,
) -> Example:
    """Each answer from message `first` on is learned, with what ends its turn, unless flagged.

    With `control_tokens`, a control token's name in an answer stands for that token. With
    `legacy`, the example is that of a run that 0.2.0 stopped.
    """
    tokenizer = tokenizer_of(model, "Training")
    turns = read_messages(messages)
    chosen = _chosen(turns, first)
    if not legacy:
        _check_flags(turns, chosen)
    for index in [] if control_tokens else chosen:
        if name := tokenizer.control_pattern.search(turns[index].text):
            _warn_of_literal(name[0])
    answered = bool(turns) and turns[-1].role == "assistant"
    if answered and chosen:
        turns = turns[: chosen[-1] + 1]
    thinking = _shows_a_thought(tokenizer, turns, tools)
    chat = prepare_chat(tokenizer, turns, not answered, tools, control_tokens, thinking, legacy)
    answers = AssistantSpans(tokenizer, chat, not answered, model.stop_ids)
    end = answers.turn_end
    last_question = max(i for i, turn in enumerate(turns) if turn.role == "user")
    spans: list[Span] = []
    sources = set(chosen)
    for index, message in enumerate(chat.messages):
        if message.role != "assistant" or message.source not in sources:
            continue
        found = answers.spans(index)
        if not found or (spans and found[0][0] < spans[-1][1]):
            raise GemmaJaxError(
                f"Can't tell where the chat template puts message {message.source + 1}. Write the "
                "data as prompt and completion."
            )
        spans += found
        if not legacy:
            written = "".join(answers.text[start:stop] for start, stop in found)
            _check_learned(message, written, in_last_turn=message.source > last_question)

    text = answers.text[: spans[-1][1]] if answered and spans else answers.text
    ids = encode_rendered(tokenizer, text)
    spans = token_spans(tokenizer, text, ids, spans)
    if answered and spans and ids[-1] not in (*model.stop_ids, *end.ids):
        ids.append(end.ids[0] if end.ids else _ending(model))
        spans[-1] = (spans[-1][0], len(ids))
    learned = np.zeros(len(ids), bool)
    for start, stop in spans:
        learned[start:stop] = True
    prompt_length = spans[-1][0] if answered and spans else len(ids)
    expected = turns[-1].text if answered else None
    return Example(np.array(model.encode(ids), np.int32), learned, prompt_length, expected, end)


def _shows_a_thought(tokenizer: Tokenizer, turns: Sequence[Message], tools: object) -> bool:
    """If so, it is learned after the prompt that asks for one. A template drops most of them."""
    has_thought = any(turn.extra.get(key) for turn in turns for key in THOUGHT_KEYS)
    if not has_thought or not can_think(tokenizer, template_of(tokenizer)):
        return False
    chat = prepare_chat(tokenizer, turns, False, tools, thinking=True)
    thoughtless = [replace(m, extra=m.extra | dict.fromkeys(THOUGHT_KEYS)) for m in chat.messages]
    return chat.text(False) != chat.text(False, thoughtless)


def _chosen(turns: Sequence[Message], first: int) -> list[int]:
    """A greeting before the user has spoken answers nothing."""
    first_question = next((i for i, turn in enumerate(turns) if turn.role == "user"), len(turns))
    return [
        index
        for index in range(max(first, first_question), len(turns))
        if turns[index].role == "assistant" and turns[index].learned is not False
    ]


def _check_flags(turns: Sequence[Message], chosen: Sequence[int]) -> None:
    first = chosen[0] if chosen else 0
    for index, turn in enumerate(turns):
        if turn.learned and (turn.role != "assistant" or index < first):
            raise GemmaJaxError(
                f"{message_name(index)} is flagged to be learned (weight or train), but only the "
                "assistant's answers can be, and none in a prompt. Remove its flag, or write the "
                "conversation as plain text to learn all of it."
            )


def _check_learned(answer: Message, learned: str, in_last_turn: bool) -> None:
    """Refuse an answer unless all its parts are in the text that the loss mask covers.

    Only an earlier turn's thought may be missing, as it is when the model sees that turn again.
    """

    def error(part: str, remedy: str) -> GemmaJaxError:
        return GemmaJaxError(
            f"{message_name(answer.source)} wouldn't be learned whole: the chat template leaves "
            f"{part} out of the answer. {remedy}.",
            TEMPLATE_ADVICE,
        )

    if answer.learned is False:  # It was set apart from its calls, and would teach a stop.
        raise error("the text beside its tool_calls", "Remove that text")
    parts = answer.content if isinstance(answer.content, tuple) else ()
    text = " ".join(part["text"] for part in parts) or answer.text
    if not _has_text(learned, text if in_last_turn else _THOUGHT_END.split(text)[-1]):
        raise error("some of its content", "If that is a thought, move it to reasoning_content")
    functions = [call["function"] for call in answer.tool_calls]
    has_names = _has_in_order(learned, [function["name"] for function in functions])
    arguments = _texts_in([function["arguments"] for function in functions])
    if not has_names or not all(_has_in_order(learned, _PLAIN_WORD.findall(a)) for a in arguments):
        raise error("some of its tool_calls", "Give each call a message of its own")
    for key in _THOUGHT_KEYS:
        if all(_has_text(learned, thought) for thought in _texts_in(answer.extra.get(key))):
            continue
        if in_last_turn:
            raise error(f"its {key}", "Move that into its content or remove it")
        warn(
            f"The chat template leaves out the {key} of answers before the last question, so it "
            "isn't learned. To learn it, add a row that ends with that answer."
        )


def _has_text(learned: str, text: str) -> bool:
    """A template may change spaces, and the generation prompt may hold a marker like <think>."""
    return _has_in_order(learned, _PIECE.findall(_MARKER.sub(" ", text)))


def _has_in_order(text: str, pieces: Iterable[str]) -> bool:
    position = 0
    for piece in pieces:
        position = text.find(piece, position)
        if position < 0:
            return False
        position += len(piece)
    return True


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _warn_of_literal(name: str) -> None:
    warn(
        f"An answer has {name}, which is learned as plain text. To learn the control token "
        "itself, pass control_tokens=True (--control-tokens)."
    )


def _ending(model: LoadedModel) -> int:
    if model.tokenizer and model.tokenizer.eos_id in model.stop_ids:
        return model.tokenizer.eos_id
    if not model.stop_ids:
        raise GemmaJaxError("The model has no ending token. Set eos_token_id in its config.")
    return model.stop_ids[0]
