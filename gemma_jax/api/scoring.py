"""How likely given tokens are. One chunk's logits exist at a time."""

from collections import abc

from gemma_jax.api.jobs import Job
from gemma_jax.api.loaded import LoadedModel, prompt_ids, tokenizer_of
from gemma_jax.api.many import run_all
from gemma_jax.api.options import ListOptions
from gemma_jax.api.prompts import as_ids, is_conversation, split_prompts
from gemma_jax.api.results import Score
from gemma_jax.engine.request import Sequence
from gemma_jax.errors import GemmaJaxError, counted
from gemma_jax.text.chat_template import ChatIds

Pair = tuple[list[int], list[int]]  # A prompt and its continuation.


def score_pairs(
    model: LoadedModel, pairs: abc.Sequence[Pair], options: ListOptions, fixed_shapes: bool = False
) -> list[Score]:
    requests = [Sequence(prompt, len(forced), forced=forced) for prompt, forced in pairs]
    run_all(model, [Job([request]) for request in requests], options, fixed_shapes)
    return [Score(request.tokens, request.logprobs, request.is_greedy) for request in requests]


def paired(model: LoadedModel, prompt: object, continuation: object) -> tuple[list[Pair], bool]:
    """Pair by pair, or a single one against each of the others; and whether either was a list."""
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
        raise GemmaJaxError(
            f"The prompt ({counted(len(first), 'token')}) plus the continuation ({len(second):,}) "
            f"exceeds this model's context of {model.config.context_length:,}. Shorten one, or use "
            "perplexity, which takes any length."
        )
    return first, second
