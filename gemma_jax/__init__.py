"""Gemma in pure-functional JAX."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.3.0"

# Each name is imported on first use. The command can then answer Ctrl-C before JAX has loaded, and
# only training brings optax and Orbax with it.
_MODULE_OF = {
    "Cache": "model.cache",
    "CancelledError": "errors",
    "Chat": "api.chat",
    "Completion": "api.outputs",
    "ContextLengthError": "errors",
    "Delta": "api.outputs",
    "Engine": "api.engine",
    "EngineError": "errors",
    "Evaluation": "train.objectives.base",
    "Finetuned": "train.loop",
    "GemmaJaxError": "errors",
    "GemmaJaxWarning": "errors",
    "Inspection": "api.inspection",
    "Model": "api.model",
    "ModelConfig": "config",
    "NonFiniteError": "errors",
    "Params": "model.params",
    "ReplyStream": "api.outputs",
    "Report": "verification.report",
    "Request": "api.request",
    "Samples": "model.sample",
    "Score": "api.outputs",
    "Tokenizer": "text.tokenizer",
    "convert": "conversion",
    "finetune": "train.finetune",
    "forward": "model.forward",
    "init_cache": "model.cache",
    "init_params": "model.params",
    "inspect": "api.inspection",
    "load": "api.load",
    "param_shardings": "model.params",
    "sample": "model.sample",
    "token_logprobs": "model.logprobs",
    "trace": "model.forward",
    "verify": "verification.run",
}

__all__ = list(_MODULE_OF)

if TYPE_CHECKING:
    from gemma_jax.api.chat import Chat as Chat
    from gemma_jax.api.engine import Engine as Engine
    from gemma_jax.api.inspection import Inspection as Inspection
    from gemma_jax.api.inspection import inspect as inspect
    from gemma_jax.api.load import load as load
    from gemma_jax.api.model import Model as Model
    from gemma_jax.api.outputs import Completion as Completion
    from gemma_jax.api.outputs import Delta as Delta
    from gemma_jax.api.outputs import ReplyStream as ReplyStream
    from gemma_jax.api.outputs import Score as Score
    from gemma_jax.api.request import Request as Request
    from gemma_jax.config import ModelConfig as ModelConfig
    from gemma_jax.conversion import convert as convert
    from gemma_jax.errors import CancelledError as CancelledError
    from gemma_jax.errors import ContextLengthError as ContextLengthError
    from gemma_jax.errors import EngineError as EngineError
    from gemma_jax.errors import GemmaJaxError as GemmaJaxError
    from gemma_jax.errors import GemmaJaxWarning as GemmaJaxWarning
    from gemma_jax.errors import NonFiniteError as NonFiniteError
    from gemma_jax.model.cache import Cache as Cache
    from gemma_jax.model.cache import init_cache as init_cache
    from gemma_jax.model.forward import forward as forward
    from gemma_jax.model.forward import trace as trace
    from gemma_jax.model.logprobs import token_logprobs as token_logprobs
    from gemma_jax.model.params import Params as Params
    from gemma_jax.model.params import init_params as init_params
    from gemma_jax.model.params import param_shardings as param_shardings
    from gemma_jax.model.sample import Samples as Samples
    from gemma_jax.model.sample import sample as sample
    from gemma_jax.text.tokenizer import Tokenizer as Tokenizer
    from gemma_jax.train.finetune import finetune as finetune
    from gemma_jax.train.loop import Finetuned as Finetuned
    from gemma_jax.train.objectives.base import Evaluation as Evaluation
    from gemma_jax.verification.report import Report as Report
    from gemma_jax.verification.run import verify as verify
else:  # A type checker that saw this function would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'gemma_jax' has no attribute {name!r}")
        return getattr(importlib.import_module(f"gemma_jax.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
