"""Direct preference optimisation: raise the chosen answer's likelihood over the rejected one's."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from gemma_jax.api.model import Model
from gemma_jax.data.record import (
    CONVERSATIONS,
    PROMPTS,
    Fields,
    Turns,
    fields_of,
    key,
    looks_like_turns,
    read_turns,
)
from gemma_jax.data.rows import Continuation, NoPromptError, Row, conversation_of
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.messages import content_of, is_answer
from gemma_jax.train.batching import Packing, Weighted
from gemma_jax.train.dataset import Columns, Item, Read, RowReader
from gemma_jax.train.loss import Batch, LossAndMetrics, Mean, Metrics, Network
from gemma_jax.train.objectives.base import Evaluation, Measure, Objective, Task

_PAIRS = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))


@dataclass(frozen=True)
class DpoLoss:
    beta: float
    loss_type: str

    def __call__(self, policy: Network, reference: Network, batch: Batch) -> LossAndMetrics:
        def summed(per_token: Array) -> Array:
            """[chosen or rejected, pair]. Segments alternate between the two; most are empty."""
            segment_ids = jnp.asarray(batch.segment_ids).ravel()
            sums = jax.ops.segment_sum(per_token.ravel(), segment_ids, per_token.size)
            return sums.reshape(-1, 2).T

        lengths = summed(batch.loss_mask.astype(jnp.float32))
        divisors = jnp.maximum(lengths, 1)
        logprobs = summed(policy.token_logprobs(batch))
        scores = logprobs - summed(reference.token_logprobs(batch))
        chosen, rejected = scores / divisors if self.loss_type == "ipo" else scores
        losses = {
            "sigmoid": -jax.nn.log_sigmoid(self.beta * (chosen - rejected)),
            "hinge": jax.nn.relu(1 - self.beta * (chosen - rejected)),
            "ipo": (chosen - rejected - 1 / (2 * self.beta)) ** 2,
        }[self.loss_type]
        weights = (summed(batch.loss_mask * batch.weights) / divisors)[0]

        rewards, pairs = self.beta * scores, (lengths[0] > 0).sum()
        metrics = {
            "rewards/chosen": rewards[0],
            "rewards/rejected": rewards[1],
            "rewards/margins": rewards[0] - rewards[1],
            "rewards/accuracies": rewards[0] > rewards[1],
            "logps/chosen": logprobs[0],
            "logps/rejected": logprobs[1],
        }
        means = {name: Mean(values.sum(), pairs) for name, values in metrics.items()}
        return (weights * losses).sum(), means


class Dpo(Objective):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        options = task.options
        assert options.beta and options.loss_type
        self.loss = DpoLoss(options.beta, options.loss_type)
        longest = max(sum(example.input_length for example in pair) for pair in task.all_items)
        self.layout = Packing(options.batch_size, longest, task.model.target)

    @staticmethod
    def read_row(reader: RowReader, columns: Columns) -> Read:
        fields = fields_of(columns)
        names = next((pair for pair in _PAIRS if all(name in fields for name in pair)), None)
        if names is None:
            raise GemmaJaxError(
                f"It has {fields}, but DPO needs chosen and rejected. One answer is learned with ",
                Option("method", "sft"),
                ", and prompts alone are for ",
                Option("method", "grpo"),
                ".",
            )
        chosen, rejected = (_answer(fields, name) for name in names)
        others = {name: value for name, value in columns.items() if key(name) not in names}
        if isinstance(chosen, list) and isinstance(rejected, list) and not is_answer(chosen[0]):
            prompt, shared = _shared_turns(fields, chosen, rejected)
        else:
            try:
                prompt, fields = reader.prompt(others, chat=isinstance(chosen, list))
                shared = 0
            except NoPromptError:
                if reader.options.chat or isinstance(chosen, list) or isinstance(rejected, list):
                    raise
                prompt, shared = _shared_text(chosen, rejected)
        pair = tuple(reader.answered(prompt, answer[shared:]) for answer in (chosen, rejected))
        if not all(example.learned.any() for example in pair):
            raise GemmaJaxError("Its chosen and rejected must each have an answer to learn.")
        return [pair], fields

    def batches(self, step: int, policy: Callable[[], Model]) -> tuple[list[Batch], Metrics]:
        return self._packed(self.task.items_for(step)), {}

    def evaluate(self, step: int, policy: Model, measure: Measure) -> Evaluation:
        metrics = measure(self._packed(self.task.held_out.items))
        return Evaluation(step, metrics.pop("loss"), metrics=metrics)

    def _packed(self, pairs: Sequence[Item]) -> list[Batch]:
        weight = 1 / len(pairs)
        return self.layout.batches([[Weighted(each, weight) for each in pair] for pair in pairs])


def _answer(fields: Fields, name: str) -> str | Turns:
    if isinstance(fields.peek(name), dict):
        return [fields.take(name)]
    return read_turns(fields, name) if looks_like_turns(fields.peek(name)) else fields.text(name)


def _shared_turns(fields: Fields, chosen: Turns, rejected: Turns) -> tuple[Row, int]:
    """Of two whole conversations, the common prefix is the prompt."""
    count = 0
    while count < min(len(chosen), len(rejected)) - 1 and chosen[count] == rejected[count]:
        count += 1
    if not is_answer(chosen[count]) or not is_answer(rejected[count]):
        raise GemmaJaxError("Its chosen and rejected must have the same messages up to an answer.")
    for name in (*PROMPTS, *CONVERSATIONS):  # Such files often repeat a part in another column.
        if fields.peek(name) in (chosen, *map(content_of, chosen)):
            fields.take(name)
    return conversation_of(fields, chosen[:count], None), count


def _shared_text(chosen: str, rejected: str) -> tuple[Row, int]:
    """The common prefix, up to its last space: half a word would be tokenised in another way."""
    same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(chosen, rejected, strict=False))
    common = "".join(character for character, _ in same)
    whole_words = re.match(r"(.*\S)\s", common, re.DOTALL)
    prompt = whole_words[1] if whole_words else ""
    return Continuation(prompt or None), len(prompt)
