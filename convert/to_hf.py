"""Convert any source (Orbax, GGUF, GPTQ, a .ckpt) to a folder that transformers loads.

python convert/to_hf.py model.gguf gemma-hf [--dtype bfloat16]
"""

import sys

from gemma_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["convert", "--format", "hf", *sys.argv[1:]]))
