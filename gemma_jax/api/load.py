"""`load`: from a source to a `Model` on the devices."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.typing import DTypeLike

from gemma_jax import sharding
from gemma_jax.api.adapters import Unmerged
from gemma_jax.api.model import Model, PathLike
from gemma_jax.api.options import PlacementOptions
from gemma_jax.checkpoints.checkpoint import Checkpoint, first_few, metadata_of
from gemma_jax.checkpoints.fake_quant import AS_STORED
from gemma_jax.checkpoints.load import abstract_params, load_params, load_weight, weight_shapes
from gemma_jax.checkpoints.peft.config import Precision
from gemma_jax.checkpoints.resolve import open_checkpoint
from gemma_jax.checkpoints.stream import lost_updates, update_sizes
from gemma_jax.config import ModelConfig
from gemma_jax.devices import compile_cache
from gemma_jax.devices.diagnostics import warn_if_unseen
from gemma_jax.devices.placement import place
from gemma_jax.devices.plan import Plan
from gemma_jax.errors import warn
from gemma_jax.model.params import TensorSpec, float_dtype
from gemma_jax.ops.target import Target
from gemma_jax.progress import Notice, announce_compiling
from gemma_jax.text.tokenizer import FILE_NAMES


def load(
    source: PathLike,
    *,
    adapter: PathLike | Sequence[PathLike] | None = None,
    dtype: DTypeLike = "auto",
    quantize: str | None = None,
    mesh: jax.sharding.Mesh | str | None = None,
    tokenizer: PathLike | None = None,
    config: PathLike | ModelConfig | None = None,
    revision: str | None = None,
    cache_dtype: str | None = None,
    attention: str = "auto",
    requantize_base: str | None = None,
) -> Model:
    """Load a model and its tokenizer onto the devices.

    It also turns on the disk cache of compiled programs, unless JAX's own cache is set or
    `GEMMA_JAX_CACHE` is empty.

    Args:
        source: A folder, a file, a Hugging Face hub name, a gs:// or kaggle:// address, or "demo".
        adapter: A PEFT adapter, or a list of them to apply in order. The base gets the precision
            that it had in training. An adapter is merged, unless that base was quantised or in
            bfloat16, or merging would round its update away.
        dtype: "float32", "bfloat16" or "auto", which is bfloat16 on an accelerator that has it and
            the checkpoint's own precision on a CPU.
        quantize: "int8" or "int4", to quantise the matrices as they are read.
        mesh: A `jax.sharding.Mesh`, "auto", or sizes such as "data=2,model=4".
        tokenizer: A tokenizer file or folder, in place of the checkpoint's own.
        config: A `ModelConfig`, a preset's name or a JSON file, for a format that has no config.
        revision: A branch, tag or commit of a hub model.
        cache_dtype: "float32", "bfloat16" or "int8", for the KV cache. By default it is float32 on
            a CPU, and `dtype` elsewhere.
        attention: "fused" requires the attention kernels, "xla" never uses them, and "auto" uses
            them where they compile.
        requantize_base: A 4-bit format such as "nf4". The base is rounded through it before the
            adapter is merged, as QLoRA trained it. "none" merges on the base as stored.

    Example:
        >>> small = gj.load("demo", quantize="int8")
        >>> small.generate("one two three", max_new_tokens=2).text
        ' four five'
    """
    placement = PlacementOptions(
        dtype=dtype, quantize=quantize, mesh=mesh, cache_dtype=cache_dtype, attention=attention
    )
    return load_in_steps(
        source,
        placement,
        adapter=adapter,
        tokenizer=tokenizer,
        config=config,
        revision=revision,
        requantize_base=requantize_base,
    )


def load_in_steps(
    source: PathLike,
    placement: PlacementOptions,
    before_reading: Callable[[Model], object] | None = None,
    unmerged: bool = False,
    **opening: Any,
) -> Model:
    """`load`, with two more arguments for the command. `opening` go to `open_checkpoint`.

    `before_reading` is called with the abstract model, before any weight is read. `unmerged` keeps
    an adapter unmerged even where merging would lose nothing.
    """
    warn_if_unseen()
    compile_cache.enable()
    announce_compiling()
    with Notice(f"Loading {source}..."):
        checkpoint = open_checkpoint(source, quantize=placement.quantize, **opening)
        plan, target = place(checkpoint, **placement.keywords())
        must_merge = opening.get("requantize_base") == AS_STORED
        checkpoint, parts = _choose_merging(checkpoint, plan, unmerged, must_merge)
        if before_reading:
            before_reading(placed_model(checkpoint, plan, target, abstract=True, parts=parts))
        model = placed_model(checkpoint, plan, target, parts=parts)
    in_adapters = (each.folder / name for each in checkpoint.adapters for name in FILE_NAMES)
    own = opening.get("tokenizer") is not None or any(path.exists() for path in in_adapters)
    return dataclasses.replace(model, own_tokenizer=own)


def from_checkpoint(
    checkpoint: Checkpoint, dtype: str = "auto", quantize: str | None = None, **placement: Any
) -> Model:
    """`load`, for a checkpoint that is open already. `placement` go to `place`."""
    plan, target = place(checkpoint, dtype, quantize, **placement)
    checkpoint, parts = _choose_merging(checkpoint, plan)
    return placed_model(checkpoint, plan, target, parts=parts)


def _choose_merging(
    checkpoint: Checkpoint, plan: Plan, unmerged: bool = False, must_merge: bool = False
) -> tuple[Checkpoint, Unmerged | None]:
    """The checkpoint, with the sizes of its merged updates; and its adapters, if unmerged."""
    if not checkpoint.adapters:
        return checkpoint, None
    trained = checkpoint.base_precision
    is_exact = plan.dtype == "float32" and not plan.quantize
    unmerged = unmerged or (trained.rounds and not is_exact)
    sizes = {} if unmerged else update_sizes(checkpoint)
    lost = lost_updates(checkpoint, sizes, float_dtype(plan.dtype), plan.quantize)
    if lost and must_merge:
        warn(
            f"Rounding to {plan.quantize or plan.dtype} loses most of the adapter's update in "
            f"{first_few(lost)}. Leave out requantize_base to keep it unmerged."
        )
    parts = None
    if unmerged or (lost and not must_merge):
        parts = Unmerged(checkpoint, Precision(plan.dtype, plan.quantize))
        parts.warn_if_larger()
        sizes = parts.update_sizes
    origin = dataclasses.replace(checkpoint.origin, update_sizes=sizes)
    return dataclasses.replace(checkpoint, origin=origin), parts


def placed_model(
    checkpoint: Checkpoint,
    plan: Plan,
    target: Target,
    abstract: bool = False,
    parts: Unmerged | None = None,
) -> Model:
    """An `abstract` model has only the shapes of its weights, which is enough to compile for it."""

    def shardings(spec: TensorSpec, weight: Any) -> Any:
        return sharding.weight_sharding(plan.config, target.mesh, spec.axes, weight)

    metadata, adapter = metadata_of(checkpoint), None
    if parts is None:
        make_params = abstract_params if abstract else load_params
        params = make_params(checkpoint, plan.dtype, plan.quantize, shardings)
    else:
        make_weight, base = weight_shapes if abstract else load_weight, parts.base
        params = parts.params(
            lambda spec: make_weight(base, spec, float_dtype(plan.dtype), plan.quantize, shardings),
            lambda spec, dtype: make_weight(base, spec, dtype, None, shardings),
        )
        if len(checkpoint.adapters) == 1:  # Several can't be written or trained as one adapter.
            metadata["history"] = checkpoint.history[:-1]
            adapter = parts.adapter_state()
    return Model(
        plan.config,
        params,
        target=target,
        cache_dtype=plan.cache_dtype,
        adapter=adapter,
        suppressed_ids=checkpoint.suppressed_ids,
        **metadata,
    )
