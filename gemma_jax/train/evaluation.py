"""The loss on held-out examples, and what the model generates from their prompts."""

import hashlib
import json
import operator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gemma_jax.api.generation import make_requests, run_all, score_pairs
from gemma_jax.api.loaded import tokenizer_of
from gemma_jax.api.model import Model
from gemma_jax.api.options import GenerationOptions, ListOptions
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.train.dataset import Dataset
from gemma_jax.train.loss_mask import Example
from gemma_jax.train.options import TrainingOptions

Sample = dict[str, str | None]  # Its prompt, output and expected.


@dataclass(frozen=True)
class Evaluation:
    step: int
    loss: float | None  # The mean over the answers' tokens; None if the rows have no answers.
    exact_match: float | None  # The share of outputs equal to the answer, but for outer spaces.
    samples: list[Sample] = field(repr=False)

    def __str__(self) -> str:
        lines = [f"Step {self.step:,}"]
        if self.loss is not None:
            lines[0] += f", held-out loss {self.loss:.4f}"
        if self.exact_match is not None:
            lines[0] += f", exact match {self.exact_match:.0%}"
        for sample in self.samples[:1]:
            lines.append(f"  {(sample['prompt'] or '')[-60:]!r} -> {sample['output']!r:.120}")
        return "\n".join(lines)


def scores_of(evaluation: Evaluation) -> dict[str, Any]:
    """For a result's folder, which is made to be shared."""
    return {"step": evaluation.step, "loss": evaluation.loss, "exact_match": evaluation.exact_match}


def for_checkpoint(evaluation: Evaluation) -> dict[str, Any]:
    """It has no held-out row either. Outputs may quote the rows, so those are their key."""
    samples = evaluation.samples
    outputs = json.dumps([sample["output"] for sample in samples]).encode()
    return scores_of(evaluation) | {
        "held_out": hashlib.sha256(_rows(samples)).hexdigest(),
        "outputs": _ciphered(outputs, samples, evaluation.step).hex(),
    }


def from_checkpoint(fields: dict[str, Any], questions: list[Sample]) -> Evaluation:
    """The samples come back only if `questions` are the held-out rows that they were made from."""
    samples = fields.get("samples", [])  # 0.1.0 and 0.2.0 stored them whole.
    if fields.get("held_out") == hashlib.sha256(_rows(questions)).hexdigest():
        outputs = json.loads(_ciphered(bytes.fromhex(fields["outputs"]), questions, fields["step"]))
        samples = [each | {"output": text} for each, text in zip(questions, outputs, strict=True)]
    return Evaluation(fields["step"], fields["loss"], fields["exact_match"], samples)


def _rows(samples: list[Sample]) -> bytes:
    return json.dumps([(sample["prompt"], sample["expected"]) for sample in samples]).encode()


def _ciphered(data: bytes, samples: list[Sample], step: int) -> bytes:
    """A stream cipher, which is its own inverse."""
    stream = hashlib.shake_256(str(step).encode() + _rows(samples)).digest(len(data))
    return bytes(map(operator.xor, data, stream))


class Evaluator:
    """Every evaluation uses the same shapes, so only the first compiles."""

    def __init__(self, model: Model, held_out: Dataset, options: TrainingOptions) -> None:
        length = 64 if options.eval_max_new_tokens is None else options.eval_max_new_tokens
        self._options = GenerationOptions(max_new_tokens=length)
        self._running = ListOptions(progress=False)
        self._answered = [example for example in held_out.examples if example.learned.any()]
        self._asked = [example for example in held_out.examples if example.prompt_length and length]
        self._prompts = [example.prompt for example in self._asked]
        for example in self._asked:
            _check_room(example, length, model.config.context_length)
        model.check(self._prompts, max_new_tokens=length)
        decode = tokenizer_of(model, "An evaluation").decode
        self.questions: list[Sample] = [
            {"prompt": decode(example.prompt), "output": None, "expected": example.expected}
            for example in self._asked
        ]

    def __call__(self, model: Model, step: int) -> Evaluation:
        samples = self._samples(model)
        matches = [
            (sample["output"] or "").strip() == example.expected.strip()
            for sample, example in zip(samples, self._asked, strict=True)
            if example.expected is not None and self._can_be_matched(example)
        ]
        share = sum(matches) / len(matches) if matches else None
        return Evaluation(step, self._loss(model), share, samples)

    def _can_be_matched(self, example: Example) -> bool:
        """An answer that is longer than any output would count as wrong, whatever the model."""
        without_ending = len(example.ids) - example.prompt_length - 1
        return without_ending <= self._options.max_new_tokens

    def _loss(self, model: Model) -> float | None:
        if not self._answered:
            return None
        starts = [max(1, int(example.learned.argmax())) for example in self._answered]
        pairs = [
            (example.ids[:start].tolist(), example.ids[start:].tolist())
            for example, start in zip(self._answered, starts, strict=True)
        ]
        scores = score_pairs(model, pairs, self._running, fixed_shapes=True)
        learned = [
            np.array(score.logprobs)[example.learned[start:]]
            for example, start, score in zip(self._answered, starts, scores, strict=True)
        ]
        return -float(np.concatenate(learned).mean())

    def _samples(self, model: Model) -> list[Sample]:
        requests = make_requests(model, self._prompts, self._options)
        run_all(model, requests, self._running, fixed_shapes=True)
        return [
            question | {"output": request.completions()[0].text}
            for question, request in zip(self.questions, requests, strict=True)
        ]


def _check_room(example: Example, length: int, context: int) -> None:
    if example.prompt_length + length > context:
        raise GemmaJaxError(
            f"The held-out prompt at {example.where} ({example.prompt_length:,} tokens) plus ",
            Option("eval_max_new_tokens"),
            f" ({length:,}) exceeds this model's context of {context:,}. Shorten it, or pass ",
            Option("eval_max_new_tokens", context - example.prompt_length),
            " or fewer.",
        )
