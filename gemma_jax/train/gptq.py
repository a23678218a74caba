"""Rounding a model's projections to int4 with GPTQ's error feedback (Frantar et al., 2022).

A matrix's columns are rounded in turn, and the later ones make up for the error of the earlier
ones, as far as their inputs are correlated. It needs one forward pass and no gradient.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from gemma_jax.api.model import Model
from gemma_jax.config import LayerSpec, ModelConfig
from gemma_jax.model.attention import LayerKV
from gemma_jax.model.decoder import BlockInputs, Hidden, Inputs, block, embed_inputs, run_layers
from gemma_jax.model.hooks import LayerHooks
from gemma_jax.model.layers import rms_norm
from gemma_jax.ops import portable
from gemma_jax.ops.target import Program

# The mean of x xᵀ over a matrix's inputs x: the Hessian of its outputs' squared error.
Hessian: TypeAlias = Float[Array, "inputs inputs"]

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


def visit_hessians(
    model: Model, tokens: Int[np.ndarray, "rows time"], visit: Callable[[dict[str, Hessian]], None]
) -> None:
    """Run the model, and call `visit` with each layer's Hessians, by their matrices' names."""
    config = model.config
    embed = Program(functools.partial(embed_inputs, config), model.target)
    measure = Program(functools.partial(_measured_block, config), model.target, static_argnums=0)

    def run_block(index: int, spec: LayerSpec, arrays: BlockInputs) -> tuple[Hidden, LayerKV]:
        outputs, hessians = measure(spec, arrays)
        visit({f"layers.{index}.{name}": hessians[site] for name, site in _INPUTS.items()})
        return outputs

    inputs = Inputs(jnp.asarray(tokens), jnp.ones(tokens.shape, bool))
    embedded, _ = embed(model.params, inputs, None, None)
    run_layers(config, model.params.layers, embedded, (), run_block)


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
