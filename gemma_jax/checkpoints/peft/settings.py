"""adapter_config.json: what we act on, what can't matter, and which modules it says it changes."""

import re
from pathlib import Path
from types import UnionType
from typing import Any

from gemma_jax.checkpoints.files import read_json
from gemma_jax.checkpoints.peft.experts import PARAMETERS
from gemma_jax.checkpoints.peft.names import SETTINGS
from gemma_jax.checkpoints.settings import check_settings
from gemma_jax.checkpoints.signs import refuse_known
from gemma_jax.errors import GemmaJaxError

_READ: dict[str, type | UnionType] = {
    "peft_type": str,
    "base_model_name_or_path": str,
    "revision": str,
    "r": int,
    "lora_alpha": int | float,
    "use_rslora": bool,
    "use_dora": bool,
    "rank_pattern": dict,
    "alpha_pattern": dict,
    "init_lora_weights": bool | str,
    "target_modules": list | str,
    "target_parameters": list,
    "exclude_modules": list | str,
    "layers_to_transform": list | int,
    "modules_to_save": list,
    "trainable_token_indices": list | dict,
    "token_indices": list,
}
_HARMLESS = {
    "for training or loading": """
        task_type auto_mapping inference_mode lora_dropout runtime_config merge_weights
        init_weights eva_config loraplus_lr_ratio
    """,
    "shown by the tensors": """
        bias layers_pattern ensure_weight_tying modules_to_tie target_modules_to_tie velora_config
        monteclora_config
    """,
    "of use only with a setting that is refused": """
        loftq_config corda_config astra_config lora_ga_config qalora_group_size megatron_core
    """,
    "switched off by PEFT for these layers": "fan_in_fan_out",
}
_TYPES = ("LORA", "TRAINABLE_TOKENS")
_STARTS_THAT_KEEP_THE_BASE = (
    "true",
    "false",
    "none",
    "gaussian",
    "eva",
    "orthogonal",
    "mica",
    "nora",
)
_STARTS_THAT_CHANGE_IT = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_WAY = "Merge it with PEFT's merge_and_unload(), and load the result."


def read_settings(folder: Path) -> dict[str, Any]:
    settings = read_json(folder / SETTINGS)
    refuse_known(folder, "field", settings)
    kind = str(settings.get("peft_type", "LORA"))
    if kind.upper() not in _TYPES:
        raise GemmaJaxError(
            f"The adapter {folder} sets peft_type to {kind!r:.100}. Only LoRA, rsLoRA, DoRA and "
            f"trainable tokens can be merged here. {_WAY}"
        )
    harmless = " ".join(_HARMLESS.values()).split()
    check_settings(folder / SETTINGS, settings, _READ, harmless, _WAY)
    for target in settings.get("target_parameters") or []:
        if not str(target).endswith(PARAMETERS):
            raise GemmaJaxError(
                f"The adapter {folder} sets target_parameters to {target!r:.100}. Of those, only "
                f"the experts' {' and '.join(PARAMETERS)} can be merged here. {_WAY}"
            )
    start = str(settings.get("init_lora_weights")).lower()
    if start.startswith(_STARTS_THAT_CHANGE_IT):
        raise GemmaJaxError(
            f"The adapter {folder} was initialised with {start}, which changes the base's weights, "
            "so merging it into the stock base would be wrong. Save it as a plain LoRA (PEFT's "
            "path_initial_model_for_weight_conversion), or merge it in PEFT."
        )
    if start not in _STARTS_THAT_KEEP_THE_BASE:
        raise GemmaJaxError(
            f"The adapter {folder} sets init_lora_weights to {start!r:.100}. We don't know whether "
            f"that leaves the base's weights as they were. {_WAY}"
        )
    return settings


def token_ids(settings: dict[str, Any], path: str) -> list[Any]:
    """The rows that a module's trained tokens replace. A tied head has the embedding's."""
    indices = settings.get("trainable_token_indices") or settings.get("token_indices") or []
    if not isinstance(indices, dict):
        return indices
    own = [ids for name, ids in indices.items() if path.endswith(name)]
    shared = [ids for name, ids in indices.items() if name.endswith("embed_tokens")]
    return next(iter(own + shared), [])


def is_copied(settings: dict[str, Any], path: str) -> bool:
    """Whether PEFT trains a copy of the module, leaving a matrix that it shares as it was."""
    return _matches(settings.get("modules_to_save") or [], path)


def is_targeted(settings: dict[str, Any], path: str) -> bool:
    """Whether PEFT gives a layer's projection LoRA factors. Only Gemma's and Llama's paths."""
    targets = settings["target_modules"]
    if _matches(settings.get("exclude_modules") or [], path):
        return False
    if isinstance(targets, str):
        return targets.lower() == "all-linear" or _matches(targets, path)
    layers = settings.get("layers_to_transform")
    if layers in (None, []) or path in targets:
        return _matches(targets, path)
    layers = layers if isinstance(layers, list) else [layers]
    return _matches(targets, path) and any(f"layers.{index}." in path for index in layers)


def is_targeted_parameter(settings: dict[str, Any], path: str) -> bool:
    return _matches(settings.get("target_parameters") or [], path)


def _matches(names: str | list[str], path: str) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, path))
    return any(f".{path}".endswith(f".{name}") for name in names)
