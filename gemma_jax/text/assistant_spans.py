"""Where the assistant's answers are in a rendered conversation, for the loss mask.

Rendering the conversation up to each answer would take quadratic time, and fails where a template
rewrites earlier turns. So it is rendered once more, with tags around the other messages.
"""

import functools
import re
from collections.abc import Sequence

from gemma_jax.errors import GemmaJaxError
from gemma_jax.text.chat_template import (
    PreparedChat,
    is_marker,
    shared_prefix,
    turn_end,
    with_text_around,
)
from gemma_jax.text.messages import Message
from gemma_jax.text.template import TAG_PATTERN, tag
from gemma_jax.text.tokenizer import Span, Tokenizer, encode_rendered
from gemma_jax.text.vocabulary import any_of

MAX_PARTIAL_RENDERINGS = 200  # For answers with no tag beside them, such as two in a row.

_WORD = re.compile(r"<[^<>\s]+>|.", re.DOTALL)  # A marker, or else one character.
_SPACES = re.compile(r"\s+")
_RESULT_MARKER = "<|tool_response>"  # Gemma 4 writes it to end its calls. A result follows.
_RESULT_END = re.compile(r"<tool_response\|>")


class AssistantSpans:
    """Finds each answer as character offsets into `text`, the rendering of the whole conversation.

    "Late text" is text that came with a tool call, but which the template puts after its results.
    """

    def __init__(
        self, tokenizer: Tokenizer, chat: PreparedChat, prompt: bool, stop_ids: Sequence[int]
    ) -> None:
        self._chat, self._prompt = chat, prompt
        self._reads_results = "tool_responses" in chat.template.source and not chat.legacy
        self.turn_end = end = turn_end(tokenizer, chat.template, chat.legacy)
        self.text = chat.text(prompt)
        stops = [piece for piece in map(tokenizer.piece, stop_ids) if is_marker(tokenizer, piece)]
        self._stops = any_of(stops)
        self._endings = any_of([*stops, *map(tokenizer.piece, end.ids), end.text])
        self._openings: dict[str, str] = {}
        self._partial_renderings = 0

    def spans(self, index: int) -> list[Span]:
        """From where the model would begin message `index` to the end of what closes its turn.

        There are two if tools' results come between its calls and its text, and none if the
        message can't be found.
        """
        start = self._start(index)
        end = None if start is None else self._end(index, start)
        if start is None or end is None:
            return []
        text_start = self._call_text_tags.get(2 * index, -1)
        if text_start < end:
            return [(start, end)]
        return [(start, end), (text_start, self._end_of_late_text(index))]

    def _end_of_late_text(self, index: int) -> int:
        end = self._call_text_tags[2 * index + 1]
        later = (m.role for m in self._chat.messages[index + 1 :] if m.role != "tool")
        if next(later, None) == "assistant":  # The model must learn to go on, not to stop.
            return end
        ending = self._endings.match(self.text, end + _leading_spaces(self.text, end))
        return ending.end() if ending else end

    def _start_after_late_text(self, index: int) -> int | None:
        """Gemma 4's template puts a call's text after the results, and so just before `index`."""
        caller = index - 1
        while caller > 0 and self._chat.messages[caller].role == "tool":
            caller -= 1
        after_results = self._call_text_tags.get(2 * index - 1, len(self.text))
        after_text = self._call_text_tags.get(2 * caller + 1, -1)
        if after_text <= after_results:
            return None
        if ending := self._endings.match(self.text, after_text):
            return ending.end() + _leading_spaces(self.text, ending.end())
        return after_text

    def _start(self, index: int) -> int | None:
        if start := self._start_after_late_text(index):
            return start
        is_last = index == len(self._chat.messages) - 1
        if is_last or 2 * index - 1 not in self._tags:
            prompt = self._up_to(index, prompt=True)
            if self.text.startswith(prompt):
                return len(prompt)
        after_question = self._tags.get(2 * index - 1)
        if after_question is None:
            return self._after_own_results(index - 1)
        return _end_of_opening(self._opening(index), self.text, after_question)

    def _after_own_results(self, index: int) -> int | None:
        """Where message `index` ends, if it has results and leaves the answer to the next one."""
        message = self._chat.messages[index]
        if not self._has_results(message) or not message.awaits_answer:
            return None
        if (start := self._start(index)) is None:
            return None
        ends = [closing.end() for closing in _RESULT_END.finditer(self.text, start)]
        count = len(message.tool_responses)
        return ends[count - 1] if count <= len(ends) else None

    def _opening(self, index: int) -> str:
        """The generation prompt after a message like the one before `index`, and its closing."""
        role = self._chat.messages[index - 1].role
        if role not in self._openings:
            text = self._chat.text(True, self._tagged[:index])
            self._openings[role] = text.rpartition(tag(2 * index - 1))[2]
        return self._openings[role]

    def _end(self, index: int, start: int) -> int | None:
        message = self._chat.messages[index]
        if self._has_results(message) and (found := self.text.find(_RESULT_MARKER, start)) >= 0:
            return found + len(_RESULT_MARKER)
        if index == len(self._chat.messages) - 1:
            # Programs that know only the model's stop tokens need it to go on to one of those.
            ending = self._ending(self._stops, message, start, len(self.text))
            ending = ending or self._ending(self._endings, message, start, len(self.text))
            return ending.end() if ending else len(self.text)
        following = self._tags.get(2 * index + 2)
        limit = following or self._rendered_through(index)
        if ending := self._ending(self._endings, message, start, limit):
            if self.turn_end.opens_next and ending[0] == self.turn_end.text:
                return ending.start() + _leading_spaces(ending[0], 0)
            return ending.end()
        end = min(limit, self._rendered_through(index))
        return end if end > start else None

    def _has_results(self, message: Message) -> bool:
        return self._reads_results and bool(message.tool_responses)

    def _ending(
        self, pattern: re.Pattern[str], message: Message, start: int, limit: int
    ) -> re.Match[str] | None:
        """The first match after the answer, which may itself contain some."""
        calls = message.tool_calls
        body = calls[-1]["function"]["name"] if calls else message.text.strip()
        if (found := self.text.find(body, start, limit)) >= 0:
            return pattern.search(self.text, found + len(body), limit)
        matches = list(pattern.finditer(self.text, start, limit))
        in_body = len(pattern.findall(body))
        return matches[in_body] if in_body < len(matches) else None

    def _rendered_through(self, index: int) -> int:
        """How much of the text is there once message `index` is."""
        return len(
            shared_prefix(self._up_to(index + 1, prompt=False), self.text, self._chat.legacy)
        )

    def _up_to(self, count: int, prompt: bool) -> str:
        self._partial_renderings += 1
        if self._partial_renderings > MAX_PARTIAL_RENDERINGS:
            raise GemmaJaxError(
                "Too many of its answers follow another answer, or a message that the chat "
                f"template rewrites: the limit is about {MAX_PARTIAL_RENDERINGS // 2}. Split it."
            )
        return self._chat.text(prompt, self._chat.messages[:count])

    @functools.cached_property
    def _tagged(self) -> list[Message]:
        return [
            message if message.role == "assistant" else _with_tags(message, index)
            for index, message in enumerate(self._chat.messages)
        ]

    @functools.cached_property
    def _tags(self) -> dict[int, int]:
        return self._offsets(self._tagged)

    @functools.cached_property
    def _call_text_tags(self) -> dict[int, int]:
        """`_tags`, with those of any text beside calls or results. Empty if there is none."""
        callers = {
            index: _with_tags(message, index)
            for index, message in enumerate(self._chat.messages)
            if message.text.strip() and (message.tool_calls or self._has_results(message))
        }
        if not callers or self._chat.legacy:
            return {}
        return self._offsets([callers.get(i, message) for i, message in enumerate(self._tagged)])

    def _offsets(self, tagged: Sequence[Message]) -> dict[int, int]:
        """Message i starts at entry 2i and ends at 2i + 1. Empty if the tags change the text."""
        parts = re.split(TAG_PATTERN, self._chat.text(self._prompt, tagged))
        if "".join(parts[::2]) != self.text:
            return {}
        offsets, offset = {}, 0
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            offset += len(before)
            offsets[int(number)] = offset
        return offsets


def _with_tags(message: Message, index: int) -> Message:
    return with_text_around(message, tag(2 * index), tag(2 * index + 1), inside_spaces=True)


def _end_of_opening(opening: str, text: str, position: int) -> int | None:
    """How far `text` follows `opening` from `position`, whatever the spaces within it.

    A generation prompt may go further than an earlier turn does, as with "<think>".
    """
    start = position
    for word in _WORD.findall(opening):
        if text.startswith(word, position):
            position += len(word)
        elif not word.isspace():
            spaced = position + _leading_spaces(text, position)
            if not text.startswith(word, spaced):
                return position if position > start else None
            position = spaced + len(word)
    return position


def _leading_spaces(text: str, start: int) -> int:
    match = _SPACES.match(text, start)
    return len(match[0]) if match else 0


def token_spans(
    tokenizer: Tokenizer, text: str, ids: list[int], spans: Sequence[Span]
) -> list[Span]:
    """The `ids` of `text` that each span touches. The spans are in order.

    Each stretch is encoded after the one before it, as context, so the time is linear.
    """
    cuts = [0, 0, *(offset for span in spans for offset in span)]
    edges, count = [], 0
    for context, previous, cut in zip(cuts, cuts[1:], cuts[2:], strict=False):
        if cut == len(text):
            edges.append((len(ids), len(ids)))
            continue
        known = len(encode_rendered(tokenizer, text[context:previous]))
        local = encode_rendered(tokenizer, text[context:cut])
        added = local[known:]
        same = 0
        while same < len(added) and ids[count + same : count + same + 1] == [added[same]]:
            same += 1
        merged_at_the_cut = same < len(added)
        edges.append((count + same, count + same + 1 if merged_at_the_cut else count + same))
        count += len(local) - known
    return [(start, end) for (start, _), (_, end) in zip(edges[::2], edges[1::2], strict=True)]
