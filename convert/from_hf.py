"""Convert a Hugging Face folder or hub name, or any other source, to gemma-jax's Orbax format.

python convert/from_hf.py google/gemma-2-2b-it gemma-2b [--quantize int8]
"""

import sys

from gemma_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["convert", "--format", "orbax", *sys.argv[1:]]))
