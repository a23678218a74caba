"""A forward pass in float32 that holds one layer's weights at a time, and the comparison of two."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gemma_jax.checkpoints import Checkpoint, Tensor
from gemma_jax.config import LayerSpec, ModelConfig
from gemma_jax.model.attention import AttentionMetadata, LayerKV
from gemma_jax.model.decoder import Inputs, decoder, jitted_block, unembed
from gemma_jax.model.params import LayerParams, Params, TensorSpec, build_params
from gemma_jax.verification.report import Report

_FLOAT32_NOISE = 1e-3
_GROWTH = 25  # How much larger than the weights' rounding the activations' may become.


class Trace(NamedTuple):
    states: list[np.ndarray]  # [time, width]: the first layer's input, then each layer's output.
    logits: np.ndarray  # [time, vocab]


def trace(checkpoint: Checkpoint, ids: list[int]) -> Trace:
    """The model's own `decoder` and `unembed`, given each weight only when it is needed."""
    config, tensors = checkpoint.config, checkpoint.tensors
    states = []

    def read_and_run(
        config: ModelConfig,
        spec: LayerSpec,
        unread: LayerParams,
        x: jax.Array,
        span: AttentionMetadata,
        memory: LayerKV,
        layer_input: jax.Array | None,
    ) -> tuple[jax.Array, LayerKV]:
        states.append(np.asarray(x)[0])
        layer = jax.tree.map(lambda tensor: _whole(tensors[tensor.name]), unread)
        return jitted_block(config, spec, layer, x, span, memory, layer_input)

    def read(spec: TensorSpec) -> jax.Array:
        """A table gets only the text's own rows, so token i is row i."""
        tensor = tensors[spec.name]
        if spec.role != "table":
            return jnp.asarray(_whole(tensor))
        return jnp.asarray(np.concatenate([tensor.floats(slice(i, i + 1)) for i in ids]))

    specs = build_params(config, lambda spec: spec)
    params = jax.tree.map(read, dataclasses.replace(specs, layers=(), head=None))
    params = dataclasses.replace(params, layers=specs.layers)
    inputs = Inputs(jnp.arange(len(ids))[None], jnp.ones((1, len(ids)), bool))
    x, _ = decoder(config, params, inputs, run_block=read_and_run)
    states.append(np.asarray(x)[0])

    def logits_for(head: jax.Array) -> np.ndarray:
        """Of a block of the head's rows."""
        embedding, untied = (head, None) if config.tied_head else (params.embedding, head)
        return np.asarray(unembed(config, Params(embedding, (), params.final_norm, untied), x[0]))

    head = tensors["embedding" if config.tied_head else "head"]
    logits = [logits_for(jnp.asarray(head.floats(rows))) for rows in head.blocks()]
    return Trace(states, np.concatenate(logits, axis=1))


def _whole(tensor: Tensor) -> np.ndarray:
    values = np.empty(tensor.shape, np.float32)
    for rows in tensor.blocks():
        values[rows] = tensor.read(rows)
    return values


def compare_traces(
    report: Report, first: Trace, second: Trace, rounding: float, by_reference: bool
) -> None:
    """`rounding` is the largest difference between the weights that their formats explain."""
    vocab = min(first.logits.shape[1], second.logits.shape[1])
    ours, theirs = first.logits[:, :vocab], second.logits[:, :vocab]
    stages = ["embedding", *(f"layers.{index}" for index in range(len(first.states) - 1))]
    pairs = dict(zip(stages, zip(first.states, second.states, strict=False), strict=False))
    gaps = {name: _gap(*pair) for name, pair in (pairs | {"logits": (ours, theirs)}).items()}
    limit = _FLOAT32_NOISE + _GROWTH * rounding
    parting = next((name for name, gap in gaps.items() if not gap <= limit), None)
    agreement = float(np.mean(ours.argmax(1) == theirs.argmax(1)))
    report.comparison.update(
        tokens=len(ours),
        activations=gaps,
        first_parting=parting,
        kl_divergence=float(np.mean([_kl(*rows) for rows in zip(ours, theirs, strict=True)])),
        top1_agreement=agreement,
    )
    if parting:
        # Where our own forward pass ran both, on weights that agree, only rounding can have grown.
        wrong = report.problems or by_reference
        finding = f"The activations first part at {parting}, by {gaps[parting]:.2%}."
        (report.problems if wrong else report.warnings).insert(0, finding)
    if agreement < 0.9 and report.sound:
        (report.problems if agreement < 0.25 else report.warnings).append(
            f"The models agree on only {agreement:.0%} of next tokens. Keep more bits."
        )


def _gap(x: np.ndarray, y: np.ndarray) -> float:
    """The root mean square, over positions, of the difference as a share of the size."""
    if x.shape != y.shape:
        return math.inf
    sizes = np.maximum(np.linalg.norm(x, axis=1), 1e-30)
    return float(np.sqrt(np.mean((np.linalg.norm(x - y, axis=1) / sizes) ** 2)))


def _kl(*logits: np.ndarray) -> float:
    shifted = [row.astype(np.float64) - row.max() for row in logits]
    p, q = (row - np.log(np.exp(row).sum()) for row in shifted)
    return float(np.maximum(0.0, (np.exp(p) * (p - q)).sum()))
