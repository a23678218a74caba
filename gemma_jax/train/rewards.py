"""Calls reward functions by TRL's convention, and checks what they return."""

import asyncio
import collections
import copy
import functools
import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gemma_jax import processes
from gemma_jax.errors import GemmaJaxError, Option, counted
from gemma_jax.text.messages import turn
from gemma_jax.train.evaluation import Metrics
from gemma_jax.train.loss_mask import Example
from gemma_jax.train.rollouts import Rollout

Scores = Iterable[float | None]
RewardFunction = Callable[..., Scores | Awaitable[Scores]]

# Every function gets these arguments, so no column can have one of their names.
ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' `TrainerState` that a reward may be scheduled by."""

    global_step: int
    max_steps: int
    epoch: float


class Scored(NamedTuple):
    rewards: list[float | None]  # Each completion's sum; None if no function scored it.
    metrics: Metrics


class Rewards:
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
        return Scored(*processes.from_leader(results[0] if results else None))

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
        return Scored(rewards, metrics)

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
