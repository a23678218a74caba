"""Timing of generation, by one method for every engine."""

import math
import time
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gemma_jax.checkpoints.checkpoint import Checkpoint
from gemma_jax.checkpoints.tensor import BFLOAT16, Tensor
from gemma_jax.config import ModelConfig
from gemma_jax.devices.plan import find_chip
from gemma_jax.model.params import TensorSpec, tensor_specs
from gemma_jax.sharding import default_device

SHORT_PROMPT = 32

# Continues each prompt by exactly so many tokens, and gives the seconds that it took.
Timed = Callable[[list[list[int]], int], float]


def seconds(function: Callable[..., Any], *args: Any, **options: Any) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function(*args, **options))
    return time.perf_counter() - start


def best_of(repeats: int, timed: Callable[..., float], *args: Any) -> float:
    """The first run compiles, so it doesn't count."""
    return min([timed(*args) for _ in range(repeats + 1)][1:])


def random_prompts(vocab_size: int, lengths: list[int]) -> list[list[int]]:
    rng = np.random.default_rng(0)
    return [rng.integers(3, vocab_size, length).tolist() for length in lengths]


def measure(
    timed: Timed, vocab_size: int, *, prompt_tokens: int, new_tokens: int, batch: int, repeats: int
) -> dict[str, float]:
    """Prefill is a long prompt's time to its first token. Decode is what follows one."""
    short = random_prompts(vocab_size, [SHORT_PROMPT] * batch)
    first = best_of(repeats, timed, short, 1)
    rest = best_of(repeats, timed, short, 1 + new_tokens) - first
    prefill = best_of(repeats, timed, random_prompts(vocab_size, [prompt_tokens]), 1)
    return {
        "first_token_seconds": first,
        "prefill_tokens_per_second": prompt_tokens / prefill,
        "decode_tokens_per_second": batch * new_tokens / max(rest, 1e-9),
    }


def memory_bandwidth() -> tuple[float, str]:
    """One device's bytes a second, and their source: its data sheet, or a 1 GiB float32 `W @ x`."""
    if chip := find_chip(default_device().device_kind):
        return chip.bandwidth, "rated"
    matrices, x = [jnp.ones((8192, 4096)) for _ in range(8)], jnp.ones(4096)
    product = jax.jit(lambda matrices, x: [matrix @ x for matrix in matrices])

    def passes() -> None:  # As long as a timed decode lasts: a burst would find a quiet moment.
        for _ in range(24):
            jax.block_until_ready(product(matrices, x))

    return 24 * sum(m.nbytes for m in matrices) / best_of(2, seconds, passes), "measured"


def random_checkpoint(config: ModelConfig, name: str) -> Checkpoint:
    """Weights that are quick to make: runs cut from one array of normal values."""
    values = np.random.default_rng(0).normal(0, 0.02, 1 << 22).astype(BFLOAT16)

    def tensor(spec: TensorSpec) -> Tensor:
        def read(rows: slice) -> np.ndarray:
            shape = (rows.stop - rows.start, *spec.shape[1:])
            if spec.role == "norm":
                return np.full(shape, 1 - config.norm_offset, BFLOAT16)
            if spec.role == "scale":
                return np.ones(shape, BFLOAT16)
            start = zlib.crc32(f"{spec.name} {rows.start}".encode()) % (len(values) // 2)
            return np.resize(values[start : start + math.prod(shape)], shape)

        return Tensor(spec.name, spec.shape, BFLOAT16, read)

    tensors = {spec.name: tensor(spec) for spec in tensor_specs(config).values()}
    return Checkpoint(config, tensors, name=name)
