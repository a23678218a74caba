"""An adapter on a loaded model: putting it on the base that it was trained on, and saving it."""

import dataclasses
import functools
import json
import math
import os
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from gemma_jax import processes, sharding
from gemma_jax.api.loaded import LoadedModel
from gemma_jax.checkpoints.checkpoint import Checkpoint, first_few, metadata_of
from gemma_jax.checkpoints.load import load_weight
from gemma_jax.checkpoints.peft.config import Precision, check_quantize
from gemma_jax.checkpoints.peft.merge import apply_adapter, open_adapter
from gemma_jax.checkpoints.peft.read import AdapterState, Update, low_rank_factors, other_updates
from gemma_jax.checkpoints.peft.write import write_adapter
from gemma_jax.checkpoints.resolve import open_checkpoint
from gemma_jax.checkpoints.save import as_checkpoint
from gemma_jax.checkpoints.stream import (
    differs_from_legacy_int4,
    legacy_int4,
    lost_updates,
    update_sizes,
)
from gemma_jax.checkpoints.tensor import FLOAT32
from gemma_jax.devices.plan import gib
from gemma_jax.errors import GemmaJaxError, Option, warn
from gemma_jax.model.params import Params, TensorSpec, build_params, named_tensors
from gemma_jax.ops.weights import LowRank, Weight, stored_mode
from gemma_jax.text.exported import portable_files

AnyModel = TypeVar("AnyModel", bound=LoadedModel)


def unmerged(params: Params) -> dict[str, LowRank]:
    """The weights that have an adapter's factors beside them, by tensor name."""
    weights = named_tensors(params).items()
    return {name: weight for name, weight in weights if isinstance(weight, LowRank)}


class Unmerged:
    """The adapters of a checkpoint, as factors to hold beside the base's matrices.

    A tensor that they change in any other way is merged, into a type that holds the update.
    """

    def __init__(self, checkpoint: Checkpoint, precision: Precision) -> None:
        self._checkpoint, self._precision = checkpoint, precision
        self._untied_config = checkpoint.untied().config
        self._factors = low_rank_factors(self._untied_config, checkpoint.adapters)
        self._merged = {
            name: tensor
            for name, tensor in checkpoint.tensors.items()
            if tensor.base and name not in self._factors
        }
        self.update_sizes = update_sizes(dataclasses.replace(checkpoint, tensors=self._merged))
        self._wide = lost_updates(checkpoint, self.update_sizes, np.dtype(precision.dtype), None)

    @property
    def base(self) -> Checkpoint:
        """The checkpoint, less the products of the factors."""
        tensors = {
            name: tensor.base if tensor.base and name in self._factors else tensor
            for name, tensor in self._checkpoint.tensors.items()
        }
        return dataclasses.replace(self._checkpoint, tensors=tensors)

    def params(
        self,
        base_weight: Callable[[TensorSpec], Weight],
        merged_weight: Callable[[TensorSpec, np.dtype], Weight],
    ) -> Params:
        """`base_weight` loads a tensor of `base`; `merged_weight` loads one unquantised."""
        weights: dict[str, Any] = {
            name: merged_weight(spec, self._dtype(name))
            if name in self._merged
            else base_weight(spec)
            for name, spec in self._checkpoint.specs.items()
        }
        whole = weights["final_norm"].sharding
        for name, update in self._factors.items():
            leaves = (update.parts["a"], update.parts["b"], update.scale)
            a, b, scale = (sharding.placed(np.asarray(x, np.float32), whole) for x in leaves)
            weights[name] = LowRank(weights[name], a, b, scale)
        return build_params(self._checkpoint.config, lambda spec: weights[spec.name])

    def adapter_state(self) -> AdapterState:
        """What a model keeps to write its adapter again. The checkpoint must have only one."""
        (adapter,) = self._checkpoint.adapters
        others = other_updates(self._untied_config, adapter, self._factors)
        precision, rounded_to = self._precision, self._checkpoint.base_precision
        if rounded_to.dtype == "bfloat16":  # It has only those values, even if held in float32.
            precision = dataclasses.replace(precision, dtype="bfloat16")
        return AdapterState(adapter.settings, others, self._checkpoint.history[-1:], precision)

    def warn_if_larger(self) -> None:
        """Warn if the merged tensors take more memory than the options suggest."""
        wider = self._merged if self._precision.quantize else self._wide
        specs = self._checkpoint.specs
        if names := [name for name in wider if specs[name].role in ("matrix", "experts")]:
            size = sum(math.prod(specs[name].shape) * self._dtype(name).itemsize for name in names)
            warn(
                f"The adapter's changes to {first_few(names)} can't stay unmerged, and "
                f"{self._precision.quantize or self._precision.dtype} would round them away. So "
                f"those tensors are held in a wider type, and take {gib(size)}."
            )

    def _dtype(self, name: str) -> np.dtype:
        return FLOAT32 if name in self._wide else np.dtype(self._precision.dtype)


def model_checkpoint(model: LoadedModel) -> Checkpoint:
    """A loaded model as a checkpoint, whose tensors are read from the devices on demand."""
    return dataclasses.replace(as_checkpoint(model.config, model.params), **metadata_of(model))


def with_adapter(model: AnyModel, source: str | os.PathLike[str]) -> AnyModel:
    if model.adapter or unmerged(model.params):
        raise GemmaJaxError(
            "This model has an adapter already, unmerged. Put the new one on its base, load "
            "several in order with load(base, adapter=[first, second]), or merge the first with "
            "convert and load the result."
        )
    adapter, precision = open_adapter(source), _precision_of(model.params)
    check_quantize(adapter.folder, adapter.base_precision, precision.quantize)
    if adapter.base_precision and adapter.base_precision.legacy_int4:
        model = with_legacy_int4(model)
    # This checks everything, and computes only what is read.
    merged = apply_adapter(model_checkpoint(model), adapter)
    parts = Unmerged(merged, precision)
    parts.warn_if_larger()
    weights: dict[str, Weight] = {"head": model.params.embedding} | named_tensors(model.params)

    def place(spec: TensorSpec, weight: jax.ShapeDtypeStruct) -> jax.sharding.Sharding:
        if mesh := model.target.mesh:
            return sharding.weight_sharding(merged.config, mesh, spec.axes, weight)
        return model.params.final_norm.sharding

    params = parts.params(
        lambda spec: weights[spec.name],
        lambda spec, dtype: load_weight(merged, spec, dtype, None, place),
    )
    origin = dataclasses.replace(
        merged.origin, update_sizes=model.origin.update_sizes | parts.update_sizes
    )
    # The adapter stays out of the history until an export merges it.
    metadata = metadata_of(dataclasses.replace(merged, origin=origin, history=model.history))
    return dataclasses.replace(
        model,
        **metadata,
        config=merged.config,
        params=params,
        suppressed_ids=merged.suppressed_ids,
        adapter=parts.adapter_state(),
        own_tokenizer=model.own_tokenizer or merged.tokenizer is not model.tokenizer,
    )


def _precision_of(params: Params) -> Precision:
    matrix = params.layers[0].mlp.up
    return Precision(np.dtype(matrix.dtype).name, stored_mode(matrix))


def check_adapter_base(model: LoadedModel) -> None:
    """An adapter names its base, so the weights under it must be just what that name loads."""
    if len(model.history) > len(model.origin.history):
        raise GemmaJaxError(
            f"{model.name} was changed, by a merged adapter, a full fine-tune or ",
            Option("requantize_base"),
            ", so an adapter for it would name the wrong base. To go on with an adapter, use "
            "load(base).with_adapter(path). Or save this model and load that, or write a whole "
            "model with ",
            Option("format", "hf"),
            " or ",
            Option("format", "orbax"),
            ".",
        )


def save_adapter(
    model: LoadedModel, path: str | os.PathLike[str], overwrite: bool, text_only: bool
) -> None:
    """Every process must call this, and the first one writes."""
    state = model.adapter or AdapterState()
    updates = dict(state.merged)
    for name, weight in unmerged(model.params).items():
        a, b = np.asarray(weight.a), np.asarray(weight.b)
        parts = {"a": b.T, "b": a.T} if name == "embedding" else {"a": a, "b": b}
        updates[name] = Update(parts, float(weight.scale))
    origin = dataclasses.replace(model.origin, towers=None) if text_only else model.origin
    changes_towers = model.adapter and origin.towers and origin.towers.adapters
    if not updates and not changes_towers:
        raise GemmaJaxError(
            f"{model.name} has no adapter of its own to write as ",
            Option("format", "peft"),
            ". with_adapter and finetune give a model that has one; load merges it where it can.",
        )
    check_adapter_base(model)
    files = {}
    if model.tokenizer and model.own_tokenizer:
        generation = json.dumps(model.sampling | {"eos_token_id": model.stop_ids}, indent=2) + "\n"
        files = portable_files(model.tokenizer) | {"generation_config.json": generation.encode()}
    precision = state.base_precision or _precision_of(model.params)
    precision = dataclasses.replace(precision, legacy_int4=origin.legacy_int4)
    contents = (updates, state.settings, precision, model.embedding_settings, files)
    processes.on_leader(
        lambda: write_adapter(path, model.config, origin, *contents, overwrite),
        f"write {path}",
    )


def with_legacy_int4(model: AnyModel) -> AnyModel:
    """`model` with the int4 base that 0.1.0 and 0.2.0 made, for their adapters and stopped runs.

    It differs from today's only where the source is Q4_0, or lies on a 4-bit grid. Those matrices
    are read again.
    """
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
