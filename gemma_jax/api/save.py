"""`Model.save`: a loaded model as a whole checkpoint, or its adapter alone."""

import dataclasses

from jax.typing import DTypeLike

from gemma_jax.api.adapters import model_checkpoint, save_adapter
from gemma_jax.api.loaded import LoadedModel, refuse_edits
from gemma_jax.checkpoints.save import write_from_devices
from gemma_jax.checkpoints.sources import Source
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.model.params import check_params


def save_model(
    model: LoadedModel,
    path: Source,
    format: str | None,
    *,
    overwrite: bool,
    dtype: DTypeLike,
    quantize: str | None,
    text_only: bool,
) -> None:
    """Every process must call this, and the first one writes."""
    refuse_edits(model, "saved")
    if format == "peft":
        if dtype not in ("auto", "float32") or quantize:
            refused = Option("quantize" if quantize else "dtype")
            raise GemmaJaxError("An adapter is written in float32. Leave out ", refused, ".")
        save_adapter(model, path, overwrite, text_only)
        return
    check_params(model.config, model.params)
    history = model.history + (model.adapter.history if model.adapter else ())
    checkpoint = dataclasses.replace(model_checkpoint(model), history=history)
    write_from_devices(
        checkpoint, model.params, path, format, dtype, quantize, overwrite, text_only
    )
