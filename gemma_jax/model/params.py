"""The parameter tree. One table gives every tensor's name, shape and axes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from gemma_jax import sharding
from gemma_jax.config import LayerSpec, ModelConfig
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.ops.weights import Role, Weight, is_weight

_Make = Callable[..., Any]  # A tensor, from its name, its role and the names of its axes.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionParams:
    query: Weight
    key: Weight | None  # None in a layer that shares keys.
    value: Weight | None  # None there too, and where the keys' projection serves.
    output: Weight
    query_norm: Float[Array, "head_dim"] | None
    key_norm: Float[Array, "head_dim"] | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MlpParams:
    gate: Weight
    up: Weight
    down: Weight


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExpertParams:
    router: Float[Array, "experts width"]
    router_scale: Float[Array, "width"]
    expert_scales: Float[Array, "experts"]
    pre_norm: Float[Array, "width"]
    gate_and_up: Weight  # The rows of each expert in turn, its gate's first.
    down: Weight
    post_norm: Float[Array, "width"]
    mlp_norm: Float[Array, "width"]  # On the output of the MLP beside them.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LayerInputParams:
    """How a block takes in its per-layer embedding."""

    gate: Weight
    output: Weight
    norm: Float[Array, "width"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LayerInputsParams:
    """What makes the per-layer embeddings, of all layers at once."""

    table: Weight | None
    projection: Weight
    norm: Float[Array, "layer_input"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LayerParams:
    pre_attention_norm: Float[Array, "width"]
    attention: AttentionParams
    post_attention_norm: Float[Array, "width"] | None
    pre_mlp_norm: Float[Array, "width"]
    mlp: MlpParams
    post_mlp_norm: Float[Array, "width"] | None
    experts: ExpertParams | None = None
    layer_input: LayerInputParams | None = None
    output_scale: Float[Array, "1"] | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Params:
    """A model's weights, as a pytree. `load` and `init_params` make them. Its layout is private.

    Example:
        >>> halved = jax.tree.map(lambda leaf: leaf / 2, model.params)
        >>> model.replace(params=halved).params
        <Params of 3 layers>
    """

    embedding: Weight
    layers: tuple[LayerParams, ...]
    final_norm: Float[Array, "width"]
    head: Weight | None  # None where it is tied to the embedding.
    layer_inputs: LayerInputsParams | None = None

    def __repr__(self) -> str:
        return f"<Params of {len(self.layers)} layers>"


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's name (such as "layers.3.attention.query"), role, and what its axes count."""

    name: str
    role: Role
    shape: tuple[int, ...]
    axes: tuple[str, ...]


def build_params(config: ModelConfig, make: Callable[[TensorSpec], Any]) -> Params:
    """The tree with `make(spec)` in each tensor's place. Matrices are [out, in]."""
    sizes = {
        "one": 1,
        "vocab": config.vocab_size,
        "width": config.width,
        "embedding": config.embedding_size or 0,
        "layer_input": config.layer_input_width,
        "layer_inputs": config.num_layers * config.layer_input_width,
        "experts": config.num_experts,
        "expert": config.expert_width,
        "expert_gates": config.num_experts * 2 * config.expert_width,
        "expert_outputs": config.num_experts * config.width,
    }

    def tensors(prefix: str, sizes: dict[str, int]) -> _Make:
        def tensor(name: str, role: Role, *axes: str) -> Any:
            return make(TensorSpec(prefix + name, role, tuple(sizes[axis] for axis in axes), axes))

        return tensor

    def layer(index: int, spec: LayerSpec) -> LayerParams:
        own_sizes = {
            "mlp": spec.mlp_width,
            "heads": spec.num_heads * spec.head_dim,
            "kv_heads": spec.num_kv_heads * spec.head_dim,
            "head_dim": spec.head_dim,
        }
        return _layer(config, spec, tensors(f"layers.{index}.", sizes | own_sizes))

    tensor = tensors("", sizes)
    outputs = "embedding" if config.embedding_size else "vocab"
    return Params(
        tensor("embedding", "table", "vocab", "width"),
        tuple(layer(index, spec) for index, spec in enumerate(config.layers)),
        tensor("final_norm", "norm", "width"),
        None if config.tied_head else tensor("head", "table", outputs, "width"),
        _layer_inputs(config, tensor) if config.layer_input_width else None,
    )


def _layer(config: ModelConfig, spec: LayerSpec, tensor: _Make) -> LayerParams:
    return LayerParams(
        tensor("pre_attention_norm", "norm", "width"),
        _attention(config, spec, tensor),
        tensor("post_attention_norm", "norm", "width") if config.post_norms else None,
        tensor("pre_mlp_norm", "norm", "width"),
        MlpParams(
            tensor("mlp.gate", "matrix", "mlp", "width"),
            tensor("mlp.up", "matrix", "mlp", "width"),
            tensor("mlp.down", "matrix", "width", "mlp"),
        ),
        tensor("post_mlp_norm", "norm", "width") if config.post_norms else None,
        _experts(tensor) if config.num_experts else None,
        _layer_input(tensor) if config.layer_input_width else None,
        tensor("output_scale", "scale", "one") if config.output_scales else None,
    )


def _attention(config: ModelConfig, spec: LayerSpec, tensor: _Make) -> AttentionParams:
    has_keys = not spec.shares_keys
    has_values = has_keys and not spec.keys_as_values
    has_norms = config.query_key_norms
    return AttentionParams(
        tensor("attention.query", "matrix", "heads", "width"),
        tensor("attention.key", "matrix", "kv_heads", "width") if has_keys else None,
        tensor("attention.value", "matrix", "kv_heads", "width") if has_values else None,
        tensor("attention.output", "matrix", "width", "heads"),
        tensor("attention.query_norm", "norm", "head_dim") if has_norms else None,
        tensor("attention.key_norm", "norm", "head_dim") if has_norms and has_keys else None,
    )


def _experts(tensor: _Make) -> ExpertParams:
    return ExpertParams(
        tensor("experts.router", "router", "experts", "width"),
        tensor("experts.router_scale", "scale", "width"),
        tensor("experts.expert_scales", "scale", "experts"),
        tensor("experts.pre_norm", "norm", "width"),
        tensor("experts.gate_and_up", "experts", "expert_gates", "width"),
        tensor("experts.down", "experts", "expert_outputs", "expert"),
        tensor("experts.post_norm", "norm", "width"),
        tensor("experts.mlp_norm", "norm", "width"),
    )


def _layer_input(tensor: _Make) -> LayerInputParams:
    return LayerInputParams(
        tensor("layer_input.gate", "matrix", "layer_input", "width"),
        tensor("layer_input.output", "matrix", "width", "layer_input"),
        tensor("layer_input.norm", "norm", "width"),
    )


def _layer_inputs(config: ModelConfig, tensor: _Make) -> LayerInputsParams:
    has_table = config.layer_input_table
    return LayerInputsParams(
        tensor("layer_inputs.table", "table", "vocab", "layer_inputs") if has_table else None,
        tensor("layer_inputs.projection", "matrix", "layer_inputs", "width"),
        tensor("layer_inputs.norm", "norm", "layer_input"),
    )


def tensor_specs(config: ModelConfig) -> dict[str, TensorSpec]:
    return named_tensors(build_params(config, lambda spec: spec))


def named_tensors(params: Params) -> dict[str, Any]:
    """The tree as a flat map from the names in `tensor_specs`."""
    leaves = jax.tree.leaves_with_path(params, is_leaf=is_weight)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def param_shardings(config: ModelConfig, params: Params, mesh: Mesh) -> Params:
    """Say how `load` would lay the weights over a mesh, as a tree of `NamedSharding` like `params`.

    Heads, the MLP, the experts and the vocabulary are split over the axis "model". Everything is
    replicated over any other axis, and so are an adapter's factors.

    Args:
        config: The model's config.
        params: The weights, or their shapes from `jax.eval_shape`.
        mesh: A mesh with automatic or explicit axes.

    Example:
        >>> mesh = jax.make_mesh((1, 1), ("data", "model"))
        >>> shardings = gj.param_shardings(model.config, model.params, mesh)
        >>> params = jax.device_put(model.params, shardings)
    """
    if not isinstance(mesh, Mesh) or "model" not in mesh.shape:
        raise GemmaJaxError(
            f'mesh must be a jax.sharding.Mesh with an axis named "model", not {mesh!r:.80}.'
        )
    check_params(config, params)
    weights = named_tensors(params)
    return build_params(
        config, lambda spec: sharding.weight_sharding(config, mesh, spec.axes, weights[spec.name])
    )


def check_params(config: ModelConfig, params: Params) -> None:
    if not isinstance(params, Params):
        raise GemmaJaxError(
            f"params must come from load or init_params, not be a {type(params).__name__}."
        )
    found = {name: tuple(tensor.shape) for name, tensor in named_tensors(params).items()}
    wanted = {name: spec.shape for name, spec in tensor_specs(config).items()}
    for name in wanted | found:
        if found.get(name) != wanted.get(name):
            raise GemmaJaxError(
                f"The params don't fit the config: {name} is {found.get(name, 'absent')} but "
                f"should be {wanted.get(name, 'absent')}. Use the config that they came with."
            )


def parameter_count(config: ModelConfig) -> int:
    return sum(math.prod(spec.shape) for spec in tensor_specs(config).values())


def init_params(config: ModelConfig, key: Array, dtype: DTypeLike = jnp.float32) -> Params:
    """Make random weights to train from: normal matrices of deviation 0.02, and norms of gain 1.

    Args:
        config: The model's config.
        key: A random key.
        dtype: float32 or bfloat16.

    Example:
        >>> gj.init_params(model.config, jax.random.key(0))
        <Params of 3 layers>
    """
    dtype = float_dtype(dtype)
    specs = tensor_specs(config)
    keys = dict(zip(specs, jax.random.split(key, len(specs)), strict=True))

    def make(spec: TensorSpec) -> Array:
        if spec.role == "norm":
            return jnp.full(spec.shape, 1 - config.norm_offset, dtype)
        if spec.role == "scale":
            return jnp.ones(spec.shape, dtype)
        return (0.02 * jax.random.normal(keys[spec.name], spec.shape)).astype(dtype)

    return build_params(config, make)


def float_dtype(dtype: DTypeLike) -> jnp.dtype:
    """float32 or bfloat16, from a name or a dtype. Gemma's activations overflow float16."""
    for allowed in map(jnp.dtype, (jnp.float32, jnp.bfloat16)):
        spelling = allowed.name if isinstance(dtype, str) else allowed
        if spelling == dtype:
            return allowed
    raise GemmaJaxError(Option("dtype"), f" must be 'float32' or 'bfloat16', not {dtype!r}.")
