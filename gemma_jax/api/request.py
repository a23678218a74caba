"""`Request`: one prompt with its options, from its checks to its result.

Every way of generating or scoring makes one: `generate`, `stream`, a chat, a batch file's row and
the server. It gives the engine a `Sequence` for each sample or beam, and decodes their tokens.
"""

import collections
import hashlib
import itertools
import secrets
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Generic, TypeVar, cast

from gemma_jax import processes
from gemma_jax.api.constraints import (
    check_thinking,
    ending_tokens,
    format_of_calls,
    reply_matcher,
    thought_channel,
)
from gemma_jax.api.generation_config import banned_sequences, check_settings, suppressed_ids
from gemma_jax.api.loaded import LoadedModel, prompt_ids, tokenizer_of, weights_of
from gemma_jax.api.options import GenerationOptions
from gemma_jax.api.outputs import Completion, Delta, ReplyReader, ReplyStream
from gemma_jax.engine.beam_search import BeamGroup
from gemma_jax.engine.core import EngineCore
from gemma_jax.engine.sequence import MAX_STEPS, Proposer, SamplingParams, Sequence, random_key
from gemma_jax.engine.speculative import DraftModel, PromptLookup
from gemma_jax.errors import CancelledError, ContextLengthError, GemmaJaxError, Option, counted
from gemma_jax.text.chat_template import ChatIds, TurnEnd
from gemma_jax.text.detokenizer import Detokenizer, ThoughtReader
from gemma_jax.text.template import needed_channel
from gemma_jax.text.tool_parser import ToolCallParser

Result = TypeVar("Result")
RunUntil = Callable[[Callable[[], bool]], object]  # Returns once the condition holds.

_STREAM_INTERVAL = 4  # Decode steps in a call, when someone is waiting for the text.


class Request(Generic[Result]):
    """A prompt that an `Engine` has accepted. Iterating over it gives its text, piece by piece.

    `Engine.submit` makes it. `result` waits for the end, `deltas` streams the thought, the text and
    the tool calls, and `cancel` stops it.

    Example:
        >>> with gj.Engine(gj.load("demo")) as engine:
        ...     request = engine.submit("one two three", max_new_tokens=2)
        ...     request.result().text
        ' four five'
    """

    def __init__(
        self,
        model: LoadedModel,
        prompt: object,
        options: GenerationOptions,
        *,
        streamed: bool = False,
        adapter: int = 0,
        cache_salt: str | None = None,
        scored_from: int | None = None,
        add_bos: bool = False,
        subject: str = "The prompt",
        remedy: str = "Shorten the prompt",
    ) -> None:
        """Encode the prompt, and refuse what the model can't do before anything is computed.

        The prompt's own tokens are scored from the index `scored_from` on. `add_bos` puts a BOS
        before ids that have none. `subject` and `remedy` word a `ContextLengthError`.
        """
        model.config.check_generates("Generating or scoring")
        ids = prompt_ids(model, prompt, options.tools, options.thinking)
        if options.max_new_tokens or scored_from is None:
            _check_options(model, options)
        check_thinking(model, ids, options)
        _check_length(model, ids, options, subject, remedy)
        # Another process can make the same request from these.
        self.given_ids = ids
        self.keywords = {
            "streamed": streamed,
            "adapter": adapter,
            "cache_salt": cache_salt,
            "scored_from": scored_from,
            "add_bos": add_bos,
        }

        self.model, self.options = model, options
        # This token always fits, since the KV cache never holds a sequence's last.
        self.prompt = _with_bos(model, ids) if add_bos else ids
        self.seed = options.seed  # If it is None, whoever starts the request sets it.
        self.first_sample = 0  # Among the samples of this prompt and seed: see `SampleCounter`.

        ends_turn = isinstance(ids, ChatIds) and not options.ignore_eos
        turn_end = cast(ChatIds, ids).end if ends_turn else TurnEnd()
        stop_ids = ending_tokens(model, options, turn_end.ids)
        self._matcher = reply_matcher(model, ids, options, stop_ids)
        self._stop_strings = options.stop
        self._continues_prompt = True  # Then a leading space is part of the text.
        if options.constraint in (None, "tools"):  # The others count every byte, so drop none.
            self._continues_prompt = not isinstance(ids, ChatIds) or ids.continues
            if turn_end.text:
                self._stop_strings += (turn_end.text,)

        self.scored = None
        if scored_from is not None:  # Its row ends up holding what the first new token needs.
            context, scored = self.prompt[:scored_from], self.prompt[scored_from:]
            logprobs = SamplingParams(top_logprobs=options.top_logprobs)
            self.scored = Sequence(context, len(scored), logprobs, forced=scored)
        sampling = _sampling_params(model, options, stop_ids)
        interval = _STREAM_INTERVAL if streamed or self._stop_strings else MAX_STEPS
        self.sequences = [
            Sequence(
                self.prompt,
                options.max_new_tokens,
                sampling,
                after=self.scored,
                stream_interval=interval,
            )
            for _ in range(options.copies)
        ]
        self.all_sequences = [self.scored, *self.sequences] if self.scored else self.sequences
        for sequence in self.all_sequences:
            sequence.adapter, sequence.cache_salt = adapter, cache_salt

        # For an `Engine`, which runs it on another thread than the reader's.
        self._changed = threading.Condition()
        self._published_tokens = 0
        self.ended = False
        self.stopped_by: GemmaJaxError | None = None  # A cancellation, or the engine's end.
        self.on_change: Callable[[], object] | None = None  # Is called on the engine's thread.

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the end, and return or raise what `generate` would.

        Args:
            timeout: Seconds after which to raise `TimeoutError`. The request keeps running.
        """
        if not self._wait_for(lambda: self.ended, timeout):
            raise TimeoutError(f"The request isn't done after {timeout} seconds.")
        completions = self.completions()
        return cast(Result, completions[0] if self.options.num_return is None else completions)

    def cancel(self) -> None:
        """Stop it. Its stream ends and `result` raises `CancelledError`, unless it was done."""
        self.end(CancelledError("The request was cancelled."))

    def deltas(self) -> Iterator[Delta]:
        """Yield the thought, the text and the tool calls as they are generated."""
        return self._threaded_stream().deltas()

    def __iter__(self) -> Iterator[str]:
        return self._threaded_stream()

    @property
    def done(self) -> bool:
        """Whether the engine has nothing more to do for it."""
        return all(sequence.finish_reason for sequence in self.all_sequences)

    @property
    def error(self) -> GemmaJaxError | None:
        errors = (sequence.error for sequence in self.all_sequences if sequence.error)
        return self.stopped_by or next(errors, None)

    @property
    def final_length(self) -> int:
        return self.sequences[0].final_length

    def check_room(self, core: EngineCore) -> None:
        core.check_room(self.final_length, self.options.num_beams)

    def start(self, core: EngineCore) -> None:
        """Give the engine its sequences."""
        if self.scored:
            core.add(self.scored)
        if self.options.num_beams > 1:
            core.add_beams(BeamGroup(self.sequences, self.options.length_penalty))
            return
        for sample, sequence in enumerate(self.sequences, self.first_sample):
            if sequence.finish_reason:  # No new token is wanted.
                continue
            if sequence.sampling.temperature:
                assert self.seed is not None
                sequence.key = random_key(self.seed, self.prompt, sample)
            sequence.proposer = self._proposer()
            sequence.completes_stop = self._stop_string_check()
            if self._matcher:  # A grammar may need the very tokens that the checkpoint bans.
                sequence.constraint = self._matcher.copy()
            else:
                sequence.constraint = banned_sequences(self.model, self.prompt)
            core.add(sequence)

    def abort(self) -> None:
        """Free its rows. Call it on the engine's thread, at the same step in every process."""
        for sequence in self.all_sequences:
            sequence.cancel()

    def publish(self) -> None:
        """On an `Engine`'s thread: wake the readers if there is anything new."""
        tokens = sum(len(sequence.tokens) for sequence in self.sequences)
        if self.done:
            self.end()
        elif tokens > self._published_tokens:
            self._published_tokens = tokens
            self._notify()

    def end(self, stopped_by: GemmaJaxError | None = None) -> None:
        with self._changed:
            if self.ended:
                return
            self.stopped_by, self.ended = stopped_by, True
        self._notify()

    def completions(self) -> list[Completion]:
        """The result of each sample or beam. Call this once the request is done."""
        if self.error:
            raise self.error
        return list(map(self._completion, self.sequences[: self.options.num_return or 1]))

    def stream(self, run_until: RunUntil) -> ReplyStream:
        """The first sequence's text. Reading it calls `run_until` for more tokens."""
        return ReplyStream(self._deltas(run_until))

    def reader(self, sequence: Sequence) -> ReplyReader:
        return ReplyReader(sequence, self._detokenizer(self.sequences.index(sequence)))

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()
        if self.on_change:
            self.on_change()

    def _wait_for(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.ended or condition(), timeout)

    def _threaded_stream(self) -> ReplyStream:
        tokenizer_of(self.model, "Streaming")
        if self.options.num_beams > 1 or self.options.num_return is not None:
            raise GemmaJaxError("Only one sequence can be streamed. Use the request's result().")
        return self.stream(self._wait_for)

    def _deltas(self, run_until: RunUntil) -> Generator[Delta, None, None]:
        reader = self.reader(self.sequences[0])
        while not reader.ended:
            run_until(reader.has_more)
            stopped = self.stopped_by is not None
            yield from reader.read()
            if stopped:
                break
        if self.error and not isinstance(self.error, CancelledError):
            raise self.error

    def _completion(self, sequence: Sequence) -> Completion:
        text, thought, calls = None, None, []
        stopped = sequence.finish_reason == "stop"
        if self.model.tokenizer is not None:
            reader = self.reader(sequence)
            deltas = reader.read()
            text = "".join(delta.text for delta in deltas)
            thought = "".join(delta.thought for delta in deltas) or None
            stopped, calls = reader.finish_reason == "stop", reader.tool_calls
        return Completion(
            text=text,
            tokens=sequence.tokens,
            logprobs=sequence.logprobs,
            finish_reason="stop" if stopped else "length",
            top_logprobs=sequence.top_logprobs if self.options.top_logprobs else None,
            score=sequence.score,
            prompt_tokens=len(sequence.prompt),
            cached_tokens=sequence.cached_tokens,
            tool_calls=calls,
            thought=thought,
        )

    def _detokenizer(self, index: int) -> Detokenizer:
        tokenizer, options = tokenizer_of(self.model, "Text"), self.options
        thoughts = calls = None
        if channel := thought_channel(self.model, self.given_ids, options):
            thoughts = ThoughtReader(tokenizer, channel, self.prompt)
        if schemas := options.callables.schemas:
            alone = options.json_schema is not None
            salt = f"{self.first_sample + index} {self.prompt}"
            calls = ToolCallParser(tokenizer, format_of_calls(self.model), schemas, alone, salt)
        follows = self.prompt if self._continues_prompt else []
        return Detokenizer(tokenizer, follows, self._stop_strings, calls, thoughts)

    def _stop_string_check(self) -> Callable[[int], bool] | None:
        if not self._stop_strings:
            return None
        detokenizer = self._detokenizer(0)

        def completes_stop(token: int) -> bool:
            detokenizer.push(token)
            return detokenizer.stopped

        return completes_stop

    def _proposer(self) -> Proposer | None:
        draft = self.options.draft
        if isinstance(draft, LoadedModel):
            return DraftModel(weights_of(draft), self.model.config.vocab_size)
        return PromptLookup() if draft == "prompt" else None


def fresh_seeds() -> Iterator[int]:
    """For requests that were given none. All processes must draw the same tokens."""
    return itertools.count(processes.from_leader(secrets.randbits(64)))


class SampleCounter:
    """Counts the samples that each prompt has had under each seed.

    A draw depends on the seed, the prompt and the sample's number. So a prompt that is given again
    goes on to the next numbers, as if `num_return` had been larger.
    """

    def __init__(self) -> None:
        self._samples: collections.Counter[bytes] = collections.Counter()

    def first_sample(self, request: Request) -> int:
        options = request.options
        if options.seed is None or not options.sampling_temperature:
            return 0
        key = hashlib.blake2b(f"{options.seed} {request.prompt}".encode(), digest_size=8).digest()
        first = self._samples[key]
        self._samples[key] += options.copies
        return first


def assign_seeds(requests: list[Request], seeds: Iterator[int]) -> None:
    """Give each request of a list samples of its own."""
    counter = SampleCounter()
    for request in requests:
        request.first_sample = counter.first_sample(request)
        if request.seed is None:
            request.seed = next(seeds)


def check_streamable(options: GenerationOptions) -> None:
    if options.num_beams > 1 or options.num_return is not None or options.top_logprobs:
        raise GemmaJaxError(
            "A stream is the text of one sequence as it is written, so it can't take num_beams, "
            "num_return or top_logprobs. Use generate."
        )


def _with_bos(model: LoadedModel, ids: list[int]) -> list[int]:
    bos_id = tokenizer_of(model, "A BOS").bos_id
    return ids if bos_id in (None, ids[0]) else [cast(int, bos_id), *ids]


def _check_options(model: LoadedModel, options: GenerationOptions) -> None:
    vocab_size = model.config.vocab_size
    for name in ("top_logprobs", "num_beams"):
        if getattr(options, name) > vocab_size:
            raise GemmaJaxError(Option(name), f" can't exceed the vocabulary of {vocab_size:,}.")
    if (last := max(options.logit_bias or [0])) >= vocab_size:
        raise GemmaJaxError(
            Option("logit_bias"),
            f" has the id {last:,}, but this model's ids run from 0 to {vocab_size - 1:,}.",
        )
    check_settings(model, options)
    if options.thinking:
        needed_channel(tokenizer_of(model, "The option thinking"))
    if options.stop:
        tokenizer_of(model, "A stop string")
    if options.draft is not None and options.draft != "prompt":
        _check_draft(model, options.draft)


def _check_length(
    model: LoadedModel, ids: list[int], options: GenerationOptions, subject: str, remedy: str
) -> None:
    context = model.config.context_length
    room = context - len(ids)
    if options.max_new_tokens <= room:
        return
    or_fewer = (", or pass ", Option("max_new_tokens", room), " or fewer") if room > 0 else ()
    raise ContextLengthError(
        f"{subject} ({counted(len(ids), 'token')}) plus ",
        Option("max_new_tokens"),
        f" ({options.max_new_tokens:,}) exceeds this model's context of {context:,}. {remedy}",
        *or_fewer,
        ".",
    )


def _check_draft(model: LoadedModel, draft: object) -> None:
    if not isinstance(draft, LoadedModel):
        raise GemmaJaxError(Option("draft"), f' must be "prompt" or a loaded Model, not {draft!r}.')
    draft.config.check_generates(Option("draft"))
    ours, theirs = model.tokenizer, draft.tokenizer
    if ours is None or theirs is None:
        same = model.config.vocab_size == draft.config.vocab_size
    else:
        shared = min(ours.vocab_size, theirs.vocab_size)
        ids = list(range(shared // 4, shared * 3 // 4, max(1, shared // 200)))
        same = ours.decode(ids) == theirs.decode(ids)
    if not same:
        raise GemmaJaxError(
            f"The draft model ({draft.name}) has another vocabulary than {model.name}. "
            "Use a smaller model of the same family, or ",
            Option("draft", "prompt"),
            ".",
        )


def _sampling_params(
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
