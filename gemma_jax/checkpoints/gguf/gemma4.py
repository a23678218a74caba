"""Gemma 4 in GGUF: sizes that differ by layer, partial RoPE, and experts."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from gemma_jax.checkpoints.tensor import FLOAT32, Tensor
from gemma_jax.checkpoints.tensor_names import gguf_name
from gemma_jax.config import Fields, ModelConfig, Rope
from gemma_jax.errors import GemmaJaxError
from gemma_jax.model.layers import rope_frequencies
from gemma_jax.ops.weights import Quantized

KEYS = (  # Those that only Gemma 4 has.
    r"attention\.((key|value)_length_swa|shared_kv_layers)|rope\.dimension_count_swa"
    r"|embedding_length_per_layer_input|expert_(count|used_count|feed_forward_length)"
)
# Our name for each size that only Gemma 4 has, and GGUF's key for it.
SIZES = {
    "shared_layers": "attention.shared_kv_layers",
    "layer_input_width": "embedding_length_per_layer_input",
}
EXPERT_SIZES = {
    "num_experts": "expert_count",
    "experts_per_token": "expert_used_count",
    "expert_width": "expert_feed_forward_length",
}
_NO_ROTATION = 1e30  # A divisor that keeps RoPE from rotating a pair.


def config_fields(stored: Fields, found: dict[str, Tensor]) -> Fields:
    """The fields of our config that Gemma 4's keys add or replace."""
    is_local = stored.get("attention.sliding_window_pattern")
    count = stored["block_count"]
    if not isinstance(is_local, list) or len(is_local) != count:
        raise GemmaJaxError(
            "gemma4.attention.sliding_window_pattern needs an entry for each layer."
        )
    shared = stored.get("attention.shared_kv_layers", 0)
    is_global = [not local for local in is_local]
    is_shared = [index >= count - shared for index in range(count)]
    kv_heads, global_kv_heads = _usual_and_other(stored, "attention.head_count_kv", is_global)
    mlp_width, shared_mlp_width = _usual_and_other(stored, "feed_forward_length", is_shared)
    head_dim, global_head_dim = stored["attention.key_length_swa"], stored["attention.key_length"]
    if stored.get("rope.dimension_count_swa", head_dim) != head_dim:
        raise GemmaJaxError(
            "gemma4.rope.dimension_count_swa rotates only part of each head, which isn't supported."
        )
    fields = {
        "query_scalar": 1.0,
        "head_dim": head_dim,
        "global_head_dim": None if global_head_dim == head_dim else global_head_dim,
        "num_kv_heads": kv_heads,
        "global_kv_heads": global_kv_heads,
        "mlp_width": mlp_width,
        "shared_mlp_width": shared_mlp_width,
    }
    fields |= {name: stored.get(key, 0) for name, key in SIZES.items()}
    if any(is_global):  # No key says so: only the tensors show it.
        at = f"blk.{is_global.index(True)}"
        with_values = {f"{at}.attn_v.weight", f"{at}.attn_qkv.weight"}
        fields["keys_as_values"] = with_values.isdisjoint(found)
    if stored.get("expert_count"):
        fields |= {name: stored.get(key) for name, key in EXPERT_SIZES.items()}
    return fields


def _usual_and_other(stored: Fields, key: str, is_other: list[bool]) -> tuple[int, int | None]:
    """A key is one number or a list by layer. The second result is None if no layer differs."""
    values: int | list[int] = stored[key]
    if not isinstance(values, list):
        return values, None
    by_group: dict[bool, int] = dict(zip(is_other, values, strict=False))
    if [by_group.get(other) for other in is_other] != values:
        raise GemmaJaxError(
            f"gemma4.{key}, {values!r:.120}, differs by layer as no Gemma 4's does."
        )
    usual = by_group.get(False, values[0])
    other = by_group.get(True, usual)
    return usual, None if other == usual else other


def with_rope_share(config: ModelConfig, tensor: Tensor | None) -> ModelConfig:
    """The share of the global RoPE that rotates shows only in its divisors."""
    if tensor is None:
        raise GemmaJaxError("The GGUF file lacks rope_freqs.weight, which Gemma 4 needs.")
    pairs = (config.global_head_dim or config.head_dim) // 2
    stored = tensor.expect(pairs).floats(slice(0, pairs))
    rotated = int((stored == 1).sum())
    if not (stored[rotated:] >= _NO_ROTATION / 2).all():
        raise GemmaJaxError(
            f"{tensor.label} isn't Gemma 4's RoPE: ones, and then {_NO_ROTATION:g}."
        )
    rope = dataclasses.replace(config.global_rope, share=rotated / pairs)
    return dataclasses.replace(config, global_rope=rope)


def normalize_tensors(config: ModelConfig, found: dict[str, Tensor]) -> dict[str, Tensor]:
    """`found`, fused and split as ours are, and without the keys of layers that share them."""
    found = dict(found)
    for index, spec in enumerate(config.layers):
        at = f"blk.{index}"
        if fused := found.pop(f"{at}.attn_qkv.weight", None):
            queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
            fused.expect(queries + 2 * keys, config.width)
            found[f"{at}.attn_q.weight"] = fused.row_range(0, queries)
            found[f"{at}.attn_k.weight"] = fused.row_range(queries, queries + keys)
            found[f"{at}.attn_v.weight"] = fused.row_range(queries + keys, queries + 2 * keys)
        if spec.shares_keys:
            for unused in ("key", "value", "key_norm"):
                found.pop(gguf_name(f"layers.{index}.attention.{unused}"), None)
        apart = [f"{at}.ffn_gate_exps.weight", f"{at}.ffn_up_exps.weight"]
        if config.num_experts and all(name in found for name in apart):
            gate, up = map(found.pop, apart)
            found[f"{at}.ffn_gate_up_exps.weight"] = _gate_and_up(config, gate, up)
    return found


def _gate_and_up(config: ModelConfig, gate: Tensor, up: Tensor) -> Tensor:
    """Each expert's rows of `gate`, and then its rows of `up`."""
    size = config.expert_width
    halves = [half.expect(config.num_experts * size, config.width) for half in (gate, up)]
    dtype = gate.dtype if gate.dtype == up.dtype else FLOAT32

    def pieces(rows: slice) -> Iterator[tuple[Tensor, slice]]:
        for piece in range(rows.start // size, -(-rows.stop // size)):
            expert, half = divmod(piece, 2)
            start, stop = max(rows.start - piece * size, 0), min(rows.stop - piece * size, size)
            yield halves[half], slice(expert * size + start, expert * size + stop)

    def read(rows: slice) -> np.ndarray:
        return np.concatenate([half.read(at).astype(dtype) for half, at in pieces(rows)])

    def codes(rows: slice) -> Quantized:
        parts = [half.codes(at) for half, at in pieces(rows) if half.codes]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    shape = (2 * gate.shape[0], config.width)
    return Tensor(
        gate.label, shape, dtype, read, gate.bits, codes if gate.codes and up.codes else None
    )


def model_fields(config: ModelConfig) -> Fields:
    """The keys that Gemma 4 adds or replaces."""
    _check_sharing(config)
    global_head_dim = config.global_head_dim or config.head_dim
    fields = {
        "attention.sliding_window": config.window or config.context_length,
        "attention.sliding_window_pattern": [kind == "local" for kind in config.layer_kinds],
        "rope.freq_base_swa": float(config.local_rope.base),
        "final_logit_softcapping": float(config.logit_cap or 0),  # Without it, llama.cpp has 30.
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        fields |= {key: global_head_dim, f"{key}_swa": config.head_dim}
    if config.global_kv_heads:
        fields["attention.head_count_kv"] = [spec.num_kv_heads for spec in config.layers]
    if config.shared_mlp_width:
        fields["feed_forward_length"] = [spec.mlp_width for spec in config.layers]
    sizes = SIZES | EXPERT_SIZES if config.num_experts else SIZES
    return fields | {key: getattr(config, name) for name, key in sizes.items()}


def rope_divisors(config: ModelConfig) -> np.ndarray:
    rope = Rope(config.global_rope.base, share=config.global_rope.share)
    frequencies = rope_frequencies(rope, config.global_head_dim or config.head_dim)
    return np.where(frequencies > 0, 1, _NO_ROTATION).astype(FLOAT32)


def _check_sharing(config: ModelConfig) -> None:
    """llama.cpp reads the last two layers that have keys, whatever their kinds."""
    owners = config.layer_kinds[: config.num_layers - config.shared_layers]
    if config.shared_layers and owners[-2:] != ("local", "global"):
        raise GemmaJaxError(
            "llama.cpp's gemma4 can't express this model's shared_layers: it needs a local and "
            "then a global layer just before them. Use the hf or orbax format."
        )
