"""The packed int4 of compressed-tensors (W4A16), in which Google releases Gemma 4's QAT weights."""

import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from gemma_jax.checkpoints.files import BOOLEAN, INTEGER, OBJECT, TEXT, check_settings
from gemma_jax.checkpoints.tensor import FLOAT32, Tensor
from gemma_jax.errors import GemmaJaxError
from gemma_jax.ops.quantize import unpack
from gemma_jax.ops.weights import Int4

METHOD = "compressed-tensors"

_FORMAT = "pack-quantized"
_CODES_PER_WORD = 8
# The library adds 8 to each code. Flipping the top bit of each half gives two's complement.
_TOP_BITS = 0x88
_HINT = "Use a W4A16 release, or the unquantised model."

# Any key that isn't listed must be switched off, such as kv_cache_scheme or input_activations.
_CONFIG_TYPES = {"config_groups": OBJECT, "format": TEXT, "sparsity_config": OBJECT}
_CONFIG_NOTES = (
    *("quant_method", "version", "ignore"),
    *("quantization_status", "global_compression_ratio"),
)
_GROUP_TYPES = {"weights": OBJECT, "format": TEXT}
_WEIGHT_TYPES = {
    "num_bits": INTEGER,
    "type": TEXT,
    "strategy": TEXT,
    "group_size": INTEGER,
    "symmetric": BOOLEAN,
}
_WEIGHT_NOTES = ("observer", "observer_kwargs", "actorder", "scale_dtype", "zp_dtype")


def check_config(path: Path, settings: dict[str, Any]) -> None:
    """Raise an error unless the `quantization_config` in `path` is of packed int4 weights alone."""
    where = f"The {METHOD} config in {path}"

    def require(key: str, value: object, *supported: object) -> None:
        if value not in supported:
            raise GemmaJaxError(
                f"{where} sets {key} to {value!r:.60}, which gemma-jax doesn't read. {_HINT}"
            )

    require("format", settings.get("format"), _FORMAT)
    check_settings(where, settings, _CONFIG_TYPES, _CONFIG_NOTES, _HINT)
    sparsity = settings.get("sparsity_config") or {}
    require("the sparsity format", sparsity.get("format"), None, "dense")
    for group in settings["config_groups"].values():
        check_settings(where, group, _GROUP_TYPES, ["targets"], _HINT)
        require("format", group.get("format"), None, _FORMAT)
        weights = group["weights"]
        require("num_bits", weights.get("num_bits"), 4)
        require("type", weights.get("type"), None, "int")
        require("strategy", weights.get("strategy"), "group", "channel")
        check_settings(where, weights, _WEIGHT_TYPES, _WEIGHT_NOTES, _HINT)


def decode_compressed_tensors(found: dict[str, Tensor], settings: dict[str, Any]) -> None:
    """Replace each packed weight in `found`, and its companions, by the matrix it stands for."""
    if settings.get("quant_method") == METHOD:
        schemes = [group["weights"] for group in settings["config_groups"].values()]
        for key in [key for key in found if key.endswith(".weight_packed")]:
            weight = key.removesuffix("_packed")
            found[weight] = _matrix(found, weight, schemes)
    for key, tensor in found.items():
        if key.endswith((".weight_packed", ".weight_scale")):
            raise GemmaJaxError(
                f"{tensor.label} is quantised by {METHOD}, FP8 or ModelOpt, but no config.json "
                f"beside it describes it as {_FORMAT} int4. {_HINT}"
            )


def _matrix(found: dict[str, Tensor], key: str, schemes: list[dict[str, Any]]) -> Tensor:
    packed = found.pop(f"{key}_packed")

    def companion(part: str) -> Tensor:
        if f"{key}_{part}" not in found:
            raise GemmaJaxError(f"{packed.label} has no weight_{part}. The file is incomplete.")
        return found.pop(f"{key}_{part}")

    if f"{key}_g_idx" in found:
        raise GemmaJaxError(
            f"{packed.label} has its groups in activation order (weight_g_idx), which "
            f'gemma-jax reads only from GPTQ. Quantise with actorder="weight". {_HINT}'
        )
    height, width = map(int, companion("shape").expect(2).whole())
    packed.expect(height, math.ceil(width / _CODES_PER_WORD), dtype=np.int32)
    scales = companion("scale")
    groups = scales.shape[-1]
    scales.expect(height, groups)
    size = width // max(groups, 1)
    matching = [each for each in schemes if _group_size(each, width) == size]
    is_float = jnp.issubdtype(scales.dtype, jnp.floating)
    if not matching or not is_float or size * groups != width or size % 2:
        raise GemmaJaxError(
            f"{scales.label} is {scales.dtype} {list(scales.shape)}, which doesn't fit {width:,} "
            "columns in the config's groups. The file is damaged, or the config is another model's."
        )
    zero_points = None
    if f"{key}_zero_point" in found or not any(each.get("symmetric", True) for each in matching):
        words = math.ceil(height / _CODES_PER_WORD)
        zero_points = companion("zero_point").expect(words, groups, dtype=np.int32)

    def read(rows: slice) -> Int4:
        codes = _signed(packed.read(rows))[:, : width // 2].reshape(-1, groups, size // 2)
        zeros = _zeros(zero_points, rows) if zero_points else None
        leaves: list[Any] = [codes, scales.read(rows), zeros, None]
        return Int4(*leaves, dtype=FLOAT32)  # type: ignore[misc]

    return Tensor.from_codes(packed.label, (height, width), "int4", read)


def _group_size(scheme: dict[str, Any], width: int) -> int:
    return width if scheme["strategy"] == "channel" else min(scheme["group_size"], width)


def _zeros(zero_points: Tensor, rows: slice) -> np.ndarray:
    """[rows, groups]. They are packed along the rows, where the codes are along the columns."""
    first, skipped = divmod(rows.start, _CODES_PER_WORD)
    words = zero_points.read(slice(first, math.ceil(rows.stop / _CODES_PER_WORD)))
    return unpack(_signed(words.T)).T[skipped : skipped + rows.stop - rows.start]


def _signed(words: np.ndarray) -> np.ndarray:
    """Rows of the library's int32 words, as the bytes of `Int4.codes`."""
    return np.ascontiguousarray(words).view(np.uint8) ^ _TOP_BITS
