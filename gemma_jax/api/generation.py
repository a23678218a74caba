"""Generating and scoring on the caller's thread: a list of requests on an engine of its own."""

import collections
import sys
from collections.abc import Iterable, Iterator, Sequence

from gemma_jax import processes
from gemma_jax.api.loaded import (
    LoadedModel,
    as_ids,
    is_conversation,
    prompt_ids,
    split_prompts,
    tokenizer_of,
    weights_of,
)
from gemma_jax.api.options import GenerationOptions, ListOptions
from gemma_jax.api.outputs import Score
from gemma_jax.api.request import Request, assign_seeds, fresh_seeds
from gemma_jax.engine.buckets import cache_length
from gemma_jax.engine.core import EngineCore
from gemma_jax.engine.scheduler import LOOKAHEAD
from gemma_jax.errors import ContextLengthError, GemmaJaxError, counted
from gemma_jax.progress import progress_bar
from gemma_jax.text.chat_template import ChatIds

Pair = tuple[list[int], list[int]]  # A prompt and its continuation.

_NO_NEW_TOKENS = GenerationOptions(max_new_tokens=0)


def make_requests(
    model: LoadedModel,
    prompts: Sequence[object],
    options: GenerationOptions,
    streamed: bool = False,
) -> list[Request]:
    requests: list[Request] = []
    for index, prompt in enumerate(prompts):
        subject = f"Prompt {index}" if len(prompts) > 1 else "The prompt"
        requests.append(Request(model, prompt, options, streamed=streamed, subject=subject))
    assign_seeds(requests, fresh_seeds())
    return requests


def core_for(
    model: LoadedModel,
    requests: Sequence[Request],
    batch_size: int | None,
    fixed_shapes: bool = False,
) -> EngineCore:
    """An engine that has room for each request."""
    longest = max((request.final_length for request in requests), default=1)
    core = EngineCore(weights_of(model), batch_size, longest=longest, fixed_shapes=fixed_shapes)
    for request in requests:
        request.check_room(core)
    return core


def default_batch_size(options: GenerationOptions, batch_size: int | None) -> int | None:
    """Draft tokens are verified one sequence at a time, so more rows would only take memory."""
    return 1 if batch_size is None and options.draft is not None else batch_size


def run_all(
    model: LoadedModel,
    requests: Sequence[Request],
    options: ListOptions,
    fixed_shapes: bool = False,
) -> None:
    """Finish every request, or raise the first error."""

    def longest_first_then_by_prompt(request: Request) -> tuple[int, list[int]]:
        """So the KV cache only shrinks, and prompts with a common prefix come together."""
        return -cache_length(request.final_length, sys.maxsize), request.all_sequences[0].prompt

    core = core_for(model, requests, options.batch_size, fixed_shapes)
    shown = options.progress and processes.is_leader()
    with progress_bar(total=len(requests), shown=shown, unit="prompt") as bar:
        for request in run_in_order(core, sorted(requests, key=longest_first_then_by_prompt)):
            assert request
            bar.update()
            if request.error:
                which = f"Prompt {requests.index(request)}: " if len(requests) > 1 else ""
                raise type(request.error)(which, request.error)


def run_in_order(
    core: EngineCore, requests: Iterable[Request | None], max_open: int = sys.maxsize
) -> Iterator[Request | None]:
    """Yield each request once it is done, in their order, with at most `max_open` in memory.

    None stands for an input that needs no compute. It keeps its place in the order.
    """
    remaining = iter(requests)
    started: collections.deque[Request | None] = collections.deque()
    exhausted = False

    def has_room() -> bool:
        return not exhausted and len(started) < max_open and core.waiting < LOOKAHEAD

    def first_is_done() -> bool:
        return bool(started) and (started[0] is None or started[0].done)

    while started or not exhausted:
        while has_room():
            try:
                request = next(remaining)
            except StopIteration:
                exhausted = True
                break
            if request:
                request.start(core)
            started.append(request)
        core.run_until(lambda: not started or first_is_done() or has_room())
        while first_is_done():
            yield started.popleft()


def score_pairs(
    model: LoadedModel, pairs: Sequence[Pair], options: ListOptions, fixed_shapes: bool = False
) -> list[Score]:
    requests: list[Request] = [
        Request(model, prompt + continuation, _NO_NEW_TOKENS, scored_from=len(prompt))
        for prompt, continuation in pairs
    ]
    run_all(model, requests, options, fixed_shapes)
    scored = [request.all_sequences[0] for request in requests]
    return [Score(sequence.tokens, sequence.logprobs, sequence.is_greedy) for sequence in scored]


def paired(model: LoadedModel, prompt: object, continuation: object) -> tuple[list[Pair], bool]:
    """The encoded pairs, and whether either argument was a list. A single one pairs with each."""
    prompts, many_prompts = split_prompts(prompt)
    continuations, many_continuations = split_prompts(continuation)
    if not many_prompts and not continuations:  # Beside one prompt, [] is a continuation of no ids.
        continuations, many_continuations = [[]], False
    if not many_prompts:
        prompts *= len(continuations)
    elif not many_continuations:
        continuations *= len(prompts)
    if len(prompts) != len(continuations):
        raise GemmaJaxError(
            f"There are {counted(len(prompts), 'prompt')} but "
            f"{counted(len(continuations), 'continuation')}. "
            "Give as many of each, or one of either."
        )
    pairs = [_encoded(model, *pair) for pair in zip(prompts, continuations, strict=True)]
    return pairs, many_prompts or many_continuations


def windows(model: LoadedModel, ids: list[int]) -> list[Pair]:
    """All tokens but the first, in runs that fit the context. Each follows BOS, if `ids` has it."""
    has_bos = model.tokenizer is not None and ids[0] == model.tokenizer.bos_id
    size = model.config.context_length - 1
    return [
        ([ids[0] if has_bos else ids[first - 1]], ids[first : first + size])
        for first in range(1, len(ids), size)
    ]


def _encoded(model: LoadedModel, prompt: object, continuation: object) -> Pair:
    """Two texts are encoded as one where a token boundary falls between them, else apart."""
    first = prompt_ids(model, prompt)
    if isinstance(continuation, str):
        tokenizer = tokenizer_of(model, "A text continuation")
        if isinstance(first, ChatIds) and continuation[:1].strip():
            continuation = first.space + continuation
        whole = tokenizer.encode_prompt(prompt + continuation) if isinstance(prompt, str) else []
        splits = whole[: len(first)] == first
        continuation = (
            whole[len(first) :] if splits else tokenizer.encode_after(first, continuation)
        )
    elif is_conversation(continuation):
        raise GemmaJaxError("A continuation is text or ids. Pass the answer's content.")
    second = as_ids(model.config, continuation)
    if len(first) + len(second) > model.config.context_length:
        raise ContextLengthError(
            f"The prompt ({counted(len(first), 'token')}) plus the continuation ({len(second):,}) "
            f"exceeds this model's context of {model.config.context_length:,}. Shorten one, or use "
            "perplexity, which takes any length."
        )
    return first, second
