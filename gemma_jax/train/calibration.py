"""`convert(calibrate=...)`: int4 weights that keep the float model's predictions on some texts.

First the projections are rounded with GPTQ's error feedback (Frantar et al., 2022). A matrix's
columns are rounded in turn, and the later ones make up for the error of the earlier ones, as far as
their inputs are correlated. That needs one forward pass and no gradient. Then the codes stay fixed,
and the scales are tuned by distillation from the float model, as in mlx-lm's DWQ.
"""

import dataclasses
import functools
import math
import warnings
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from gemma_jax.api.load import from_checkpoint
from gemma_jax.api.loaded import tokenizer_of
from gemma_jax.api.model import Model
from gemma_jax.checkpoints.checkpoint import Checkpoint
from gemma_jax.checkpoints.gguf.write import GgufWriter
from gemma_jax.checkpoints.peft.config import Precision
from gemma_jax.checkpoints.save import SaveOptions, check_update_is_kept
from gemma_jax.checkpoints.stream import converted_blocks, rounding_to
from gemma_jax.checkpoints.tensor import BFLOAT16, FLOAT32, Tensor
from gemma_jax.config import LayerSpec, ModelConfig
from gemma_jax.data.readers import Data
from gemma_jax.errors import GemmaJaxError, NonFiniteError, Option
from gemma_jax.model.attention import LayerKV
from gemma_jax.model.decoder import BlockInputs, Hidden, Inputs, block, embed_inputs, run_layers
from gemma_jax.model.hooks import LayerHooks
from gemma_jax.model.layers import rms_norm
from gemma_jax.model.params import Params, TensorSpec, build_params, named_tensors
from gemma_jax.ops import portable
from gemma_jax.ops.quantize import GROUP, mode_of, pack
from gemma_jax.ops.target import Program
from gemma_jax.ops.weights import Int4, Weight
from gemma_jax.progress import progress_bar
from gemma_jax.train.dataset import read_dataset
from gemma_jax.train.loss import Batch, Network
from gemma_jax.train.objectives.distill import Distill, divergences
from gemma_jax.train.options import TrainingOptions

Matrices: TypeAlias = dict[str, Int4]  # By tensor name.
Factors: TypeAlias = dict[str, Array]  # What each of their scales is multiplied by.
# The mean of x xᵀ over a matrix's inputs x: the Hessian of its outputs' squared error.
Hessian: TypeAlias = Float[Array, "inputs inputs"]

MIN_TOKENS = 64
MAX_TOKENS = 65_536  # Of more text than this, a random sample is used.
_ROW_TOKENS = 256
_BATCH_ROWS = 2
_HELD_OUT_SHARE = 1 / 16
# The learning rate is this over the root of the number of steps. Adam moves a scale whose gradient
# is only noise in a random walk, which then stays as short in a long run as in a short one.
# On SmolLM2-135M, 0.012 still helps, and 0.035 doubles the divergence.
_STEP_BUDGET = 0.006

# Where each of a layer's matrices gets its input.
_INPUTS = {
    **dict.fromkeys(("attention.query", "attention.key", "attention.value"), "attention.input"),
    "attention.output": "attention.heads",
    **dict.fromkeys(("mlp.gate", "mlp.up"), "mlp.input"),
    "mlp.down": "mlp.hidden",
}
# The multiples of the ordinary scale that are tried for each group.
_SCALE_FACTORS = (1.0, 0.96, 1.04, 0.92, 1.08, 0.88, 1.12, 0.84)
_MIN_DAMPING = 0.01
_DAMPING = 0.1  # For as many tokens as inputs.


def calibrated(
    checkpoint: Checkpoint, data: Data, options: SaveOptions, progress: bool
) -> Checkpoint:
    """`checkpoint` with calibrated int4 codes, which the writers keep, in place of its matrices."""
    names = _matrices_to_calibrate(checkpoint, options)
    _check_writable(checkpoint, options)
    merged = dataclasses.replace(checkpoint, adapters=(), base_precision=Precision(), quantize=None)
    teacher = from_checkpoint(merged, "bfloat16")
    batches = _batches(teacher, data)
    held_out, batches = np.split(batches, [math.ceil(len(batches) * _HELD_OUT_SHARE)])

    rounded = {name: _rounded(checkpoint, name) for name in names}
    corrected = _with_error_feedback(teacher, checkpoint, rounded, batches, progress)
    distiller = _Distiller(teacher, steps=len(batches))
    tuned = distiller.tune(corrected, batches, progress)
    # Plain rounding wins where it is exact, as on QAT weights.
    best = distiller.best_of([rounded, corrected, tuned], held_out, progress)

    tensors = {name: _as_tensor(checkpoint.tensors[name], best[name]) for name in names}
    return dataclasses.replace(checkpoint, tensors=checkpoint.tensors | tensors, quantize="int4")


def _matrices_to_calibrate(checkpoint: Checkpoint, options: SaveOptions) -> list[str]:
    checkpoint.config.check_generates(Option("calibrate"))
    if options.quantize != "int4":
        mode = "q4_0" if options.format == "gguf" else "int4"
        in_hf = ", in the orbax or gguf format" if options.format == "hf" else ""
        raise GemmaJaxError(
            Option("calibrate"),
            " is for four bits. Use it with ",
            Option("quantize", mode),
            f"{in_hf}.",
        )
    names = [
        name
        for name, spec in checkpoint.specs.items()
        if mode_of(spec.role, "int4") == "int4"
        and checkpoint.tensors[name].mode != "int4"  # Its codes are kept.
        and (options.format != "gguf" or spec.shape[1] % GROUP == 0)
    ]
    if not names:
        raise GemmaJaxError(
            f"{checkpoint.name} has no float matrix that would be rounded to four bits, so there "
            "is nothing to calibrate. Start from the unquantised model, or leave out ",
            Option("calibrate"),
            ".",
        )
    return names


def _check_writable(checkpoint: Checkpoint, options: SaveOptions) -> None:
    """Make the writer's own checks now, and not after the long part."""
    if options.format == "gguf":
        with warnings.catch_warnings(action="ignore"):  # The writer will give them.
            writer = GgufWriter(checkpoint, options.dtype, "int4")
        check_update_is_kept(checkpoint, "gguf", writer.kind.name, writer.rounded)
    else:
        rounded = rounding_to(checkpoint, FLOAT32, "int4")
        check_update_is_kept(checkpoint, options.format, "int4", rounded)


def _batches(model: Model, data: Data) -> np.ndarray:
    """[batches, rows, time]: the texts end to end, cut into rows that each start as a text does.

    Every token counts, a prompt's too, since the teacher gives a target for each.
    """
    context = model.config.context_length
    dataset = read_dataset(
        model, data, TrainingOptions(max_length=context), read_row=Distill.read_row
    )
    ids = np.concatenate([example.ids for example in dataset.examples])
    if len(ids) < MIN_TOKENS:
        raise GemmaJaxError(
            Option("calibrate"),
            f" has {len(ids)} tokens, and needs at least {MIN_TOKENS}. Give it more text: about "
            "10,000 tokens give most of the gain.",
        )
    time = min(_ROW_TOKENS, context, len(ids) // (4 * _BATCH_ROWS))
    count = min(len(ids), MAX_TOKENS) // (time * _BATCH_ROWS)
    rows = ids[: len(ids) // time * time].reshape(-1, time)
    rows = np.random.default_rng(0).permutation(rows)[: count * _BATCH_ROWS]
    if (bos := tokenizer_of(model, "Calibration").bos_id) is not None:
        rows[:, 0] = bos  # Gemma attends to it from everywhere, and predicts badly without it.
    return rows.reshape(count, _BATCH_ROWS, time)


def _rounded(checkpoint: Checkpoint, name: str) -> Int4:
    blocks = [block.values for block in converted_blocks(checkpoint, name, FLOAT32, "int4")]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *blocks)


def _with_error_feedback(
    teacher: Model, checkpoint: Checkpoint, rounded: Matrices, batches: np.ndarray, progress: bool
) -> Matrices:
    """Run the teacher, and round each layer's projections as soon as their Hessians are known.

    Gemma 4's experts and per-layer inputs have no Hessian, and stay as they were rounded.
    """
    config, corrected = teacher.config, dict(rounded)
    rows = batches.reshape(-1, batches.shape[-1])
    embed = Program(functools.partial(embed_inputs, config), teacher.target)
    measure = Program(functools.partial(_measured_block, config), teacher.target, static_argnums=0)

    def run_block(index: int, spec: LayerSpec, arrays: BlockInputs) -> tuple[Hidden, LayerKV]:
        outputs, hessians = measure(spec, arrays)
        for matrix, site in _INPUTS.items():
            if (name := f"layers.{index}.{matrix}") in rounded:
                weight, plain = checkpoint.tensors[name].whole().astype(FLOAT32), rounded[name]
                found = round_with_feedback(weight, plain.scales, hessians[site], rows.size)
                codes, scales = jax.device_get(found)
                packed: Any = pack(codes.reshape(*scales.shape, -1))
                corrected[name] = dataclasses.replace(plain, codes=packed, scales=scales)
        bar.update()
        return outputs

    total = config.num_layers
    with progress_bar(total=total, shown=progress, unit="layer", description="Rounding") as bar:
        inputs = Inputs(jnp.asarray(rows), jnp.ones(rows.shape, bool))
        embedded, _ = embed(teacher.params, inputs, None, None)
        run_layers(config, teacher.params.layers, embedded, (), run_block)
    return corrected


def _measured_block(
    config: ModelConfig, spec: LayerSpec, arrays: BlockInputs
) -> tuple[tuple[Hidden, LayerKV], dict[str, Hessian]]:
    """`block` on one row at a time, and the Hessian of each input in `_INPUTS`."""
    layer, *by_row = arrays

    def of_row(row: list) -> tuple[tuple[Hidden, LayerKV], dict[str, Hessian]]:
        seen: dict[str, Array] = {}
        x, metadata, kv, layer_input = jax.tree.map(lambda leaf: leaf[None], row)
        hook = LayerHooks(seen.setdefault)
        outputs = block(config, spec, layer, x, metadata, kv, layer_input, hook)
        seen["attention.input"] = rms_norm(config, x, layer.pre_attention_norm)
        seen["mlp.input"] = rms_norm(config, x + seen["attention.output"], layer.pre_mlp_norm)
        inputs = {site: seen[site].reshape(x.shape[1], -1) for site in _INPUTS.values()}
        hessians = jax.tree.map(_second_moment, inputs)
        return jax.tree.map(lambda leaf: leaf[0], outputs), hessians

    def add(sums: dict[str, Hessian], row: list) -> tuple[dict[str, Hessian], tuple]:
        outputs, hessians = of_row(row)
        return jax.tree.map(jnp.add, sums, hessians), outputs

    _, shapes = jax.eval_shape(of_row, jax.tree.map(lambda leaf: leaf[0], by_row))
    sums, outputs = lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), by_row)
    return outputs, jax.tree.map(lambda total: total / len(arrays.x), sums)


def _second_moment(x: Float[Array, "time inputs"]) -> Hessian:
    columns = lax.optimization_barrier(x.T.astype(jnp.bfloat16))
    return portable.einsum("it,jt->ij", columns, columns, jnp.bfloat16) / len(x)


@jax.jit
def round_with_feedback(
    weight: Float[Array, "out inputs"],
    scales: Float[Array, "out groups"],
    hessian: Hessian,
    token_count: int,
) -> tuple[Int[Array, "out inputs"], Float[Array, "out groups"]]:
    """Codes and bfloat16 scales, from the ordinary `scales` and a Hessian of so many tokens."""
    group = weight.shape[1] // scales.shape[1]
    order = jnp.argsort(-jnp.diag(hessian))  # The largest inputs first, while others can make up.
    feedback, importance = _factored(hessian[order][:, order], token_count)
    restore = jnp.argsort(order)
    scales = _best_scales(weight, scales, importance[restore])
    steps = scales.T.astype(jnp.float32)[order // group]
    codes = _codes_in_turn(weight.T[order], steps, feedback, group)
    return codes[restore].T.astype(jnp.int8), scales


def _factored(
    hessian: Hessian, token_count: int
) -> tuple[Float[Array, "inputs inputs"], Float[Array, "inputs"]]:
    """L and D of H = (L + I)ᵀ D (L + I), with L strictly lower triangular.

    Column j is moved by L[j, i] times the error of each earlier column i. Then the outputs' squared
    error is the sum of D[j] times the square of column j's own rounding. This is GPTQ in the form
    of QuIP's LDLQ (Chee et al., 2023), which inverts nothing.
    """
    diagonal = jnp.diag(hessian)
    # The fewer the tokens, the more of the correlations is noise. A dead input gets the floor.
    damping = _MIN_DAMPING + _DAMPING * len(hessian) / token_count
    floor = _MIN_DAMPING * jnp.median(diagonal) + 1e-20
    damped = hessian + jnp.diag(damping * diagonal + floor)
    root = jnp.flip(jnp.linalg.cholesky(jnp.flip(damped))).T
    pivots = jnp.diag(root)
    return jnp.tril(root / pivots[:, None], -1), pivots**2


def _best_scales(
    weight: Float[Array, "out inputs"],
    scales: Float[Array, "out groups"],
    importance: Float[Array, "inputs"],
) -> Float[Array, "out groups"]:
    """For each group, the multiple of its scale with the least weighted error."""
    groups = weight.reshape(*scales.shape, -1)
    candidates = (jnp.array(_SCALE_FACTORS)[:, None, None] * scales).astype(jnp.bfloat16)

    def error(candidate: Array) -> Array:
        step = candidate[..., None].astype(jnp.float32)
        squares = jnp.square(groups - _nearest(groups, step) * step)
        return (squares * importance.reshape(groups.shape[1:])).sum(-1)

    best = lax.map(error, candidates).argmin(0)
    return jnp.take_along_axis(candidates, best[None], 0)[0]


def _codes_in_turn(
    columns: Float[Array, "inputs out"],
    steps: Float[Array, "inputs out"],
    feedback: Float[Array, "inputs inputs"],
    size: int,
) -> Float[Array, "inputs out"]:
    """The feedback of earlier blocks of `size` columns is one matrix product."""

    def round_block(errors: Array, start: Array) -> tuple[Array, Array]:
        own, own_steps, shares = (
            lax.dynamic_slice_in_dim(array, start, size) for array in (columns, steps, feedback)
        )
        targets = own + jnp.matmul(shares, errors, precision="highest")
        shares_within = lax.dynamic_slice_in_dim(shares, start, size, axis=1)

        def round_column(own_errors: Array, j: Array) -> tuple[Array, Array]:
            target = targets[j] + jnp.matmul(shares_within[j], own_errors, precision="highest")
            codes = _nearest(target, own_steps[j])
            return own_errors.at[j].set(own[j] - codes * own_steps[j]), codes

        own_errors, codes = lax.scan(round_column, jnp.zeros_like(own), jnp.arange(size))
        return lax.dynamic_update_slice_in_dim(errors, own_errors, start, 0), codes

    _, codes = lax.scan(round_block, jnp.zeros_like(columns), jnp.arange(0, len(columns), size))
    return codes.reshape(columns.shape)


def _nearest(values: Array, steps: Array) -> Array:
    return jnp.clip(jnp.rint(values / jnp.where(steps == 0, 1, steps)), -8, 7)


class _Distiller:
    """Tunes and compares int4 matrices, by the KL divergence from the teacher that they give."""

    def __init__(self, teacher: Model, steps: int) -> None:
        self._params = teacher.params
        # An array that is left uncommitted at first would make the second step compile again.
        self._place = functools.partial(jax.device_put, device=teacher.params.final_norm.sharding)
        rate = optax.linear_schedule(_STEP_BUDGET / math.sqrt(steps), 0, steps)
        self._optimizer = optax.adam(rate, eps=1e-12)
        loss = jax.value_and_grad(functools.partial(_mean_divergence, teacher.config))
        self._loss_and_gradient = Program(loss, teacher.target)

    def tune(self, matrices: Matrices, batches: np.ndarray, progress: bool) -> Matrices:
        @jax.jit
        def update(
            factors: Factors, gradient: Factors, state: optax.OptState
        ) -> tuple[Factors, optax.OptState]:
            updates, state = self._optimizer.update(gradient, state)
            return optax.apply_updates(factors, updates), state

        on_device, factors = self._place((matrices, _ones(matrices)))
        state = self._place(self._optimizer.init(factors))
        title = "Tuning scales"
        with progress_bar(
            total=len(batches), shown=progress, unit="step", description=title
        ) as bar:
            for tokens in batches:
                loss, gradient = self._loss_and_gradient(factors, on_device, self._params, tokens)
                factors, state = update(factors, gradient, state)
                bar.set_postfix_str(f"KL {float(loss):.4f}", refresh=False)
                bar.update()
        factors = jax.device_get(factors)
        return {
            name: dataclasses.replace(each, scales=(each.scales * factors[name]).astype(BFLOAT16))
            for name, each in matrices.items()
        }

    def best_of(self, candidates: list[Matrices], batches: np.ndarray, progress: bool) -> Matrices:
        """The first is plain rounding. The gradient is wasted here, but nothing is compiled."""
        losses = []
        title, total = "Comparing", len(candidates) * len(batches)
        with progress_bar(total=total, shown=progress, unit="step", description=title) as bar:
            for matrices in candidates:
                weights = (*self._place((_ones(matrices), matrices)), self._params)
                found = [float(self._loss_and_gradient(*weights, tokens)[0]) for tokens in batches]
                losses.append(np.mean(found))
                bar.update(len(batches))
            if not np.isfinite(losses[0]):
                raise NonFiniteError(
                    "The model gives NaN or infinity on the calibration texts. Check its weights "
                    "with verify."
                )
            best = np.nanargmin(losses)
            bar.set_postfix_str(f"held-out KL {losses[best]:.4f}, against {losses[0]:.4f} rounded")
        return candidates[best]


def _mean_divergence(
    config: ModelConfig, factors: Factors, matrices: Matrices, params: Params, tokens: Array
) -> Array:
    weights = named_tensors(params)

    def student_weight(spec: TensorSpec) -> Weight:
        if spec.name not in matrices:
            return weights[spec.name]
        # It is expanded here, because a quantised product has no gradient for its scales.
        matrix = matrices[spec.name]
        scaled = dataclasses.replace(matrix, scales=matrix.scales * factors[spec.name])
        return scaled.grouped(jnp.bfloat16).reshape(spec.shape)

    student = Network(config, build_params(config, student_weight), frozen_head=True)
    batch = Batch(tokens, labels=tokens)  # Here the labels only mark which places count: all do.
    return divergences(student, Network(config, params), batch, beta=0.0).mean()


def _ones(matrices: Matrices) -> dict[str, np.ndarray]:
    return {name: np.ones(each.scales.shape, FLOAT32) for name, each in matrices.items()}


def _as_tensor(source: Tensor, matrix: Int4) -> Tensor:
    def codes(rows: slice) -> Int4:
        return matrix.map_rows(lambda leaf: leaf[rows])

    return Tensor.from_codes(source.label, source.shape, "int4", codes)
