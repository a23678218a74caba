"""What the KV cache and the engine's programs take on each device, from shapes alone.

`plan` and the engine both go by this. `benchmarks.gpu_compile` compares it with the compiler.
"""

from dataclasses import dataclass

from gemma_jax.config import LayerSpec, ModelConfig
from gemma_jax.engine.buckets import Shape
from gemma_jax.model.cache import entry_shape
from gemma_jax.ops import experts, gpu, quantize
from gemma_jax.ops.backend import COPIED_SLOTS, Backend

_SAMPLED_LOGIT_BYTES = 17  # With a penalty and the filters, by the GPU's compiler.
_BESIDE_LOGITS = 32 << 20  # Hidden states, a block's results and cuBLAS's workspace, on a GPU.
_TPU_ON_CHIP = 64 << 20  # Bytes of temporaries that its compiler keeps out of main memory.


def row_bytes(config: ModelConfig, dtype: str, model_shards: int, length: int) -> int:
    """What one row of the KV cache takes on each device."""
    total = 0
    for spec in config.cached_layers:
        _, heads, slots, head_dim = entry_shape(spec, 1, length)
        heads //= model_shards if heads % model_shards == 0 else 1
        head = {"float32": 4 * head_dim, "bfloat16": 2 * head_dim, "int8": head_dim + 4}[dtype]
        total += slots * (2 * heads * head + 4)
    return total


@dataclass(frozen=True)
class Temporaries:
    """Bytes that a call takes beside the weights and the KV cache.

    The stages of a call reuse one another's memory, so each figure is that of the largest stage.
    """

    config: ModelConfig
    backend: Backend  # Its target says whether attention has kernels.
    dtype: str
    quantize: str | None
    cache_dtype: str
    data_shards: int
    model_shards: int
    scores_top: bool = False  # Whether scoring may record the likeliest tokens, as a server's does.

    def largest(self, cache_shape: Shape) -> int:
        return max(self.decode(cache_shape), self.prefill(cache_shape), self.scoring(cache_shape))

    def decode(self, cache_shape: Shape) -> int:
        rows = -(-cache_shape.rows // self.data_shards)
        stages = [_SAMPLED_LOGIT_BYTES * rows * self.config.vocab_size]
        if cache_shape.rows > gpu.MAX_SUMMED_ROWS:
            stages += map(self._expanded_mlp, set(self.config.layers))
        return self._in_main_memory(max(stages))

    def prefill(self, cache_shape: Shape) -> int:
        layers = set(self.config.cached_layers)  # It runs no others.
        packed = Shape(*self.backend.sizes.packed_prefill)
        return self._in_main_memory(self._layers(layers, cache_shape, packed))

    def scoring(self, cache_shape: Shape) -> int:
        if self.config.embedding_size:
            return 0
        packed = Shape(*self.backend.sizes.packed_scoring)
        layers = self._layers(set(self.config.layers), cache_shape, packed)
        return self._in_main_memory(max(layers, self._scored_logits()))

    def _in_main_memory(self, size: int) -> int:
        return max(0, size - _TPU_ON_CHIP) if self.backend.target.platform == "tpu" else size

    def _scored_logits(self) -> int:
        """A chunk's logits in float32. On a mesh each device has its own part too."""
        config = self.config
        whole = 4 * self.backend.sizes.long_chunk * config.vocab_size
        own = whole // self.model_shards if self.model_shards > 1 else 0
        head_mode = quantize.mode_of("table", self.quantize)
        head = self._expanded(config.vocab_size * config.width // self.model_shards, head_mode)
        if self.backend.target.platform != "gpu":
            return whole + own
        copy = whole + _BESIDE_LOGITS if self.scores_top else 0
        return whole + max(own, head, copy) + _BESIDE_LOGITS

    def _layers(self, layers: set[LayerSpec], cache_shape: Shape, packed: Shape) -> int:
        # A chunk's per-layer embeddings, in float32, are held through every stage.
        width = self.config.num_layers * self.config.layer_input_width
        layer_inputs = 4 * self.backend.sizes.long_chunk * width
        attention = [self._attention(spec, cache_shape, packed) for spec in layers]
        return layer_inputs + max(self._experts(), *map(self._mlp, layers), *attention)

    def _experts(self) -> int:
        """A chunk's tiles in float32, before and after the experts' last product."""
        config, count = self.config, self.config.num_experts
        if not count:
            return 0
        choices = self.backend.sizes.long_chunk * config.experts_per_token
        size = experts.tile_size(choices, count, 1)
        held = count if count % self.model_shards else count // self.model_shards
        places = size * experts.max_tiles(choices, held, size)
        return 4 * places * (config.expert_width + config.width)

    def _mlp(self, spec: LayerSpec) -> int:
        """A chunk's gate and up in float32, their product, and any matrix that is written out."""
        hidden = spec.mlp_width // self.model_shards
        activations = self.backend.sizes.long_chunk * (10 * hidden + 6 * self.config.width)
        return activations + self._expanded_mlp(spec)

    def _expanded_mlp(self, spec: LayerSpec) -> int:
        values = self.config.width * spec.mlp_width // self.model_shards
        return self._expanded(values, self.quantize)

    def _expanded(self, values: int, mode: str | None) -> int:
        """What a GPU writes out of a matrix of so many values, to take a dot with it."""
        backend = self.backend
        if not isinstance(backend, gpu.GpuBackend) or not backend.expands(mode, self.dtype):
            return 0
        narrow = backend.target.native_bfloat16 and self.dtype == "bfloat16"
        at_once = values if values <= gpu.MAX_EXPANDED_VALUES else gpu.BLOCK_VALUES
        return (2 if narrow else 4) * at_once

    def _attention(self, spec: LayerSpec, cache_shape: Shape, packed: Shape) -> int:
        """Attention's scores and weights, unless a kernel avoids them, and any copied rows."""
        target = self.backend.target
        if self.backend.reads_in_place:
            return 0
        scored = cache_shape.length
        if target.platform == "gpu":
            scored = min(scored, gpu.MAX_SCORED_SLOTS)
        for_a_token = 8 * spec.num_heads // self.model_shards * scored
        long = 0 if target.attention == "fused" else self.backend.sizes.long_chunk * for_a_token
        value_bytes = 4 if self.cache_dtype == "float32" else 2
        kv_heads = -(-spec.num_kv_heads // self.model_shards)
        for_a_row = 2 * value_bytes * kv_heads * spec.head_dim * cache_shape.length
        if cache_shape.rows == 1:
            expands_cache = target.attention == "fused" and self.cache_dtype == "int8"
            return for_a_row if expands_cache else long
        rows = min(cache_shape.rows, packed.rows)
        if self.data_shards == 1:
            rows = min(rows, max(1, COPIED_SLOTS // cache_shape.length))
        return max(long, rows * max(for_a_row, packed.length * for_a_token))
