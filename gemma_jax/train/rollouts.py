"""Samples completions from the model as it is being trained, on the engine."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gemma_jax.api.generation import make_requests, run_in_order
from gemma_jax.api.generation_config import options_for
from gemma_jax.api.loaded import tokenizer_of, weights_of
from gemma_jax.api.model import Model
from gemma_jax.api.options import GenerationOptions
from gemma_jax.api.outputs import Completion
from gemma_jax.engine.buckets import power_of_two
from gemma_jax.engine.core import EngineCore
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.train.loss import Metrics
from gemma_jax.train.loss_mask import Example
from gemma_jax.train.options import TrainingOptions

Sample = dict[str, str | None]  # A held-out prompt, its output and the expected answer.

_EVALUATION = 2**32  # In a seed, in place of a step's number. Every evaluation draws alike.
_MIN_CONTEXT = 128  # The kernels take whole blocks of slots.


class Rollout(NamedTuple):
    prompt: Example
    completion: Completion

    @property
    def example(self) -> Example:
        """With the ids that were sampled. Their text might be tokenised in another way."""
        return self.prompt.followed_by(self.completion.tokens)


class Sampler:
    """Every call has the same shapes, so only the first compiles."""

    def __init__(
        self,
        model: Model,
        options: TrainingOptions,
        prompts: Sequence[Example],
        banned_ids: Sequence[int] = (),
    ) -> None:
        """`prompts` are all that it will be given. What the model can't do is refused now."""
        # A checkpoint's own penalty would make the samples another policy's than the loss assumes.
        fixed = {"repetition_penalty": 1.0, "logit_bias": dict.fromkeys(banned_ids, -np.inf)}
        self._generation = options_for(model, options.sampling | fixed)
        self._options = options
        self._longest = max(prompts, key=lambda prompt: prompt.prompt_length)
        self.max_new_tokens = new_tokens = self._generation.max_new_tokens
        check_room(self._longest, "max_new_tokens", new_tokens, model.config.context_length)
        make_requests(model, [self._longest.prompt], self._generation)
        self.max_length = self._longest.prompt_length + new_tokens
        self._free_memory: float | None = None

    def sample(
        self, model: Model, prompts: Sequence[Example], count: int, step: int | None
    ) -> list[Rollout]:
        """`count` for each prompt, in order. They depend on the step: None for an evaluation."""
        if self._free_memory is None:
            self._free_memory = weights_of(model).memory  # Read once, since it decides the shapes.
            self._warm_up(model)
        draw = np.random.default_rng([self._options.seed, _EVALUATION if step is None else step])
        seed = int(draw.integers(2**63))
        options = dataclasses.replace(self._generation, seed=seed, num_return=count)
        return self._generate(model, prompts, options)

    def _warm_up(self, model: Model) -> None:
        """A step of short prompts shares no prefix, and would leave that to be compiled later."""
        options = GenerationOptions(max_new_tokens=1, temperature=1.0, seed=0, num_return=2)
        self._generate(model, [self._longest], options)

    def _generate(
        self, model: Model, prompts: Sequence[Example], options: GenerationOptions
    ) -> list[Rollout]:
        """On a new engine, since a prefix cache mustn't outlive the weights that filled it."""
        assert self._free_memory is not None
        # With no longer context than the rollouts need, short ones get a small KV cache.
        context = min(max(_MIN_CONTEXT, power_of_two(self.max_length)), model.config.context_length)
        config = dataclasses.replace(model.config, context_length=context)
        weights = dataclasses.replace(weights_of(model), config=config, memory=self._free_memory)
        rows = min(self._options.step_size, weights.limits().running_rows(self.max_length))
        core = EngineCore(weights, rows, fixed_shapes=True, reserved_tokens=self.max_length)
        core.check_room(self.max_length)
        requests = make_requests(model, [prompt.prompt for prompt in prompts], options)
        return [
            Rollout(prompt, completion)
            for prompt, request in zip(prompts, run_in_order(core, requests), strict=True)
            if request
            for completion in request.completions()
        ]


def length_metrics(rollouts: Sequence[Rollout]) -> Metrics:
    completions = [rollout.completion for rollout in rollouts]
    lengths = [len(completion.tokens) for completion in completions]
    clipped = [completion.finish_reason == "length" for completion in completions]
    return {
        "completions/mean_length": float(np.mean(lengths)),
        "completions/clipped_ratio": float(np.mean(clipped)),
    }


def samples_of(model: Model, rollouts: Sequence[Rollout]) -> list[Sample]:
    decode = tokenizer_of(model, "An evaluation").decode
    return [
        {"prompt": decode(prompt.prompt), "output": completion.text, "expected": prompt.expected}
        for prompt, completion in rollouts
    ]


def check_room(example: Example, option: str, new_tokens: int, context: int) -> None:
    room = context - example.prompt_length
    if new_tokens > room:
        raise GemmaJaxError(
            f"The prompt at {example.where} ({example.prompt_length:,} tokens) plus ",
            Option(option),
            f" ({new_tokens:,}) exceeds this model's context of {context:,}. Shorten it, or pass ",
            Option(option, room),
            " or fewer.",
        )
