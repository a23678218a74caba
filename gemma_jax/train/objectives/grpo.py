"""Group relative policy optimisation: reinforce the samples that beat their prompt's others."""

import dataclasses
import hashlib
import json
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from gemma_jax.api.model import Model
from gemma_jax.data.record import CONVERSATIONS, PREFERENCES, fields_of, looks_like_turns
from gemma_jax.data.rows import Continuation, Conversation
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.messages import content_of, is_answer
from gemma_jax.train.batching import Packing, Weighted
from gemma_jax.train.evaluation import Evaluation, Metrics
from gemma_jax.train.loss import Batch, LossAndMetrics, Mean, Network
from gemma_jax.train.objectives.base import Measure, Objective, Task
from gemma_jax.train.rewards import ARGUMENTS, Rewards, TrainerState
from gemma_jax.train.rollouts import Rollout, Sampler, length_metrics, samples_of
from gemma_jax.train.rows import Columns, Read, RowReader


@dataclass(frozen=True)
class GrpoLoss:
    beta: float
    temperature: float
    completion_share: float = 1.0  # Of a typical rollout's tokens.

    def __call__(self, policy: Network, reference: Network, batch: Batch) -> LossAndMetrics:
        settings = self.temperature, self.completion_share
        logprobs = policy.token_logprobs(batch, *settings)
        # Each rollout makes one update, so this is 1 and needs no clipping. Its gradient isn't 0.
        ratio = jnp.exp(logprobs - jax.lax.stop_gradient(logprobs))
        losses, metrics = -ratio * batch.advantages, {}
        if self.beta:
            log_ratio = reference.token_logprobs(batch, *settings) - logprobs
            kl = ratio * (jnp.expm1(log_ratio) - log_ratio)
            losses += self.beta * kl
            metrics["kl"] = Mean(kl.sum(), batch.loss_mask.sum())
        return (losses * batch.loss_mask * batch.weights).sum(), metrics


def group_advantages(rewards: Sequence[float | None]) -> np.ndarray:
    """A completion that wasn't scored gets 0, and has no part in the mean or the deviation."""
    values = np.array(rewards, np.float64)  # None becomes NaN.
    scored = values[~np.isnan(values)]
    if len(set(scored)) < 2:
        return np.zeros(len(values))
    return np.nan_to_num((values - scored.mean()) / (scored.std(ddof=1) + 1e-4))


class Grpo(Objective):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        model, options = task.model, task.options
        assert options.beta is not None and options.temperature and options.num_generations
        self._group_size = options.num_generations
        prompts = [prompt for (prompt,) in task.all_items]
        self._rewards = Rewards(task.rewards, prompts)
        self._sampler = Sampler(model, options, prompts)
        new_tokens = self._sampler.max_new_tokens
        typical_length = statistics.median(prompt.prompt_length for prompt in prompts) + new_tokens
        # In eighths, so that runs on like data share their compiled programs.
        share = math.ceil(8 * new_tokens / typical_length) / 8
        self.loss = GrpoLoss(options.beta, options.temperature, share)
        longest = self._sampler.max_length - 1
        self.layout = Packing(options.batch_size, longest, model.target, fixed_shape=True)

    @staticmethod
    def read_row(reader: RowReader, columns: Columns) -> Read:
        """Its columns are kept for the reward functions."""
        fields = fields_of(columns)
        if fields.first_of(PREFERENCES):
            raise GemmaJaxError("It is a preference pair. Pass ", Option("method", "dpo"), ".")
        if taken := [name for name in ARGUMENTS if name in columns]:
            raise GemmaJaxError(f"Reward functions get {taken[0]} from GRPO. Rename that column.")
        row, _ = reader.prompt(columns)
        if isinstance(row, Conversation) and any(map(is_answer, row.messages[-1:])):
            raise GemmaJaxError(
                "It ends with an answer. Remove that, or learn it with ",
                Option("method", "sft"),
                ".",
            )
        example = reader.answered(row, None)
        # Reward functions get messages only if the row had them, and not just because of `chat`.
        prompt: object = row.prompt if isinstance(row, Continuation) else example.prompt
        if isinstance(row, Conversation):
            had_messages = any(looks_like_turns(fields.peek(n)) for n in ("prompt", *CONVERSATIONS))
            as_messages = had_messages or not reader.options.chat
            prompt = row.messages if as_messages else content_of(row.messages[-1])
        return [(dataclasses.replace(example, columns={**columns, "prompt": prompt}),)], None

    def batches(self, step: int, policy: Callable[[], Model]) -> tuple[list[Batch], Metrics]:
        prompts = [prompt for (prompt,) in self.task.items_for(step)]
        rollouts = self._sampler.sample(policy(), prompts, self._group_size, step)
        rewards, metrics = self._rewards(rollouts, self._state(step))
        firsts = range(0, len(rewards), self._group_size)
        groups = [group_advantages(rewards[first : first + self._group_size]) for first in firsts]
        metrics["frac_reward_zero_std"] = float(np.mean([not group.any() for group in groups]))
        advantages = np.concatenate(groups).tolist()
        examples = [rollout.example for rollout in rollouts]
        weighted = map(Weighted, examples, self._weights(rollouts), advantages)
        # With no KL term, a completion with no advantage adds nothing to the loss or its gradient.
        useful = [[each] for each in weighted if each.advantage or self.task.options.beta]
        batches = self.layout.batches(useful) or [self.layout.largest()]
        return batches, metrics | length_metrics(rollouts)

    def evaluate(self, step: int, policy: Model, measure: Measure) -> Evaluation:
        """The mean reward of one sample for each prompt."""
        assert self.task.held_out
        rollouts = self._sampler.sample(policy, self.task.held_out.examples, 1, None)
        metrics = self._rewards(rollouts, self._state(step)).metrics | length_metrics(rollouts)
        return Evaluation(step, samples=samples_of(policy, rollouts), metrics=metrics)

    def score(self, evaluation: Evaluation) -> float | None:
        return evaluation.metrics.get("reward")

    def settings(self) -> dict[str, object]:
        columns = [example.columns for example in self.task.dataset.examples]
        text = json.dumps(columns, default=lambda value: type(value).__name__)
        digest = hashlib.sha256(text.encode()).hexdigest()
        return {"rewards": list(self._rewards.functions), "columns": digest}

    def _weights(self, rollouts: Sequence[Rollout]) -> list[float]:
        """The loss types differ only in what each token's loss is divided by."""
        options = self.task.options
        lengths = np.array([len(rollout.completion.tokens) for rollout in rollouts])
        divisors = {
            "dapo": np.full(len(lengths), lengths.sum()),
            "grpo": len(lengths) * lengths,
            "dr_grpo": len(lengths) * np.full(len(lengths), options.max_new_tokens),
        }[str(options.loss_type)]
        return list(1 / divisors)

    def _state(self, step: int) -> TrainerState:
        epoch = step * self.task.options.rows_per_step / len(self.task.dataset.items)
        return TrainerState(step, self.task.steps, epoch)
