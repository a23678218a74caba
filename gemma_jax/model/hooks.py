"""The places in the decoder where an activation can be read or replaced."""

import difflib
import fnmatch
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Int

from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError

Edit: TypeAlias = Callable[[Array, Int[Array, "batch time"]], Array]
Edits: TypeAlias = Mapping[str, Sequence[Edit]]  # By site, in the order that they apply.
Hook: TypeAlias = Callable[[str, Array], Array]  # (site, activation) -> the activation to use.

LAYER_SITES = (
    "attention.weights",
    "attention.heads",
    "attention.output",
    "mlp.hidden",
    "mlp.output",
    "output",
)
HEAD_SITES = ("final_norm", "logits")


def no_hook(site: str, x: Array) -> Array:
    return x


class Hooks:
    """The hooks of one traced pass. `found` gets the activations that are read, after any edit."""

    def __init__(
        self, positions: Int[Array, "batch time"], edits: Edits, read: Collection[str] = ()
    ) -> None:
        self._positions, self._edits, self._read = positions, edits, read
        self.found: dict[str, Array] = {}

    def __call__(self, site: str, x: Array) -> Array:
        for edit in self._edits.get(site, ()):
            edited = edit(x, self._positions)
            # Padding's NaN, from a division by its position, say, would spread to real tokens.
            time_axis = 2 if site.endswith("attention.weights") else 1
            others = [axis for axis in range(1, x.ndim) if axis != time_axis]
            padding = jnp.expand_dims(self._positions < 0, others)
            x = jnp.where(padding & ~jnp.isfinite(edited), x, edited)
        if site in self._read:
            self.found[site] = x
        return x

    def of_layer(self, index: int) -> "LayerHooks":
        prefix = f"layers.{index}."
        used = {*self._edits, *self._read}
        return LayerHooks(self, prefix, {site for site in LAYER_SITES if prefix + site in used})


class LayerHooks:
    """The hooks of one block, whose sites are named without their prefix "layers.N."."""

    def __init__(self, hook: Hook = no_hook, prefix: str = "", sites: Collection[str] = ()) -> None:
        self._hook, self._prefix, self.sites = hook, prefix, sites

    def __call__(self, site: str, x: Array) -> Array:
        return self._hook(self._prefix + site, x)


NO_HOOKS = LayerHooks()


class SiteShape(NamedTuple):
    """The shapes of an edit's two arguments."""

    x: tuple[int, ...]
    positions: tuple[int, int]


def site_shapes(config: ModelConfig, batch: int, time: int, keys: int) -> dict[str, SiteShape]:
    """Every site, in the order that a pass reaches them."""
    stream = (batch, time, config.width)
    shapes: dict[str, tuple[int, ...]] = {"embedding": stream}
    for index, spec in enumerate(config.layers):
        own = {
            "attention.weights": (batch, spec.num_heads, time, keys),
            "attention.heads": (batch, time, spec.num_heads, spec.head_dim),
            "mlp.hidden": (batch, time, spec.mlp_width),
        }
        shapes |= {f"layers.{index}.{site}": own.get(site, stream) for site in LAYER_SITES}
    outputs = config.embedding_size or config.vocab_size
    shapes |= {"final_norm": stream, "logits": (batch, time, outputs)}
    return {site: SiteShape(shape, (batch, time)) for site, shape in shapes.items()}


def sites_named(config: ModelConfig, pattern: object) -> list[str]:
    """A shell's wildcards stand within one part, so "layers.*.output" is one site a layer.

    A last part of "*" stands for all the rest.
    """
    sites = site_shapes(config, 1, 1, 1)
    parts = str(pattern).split(".")

    def matches(site: str) -> bool:
        own = site.split(".")[: len(parts) if parts[-1] == "*" else None]
        return len(own) == len(parts) and all(map(fnmatch.fnmatchcase, own, parts))

    if isinstance(pattern, str) and (found := list(filter(matches, sites))):
        return found
    close = difflib.get_close_matches(str(pattern), sites, 1)
    raise GemmaJaxError(
        f"There is no site {pattern!r:.80}. ",
        f"Did you mean {close[0]!r}? " if close else "",
        f"The sites are embedding, final_norm, logits, and layers.N. followed by one of "
        f"{', '.join(LAYER_SITES)}. N is from 0 to {config.num_layers - 1}, or * for all.",
    )
