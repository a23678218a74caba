"""Group relative policy optimisation: reinforce the samples that beat their prompt's others."""

import asyncio
import collections
import copy
import dataclasses
import functools
import hashlib
import inspect
import json
import math
import statistics
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gemma_jax import processes
from gemma_jax.api.model import Model
from gemma_jax.data.record import CONVERSATIONS, PREFERENCES, fields_of, looks_like_turns
from gemma_jax.data.rows import Continuation, Conversation
from gemma_jax.errors import GemmaJaxError, Option, counted
from gemma_jax.text.messages import content_of, is_answer, turn
from gemma_jax.train.batching import Packing, Weighted
from gemma_jax.train.dataset import Columns, Read, RowReader
from gemma_jax.train.loss import Batch, LossAndMetrics, Mean, Metrics, Network
from gemma_jax.train.loss_mask import Example
from gemma_jax.train.objectives.base import Evaluation, Measure, Objective, Task
from gemma_jax.train.rollouts import Rollout, Sampler, length_metrics, samples_of

Scores = Iterable[float | None]
RewardFunction = Callable[..., Scores | Awaitable[Scores]]
# Each completion's summed reward, or None if no function scored it, and the metrics.
Scored = tuple[list[float | None], Metrics]

# Every reward function gets these arguments, so no column can have one of their names.
_REWARD_INPUTS = (
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_extra",
    "log_metric",
)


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


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' `TrainerState` that a reward may be scheduled by."""

    global_step: int
    max_steps: int
    epoch: float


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
        if taken := [name for name in _REWARD_INPUTS if name in columns]:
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
        rollouts = self._sampler.sample(policy, self.task.held_out.examples, 1, None)
        _, metrics = self._rewards(rollouts, self._state(step))
        metrics |= length_metrics(rollouts)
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
        epoch = step * self.task.options.rows_per_step / len(self.task.dataset)
        return TrainerState(step, self.task.steps, epoch)


class Rewards:
    """Calls reward functions by TRL's convention, and checks what they return."""

    def __init__(self, functions: object, prompts: Sequence[Example]) -> None:
        listed: Sequence[Any] = functions if isinstance(functions, list | tuple) else [functions]
        if not listed or not all(map(callable, listed)):
            raise GemmaJaxError(
                Option("rewards"), f" must be a list of functions, not {functions!r:.80}."
            )
        self.functions: dict[str, RewardFunction] = {}
        for number, function in enumerate(listed, 1):
            name = _name_of(function)
            self.functions[f"{name}_{number}" if name in self.functions else name] = function
        self._columns = sorted({name for each in prompts for name in each.columns} - {"prompt"})

    def __call__(self, rollouts: Sequence[Rollout], state: TrainerState) -> Scored:
        """Only process 0 calls the functions, since another might get other scores."""
        results = []
        processes.on_leader(lambda: results.append(self._score(rollouts, state)), "get the rewards")
        return processes.from_leader(results[0] if results else None)

    def _score(self, rollouts: Sequence[Rollout], state: TrainerState) -> Scored:
        logged = collections.defaultdict(list)
        arguments = self._arguments(rollouts) | {
            "trainer_state": state,
            "log_metric": lambda name, value: logged[name].append(float(value)),
            "log_extra": lambda column, values: None,  # It fills a table that only TRL shows.
        }
        by_function = []
        for name, function in self.functions.items():
            scores = _checked(name, _call(name, function, arguments), len(rollouts))
            logged[f"rewards/{name}/mean"] = [score for score in scores if score is not None]
            by_function.append(scores)
        rewards = list(map(_sum, zip(*by_function, strict=True)))
        logged["reward"] = scored = [reward for reward in rewards if reward is not None]
        metrics = {name: float(np.mean(values)) for name, values in logged.items() if values}
        if len(scored) > 1:
            metrics["reward_std"] = float(np.std(scored, ddof=1))
        return rewards, metrics

    def _arguments(self, rollouts: Sequence[Rollout]) -> dict[str, Any]:
        """Each has an entry for each completion. They are copies, which a function may change."""
        rows = [copy.deepcopy(rollout.prompt.columns) for rollout in rollouts]
        texts = [rollout.completion.text or "" for rollout in rollouts]
        return {name: [row.get(name) for row in rows] for name in self._columns} | {
            "prompts": [row["prompt"] for row in rows],
            "completions": [
                [turn("assistant", text)] if _is_conversation(row["prompt"]) else text
                for row, text in zip(rows, texts, strict=True)
            ],
            "completion_ids": [list(rollout.completion.tokens) for rollout in rollouts],
        }


def _is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list) and isinstance(prompt[0], dict)


def _name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _call(name: str, function: RewardFunction, arguments: dict[str, Any]) -> object:
    async def awaited(result: Awaitable[Scores]) -> Scores:
        return await result

    try:
        result = function(**arguments)
        if inspect.isawaitable(result):
            result = asyncio.run_coroutine_threadsafe(awaited(result), _event_loop()).result()
        return list(result) if inspect.isgenerator(result) else result
    except Exception as error:  # It is the user's code, and may raise anything.
        raise GemmaJaxError(
            f"The reward function {name} raised {type(error).__name__}: {error}"
        ) from error


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """A notebook's own loop is busy with the cell, and an HTTP client must keep to one loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


def _checked(name: str, result: Any, count: int) -> list[float | None]:
    def wrong(what: str) -> GemmaJaxError:
        return GemmaJaxError(
            f"The reward function {name} returned {what}. It must return a list with a finite "
            "number, or None, for each completion."
        )

    try:
        scores = [None if score is None else float(score) for score in result]
    except (TypeError, ValueError):
        raise wrong(f"{result!r:.80}") from None
    if isinstance(result, str | dict):
        raise wrong(f"{result!r:.80}")
    if len(scores) != count:
        raise wrong(f"{counted(len(scores), 'reward')} for {counted(count, 'completion')}")
    for score in scores:
        if score is not None and not math.isfinite(score):
            raise wrong("NaN" if math.isnan(score) else str(score))
    return scores


def _sum(scores: Sequence[float | None]) -> float | None:
    given = [score for score in scores if score is not None]
    return sum(given) if given else None
