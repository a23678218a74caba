"""`convert`: from any checkpoint to another format, a block of rows at a time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jax.typing import DTypeLike

from gemma_jax.checkpoints.destination import Destination
from gemma_jax.checkpoints.resolve import open_checkpoint
from gemma_jax.checkpoints.save import check_save_options, write_checkpoint
from gemma_jax.checkpoints.sources import Source
from gemma_jax.config import ModelConfig
from gemma_jax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from gemma_jax.data.readers import Data


def convert(
    source: Source,
    output: Source,
    *,
    format: str | None = None,
    dtype: DTypeLike = "auto",
    quantize: str | None = None,
    calibrate: "Data | None" = None,
    text_only: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    adapter: Source | Sequence[Source] | None = None,
    tokenizer: Source | Tokenizer | None = None,
    config: Source | ModelConfig | None = None,
    revision: str | None = None,
    requantize_base: str | None = None,
) -> None:
    """Write a checkpoint in another format, with its adapters merged, without loading the model.

    An adapter is merged into its base at the precision that the base had in training. A `dtype` or
    `quantize` that would round most of the adapter's update away is refused.

    Args:
        source: A folder, a file, a hub name or "demo", as for `load`.
        output: The folder or the GGUF file to write.
        format: "orbax", "hf" or "gguf". The default is "gguf" for a name that ends in .gguf, and
            otherwise "orbax".
        dtype: "float32", "bfloat16" or, for GGUF, "float16". "auto" is the narrowest type that
            loses nothing, so a merge is float32.
        quantize: "int8" or "int4". In GGUF these are also called "q8_0" and "q4_0".
        calibrate: Texts on which to calibrate int4 or Q4_0: a file or rows, as `finetune` takes
            them. It is slower than rounding, and more accurate.
        text_only: Leave out a multimodal source's vision and audio towers and its processor's
            files, which an "hf" export otherwise keeps.
        overwrite: Replace the checkpoint that is at `output`.
        progress: Show progress bars.
        adapter: An adapter to merge, or several to merge in order.
        tokenizer: A tokenizer to use in place of the source's own.
        config: A config, a preset's name or a config file to use in place of the source's own.
        revision: The branch, tag or commit of a hub model.
        requantize_base: How the base was quantised when the adapter was trained, as for `load`.

    Example:
        >>> gj.convert("demo", "demo-hf", format="hf", progress=False)
        >>> gj.load("demo-hf").config == model.config
        True
    """
    options = check_save_options(format, dtype, quantize, output)
    destination = Destination.checked(output, overwrite, is_file=options.format == "gguf")
    checkpoint = open_checkpoint(
        source,
        adapter=adapter,
        tokenizer=tokenizer,
        config=config,
        revision=revision,
        requantize_base=requantize_base,
    )
    destination.check_apart_from(checkpoint.files)
    if calibrate is not None:
        # It brings the training code, which a plain conversion shouldn't wait for.
        from gemma_jax.train.calibration import calibrated

        checkpoint = calibrated(checkpoint, calibrate, options, progress)
    write_checkpoint(checkpoint, output, format, dtype, quantize, progress, overwrite, text_only)
