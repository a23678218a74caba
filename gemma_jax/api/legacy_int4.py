"""The int4 base that 0.1.0 and 0.2.0 made, for the adapters and stopped runs that they left.

It differs from today's only where the source is Q4_0, or lies on a 4-bit grid.
"""

import dataclasses
import functools
import warnings
from typing import TypeVar

from gemma_jax import sharding
from gemma_jax.api.loaded import LoadedModel
from gemma_jax.checkpoints.load import load_weight
from gemma_jax.checkpoints.resolve import open_checkpoint
from gemma_jax.checkpoints.stream import differs_from_legacy_int4, legacy_int4
from gemma_jax.errors import GemmaJaxError, warn
from gemma_jax.model.params import TensorSpec, build_params, named_tensors
from gemma_jax.ops.weights import LowRank, Weight, stored_mode

AnyModel = TypeVar("AnyModel", bound=LoadedModel)


def with_legacy_int4(model: AnyModel) -> AnyModel:
    """`model`, with any matrix that those releases rounded differently read again in their way."""
    origin, weights = model.origin, named_tensors(model.params)
    # A matrix that an adapter or `requantize_base` has changed is no longer the source's.
    requantized = any(
        "requantize_base" in record for record in model.history[len(origin.history) :]
    )
    names = [
        name
        for name, weight in weights.items()
        if stored_mode(weight) == "int4" and name not in origin.update_sizes
    ]
    if not names or not origin.name or origin.legacy_int4 or requantized:
        return model
    try:
        with warnings.catch_warnings(action="ignore"):  # Loading the model has given them already.
            source = open_checkpoint(
                origin.name,
                revision=origin.revision,
                config=model.config,
                tokenizer=model.tokenizer,
            )
    except GemmaJaxError as error:
        warn(
            "An earlier release rounded Q4_0 and QAT weights to int4 differently, and "
            f"{origin.name} can't be read again to see whether this model is affected: {error}"
        )
        return model
    changed = {
        name: legacy_int4(source.tensors[name])
        for name in names
        if differs_from_legacy_int4(source.tensors[name])
    }
    if not changed:
        return model
    source = dataclasses.replace(source, tensors=source.tensors | changed)
    shardings = functools.partial(sharding.weight_sharding, model.config, model.target.mesh)

    def make(spec: TensorSpec) -> Weight:
        weight = weights[spec.name]
        if spec.name not in changed:
            return weight
        base = load_weight(source, spec, weight.dtype, "int4", lambda _, x: shardings(spec.axes, x))
        return dataclasses.replace(weight, base=base) if isinstance(weight, LowRank) else base

    params = build_params(model.config, make)
    origin = dataclasses.replace(origin, legacy_int4=True)
    return dataclasses.replace(model, params=params, origin=origin)
