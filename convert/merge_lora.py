"""Merge a PEFT adapter into its base, as a Hugging Face folder, and prove the result.

python convert/merge_lora.py google/gemma-2-2b my-adapter merged [--dtype bfloat16]
"""

import argparse
import sys

import gemma_jax as gj

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("base", "adapter", "output"):
        parser.add_argument(name)
    parser.add_argument("--format", default="hf", choices=("hf", "orbax"))
    parser.add_argument("--dtype", default="auto", choices=("auto", "float32", "bfloat16"))
    args = parser.parse_args()
    try:
        gj.convert(
            args.base, args.output, adapter=args.adapter, format=args.format, dtype=args.dtype
        )
        report = gj.verify(args.base, args.output, adapter=args.adapter)
    except gj.GemmaJaxError as error:
        sys.exit(str(error))
    print(report)
    sys.exit(0 if report.sound else 1)
