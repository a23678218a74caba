"""Gemma in pure-functional JAX."""

import importlib
from typing import TYPE_CHECKING

# Each name is imported on first use. The command can then answer Ctrl-C before JAX has loaded, and
# only training brings optax and Orbax with it.
_MODULE_OF = {
    "Chat": "api.chat",
    "Completion": "api.outputs",
    "Engine": "api.engine",
    "GemmaJaxError": "errors",
    "Model": "api.model",
    "ModelConfig": "config",
    "Score": "api.outputs",
    "convert": "checkpoints",
    "finetune": "train.finetune",
    "forward": "model.forward",
    "init_cache": "model.cache",
    "init_params": "model.params",
    "inspect": "api.inspection",
    "load": "api.load",
    "trace": "model.forward",
    "verify": "verification",
}

__all__ = [
    "Chat",
    "Completion",
    "Engine",
    "GemmaJaxError",
    "Model",
    "ModelConfig",
    "Score",
    "convert",
    "finetune",
    "forward",
    "init_cache",
    "init_params",
    "inspect",
    "load",
    "trace",
    "verify",
]

if TYPE_CHECKING:
    from gemma_jax.api.chat import Chat
    from gemma_jax.api.engine import Engine
    from gemma_jax.api.inspection import inspect
    from gemma_jax.api.load import load
    from gemma_jax.api.model import Model
    from gemma_jax.api.outputs import Completion, Score
    from gemma_jax.checkpoints import convert
    from gemma_jax.config import ModelConfig
    from gemma_jax.errors import GemmaJaxError
    from gemma_jax.model.cache import init_cache
    from gemma_jax.model.forward import forward, trace
    from gemma_jax.model.params import init_params
    from gemma_jax.train.finetune import finetune
    from gemma_jax.verification import verify
else:  # A type checker that saw this function would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'gemma_jax' has no attribute {name!r}")
        return getattr(importlib.import_module(f"gemma_jax.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
