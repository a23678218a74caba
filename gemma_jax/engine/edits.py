"""A model's edits, staged once for each shape of call, with their arrays on the devices."""

from collections.abc import Hashable, Mapping
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array

from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError
from gemma_jax.model.hooks import Edit, SiteShape, edits_by_site, site_shapes
from gemma_jax.model.staging import Staged, StagedEdits, mark, stage
from gemma_jax.sharding import NO_MESH

# The batch, time and keys of a first trial. An edit is unlikely to have an array that fits them.
_TRIAL = 7, 13, 512


class FrozenEdit:
    """An edit as it was when the model was made.

    A new shape needs a new trace, which reads the function's variables again. If they had changed,
    a prompt and its continuation could get different edits, so that is refused.
    """

    def __init__(self, site: str, edit: Edit, trial: SiteShape) -> None:
        self._site, self._edit, self._trial = site, edit, trial
        self._first = self._meaning()
        self._staged: dict[tuple[SiteShape, Sharding], Staged] = {}
        self._copies: dict[tuple[Hashable, Sharding], Array] = {}

    def check_unchanged(self) -> None:
        if self._meaning() != self._first:
            raise GemmaJaxError(
                f"The edit of {self._site} uses a value that has changed since with_edits was "
                "called. Call with_edits again for the new value. To keep the old one, as in a "
                "loop, bind it: lambda x, positions, strength=strength: ..."
            )

    def for_call(self, shape: SiteShape, sharding: Sharding) -> Staged:
        if (shape, sharding) not in self._staged:
            self.check_unchanged()
            with jax.set_mesh(NO_MESH):
                ready = stage(self._site, self._edit, shape)
                placed = jax.tree.map(lambda number: self._placed(number, sharding), ready)
            self._staged[shape, sharding] = placed
        return self._staged[shape, sharding]

    def _meaning(self) -> Hashable:
        with jax.set_mesh(NO_MESH):
            ready = stage(self._site, self._edit, self._trial)
        return ready.structure.outline.steps, tuple(map(mark, ready.numbers))

    def _placed(self, number: Array, sharding: Sharding) -> Array:
        """Once for all shapes: it may be an autoencoder of a gigabyte."""
        key = mark(number), sharding
        if key not in self._copies:
            # A CPU would share the memory of a NumPy array, which its owner can still change.
            own = number if isinstance(number, jax.Array) else np.array(number)
            self._copies[key] = jax.device_put(own, sharding)
        return self._copies[key]


FrozenEdits: TypeAlias = Mapping[
    str, tuple[FrozenEdit, ...]
]  # By site, in the order that they apply.


def with_more(config: ModelConfig, held: FrozenEdits, given: Mapping[str, Edit]) -> FrozenEdits:
    trials, joined = site_shapes(config, *_TRIAL), dict(held)
    new: dict[tuple[int, SiteShape], FrozenEdit] = {}  # A pattern gives one edit to many sites.
    for site, edits in edits_by_site(config, given).items():
        for edit in edits:
            key = id(edit), trials[site]
            if key not in new:
                new[key] = FrozenEdit(site, edit, trials[site])
            joined[site] = (*joined.get(site, ()), new[key])
    return joined


def check_edits(config: ModelConfig, held: FrozenEdits) -> None:
    if not held:
        return
    if lost := held.keys() - site_shapes(config, *_TRIAL).keys():
        raise GemmaJaxError(
            f"The model has an edit of {min(lost)}, which its new config lacks. Call replace "
            "before with_edits."
        )
    for edit in {edit: None for edits in held.values() for edit in edits}:
        edit.check_unchanged()


def for_call(
    config: ModelConfig, held: FrozenEdits, batch: int, time: int, keys: int, sharding: Sharding
) -> StagedEdits:
    shapes = site_shapes(config, batch, time, keys) if held else {}
    return {site: [edit.for_call(shapes[site], sharding) for edit in held[site]] for site in held}
