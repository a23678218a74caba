"""How an adapter's base was held in training. The adapter has learned to fit just those values.

The record is in the metadata of the adapter's safetensors file. PEFT warns of an unknown key in its
config, and there the record would also outlive the tensors that it describes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemma_jax.checkpoints.files import MAX_JSON_BYTES, file_kind, first_bytes, parsing, read_json
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.ops.quantize import MODES

TRAINING_RECORD = "training.json"  # Where 0.1.0 and 0.2.0 have it.

_PREFIX = "gemma_jax_base_"


@dataclass(frozen=True)
class Precision:
    """Values of `load`'s options. The default leaves a base as it is stored."""

    dtype: str = "float32"
    quantize: str | None = None

    @property
    def rounds(self) -> bool:
        return self != Precision()

    def metadata(self) -> dict[str, str]:
        return {f"{_PREFIX}dtype": self.dtype, f"{_PREFIX}quantize": self.quantize or "none"}

    def or_given(self, dtype: str, quantize: str | None) -> tuple[str, str | None]:
        """The options, with these in place of any that the user left open."""
        # Float32 is only what a CPU chose. An accelerator still computes in bfloat16.
        if dtype == "auto" and self.dtype == "bfloat16":
            dtype = self.dtype
        return dtype, quantize or self.quantize


def read_precision(weights: Path) -> Precision | None:
    """From an adapter's file of weights. None if another program trained it."""
    import safetensors

    if file_kind(weights) != "safetensors":
        return None
    with safetensors.safe_open(weights, "numpy") as file:
        metadata = file.metadata() or {}
    if f"{_PREFIX}dtype" in metadata:
        fields = {key.removeprefix(_PREFIX): value for key, value in metadata.items()}
        return _checked(weights, fields)
    record = weights.with_name(TRAINING_RECORD)
    # A user's own data may have that name too.
    if record.is_file() and b'"quantize"' in first_bytes(record, MAX_JSON_BYTES):
        with parsing(record):
            settings = read_json(record).get("settings")
            return _checked(record, settings) if settings else None
    return None


def _checked(path: Path, fields: Mapping[str, Any]) -> Precision:
    dtype, quantize = fields.get("dtype"), fields.get("quantize")
    if dtype not in ("float32", "bfloat16") or quantize not in (None, "none", *MODES):
        raise GemmaJaxError(
            f"{path} says that the adapter's base had dtype {dtype!r:.40} and quantize "
            f"{quantize!r:.40}, which this gemma-jax doesn't know. Upgrade it."
        )
    return Precision(dtype, None if quantize == "none" else quantize)


def check_quantize(folder: Path, trained: Precision | None, quantize: str | None) -> None:
    """`quantize` is that of the base which the adapter in `folder` is about to go on."""
    if trained and trained.quantize not in (None, quantize):
        raise GemmaJaxError(
            f"The adapter {folder} was trained on an {trained.quantize} base, and would be another "
            f"model on an {quantize or 'unquantised'} one. Load the base with ",
            Option("quantize", trained.quantize),
            ", or load the adapter itself with no option.",
        )
