"""Show the installation, the devices and a model's shape, without loading its weights."""

import argparse
import collections
import json
import platform
from pathlib import Path
from typing import Any

import jax

from gemma_jax import __version__
from gemma_jax.api.options import SourceOptions
from gemma_jax.checkpoints.resolve import open_checkpoint, read_config
from gemma_jax.cli import flags
from gemma_jax.config import ModelConfig, preset_names
from gemma_jax.devices import compile_cache
from gemma_jax.devices.diagnostics import unseen_accelerator
from gemma_jax.devices.placement import kernels_in_use
from gemma_jax.model.params import parameter_count
from gemma_jax.progress import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    about = "a preset, a folder, a file or a hub name (demo)"
    which.add_argument("source", nargs="?", metavar="MODEL", help=about)
    which.add_argument("--model", metavar="M", help="the same as MODEL")
    flags.add_flags(parser, SourceOptions, only=("config", "revision"))
    parser.add_argument("--json", action="store_true", help="print JSON, with the whole config")


def run(args: argparse.Namespace) -> None:
    source = args.source or args.model
    if source is None:
        note(flags.DEMO_NOTICE)
    config, stored = _read_model(source or "demo", config=args.config, revision=args.revision)
    model = {"model": source or "demo", "parameters": parameter_count(config), **stored}
    machine = installation() | {"presets": list(preset_names())}
    if args.json:
        print(json.dumps({**model, "config": config.to_dict(), **machine}, indent=2))
    else:
        print(_table(model | _shape(config)), _table(machine), sep="\n\n")


def installation() -> dict[str, object]:
    unseen = unseen_accelerator()
    return {
        "gemma_jax": __version__,
        "jax": jax.__version__,
        "python": platform.python_version(),
        **_devices(),
        **({"warning": unseen} if unseen else {}),
        "compiled_programs": compile_cache.folder() or "not kept",
    }


def _devices() -> dict[str, str]:
    try:
        kinds = collections.Counter(device.device_kind for device in jax.devices())
        devices = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
        return {"devices": devices, "kernels": kernels_in_use(jax.local_devices()[0])}
    except RuntimeError as error:  # JAX can't start.
        return {"devices": f"none: {error}", "kernels": "none"}


def _read_model(source: str, **options: Any) -> tuple[ModelConfig, dict[str, object]]:
    """The config, and what else a checkpoint on this machine can tell."""
    path = Path(source).expanduser()
    if source != "demo" and (not path.exists() or path.suffix.lower() == ".json"):
        return read_config(source, **options), {}
    checkpoint = open_checkpoint(source, **options)
    tokenizer, trained = checkpoint.tokenizer, checkpoint.base_precision
    precision = trained.quantize or trained.dtype
    return checkpoint.config, {
        "stored_as": checkpoint.quantize or checkpoint.stored_dtype,
        **({"base_in_training": precision} if trained.rounds else {}),
        "tokenizer_pieces": tokenizer.vocab_size if tokenizer else None,
        "chat_template": bool(tokenizer and tokenizer.chat_template),
        "stop_ids": list(checkpoint.stop_ids),
    }


def _shape(config: ModelConfig) -> dict[str, object]:
    local = config.layer_kinds.count("local")
    window = f", {local} of them local with a window of {config.window:,}" if local else ""
    heads = f"{config.num_heads} query, {config.num_kv_heads} key/value, of size {config.head_dim}"
    if config.global_head_dim or config.global_kv_heads:
        count = config.global_kv_heads or config.num_kv_heads
        size = config.global_head_dim or config.head_dim
        heads += f"; in global layers {count} key/value, of size {size}"
    return {
        "family": config.family,
        "layers": f"{config.num_layers}{window}",
        "width": f"{config.width:,}, feed-forward {config.mlp_width:,}",
        "heads": heads,
        **_gemma4_shape(config),
        "vocabulary": config.vocab_size,
        "context": config.context_length,
        **({"embedding_size": config.embedding_size} if config.embedding_size else {}),
    }


def _gemma4_shape(config: ModelConfig) -> dict[str, str]:
    parts = {}
    if config.shared_layers:
        width = config.layers[-1].mlp_width
        parts["shared_keys"] = f"in the last {config.shared_layers} layers, feed-forward {width:,}"
    if config.layer_input_width:
        parts["per-layer_inputs"] = f"of width {config.layer_input_width:,}"
    if config.num_experts:
        chosen = f"{config.experts_per_token} of {config.num_experts} for each token"
        parts["experts"] = f"{chosen}, feed-forward {config.expert_width:,}"
    return parts


def _table(rows: dict[str, object]) -> str:
    return "\n".join(f"{name.replace('_', ' '):19}{_cell(value)}" for name, value in rows.items())


def _cell(value: object) -> str:
    if value is None:
        return "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return f"{value:,}" if isinstance(value, int) else str(value)
