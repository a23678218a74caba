"""The config of a checkpoint that carries none, from the shapes of its tensors."""

import dataclasses
import functools
from typing import NamedTuple

from gemma_jax.config import ModelConfig, preset_names
from gemma_jax.errors import GemmaJaxError, Option, warn

_HINT = ("Set the option ", Option("config"), " to a preset's name or the model's config.json.")


class Shapes(NamedTuple):
    layers: int
    width: int
    mlp_width: int
    query_rows: int
    key_rows: int
    post_norms: bool
    query_key_norms: bool

    def __str__(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self._asdict().items())


def shapes_of(config: ModelConfig) -> Shapes:
    first = config.layers[0]
    return Shapes(
        layers=config.num_layers,
        width=config.width,
        mlp_width=config.mlp_width,
        query_rows=first.num_heads * first.head_dim,
        key_rows=first.num_kv_heads * first.head_dim,
        post_norms=config.post_norms,
        query_key_norms=config.query_key_norms,
    )


def preset_for(shapes: Shapes, any_depth: bool = False) -> str | None:
    for name in preset_names():
        candidate = _preset_shapes(name)
        if any_depth:
            candidate = candidate._replace(layers=shapes.layers)
        if candidate == shapes:
            return name
    return None


@functools.cache
def _preset_shapes(name: str) -> Shapes:
    return shapes_of(ModelConfig.preset(name))


def config_for(
    shapes: Shapes, vocab_size: int, given: ModelConfig | None, head_dim: int | None = None
) -> ModelConfig:
    """Return `given` if it fits, or else the preset of the Gemma that has these shapes.

    Where the format shows `head_dim`, a Gemma of no released size gets a config too.
    """
    if given is None:
        given = _inferred(shapes, head_dim)
    if shapes_of(given) != shapes:
        pairs = zip(Shapes._fields, shapes, shapes_of(given), strict=True)
        clashes = "; ".join(f"{name} is {a}, not {b}" for name, a, b in pairs if a != b)
        problem = f"The config doesn't fit the checkpoint's shapes: {clashes}."
        if preset := preset_for(shapes):
            raise GemmaJaxError(f"{problem} The preset that fits is {preset}.")
        raise GemmaJaxError(f"{problem} No preset fits. ", *_HINT)
    return dataclasses.replace(given, vocab_size=vocab_size)


def _inferred(shapes: Shapes, head_dim: int | None) -> ModelConfig:
    preset = preset_for(shapes)
    if preset is None and head_dim is not None:
        return _resized_gemma(shapes, head_dim)
    if preset is None:
        raise GemmaJaxError(
            f"The checkpoint has no config, and no preset has its shapes ({shapes}). ", *_HINT
        )
    config = ModelConfig.preset(preset)
    if config.family == "llama":
        raise GemmaJaxError(
            f"The checkpoint has no config. It has the shapes of {preset}, but so do models with "
            "another RoPE, such as Llama 3 and Mistral. ",
            *_HINT,
        )
    return config


def _resized_gemma(shapes: Shapes, head_dim: int) -> ModelConfig:
    """A Gemma of no released size. What shapes don't show is its generation's, with a warning."""
    nearest = preset_for(shapes, any_depth=True)
    fields = {"num_layers": shapes.layers}
    if nearest is None:
        nearest = _typical_release(shapes)
        fields |= {
            "width": shapes.width,
            "mlp_width": shapes.mlp_width,
            "head_dim": head_dim,
            "query_scalar": head_dim,
            "num_heads": shapes.query_rows // head_dim,
            "num_kv_heads": shapes.key_rows // head_dim,
        }
    config = ModelConfig.from_dict(ModelConfig.preset(nearest).to_dict() | fields)
    warn(
        f"The checkpoint has no config, and no preset has its shapes. Assuming a head size of "
        f"{config.head_dim}, a query scalar of {config.query_scalar:g}, and the window, caps and "
        f"RoPE of {nearest}. {''.join(map(str, _HINT))}"
    )
    return config


def _typical_release(shapes: Shapes) -> str:
    if shapes.query_key_norms:
        return "gemma3-1b"
    return "gemma2-9b" if shapes.post_norms else "gemma-7b"
