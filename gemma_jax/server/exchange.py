"""A request that the engine has taken, and the bodies that answer it."""

import secrets
import time

from gemma_jax.api.request import Request
from gemma_jax.errors import NonFiniteError
from gemma_jax.server.choices import Choice
from gemma_jax.server.fields import CompletionRequest
from gemma_jax.server.wire import APIError, encoded, unavailable
from gemma_jax.text.messages import Json


class CompletionResponse:
    def __init__(
        self, model: str, asked: CompletionRequest, requests: list[Request], choices: list[Choice]
    ) -> None:
        self.asked, self.requests, self.choices = asked, requests, choices
        chat_object = "chat.completion.chunk" if asked.stream else "chat.completion"
        self._head = {
            "id": ("chatcmpl-" if asked.chat else "cmpl-") + secrets.token_hex(12),
            "object": chat_object if asked.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self.prompt_tokens = sum(len(each.prompt) for each in requests)
        self._streamed_tokens = 0

    def check(self) -> None:
        """Raise a refusal if any of it has failed."""
        for request in self.requests:
            if request.stopped_by:
                raise unavailable(request.stopped_by)
            if error := request.error:
                if isinstance(error, NonFiniteError):
                    raise APIError(500, str(error))
                raise self.asked.refusal(error)

    def cancel(self) -> None:
        for request in self.requests:
            request.cancel()

    def whole(self) -> Json:
        choices = [choice.whole() for choice in self.choices]
        tokens = sum(len(choice.sequence.tokens) for choice in self.choices)
        return self._head | {"choices": choices, "usage": self._usage(tokens)}

    def new_events(self, choice: Choice) -> bytes:
        """One for each new token, even if its text is held back: load generators time them."""
        events = []
        for part, tokens in choice.parts():
            self._streamed_tokens += tokens
            chunk = self._head | {"choices": [part]}
            if self.asked.usage_at_end:
                throughout = self.asked.usage_throughout
                chunk["usage"] = self._usage(self._streamed_tokens) if throughout else None
            events.append(event(chunk))
        return b"".join(events)

    def last_events(self) -> bytes:
        usage = self._head | {"choices": [], "usage": self._usage(self._streamed_tokens)}
        return (event(usage) if self.asked.usage_at_end else b"") + b"data: [DONE]\n\n"

    def _usage(self, new_tokens: int) -> Json:
        details = {}
        if self.asked.cache_salt:  # Without one, the count would tell what others have sent.
            # A prompt that is scored is always computed, and only then reused.
            firsts = [each.sequences[0] for each in self.requests if not each.scored]
            details["cached_tokens"] = sum(each.cached_tokens for each in firsts)
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": new_tokens,
            "total_tokens": self.prompt_tokens + new_tokens,
            "prompt_tokens_details": details,
        }


def event(data: Json) -> bytes:
    return b"data: " + encoded(data) + b"\n\n"
