"""Gemma in pure-functional JAX."""

from gemma_jax.api import Model, load
from gemma_jax.chat import Chat
from gemma_jax.config import ModelConfig
from gemma_jax.decode.scoring import Score
from gemma_jax.errors import GemmaJaxError
from gemma_jax.generation import Completion
from gemma_jax.model.cache import init_cache
from gemma_jax.model.forward import forward
from gemma_jax.model.params import init_params

__all__ = [
    "Chat",
    "Completion",
    "GemmaJaxError",
    "Model",
    "ModelConfig",
    "Score",
    "forward",
    "init_cache",
    "init_params",
    "load",
]
