"""Our own format: gemma_jax.json, the tokenizer's files, and an Orbax checkpoint in params/."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gemma_jax.checkpoints.checkpoint import Checkpoint, assemble
from gemma_jax.checkpoints.files import named_by, parsing, read_json, write_json
from gemma_jax.checkpoints.orbax.arrays import Arrays, write_arrays
from gemma_jax.checkpoints.stream import Block, abstract_weight, leaf_rows
from gemma_jax.checkpoints.tensor import FLOAT32, Tensor
from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError, whole_number
from gemma_jax.ops.quantize import check_mode
from gemma_jax.ops.weights import Int4, Int8

MANIFEST = "gemma_jax.json"
VERSION = 1

_LEAVES = (".codes", ".scales", ".zeros", ".order")


def read_manifest(path: Path) -> dict[str, Any]:
    manifest = read_json(path)
    version = whole_number(f"format_version in {path}", manifest.get("format_version"), 1)
    if version > VERSION:
        raise GemmaJaxError(
            f"{path.parent} is in format version {version}, but this gemma-jax reads only up to "
            f"{VERSION}. Upgrade gemma-jax."
        )
    return manifest


def read_native(folder: Path, given: ModelConfig | None) -> Checkpoint:
    manifest = read_manifest(folder / MANIFEST)
    read_json(folder / "params" / "_METADATA")  # Without it, a missing chunk would read as zeros.
    arrays = Arrays(folder / "params")
    with parsing(folder / MANIFEST), named_by({}):
        config = given or ModelConfig.from_dict(manifest["config"])
    with parsing(folder):
        check_mode(manifest["quantize"])
        weights: dict[str, dict[str, Tensor]] = {}
        for key in manifest["arrays"]:
            name, leaf = key, ""
            if key.endswith(_LEAVES):
                name, _, leaf = key.rpartition(".")
            weights.setdefault(name, {})[leaf] = arrays.tensor(key)
        found = {name: _weight(leaves) for name, leaves in weights.items()}
        return dataclasses.replace(
            assemble(config, found, lambda name: name),
            stop_ids=tuple(whole_number("A stop id", i, 0) for i in manifest["stop_ids"]),
            quantize=manifest["quantize"],
            history=tuple(manifest["history"]),
            sampling=dict(manifest.get("sampling", {})),
        )


def _weight(leaves: dict[str, Any]) -> Tensor:
    """One tensor from the arrays of its leaves. A dense weight's only leaf has no name."""
    if "" in leaves:
        return leaves[""]
    codes, scales, zeros, order = leaves["codes"], leaves["scales"], None, None
    stored: Any  # A weight whose leaves haven't been read.
    if codes.dtype == np.int8:
        mode, shape = "int8", codes.shape
        stored = Int8(codes, scales.expect(shape[0], 1), FLOAT32)
    else:
        height, groups, group_bytes = codes.expect(*codes.shape, dtype=np.uint8).shape
        mode, shape = "int4", (height, groups * group_bytes * 2)
        if "zeros" in leaves:
            zeros = leaves["zeros"].expect(height, groups)
        if "order" in leaves:
            order = leaves["order"].expect(shape[1]).whole()
        stored = Int4(codes, scales.expect(height, groups), zeros, order, FLOAT32)
    return Tensor.from_codes(
        codes.label, shape, mode, lambda rows: stored.map_rows(lambda leaf: leaf.read(rows))
    )


def write_native(
    folder: Path, checkpoint: Checkpoint, quantize: str | None, blocks: Iterable[Block]
) -> None:
    if checkpoint.tokenizer:
        for file, data in checkpoint.tokenizer.files().items():
            (folder / file).write_bytes(data)
    names: dict[str, None] = {}

    def leaves() -> Iterable[Any]:
        for name, rows, block in blocks:
            whole = jax.tree.leaves_with_path(abstract_weight(checkpoint.tensors[name], block))
            for (path, leaf), (at, values) in zip(whole, leaf_rows(block, rows), strict=True):
                key = name + jax.tree_util.keystr(path)
                if at is rows or key not in names:
                    names[key] = None
                    yield key, leaf.shape, at, values

    write_arrays(folder / "params", leaves())
    manifest = {
        "format_version": VERSION,
        "config": checkpoint.config.to_dict(),
        "quantize": quantize,
        "stop_ids": checkpoint.stop_ids,
        "history": checkpoint.history,
        "arrays": list(names),
    }
    if checkpoint.sampling:
        manifest["sampling"] = checkpoint.sampling
    write_json(folder / MANIFEST, manifest)
