"""A prompt with its options, as the engine's requests; and their tokens, as text."""

import collections
import hashlib
import itertools
import secrets
from collections.abc import Callable, Generator, Iterator

from gemma_jax import processes
from gemma_jax.api.constraints import ending_tokens, format_of_calls, reply_matcher
from gemma_jax.api.defaults import banned_sequences, suppressed_ids
from gemma_jax.api.loaded import LoadedModel, weights_of
from gemma_jax.api.options import GenerationOptions
from gemma_jax.api.reader import Delta, ReplyReader
from gemma_jax.api.results import Completion
from gemma_jax.api.thinking import thought_channel
from gemma_jax.engine.beams import BeamGroup
from gemma_jax.engine.core import EngineCore
from gemma_jax.engine.request import MAX_STEPS, Proposer, SamplingParams, Sequence, random_key
from gemma_jax.engine.speculation import DraftModel, PromptLookup
from gemma_jax.errors import GemmaJaxError
from gemma_jax.text.call_reader import ToolCallParser
from gemma_jax.text.chat_template import ChatIds
from gemma_jax.text.stream import Detokenizer
from gemma_jax.text.thoughts import ThoughtReader
from gemma_jax.text.turn_end import TurnEnd

_WATCHED_PACE = 4  # Steps in a call, where someone waits on the text.


def fresh_seeds() -> Iterator[int]:
    """For prompts that were given none. All processes must draw the same tokens."""
    return itertools.count(processes.from_leader(secrets.randbits(64)))


class Repeats:
    """Counts the samples that each prompt has had under each seed.

    A draw depends on the seed, the prompt and the sample's number. So a prompt that is given again
    goes on to the next numbers, as if `num_return` had been larger.
    """

    def __init__(self) -> None:
        self._samples: collections.Counter[bytes] = collections.Counter()

    def first_sample(self, prompt: list[int], options: GenerationOptions) -> int:
        if options.seed is None or not options.sampling_temperature:
            return 0
        key = hashlib.blake2b(f"{options.seed} {prompt}".encode(), digest_size=8).digest()
        first = self._samples[key]
        self._samples[key] += options.copies
        return first


class Job:
    """Requests that are submitted together, and are done when all are."""

    def __init__(self, requests: list[Sequence]) -> None:
        self.requests = requests

    @property
    def done(self) -> bool:
        return all(request.finish_reason for request in self.requests)

    @property
    def error(self) -> GemmaJaxError | None:
        return next((request.error for request in self.requests if request.error), None)

    def check_room(self, core: EngineCore) -> None:
        core.check_room(max((request.final_length for request in self.requests), default=1))

    def start(self, core: EngineCore) -> None:
        for request in self.requests:
            core.scheduler.submit(request)

    def cancel(self) -> None:
        for request in self.requests:
            request.cancel()


class Generation(Job):
    """One prompt's samples or beams. The caller has checked the options and the length."""

    def __init__(
        self,
        model: LoadedModel,
        prompt: list[int],
        options: GenerationOptions,
        seeds: Iterator[int],
        *,
        streamed: bool = False,
        adapter: int = 0,
        after: Sequence | None = None,
        first_sample: int = 0,
    ) -> None:
        self._model, self.options = model, options
        self._first_sample = first_sample
        end = prompt.end if isinstance(prompt, ChatIds) and not options.ignore_eos else TurnEnd()
        stop_ids = ending_tokens(model, options, end.ids)
        self._matcher = reply_matcher(model, prompt, options, stop_ids)
        self._channel = thought_channel(model, prompt, options)
        self._prompt = self._text_follows = prompt
        self._stop = options.stop
        self._functions = options.callables.schemas
        self._call_format = format_of_calls(model) if self._functions else None
        if options.constraint in (None, "tools"):  # The others count every byte, so drop none.
            if isinstance(prompt, ChatIds) and not prompt.continues:
                self._text_follows = []  # A reply stands apart, so it has no leading space.
            if end.text:
                self._stop += (end.text,)
        sampling = _sampling(model, options, stop_ids)
        seed = next(seeds) if options.seed is None else options.seed
        requests = [
            Sequence(
                prompt,
                options.max_new_tokens,
                sampling,
                random_key(seed, prompt, copy) if sampling.temperature else (0, 0),
                adapter=adapter,
                after=after,
                watch=self._stop_watch(),
                pace=_WATCHED_PACE if streamed or self._stop else MAX_STEPS,
            )
            for copy in range(first_sample, first_sample + options.copies)
        ]
        super().__init__(requests)

    def check_room(self, core: EngineCore) -> None:
        core.check_room(self.requests[0].final_length, self.options.num_beams)

    def start(self, core: EngineCore) -> None:
        if self.options.num_beams > 1:
            return core.search(BeamGroup(self.requests, self.options.length_penalty))
        for request in self.requests:
            request.proposer = self._guesser()
            if self._matcher:  # A grammar may need the very tokens that the checkpoint bans.
                request.constraint = self._matcher.copy()
            else:
                request.constraint = banned_sequences(self._model, self._prompt)
        super().start(core)

    def deltas(self, wait: Callable[[], None]) -> Generator[Delta, None, None]:
        """Those of the first sequence. `wait` is called for more."""
        reader = self.reader(self.requests[0])
        while True:
            yield from reader.read()
            if reader.ended:
                break
            if not self.requests[0].finish_reason:
                wait()
        if self.error:
            raise self.error

    def reader(self, request: Sequence) -> ReplyReader:
        return ReplyReader(request, self._text_stream(self.requests.index(request)))

    def completions(self) -> list[Completion]:
        if self.error:
            raise self.error
        return list(map(self._completion, self.requests[: self.options.num_return or 1]))

    def _completion(self, request: Sequence) -> Completion:
        text, stopped, calls = None, request.finish_reason == "stop", []
        thought = None
        if self._model.tokenizer is not None:
            reader = self.reader(request)
            deltas = reader.read()
            text = "".join(delta.text for delta in deltas)
            thought = "".join(delta.thought for delta in deltas) or None
            stopped, calls = reader.finish_reason == "stop", reader.tool_calls
        return Completion(
            text,
            request.tokens,
            request.logprobs,
            "stop" if stopped else "length",
            request.top_logprobs if self.options.top_logprobs else None,
            request.score,
            len(request.prompt),
            request.cached_tokens,
            calls,
            thought,
        )

    def _call_reader(self, copy: int) -> ToolCallParser | None:
        if self._call_format is None:
            return None
        assert self._model.tokenizer is not None
        alone = self.options.json_schema is not None
        salt = f"{self._first_sample + copy} {self._prompt}"
        return ToolCallParser(
            self._model.tokenizer, self._call_format, self._functions, alone, salt
        )

    def _text_stream(self, copy: int) -> Detokenizer:
        tokenizer, channel = self._model.tokenizer, self._channel
        assert tokenizer is not None
        thoughts = ThoughtReader(tokenizer, channel, self._prompt) if channel else None
        calls = self._call_reader(copy)
        return Detokenizer(tokenizer, self._text_follows, self._stop, calls, thoughts)

    def _stop_watch(self) -> Callable[[int], bool] | None:
        if not self._stop:
            return None
        stream = self._text_stream(0)

        def completes_a_stop(token: int) -> bool:
            stream.push(token)
            return stream.stopped

        return completes_a_stop

    def _guesser(self) -> Proposer | None:
        draft = self.options.draft
        if isinstance(draft, LoadedModel):
            return DraftModel(weights_of(draft), self._model.config.vocab_size)
        return PromptLookup() if draft == "prompt" else None


def _sampling(
    model: LoadedModel, options: GenerationOptions, stop_ids: tuple[int, ...]
) -> SamplingParams:
    vocab_size = model.config.vocab_size
    return SamplingParams(
        temperature=options.sampling_temperature,
        top_k=options.top_k if options.top_k and options.top_k < vocab_size else 0,
        top_p=1.0 if options.top_p is None else options.top_p,
        min_p=options.min_p or 0.0,
        repetition_penalty=options.repetition_penalty,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        logit_bias=tuple((options.logit_bias or {}).items()),
        min_new_tokens=options.min_new_tokens,
        stop_ids=stop_ids,
        suppressed_ids=suppressed_ids(model),
        top_logprobs=options.top_logprobs,
    )
