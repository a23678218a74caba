"""PEFT adapters, merged in float32 as each block is read."""

import dataclasses
import functools
import os
from pathlib import Path

import numpy as np

from gemma_jax.checkpoints.atomic import finish_killed_save
from gemma_jax.checkpoints.checkpoint import (
    Checkpoint,
    Origin,
    first_few,
    pieces_without_rows,
    stop_ids_of,
)
from gemma_jax.checkpoints.families import FAMILIES
from gemma_jax.checkpoints.files import optional_json, parsing
from gemma_jax.checkpoints.hf.config import hf_sampling, hf_stop_ids
from gemma_jax.checkpoints.orbax.google import check_same_base, find_google_lora
from gemma_jax.checkpoints.peft.config import WEIGHT_FILES, is_copied, token_ids
from gemma_jax.checkpoints.peft.read import (
    Adapter,
    Module,
    check_coverage,
    read_adapter,
    used_modules,
)
from gemma_jax.checkpoints.sources import Source, local_path, public_name
from gemma_jax.checkpoints.tensor import Tensor, WholeReads, same_values
from gemma_jax.checkpoints.tensor_names import hf_module, plain_key, stored_shape
from gemma_jax.errors import GemmaJaxError, counted, warn, whole_number
from gemma_jax.ops.weights import Role
from gemma_jax.text.tokenizer import load_tokenizer

_TIED_TO = {"embedding": "head", "head": "embedding"}
_OTHER_TABLES = {  # What each is called, and what makes PEFT save it.
    "head": ("the head", "save_embedding_layers=True"),
    "layer_inputs.table": ("the per-layer table", "embed_tokens_per_layer in modules_to_save"),
}


def open_adapter(source: Source) -> Adapter:
    path = local_path(source, need="adapter")
    finish_killed_save(path)
    return find_google_lora(path) or read_adapter(path)


def apply_adapter(checkpoint: Checkpoint, adapter: Adapter) -> Checkpoint:
    """Adapt a checkpoint that is already open. An unchanged tensor stays the same object."""
    merged = adapted(checkpoint, adapter, with_tokenizer=True)
    return dataclasses.replace(merged, stop_ids=stop_ids_of(merged, merged.tokenizer))


def adapted(checkpoint: Checkpoint, adapter: Adapter, with_tokenizer: bool) -> Checkpoint:
    """The checkpoint with the adapter's weights, and the tokenizer and settings saved with them."""
    bits = checkpoint.usual_bits
    name = public_name(os.path.abspath(adapter.folder))  # noqa: PTH100 (It follows no link.)
    record = {"adapter": name, "base": f"{bits}-bit" if bits else "unquantised"}
    check_same_base(checkpoint, adapter)
    merged = _merge_weights(checkpoint, adapter)
    if with_tokenizer and (tokenizer := load_tokenizer(adapter.folder)):
        if beyond := pieces_without_rows(tokenizer, merged.config.vocab_size):
            raise GemmaJaxError(
                f"The tokenizer of the adapter {adapter.folder} has {tokenizer.vocab_size:,} "
                f"pieces, but the embedding has {merged.config.vocab_size:,} rows: none for "
                f"{first_few(beyond)}. Save the adapter again with save_embedding_layers=True."
            )
        ends = () if tokenizer.eos_id is None else (tokenizer.eos_id,)
        merged = dataclasses.replace(merged, tokenizer=tokenizer, stop_ids=merged.stop_ids + ends)
    generation = optional_json(adapter.folder / "generation_config.json")
    embedding_settings = merged.embedding_settings
    if merged.config.embedding_size:
        embedding_settings = embedding_settings.updated_from(adapter.folder)
    return dataclasses.replace(
        merged,
        stop_ids=(*merged.stop_ids, *hf_stop_ids({}, generation)),
        sampling=merged.sampling | hf_sampling(generation),
        embedding_settings=embedding_settings,
        origin=_with_tower_updates(merged.origin, adapter),
        history=(*merged.history, record),
        files=(*merged.files, adapter.folder),
        adapters=(*merged.adapters, adapter),
    )


def _with_tower_updates(origin: Origin, adapter: Adapter) -> Origin:
    """Keep what the adapter has for the towers, for an export to merge."""
    if not adapter.towers:
        return origin
    if origin.towers is None:
        if not adapter.modules:
            raise GemmaJaxError(
                f"The adapter {adapter.folder} has no tensors for a text model, and this model has "
                "no towers, so it matches nothing. Use the base that it was trained on"
                f"{adapter.base_hint}."
            )
        return dataclasses.replace(origin, skipped_towers=True)
    # A trainer may delete its checkpoints, so factors are read now. Whole tensors can be too large.
    modules = {key: _with_factors_read(module) for key, module in adapter.towers.items()}
    source = origin.towers
    if any(module.replacement for module in modules.values()):
        source = source.watching(adapter.folder / name for name in WEIGHT_FILES)
    kept = dataclasses.replace(adapter, modules={}, towers=modules)
    source = dataclasses.replace(source, adapters=(*source.adapters, kept))
    return dataclasses.replace(origin, towers=source)


def _with_factors_read(module: Module) -> Module:
    parts = module.parts
    for part in parts.keys() & {"a", "b", "magnitude"}:
        parts[part] = Tensor.from_array(parts[part].label, parts[part].whole())
    return Module(module.path, **parts)


def _merge_weights(checkpoint: Checkpoint, adapter: Adapter) -> Checkpoint:
    config = checkpoint.config
    untied = checkpoint.untied()
    before = untied.tensors
    modules = used_modules(config, adapter)
    ours = {name: modules.pop(plain_key(hf_module(config, name)), None) for name in before}
    if modules:
        raise GemmaJaxError(
            f"The adapter {adapter.folder} has tensors for {first_few(modules)}, which this model "
            f"({config.family}, {counted(config.num_layers, 'layer')}) doesn't have. Use the base "
            f"that it was trained on{adapter.base_hint}."
        )
    after = {}
    whole_reads = WholeReads(2)
    with parsing(adapter.folder):
        for name, tensor in before.items():
            tied_to = ours[_TIED_TO[name]] if config.tied_head and name in _TIED_TO else None
            spec, own = untied.specs[name], ours[name]
            if spec.role == "experts":
                shape = stored_shape(config, spec)
                after[name] = _changed_experts(shape, tensor, adapter, own, whole_reads)
            else:
                after[name] = changed_tensor(spec.role, tensor, adapter, own, tied_to, whole_reads)
        rows = _vocabulary_size(adapter, untied, after)
        check_coverage(adapter, untied)
    same_text = all(same_values(before[name], after[name], 1e-6) for name in before)
    if same_text and not any(map(_is_trained, adapter.towers.values())):
        warn(f"The adapter {adapter.folder} changes nothing. Was it saved before training?")
    old_peft = "peft_version" not in adapter.settings
    if old_peft and FAMILIES[config.family].old_peft_misses_embedding_scale:
        _refuse_old_embedding_scale(adapter.folder, ours["embedding"])
    tied = config.tied_head and same_values(after["embedding"], after["head"])
    if tied:
        del after["head"]
    config = dataclasses.replace(config, vocab_size=rows, tied_head=tied)
    # Merged weights are no longer on any grid of codes, and aren't put back on one unasked.
    return dataclasses.replace(checkpoint, config=config, tensors=after, quantize=None)


def _is_trained(module: Module) -> bool:
    """PEFT starts one of the two factors at zero."""
    if module.replacement:
        return True
    return all(factor and factor.whole().any() for factor in (module.a, module.b))


def changed_tensor(
    role: Role,
    base: Tensor,
    adapter: Adapter,
    own: Module | None,
    tied_to: Module | None,
    whole_reads: WholeReads,
) -> Tensor:
    """`tied_to` is the module that shares `own`'s matrix. Some of its changes reach both."""
    tensor = _replacement(adapter, own, tied_to) or base
    rows = tensor.shape[0] if role == "table" else base.shape[0]  # A vocabulary may be resized.
    _check_fit(adapter, tensor, (rows, *base.shape[1:]))
    if own and own.tokens:
        tensor = _with_tokens(tensor, adapter, own)
    elif tied_to and tied_to.tokens and tied_to.transposed:
        # The embedding's trained tokens reach the head, but the head's don't reach the embedding.
        tensor = _with_tokens(tensor, adapter, tied_to)
    if own and (own.a or own.b or own.magnitude):
        tensor = _with_lora(tensor, adapter, own, whole_reads)
    return base if tensor is base else _marked(tensor, base, adapter)


def _changed_experts(
    shape: tuple[int, ...], base: Tensor, adapter: Adapter, own: Module | None, cache: WholeReads
) -> Tensor:
    """In PEFT's layout, `a` is [expert * rank, in] and `b` is [out, rank * expert]."""
    if own is None:
        return base
    if own.replacement:
        return _marked(_check_fit(adapter, own.replacement, shape).as_matrix(), base, adapter)
    count, height, width = shape
    a, b = _factors(adapter, own, count * adapter.rank(own), height, width)
    scale = np.float32(adapter.scale(own))

    def factors() -> tuple[np.ndarray, np.ndarray]:
        left = b.whole().astype(np.float32).reshape(height, -1, count).transpose(2, 0, 1)
        right = a.whole().astype(np.float32).reshape(count, -1, width)
        return scale * left.reshape(count * height, -1), right

    def add(values: np.ndarray, rows: slice) -> np.ndarray:
        left, right = cache.get(a.label, factors)
        updates = [
            left[max(rows.start, expert * height) : min(rows.stop, (expert + 1) * height)]
            @ right[expert]
            for expert in range(rows.start // height, (rows.stop - 1) // height + 1)
        ]
        return values + np.concatenate(updates)

    return _marked(base.mapped(add), base, adapter)


def _marked(changed: Tensor, base: Tensor, adapter: Adapter) -> Tensor:
    label = f"{base.label}, merged with the adapter {adapter.folder},"
    return dataclasses.replace(changed, label=label, bits=None, base=base.base or base)


def _vocabulary_size(adapter: Adapter, untied: Checkpoint, after: dict[str, Tensor]) -> int:
    """Every table must have grown with the embedding."""
    rows = after["embedding"].shape[0]
    for name, (what, setting) in _OTHER_TABLES.items():
        by_token = name in after and untied.specs[name].axes[0] == "vocab"
        if by_token and after[name].shape[0] != rows:
            raise GemmaJaxError(
                f"The adapter {adapter.folder} leaves {rows:,} rows in the embedding but "
                f"{after[name].shape[0]:,} in {what}. Save it again with {setting}, or resize the "
                "base as it was for training and save that."
            )
    return rows


def _replacement(adapter: Adapter, own: Module | None, tied_to: Module | None) -> Tensor | None:
    """The whole matrix, if the adapter has one to put in the base's place."""
    if own and (own.replacement or own.original):
        return own.replacement or own.original
    if tied_to is None:
        return None
    return tied_to.original if is_copied(adapter.settings, tied_to.path) else tied_to.replacement


def _with_tokens(tensor: Tensor, adapter: Adapter, module: Module) -> Tensor:
    assert module.tokens
    indices = token_ids(adapter.settings, module.path)
    if not indices:
        raise GemmaJaxError(
            f"The adapter {adapter.folder} has {module.tokens.label}, but its config has no "
            "trainable_token_indices for it. Use the config that it was saved with."
        )
    ids = np.array([whole_number("A trainable token's index", i, 0) for i in indices])
    if ids.max() >= tensor.shape[0]:
        raise GemmaJaxError(
            f"The adapter {adapter.folder} trains token {ids.max():,}, but the model has "
            f"{tensor.shape[0]:,} rows. Save it again with save_embedding_layers=True."
        )
    trained = _check_fit(adapter, module.tokens, (len(ids), tensor.shape[1])).whole()

    def replace(values: np.ndarray, rows: slice) -> np.ndarray:
        inside = (rows.start <= ids) & (ids < rows.stop)
        values = values.copy()
        values[ids[inside] - rows.start] = trained[inside]
        return values

    return tensor.mapped(replace)


def _factors(
    adapter: Adapter, module: Module, rank: int, outputs: int, inputs: int
) -> tuple[Tensor, Tensor]:
    a, b, settings = module.a, module.b, adapter.settings
    if not a or not b or bool(module.magnitude) != bool(settings.get("use_dora")):
        raise GemmaJaxError(
            f"The adapter {adapter.folder} is incomplete: {module.path} needs lora_A, lora_B and, "
            "exactly if use_dora is set, lora_magnitude_vector. Save it again."
        )
    return _check_fit(adapter, a, (rank, inputs)), _check_fit(adapter, b, (outputs, rank))


def _with_lora(tensor: Tensor, adapter: Adapter, module: Module, whole_reads: WholeReads) -> Tensor:
    scale = np.float32(adapter.scale(module))
    outputs, inputs = tensor.shape[::-1] if module.transposed else tensor.shape
    a, b = _factors(adapter, module, adapter.rank(module), outputs, inputs)

    def factors() -> tuple[np.ndarray, np.ndarray]:
        left, right = (a.whole().T, b.whole().T) if module.transposed else (b.whole(), a.whole())
        return scale * left.astype(np.float32), np.ascontiguousarray(right, np.float32)

    def add(values: np.ndarray, rows: slice) -> np.ndarray:
        left, right = whole_reads.get(module.path, factors)
        update = left[rows] @ right
        return np.add(update, values, out=update)

    summed = tensor.mapped(add)
    if not module.magnitude:
        return summed
    magnitude = _check_fit(adapter, module.magnitude, (outputs,)).whole().astype(np.float32)

    @functools.cache
    def column_norms() -> np.ndarray:
        squares = (np.square(summed.read(r), dtype=np.float64).sum(0) for r in summed.blocks())
        return np.sqrt(sum(squares)).astype(np.float32)

    def rescale(values: np.ndarray, rows: slice) -> np.ndarray:
        if module.transposed:
            return values * (magnitude / column_norms())
        return values * (magnitude[rows] / np.linalg.norm(values, axis=1))[:, None]

    return summed.mapped(rescale)


def _check_fit(adapter: Adapter, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape != shape:
        raise GemmaJaxError(
            f"The adapter {adapter.folder} doesn't fit: {tensor.label} has shape "
            f"{list(tensor.shape)}, but this model and the adapter's config need {list(shape)}. "
            f"Use the base that it was trained on{adapter.base_hint}."
        )
    return tensor


def _refuse_old_embedding_scale(folder: Path, embedding: Module | None) -> None:
    if embedding and (embedding.a or embedding.tokens):
        raise GemmaJaxError(
            f"The adapter {folder} trains Gemma 3's embedding and is from a PEFT before 0.18, "
            "which left out the factor sqrt(width) there, so it wouldn't act as it did in "
            "training. Train it again with a newer PEFT. To apply it as today's PEFT does, add "
            '"peft_version": "0.18.0" to its adapter_config.json.'
        )
