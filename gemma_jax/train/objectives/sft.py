"""Supervised fine-tuning: the mean cross-entropy of the answers' tokens."""

from collections.abc import Callable

import numpy as np

from gemma_jax.api.generation import make_requests, run_all, score_pairs
from gemma_jax.api.model import Model
from gemma_jax.api.options import GenerationOptions, ListOptions
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.train.batching import Packing, Padding, per_token
from gemma_jax.train.dataset import Columns, Read, RowReader
from gemma_jax.train.loss import Batch, LossAndMetrics, Metrics, Network
from gemma_jax.train.loss_mask import Example
from gemma_jax.train.objectives.base import Evaluation, Measure, Objective, Task
from gemma_jax.train.rollouts import Rollout, check_room, samples_of

_QUIETLY = ListOptions(progress=False)


def cross_entropy(policy: Network, reference: Network, batch: Batch) -> LossAndMetrics:
    return -(policy.token_logprobs(batch) * batch.weights).sum(), {}


class Supervised(Objective):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        model, options = task.model, task.options
        self.loss = cross_entropy
        longest = max(example.input_length for example in task.dataset.examples)
        if options.pack:
            self.layout = Packing(options.batch_size, longest, model.target)
        else:
            self.layout = Padding(options.batch_size, longest)

        length = 64 if options.eval_max_new_tokens is None else options.eval_max_new_tokens
        held_out = task.held_out.examples
        self._generation = GenerationOptions(max_new_tokens=length)
        self._answered = [example for example in held_out if example.learned.any()]
        self._prompted = [example for example in held_out if example.prompt_length and length]
        for example in self._prompted:
            check_room(example, "eval_max_new_tokens", length, model.config.context_length)
        if self._prompted:
            model.check([example.prompt for example in self._prompted], max_new_tokens=length)
        if options.patience and not self._answered:
            raise GemmaJaxError(Option("patience"), " needs held-out rows that have answers.")

    @staticmethod
    def read_row(reader: RowReader, columns: Columns) -> Read:
        return reader.supervised(columns)

    def batches(self, step: int, policy: Callable[[], Model]) -> tuple[list[Batch], Metrics]:
        examples = [example for (example,) in self.task.items_for(step)]
        return self.layout.batches([[each] for each in per_token(examples)]), {}

    def evaluate(self, step: int, policy: Model, measure: Measure) -> Evaluation:
        """On the engine, with the same shapes each time, so that only the first compiles."""
        requests = make_requests(policy, [each.prompt for each in self._prompted], self._generation)
        run_all(policy, requests, _QUIETLY, fixed_shapes=True)
        outputs = [request.completions()[0] for request in requests]
        rollouts = list(map(Rollout, self._prompted, outputs))
        matches = [
            (output.text or "").strip() == example.expected.strip()
            for example, output in rollouts
            if example.expected is not None and self._can_be_matched(example)
        ]
        share = sum(matches) / len(matches) if matches else None
        return Evaluation(step, self._held_out_loss(policy), share, samples_of(policy, rollouts))

    def _can_be_matched(self, example: Example) -> bool:
        """An answer that is longer than any output would count as wrong, whatever the model."""
        without_ending = len(example.ids) - example.prompt_length - 1
        return without_ending <= self._generation.max_new_tokens

    def _held_out_loss(self, policy: Model) -> float | None:
        if not self._answered:
            return None
        starts = [max(1, int(example.learned.argmax())) for example in self._answered]
        pairs = [
            (example.ids[:start].tolist(), example.ids[start:].tolist())
            for example, start in zip(self._answered, starts, strict=True)
        ]
        scores = score_pairs(policy, pairs, _QUIETLY, fixed_shapes=True)
        learned = [
            np.array(score.logprobs)[example.learned[start:]]
            for example, start, score in zip(self._answered, starts, scores, strict=True)
        ]
        return -float(np.concatenate(learned).mean())
