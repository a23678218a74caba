"""The server's flags, and the limits on one request. This module imports without the extra."""

import math
from dataclasses import dataclass

from gemma_jax.option_table import OptionTable, option

KEY_VARIABLE = "GEMMA_JAX_API_KEY"

MAX_BODY_BYTES = 16 << 20
# Strings, lists and objects in a body. Parsed, each takes up to 20 times the bytes of its text.
MAX_BODY_VALUES = 250_000
MAX_BODY_DEPTH = 128  # Room for the deepest schema, and far from Python's limit of recursion.
MAX_SALT_CHARACTERS = 1000
MAX_SEQUENCES = 1024  # Prompts times samples.
MAX_LOGPROBS = 4_000_000  # In one reply. Each takes about 100 bytes until it is sent.
MAX_STOP_CHARACTERS = 1000
# For each token of the context. Text has about 4, so more is refused before it is tokenised.
MAX_CHARACTERS_PER_TOKEN = 32
# By option: its largest value or length. Each costs time on the engine's thread, which all share.
OPTION_LIMITS = {
    "num_return": 128,
    "num_beams": 16,
    "top_logprobs": 32,
    "stop": 64,
    "logit_bias": 1024,
}


@dataclass(frozen=True, kw_only=True)
class ServerOptions(OptionTable):
    host: str = option("127.0.0.1", str, "the address to listen on")
    port: int = option(8000, int, "0 takes a free one", high=65535)
    api_key: str | None = option(
        None, str, f"the key that clients must send (default: ${KEY_VARIABLE})", metavar="K"
    )
    no_api_key: bool = option(False, bool, "listen beyond loopback with no key, and make none")
    name: str | None = option(None, str, "the model's name in requests (default: as in --model)")
    lora: tuple[str, ...] = option(
        (), object, "an adapter that requests can name", repeatable=True, metavar="NAME=PATH"
    )
    allow_host: tuple[str, ...] = option(
        (), object, "another name that the server is reached by", repeatable=True, metavar="NAME"
    )
    allow_origin: tuple[str, ...] = option(
        (), object, "a web page's origin that may call it", repeatable=True, metavar="URL"
    )
    max_queue: int = option(2048, int, "the most sequences that may wait", low=1)
    pool_tokens: int = option(
        1024, int, "keep the KV cache allocated for sequences of N tokens, or 0"
    )
    warm_up: float | None = option(
        None, float, "the most seconds to compile at the start (default: no limit)", metavar="S"
    )
    grace: float = option(
        8.0, float, "seconds that requests get to finish after SIGTERM", high=86400, metavar="S"
    )

    @property
    def warm_up_seconds(self) -> float:
        return math.inf if self.warm_up is None else self.warm_up
