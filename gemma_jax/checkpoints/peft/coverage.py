"""Whether an adapter's file holds what its config says was trained."""

from typing import Any

from gemma_jax.checkpoints.checkpoint import Checkpoint, first_few
from gemma_jax.checkpoints.formats.names import hf_module, is_unused, plain_key
from gemma_jax.checkpoints.peft.names import SETTINGS
from gemma_jax.checkpoints.peft.read import Adapter, Module
from gemma_jax.checkpoints.peft.settings import is_copied, is_targeted, is_targeted_parameter
from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError
from gemma_jax.ops.weights import Role

# A multimodal model's layers, in transformers 4 and 5. A config may be older than its tensors.
_MULTIMODAL_ROOTS = ("language_model.model.", "model.language_model.")


def used_modules(config: ModelConfig, adapter: Adapter) -> dict[str, Module]:
    """Without those on the keys and values of layers that share another's.

    Early releases of transformers built them, so PEFT wrapped them. Nothing should have moved them.
    """
    unused = {key: module for key, module in adapter.modules.items() if is_unused(config, key)}
    if trained := [key for key, module in unused.items() if module.b and module.b.whole().any()]:
        raise GemmaJaxError(
            f"The adapter {adapter.folder} has trained factors for {first_few(trained)}, though "
            "those layers read another's keys and values. It was probably trained by a "
            "transformers that shared keys only through the cache, so it wouldn't act as it did in "
            "training. Train it again, or drop those factors by merging it with PEFT's "
            "merge_and_unload()."
        )
    return {key: module for key, module in adapter.modules.items() if key not in unused}


def check_coverage(adapter: Adapter, base: Checkpoint) -> None:
    settings = adapter.settings
    multimodal = any("language_model." in module.path for module in adapter.modules.values())
    roots = _MULTIMODAL_ROOTS if multimodal else ("model.",)
    absent, untargeted = [], []
    for spec in base.specs.values():
        name = plain_key(hf_module(base.config, spec.name))
        module = adapter.modules.get(name, Module(name))
        paths = [module.path, *(root + name for root in roots)]
        parents = [path.rpartition(".")[0] for path in paths]
        if any(is_copied(settings, path) for path in paths + parents):
            if not module.replacement:
                absent.append(name)
        elif spec.role in ("matrix", "router") and settings.get("target_modules"):
            targeted = any(is_targeted(settings, path) for path in paths)
            if targeted and not module.a:
                absent.append(name)
            if module.a and not targeted:
                untargeted.append(name)
        elif not module.a and any(_needs_factors(settings, spec.role, path) for path in paths):
            absent.append(name)
    has_tokens = any(module.tokens for module in adapter.modules.values())
    if settings.get("trainable_token_indices") and not has_tokens:
        absent.append("trainable_token_indices")
    if absent:
        raise GemmaJaxError(
            f"The adapter {adapter.folder} has no tensors for {first_few(absent)}, which its "
            f"{SETTINGS} says were trained. Save it again whole, and use the base that it was "
            f"trained on{adapter.base_hint}. If only a part is meant, make that file list only "
            "that part, in target_modules, layers_to_transform or modules_to_save."
        )
    if untargeted:
        raise GemmaJaxError(
            f"The adapter {adapter.folder} has tensors for {first_few(untargeted)}, which its "
            f"{SETTINGS} doesn't target. Use the config that it was saved with, or add them to "
            "its target_modules."
        )


def _needs_factors(settings: dict[str, Any], role: Role, path: str) -> bool:
    """For the experts and the tables, which "all-linear" leaves out."""
    if role == "experts":
        return is_targeted_parameter(settings, path)
    # With ensure_weight_tying, one of the embedding and the head stands for both.
    if role != "table" or settings.get("ensure_weight_tying"):
        return False
    return isinstance(settings.get("target_modules"), list) and is_targeted(settings, path)
