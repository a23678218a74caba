"""The parts that only Gemma 4 has: a mixture of experts, and per-layer embeddings."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gemma_jax import ops
from gemma_jax.config import ModelConfig
from gemma_jax.model.layers import activation, normalized, rms_norm, scaled_rows
from gemma_jax.model.params import ExpertParams, LayerInputParams, LayerInputsParams
from gemma_jax.ops.experts import Product, Routed
from gemma_jax.ops.weights import Weight
from gemma_jax.sharding import by_rows


@jax.named_scope("experts")
def with_experts(
    config: ModelConfig,
    params: ExpertParams,
    x: Float[Array, "batch time width"],
    fed: Float[Array, "batch time width"],
) -> Float[Array, "batch time width"]:
    """`fed`, which is the MLP's output for the stream `x`, plus that of each token's experts."""
    norm = functools.partial(rms_norm, config)

    def expert(matmul: Product, x: Array, gate_and_up: Weight, down: Weight) -> Array:
        gate, up = jnp.split(matmul(x, gate_and_up), 2, -1)
        return matmul(activation(config, gate) * up, down)

    tokens = Routed(norm(x, params.pre_norm), *route(config, params, x))
    weights = (params.gate_and_up, params.down)
    mixed = by_rows(ops.current().mix_experts(expert, weights, config.num_experts, tokens))
    return norm(fed, params.mlp_norm) + norm(mixed, params.post_norm)


def route(
    config: ModelConfig, params: ExpertParams, x: Float[Array, "batch time width"]
) -> tuple[Int[Array, "batch time chosen"], Float[Array, "batch time chosen"]]:
    """Each token's experts, and the weight of each one's output."""
    scaled = normalized(config, x) * params.router_scale * config.width**-0.5
    # In float32, since a rounding that changes the choice changes the whole output.
    scores = jnp.matmul(scaled, params.router.T, precision="highest")
    best, chosen = jax.lax.top_k(scores, config.experts_per_token)
    return chosen, jax.nn.softmax(best) * params.expert_scales[chosen]


@jax.named_scope("layer_inputs")
def layer_inputs(
    config: ModelConfig,
    params: LayerInputsParams,
    tokens: Int[Array, "batch time"],
    embedded: Float[Array, "batch time width"],
) -> Float[Array, "batch time layers layer_input"]:
    by_layer = (*tokens.shape, config.num_layers, config.layer_input_width)
    projected = ops.current().matmul(embedded, params.projection) * config.width**-0.5
    inputs = rms_norm(config, projected.reshape(by_layer), params.norm)
    if params.table is None:
        return by_rows(inputs)
    looked_up = scaled_rows(params.table, tokens, config.layer_input_width)
    return by_rows((inputs + looked_up.reshape(by_layer)) * 2**-0.5)


@jax.named_scope("layer_input")
def gated_input(
    config: ModelConfig,
    params: LayerInputParams,
    x: Float[Array, "batch time width"],
    layer_input: Float[Array, "batch time layer_input"],
) -> Float[Array, "batch time width"]:
    """What a block adds to the stream `x` after its MLP."""
    matmul = ops.current().matmul
    gate = activation(config, matmul(x, params.gate))
    return rms_norm(config, matmul(gate * layer_input, params.output), params.norm)
