"""Several processes that run one program. With only one, each function does the obvious thing.

In JAX 0.12, CPUs that reach a collective from different lines hang, so all must make the same call.
"""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gemma_jax.errors import GemmaJaxError


def several() -> bool:
    return jax.process_count() > 1


def is_leader() -> bool:
    """Whether this is the process that prints, writes files and decides for all."""
    return jax.process_index() == 0


def from_leader(value: Any) -> Any:
    """The leader's `value`, which must be plain JSON data, in every process."""
    if not several():
        return value
    from jax.experimental.multihost_utils import broadcast_one_to_all

    data = json.dumps(value if is_leader() else None).encode()
    length = int(broadcast_one_to_all(np.int32(len(data))))
    size = max(1024, 1 << length.bit_length())  # Each size compiles a program.
    padded = np.frombuffer(data.ljust(size), np.uint8)
    return json.loads(np.asarray(broadcast_one_to_all(padded), np.uint8).tobytes())


def on_leader(action: Callable[[], object], purpose: str) -> None:
    """The leader acts while the others wait. If it fails, they all do."""
    if several():
        from jax.experimental.multihost_utils import sync_global_devices

        sync_global_devices("before")
    failed = True
    try:
        if is_leader():
            action()
        failed = False
    finally:
        failed = from_leader(failed)
    if failed:
        raise GemmaJaxError(f"Process 0 could not {purpose}. Its own error has the cause.")


def gather(array: jax.Array) -> np.ndarray:
    """The whole of an array whose shards lie in several processes, on every host."""
    from jax.experimental.multihost_utils import process_allgather

    return process_allgather(array, tiled=True)
