"""An adapter's settings: adapter_config.json, the modules it selects, and the base's precision.

The precision that the base had in training is in the metadata of the adapter's safetensors file.
PEFT warns of an unknown key in its config, where it would also outlive the tensors it describes.
"""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemma_jax.checkpoints.files import (
    BOOLEAN,
    INTEGER,
    LIST,
    MAX_JSON_BYTES,
    NUMBER,
    OBJECT,
    TEXT,
    check_settings,
    file_kind,
    first_bytes,
    parsing,
    read_json,
)
from gemma_jax.checkpoints.tensor_names import unwrapped
from gemma_jax.checkpoints.unsupported import refuse_known
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.ops.quantize import MODES

SETTINGS = "adapter_config.json"
SAFETENSORS = "adapter_model.safetensors"
WEIGHT_FILES = (SAFETENSORS, "adapter_model.bin")

# A layer's projections: our name, and the one in `target_modules`.
LORA_MODULES = {
    "attention.query": "q_proj",
    "attention.key": "k_proj",
    "attention.value": "v_proj",
    "attention.output": "o_proj",
    "mlp.gate": "gate_proj",
    "mlp.up": "up_proj",
    "mlp.down": "down_proj",
}
# The other matrices of Gemma 4's small sizes.
LAYER_INPUT_MODULES = {
    "layer_input.gate": "per_layer_input_gate",
    "layer_input.output": "per_layer_projection",
    "layer_inputs.projection": "per_layer_model_projection",
}

_PREFIX = "base_model.model."
_INNER = r"(token_adapter\.)?(base_layer\.)?"
# A key's ending, and the part of a module that it holds. A raw state dict also has ".default".
_ENDINGS = {
    r"lora_(embedding_)?A(\.default)?(\.weight)?": "a",
    r"lora_(embedding_)?B(\.default)?(\.weight)?": "b",
    r"lora_magnitude_vector(\.default)?(\.weight)?": "magnitude",
    r"(token_adapter\.)?trainable_tokens_delta(\.default)?": "tokens",
    rf"{_INNER}original_module\.weight": "original",
    rf"{_INNER}(modules_to_save\.(default\.)?)?weight": "replacement",
}
_PEFT_WRAPPERS = re.compile(r"\b(base_layer|original_module|modules_to_save(\.default)?)\.")
# Parameters that are no module's weight. `modules_to_save` copies them with their module.
_BARE = re.compile(r".+\.(router\.(per_expert_)?scale|experts\.(gate_up|down)_proj)")

TRAINING_RECORD = "training.json"  # Where 0.1.0 and 0.2.0 recorded the base's precision.

# The settings that leave out some of the modules that `target_modules` names.
NARROWING = ("exclude_modules", "layers_to_transform", "layers_pattern")

_METADATA_PREFIX = "gemma_jax_base_"

_READ = {
    "peft_type": TEXT,
    "base_model_name_or_path": TEXT,
    "revision": TEXT,
    "r": INTEGER,
    "lora_alpha": NUMBER,
    "use_rslora": BOOLEAN,
    "use_dora": BOOLEAN,
    "rank_pattern": OBJECT,
    "alpha_pattern": OBJECT,
    "init_lora_weights": BOOLEAN.or_else(TEXT),
    "target_modules": LIST.or_else(TEXT),
    "target_parameters": LIST,
    "exclude_modules": LIST.or_else(TEXT),
    "layers_to_transform": LIST.or_else(INTEGER),
    "modules_to_save": LIST,
    "trainable_token_indices": LIST.or_else(OBJECT),
    "token_indices": LIST,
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
_INITS_THAT_KEEP_THE_BASE = (
    "true",
    "false",
    "none",
    "gaussian",
    "eva",
    "orthogonal",
    "mica",
    "nora",
)
_INITS_THAT_CHANGE_IT = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_HINT = "Merge it with PEFT's merge_and_unload(), and load the result."

# PEFT reaches Gemma 4's experts with `target_parameters`. Their matrices are parameters of one
# module, which it wraps once for each, in this order. The keys show only how deep a wrapper lies:
# "experts" is the outer one, and "experts.base_layer" the inner.
_EXPERTS = ("gate_up_proj", "down_proj")
_EXPERTS_WRAPPER = re.compile(r"(.*\.experts)((?:\.base_layer)*)")


def split_key(key: str) -> tuple[str, str | None]:
    """A tensor's module, and which part of it the tensor is, if it is one that we know."""
    key = unwrapped(key).removeprefix(_PREFIX)
    for ending, part in _ENDINGS.items():
        if match := re.fullmatch(rf"(.+?)\.{ending}", key):
            return match[1], part
    return key, "replacement" if _BARE.fullmatch(key) else None


def split_tower_key(key: str) -> tuple[str, str]:
    """As `split_key`, but a whole tensor may be any parameter, so its path is its own key."""
    path, part = split_key(key)
    if part in ("a", "b", "magnitude"):
        return path, part
    key = unwrapped(key).removeprefix(_PREFIX)
    part = "original" if ".original_module." in key else "replacement"
    return _PEFT_WRAPPERS.sub("", key), part


@dataclass(frozen=True)
class Precision:
    """Values of `load`'s options. The default leaves a base as it is stored."""

    dtype: str = "float32"
    quantize: str | None = None
    legacy_int4: bool = False  # Rounded as 0.1.0 and 0.2.0 did, with no search for a 4-bit grid.

    @property
    def rounds(self) -> bool:
        return self != Precision()

    def metadata(self) -> dict[str, str]:
        fields = {"dtype": self.dtype, "quantize": self.quantize or "none"}
        if self.legacy_int4:
            fields["legacy_int4"] = "true"
        return {_METADATA_PREFIX + key: value for key, value in fields.items()}

    def or_given(self, dtype: str, quantize: str | None) -> tuple[str, str | None]:
        """The options, with these in place of any that the user left open."""
        # Float32 is only what a CPU chose. An accelerator still computes in bfloat16.
        if dtype == "auto" and self.dtype == "bfloat16":
            dtype = self.dtype
        return dtype, quantize or self.quantize


def read_precision(weights: Path) -> Precision | None:
    """Read it from an adapter's file of weights. It is None if another program trained that."""
    import safetensors

    if file_kind(weights) != "safetensors":
        return None
    with safetensors.safe_open(weights, "numpy") as file:
        metadata = file.metadata() or {}
    if f"{_METADATA_PREFIX}dtype" in metadata:
        fields = {key.removeprefix(_METADATA_PREFIX): value for key, value in metadata.items()}
        return _checked(weights, fields, legacy=fields.get("legacy_int4") == "true")
    record = weights.with_name(TRAINING_RECORD)
    # A user's own data may have that name too.
    if record.is_file() and b'"quantize"' in first_bytes(record, MAX_JSON_BYTES):
        with parsing(record):
            settings = read_json(record).get("settings")
            return _checked(record, settings, legacy=True) if settings else None
    return None


def _checked(path: Path, fields: Mapping[str, Any], legacy: bool) -> Precision:
    dtype, quantize = fields.get("dtype"), fields.get("quantize")
    if dtype not in ("float32", "bfloat16") or quantize not in (None, "none", *MODES):
        raise GemmaJaxError(
            f"{path} says that the adapter's base had dtype {dtype!r:.40} and quantize "
            f"{quantize!r:.40}, which this gemma-jax doesn't know. Upgrade it."
        )
    return Precision(dtype, None if quantize == "none" else quantize, legacy and quantize == "int4")


def check_quantize(folder: Path, trained: Precision | None, quantize: str | None) -> None:
    """`quantize` is that of the base which the adapter in `folder` is about to go on."""
    if trained and trained.quantize not in (None, quantize):
        raise GemmaJaxError(
            f"The adapter {folder} was trained on an {trained.quantize} base, and would be another "
            f"model on an {quantize or 'unquantised'} one. Load the base with ",
            Option("quantize", trained.quantize),
            ", or load the adapter itself with no option.",
        )


def read_settings(folder: Path) -> dict[str, Any]:
    settings = read_json(folder / SETTINGS)
    refuse_known(folder, "field", settings)
    kind = str(settings.get("peft_type", "LORA"))
    if kind.upper() not in _TYPES:
        raise GemmaJaxError(
            f"The adapter {folder} sets peft_type to {kind!r:.100}. Only LoRA, rsLoRA, DoRA and "
            f"trainable tokens can be merged here. {_HINT}"
        )
    harmless = " ".join(_HARMLESS.values()).split()
    check_settings(folder / SETTINGS, settings, _READ, harmless, _HINT)
    for target in settings.get("target_parameters") or []:
        if not str(target).endswith(_EXPERTS):
            raise GemmaJaxError(
                f"The adapter {folder} sets target_parameters to {target!r:.100}. Of those, only "
                f"the experts' {' and '.join(_EXPERTS)} can be merged here. {_HINT}"
            )
    init = str(settings.get("init_lora_weights")).lower()
    if init.startswith(_INITS_THAT_CHANGE_IT):
        raise GemmaJaxError(
            f"The adapter {folder} was initialised with {init}, which changes the base's weights, "
            "so merging it into the stock base would be wrong. Save it as a plain LoRA (PEFT's "
            "path_initial_model_for_weight_conversion), or merge it in PEFT."
        )
    if init not in _INITS_THAT_KEEP_THE_BASE:
        raise GemmaJaxError(
            f"The adapter {folder} sets init_lora_weights to {init!r:.100}. We don't know whether "
            f"that leaves the base's weights as they were. {_HINT}"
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
    return matches(settings.get("modules_to_save") or [], path)


def is_targeted(settings: dict[str, Any], path: str) -> bool:
    """Whether PEFT gives a projection LoRA factors. It knows only Gemma's and Llama's paths."""
    targets = settings["target_modules"]
    if matches(settings.get("exclude_modules") or [], path):
        return False
    if isinstance(targets, str):
        return targets.lower() == "all-linear" or matches(targets, path)
    layers = settings.get("layers_to_transform")
    if layers in (None, []) or path in targets:
        return matches(targets, path)
    layers = layers if isinstance(layers, list) else [layers]
    return matches(targets, path) and any(f"layers.{index}." in path for index in layers)


def matches(names: str | list[str], path: str) -> bool:
    """As PEFT selects modules: by a regular expression, or by a list of endings."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, path))
    return any(f".{path}".endswith(f".{name}") for name in names)


def parameter_path(path: str, targets: list[str]) -> str:
    """The experts' parameter that the wrapper at `path` adapts. Any other path stays as it is."""
    if not (match := _EXPERTS_WRAPPER.fullmatch(path)):
        return path
    endings = tuple(f".{target}" for target in targets)
    paths = [f"{match[1]}.{name}" for name in reversed(_EXPERTS)]
    outer_first = [each for each in paths if f".{each}".endswith(endings)]
    depth = match[2].count(".")
    return outer_first[depth] if depth < len(outer_first) else path


def wrapper_path(path: str, adapted: Container[str]) -> str:
    """The reverse of `parameter_path`, given the paths of all that is adapted."""
    module, _, name = path.rpartition(".")
    is_inner = name == _EXPERTS[0] and f"{module}.{_EXPERTS[1]}" in adapted
    return f"{module}.base_layer" if is_inner else module
