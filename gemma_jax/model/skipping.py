"""A pass that starts at a later layer. The layer is traced, so a sweep over it compiles once."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from gemma_jax.config import LayerSpec, ModelConfig
from gemma_jax.errors import GemmaJaxError, whole_number
from gemma_jax.model.attention import AttentionMetadata, LayerKV
from gemma_jax.model.cache import Cache
from gemma_jax.model.decoder import Hidden, RunBlock, jitted_block
from gemma_jax.model.params import LayerParams, Params
from gemma_jax.model.taps import HEAD_SITES


class Start(NamedTuple):
    layer: Int[Array, ""]
    stream: Hidden

    def feed(self, embedded: Hidden, positions: Array) -> Hidden:
        """An edit of the embedding, which the skipped blocks pass on as it is."""
        return self.stream.astype(jnp.float32)

    def skipping(self, params: Params) -> RunBlock:
        def run_block(
            config: ModelConfig,
            spec: LayerSpec,
            layer: LayerParams,
            x: Hidden,
            metadata: AttentionMetadata,
            kv: LayerKV,
            layer_input: Array | None,
        ) -> tuple[Hidden, LayerKV]:
            def run(x: Hidden) -> Hidden:
                return jitted_block(config, spec, layer, x, metadata, kv, layer_input)[0]

            index = [each is layer for each in params.layers].index(True)
            return jax.lax.cond(index >= self.layer, run, lambda x: x, x), kv

        return run_block


def checked_start(
    config: ModelConfig,
    start: object,
    tokens_shape: tuple[int, ...],
    cache: Cache | None,
    sites: Iterable[str],
) -> Start:
    if not isinstance(start, tuple | list) or len(start) != 2:
        raise GemmaJaxError("start must be a layer's number and its input: (n, stream).")
    if cache is not None or config.shared_layers or config.layer_input_width:
        needs = "a cache" if cache is not None else "this model"
        raise GemmaJaxError(
            f"start skips layers, but {needs} needs more from them than their output. Use an edit."
        )
    layer = whole_number("The layer in start", start[0], 0, config.num_layers)
    stream, wanted = jnp.asarray(start[1]), (*tokens_shape, config.width)
    if stream.shape != wanted:
        raise GemmaJaxError(
            f"The stream in start must have shape {list(wanted)}, not {list(stream.shape)}."
        )
    for site in sites:
        if site not in HEAD_SITES and (site == "embedding" or int(site.split(".")[1]) < layer):
            raise GemmaJaxError(f"A pass that starts at layer {layer} never reaches {site}.")
    return Start._make((np.int32(layer), stream))
