"""Distillation: match a teacher's distribution over the next token, at each token of an answer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from gemma_jax.api.fingerprint import weights_digest
from gemma_jax.api.loaded import refuse_edits, tokenizer_of
from gemma_jax.api.model import Model
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.model.logprobs import map_tokens
from gemma_jax.train.batching import Packing, per_token
from gemma_jax.train.dataset import Columns, Read, RowReader
from gemma_jax.train.loss import Batch, LossAndMetrics, Metrics, Network
from gemma_jax.train.loss_mask import Example
from gemma_jax.train.objectives.base import Evaluation, Measure, Objective, Task
from gemma_jax.train.rollouts import Rollout, Sampler, length_metrics, samples_of


def divergence(student_logits: Array, teacher_logits: Array, beta: float) -> Array:
    """KL(teacher || student) at `beta` 0, the reverse at 1, and between them Jensen-Shannon's."""

    def kl(p: Array, q: Array) -> Array:
        return (jnp.exp(p) * (p - q)).sum(-1)

    student, teacher = jax.nn.log_softmax(student_logits), jax.nn.log_softmax(teacher_logits)
    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = jnp.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def divergences(
    student: Network, teacher: Network, batch: Batch, beta: float, temperature: float = 1.0
) -> Array:
    """`divergence` at each label, over the ids that both models have, and 0 elsewhere."""
    shared = min(student.config.vocab_size, teacher.config.vocab_size)

    def of_chunk(of_student: Array, of_teacher: Array) -> Array:
        student_logits = student.logits(of_student)[..., :shared] / temperature
        teacher_logits = teacher.logits(of_teacher)[..., :shared] / temperature
        return divergence(student_logits, teacher_logits, beta)

    states = student.hidden_states(batch), teacher.hidden_states(batch)
    return map_tokens(of_chunk, batch.loss_mask, *states, frozen_head=student.frozen_head)


@dataclass(frozen=True)
class DistillLoss:
    beta: float
    temperature: float

    def __call__(self, student: Network, teacher: Network, batch: Batch) -> LossAndMetrics:
        losses = divergences(student, teacher, batch, self.beta, self.temperature)
        return (losses * batch.weights).sum(), {}


class Distill(Objective):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        student, options = task.model, task.options
        assert task.teacher and options.beta is not None and options.temperature
        self.loss = DistillLoss(options.beta, options.temperature)
        self._teacher = task.teacher
        _check_teacher(student, self._teacher)
        examples = [example for (example,) in task.all_items]
        longest = max(len(example.ids) for example in examples)
        if prompts := [example for example in examples if example.is_prompt]:
            unknown = range(self._teacher.config.vocab_size, student.config.vocab_size)
            self._sampler = Sampler(student, options, prompts, banned_ids=unknown)
            longest = max(longest, self._sampler.max_length)
        _check_readable(self._teacher, examples, longest)
        self.layout = Packing(options.batch_size, longest - 1, student.target, bool(prompts))

    @staticmethod
    def read_row(reader: RowReader, columns: Columns) -> Read:
        return reader.supervised(columns, allow_prompt=True)

    def batches(self, step: int, policy: Callable[[], Model]) -> tuple[list[Batch], Metrics]:
        examples = [example for (example,) in self.task.items_for(step)]
        batches, rollouts = self._with_samples(examples, policy, step)
        return batches, length_metrics(rollouts) if rollouts else {}

    def evaluate(self, step: int, policy: Model, measure: Measure) -> Evaluation:
        batches, rollouts = self._with_samples(self.task.held_out.examples, lambda: policy, None)
        return Evaluation(step, measure(batches)["loss"], samples=samples_of(policy, rollouts))

    def settings(self) -> dict[str, object]:
        return {"teacher": weights_digest(self._teacher)}

    def _with_samples(
        self, examples: Sequence[Example], policy: Callable[[], Model], step: int | None
    ) -> tuple[list[Batch], list[Rollout]]:
        """The student answers each row that has no answer of its own."""
        prompts = [example for example in examples if example.is_prompt]
        rollouts = self._sampler.sample(policy(), prompts, 1, step) if prompts else []
        answered = [example for example in examples if not example.is_prompt]
        answered += [rollout.example for rollout in rollouts]
        return self.layout.batches([[each] for each in per_token(answered)]), rollouts


def _check_teacher(student: Model, teacher: Model) -> None:
    teacher.config.check_generates(Option("teacher"))
    refuse_edits(teacher, "a teacher")
    devices = [model.params.final_norm.sharding.device_set for model in (student, teacher)]
    if teacher.target.mesh != student.target.mesh or devices[0] != devices[1]:
        raise GemmaJaxError(
            "The teacher is on other devices than the student. Load both with the same ",
            Option("mesh"),
            ".",
        )
    ours, theirs = tokenizer_of(student, "Training"), tokenizer_of(teacher, "A teacher")
    shared, size = sorted((student.config.vocab_size, teacher.config.vocab_size))
    larger = ours if student.config.vocab_size > shared else theirs
    differing = [token for token in range(shared) if ours.piece(token) != theirs.piece(token)]
    # From 4B up, Gemma 3 has 64 more rows: one for the image token, and the rest unused.
    extra = ("", "<image_soft_token>")
    differing += [token for token in range(shared, size) if larger.piece(token) not in extra]
    if differing:
        raise GemmaJaxError(
            f"The teacher ({teacher.name}) has another vocabulary than {student.name}, from id "
            f"{differing[0]:,}. Use a teacher of the same family, or have it answer the prompts "
            "and learn its answers with ",
            Option("method", "sft"),
            ".",
        )


def _check_readable(teacher: Model, examples: Sequence[Example], longest: int) -> None:
    config = teacher.config
    if longest > config.context_length:
        raise GemmaJaxError(
            f"A row can reach {longest:,} tokens, and the teacher's context is "
            f"{config.context_length:,}. Lower ",
            Option("max_length"),
            " or ",
            Option("max_new_tokens"),
            ".",
        )
    for example in examples:
        if example.ids.max() >= config.vocab_size:
            raise GemmaJaxError(
                f"The row at {example.where} has the id {example.ids.max():,}, which isn't in the "
                "teacher's vocabulary. Remove that token."
            )
