"""Checkpoints: a reader for each format, adapters, and writers.

A reader gives a config and lazy tensors. Merging, casting, checking and quantising happen after
that, the same for every format, a block of rows at a time. The rest of the package uses only the
names below.
"""

from gemma_jax.checkpoints.atomic import replace_entries, replace_file, sole_writer
from gemma_jax.checkpoints.checkpoint import (
    Checkpoint,
    Origin,
    as_learned,
    config_differences,
    first_few,
    pieces_without_rows,
)
from gemma_jax.checkpoints.fake_quant import AS_STORED, ROUND_TRIPS
from gemma_jax.checkpoints.files import file_kind, optional_json
from gemma_jax.checkpoints.gguf.write import with_query_scalar
from gemma_jax.checkpoints.hf.sentence_transformers import EmbeddingSettings
from gemma_jax.checkpoints.load import abstract_params, load_params, load_weight, weight_shapes
from gemma_jax.checkpoints.peft.config import (
    LAYER_INPUT_MODULES,
    LORA_MODULES,
    Precision,
    check_quantize,
)
from gemma_jax.checkpoints.peft.factors import AdapterState, Update, low_rank_factors, other_updates
from gemma_jax.checkpoints.peft.merge import apply_adapter, open_adapter
from gemma_jax.checkpoints.peft.read import Adapter
from gemma_jax.checkpoints.peft.write import alpha_of, write_adapter
from gemma_jax.checkpoints.resolve import (
    lacks_config,
    open_checkpoint,
    read_base_precision,
    read_config,
)
from gemma_jax.checkpoints.save import (
    FORMATS,
    as_checkpoint,
    check_save_options,
    convert,
    save_model,
    write_checkpoint,
)
from gemma_jax.checkpoints.sources import CONFIG_FILES, DEMO, lasting_name, refuse_url
from gemma_jax.checkpoints.stream import (
    WORRYING_LOSS,
    convert_rows,
    in_order,
    lost_updates,
    measure_update,
    rounding_to,
    share_lost,
    update_sizes,
)
from gemma_jax.checkpoints.tensor import BFLOAT16, FLOAT32, Tensor
from gemma_jax.checkpoints.tensor_names import gguf_name, hf_module

__all__ = [
    "AS_STORED",
    "BFLOAT16",
    "CONFIG_FILES",
    "DEMO",
    "FLOAT32",
    "FORMATS",
    "LAYER_INPUT_MODULES",
    "LORA_MODULES",
    "ROUND_TRIPS",
    "WORRYING_LOSS",
    "Adapter",
    "AdapterState",
    "Checkpoint",
    "EmbeddingSettings",
    "Origin",
    "Precision",
    "Tensor",
    "Update",
    "abstract_params",
    "alpha_of",
    "apply_adapter",
    "as_checkpoint",
    "as_learned",
    "check_quantize",
    "check_save_options",
    "config_differences",
    "convert",
    "convert_rows",
    "file_kind",
    "first_few",
    "gguf_name",
    "hf_module",
    "in_order",
    "lacks_config",
    "lasting_name",
    "load_params",
    "load_weight",
    "lost_updates",
    "low_rank_factors",
    "measure_update",
    "open_adapter",
    "open_checkpoint",
    "optional_json",
    "other_updates",
    "pieces_without_rows",
    "read_base_precision",
    "read_config",
    "refuse_url",
    "replace_entries",
    "replace_file",
    "rounding_to",
    "save_model",
    "share_lost",
    "sole_writer",
    "update_sizes",
    "weight_shapes",
    "with_query_scalar",
    "write_adapter",
    "write_checkpoint",
]
