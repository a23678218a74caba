"""Measure prefill and decode speed on this machine, and compare with a saved run."""

import argparse
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemma_jax import sharding
from gemma_jax.api.load import from_checkpoint
from gemma_jax.api.model import Model, summary
from gemma_jax.api.options import PlacementOptions, SourceOptions
from gemma_jax.cli import flags
from gemma_jax.config import ModelConfig, preset_names
from gemma_jax.devices import bench
from gemma_jax.devices.diagnostics import warn_if_unseen
from gemma_jax.devices.plan import bytes_read
from gemma_jax.errors import GemmaJaxError
from gemma_jax.option_table import OptionTable, option

REGRESSION = 0.05
_SPEEDS = {"prefill_tokens_per_second": "Prefill", "decode_tokens_per_second": "Decode"}


@dataclass(frozen=True, kw_only=True)
class _Sizes(OptionTable):
    prompt_tokens: int = option(512, int, "in each prompt", low=1, high=2**20)
    new_tokens: int = option(64, int, "decoded for each prompt", low=1, high=2**20)
    batch: int = option(1, int, "prompts at once", low=1, high=2**16)
    repeats: int = option(3, int, "runs, of which the fastest counts", low=1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    add = parser.add_argument
    add("--preset", choices=preset_names(), metavar="P", help="random weights of a released shape")
    flags.add_flags(parser, _Sizes)
    add("--json", action="store_true", help="print one JSON object; save it to compare with later")
    add(
        "--compare", type=Path, metavar="FILE", help="exit with 1 if 5%% slower than this saved run"
    )


def run(args: argparse.Namespace) -> int:
    sizes = _Sizes.of(flags.given(args, _Sizes)).keywords()
    saved = _read_saved(args.compare) if args.compare else None
    model = _random_model(args) if args.preset else flags.load_model(args)
    setup = {"model": model.name, **summary(model), **sizes, "cache": model.cache_dtype}
    setup["device"] = sharding.default_device().device_kind
    del setup["repeats"]
    if saved and (differing := [key for key in setup if saved["setup"].get(key) != setup[key]]):
        raise GemmaJaxError(
            f"{args.compare} was measured with another {', '.join(differing)}, so the speeds "
            "can't be compared. Use the same flags, or save a new run with --json."
        )

    model.check([0], max_new_tokens=1, batch_size=sizes["batch"])

    def timed(prompts: list[list[int]], count: int) -> float:
        options = {"max_new_tokens": count, "ignore_eos": True, "batch_size": sizes["batch"]}
        return bench.seconds(model.generate, prompts, **options)

    result: dict[str, Any] = bench.measure(timed, model.config.vocab_size, **sizes)
    bandwidth, origin = bench.memory_bandwidth()
    steps_per_second = result["decode_tokens_per_second"] / sizes["batch"]
    result["bandwidth"] = bandwidth
    step_bytes = bytes_read(model.config, model.params, sizes["batch"])
    result["bandwidth_share"] = steps_per_second * step_bytes / bandwidth
    changes = {name: result[name] / saved[name] - 1 for name in _SPEEDS} if saved else {}
    slower = [name for name, change in changes.items() if change <= -REGRESSION]
    if args.json:
        print(json.dumps({"setup": setup, **result, "regressions": slower}))
        return 1 if slower else 0
    print(f"{model.name}: {setup['weights']}, on {setup['device']}")
    for name, label in _SPEEDS.items():
        change = f" ({changes[name]:+.1%} on the saved run)" if saved else ""
        verdict = " REGRESSION" if name in slower else ""
        print(f"{label:<12}{result[name]:,.1f} tokens/s{change}{verdict}")
    print(f"{'First token':<12}{result['first_token_seconds'] * 1e3:,.1f} ms")
    share = f"{result['bandwidth_share']:.0%} of {bandwidth / 1e9:,.1f} GB/s"
    print(f"{'Bandwidth':<12}{share} ({origin})")
    return 1 if slower else 0


def _random_model(args: argparse.Namespace) -> Model:
    for name in ("model", *SourceOptions.specs()):
        if getattr(args, name) is not None:
            raise GemmaJaxError(f"--preset makes its own weights. Drop {flags.flag_of(name)}.")
    warn_if_unseen()
    checkpoint = bench.random_checkpoint(ModelConfig.preset(args.preset), args.preset)
    return from_checkpoint(checkpoint, **flags.given(args, PlacementOptions))


def _read_saved(path: Path) -> dict[str, Any]:
    try:
        saved = json.loads(path.read_bytes())
        if isinstance(saved["setup"], dict) and all(0 < saved[name] < math.inf for name in _SPEEDS):
            return saved
    except OSError as error:
        raise GemmaJaxError(f"Can't read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError):
        pass
    raise GemmaJaxError(f"{path} is not a saved run. Make one with: gemma-jax bench --json > FILE")
