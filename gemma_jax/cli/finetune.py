"""Train a LoRA adapter or a whole model: on answers, preferences, rewards or a teacher."""

import argparse
import functools
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import cast

from jax.sharding import Mesh

from gemma_jax.api.load import load
from gemma_jax.cli import flags
from gemma_jax.errors import GemmaJaxError, counted
from gemma_jax.ops.quantize import MODES
from gemma_jax.progress import note
from gemma_jax.train.objectives.grpo import RewardFunction
from gemma_jax.train.options import TrainingOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    group = parser.add_argument_group("training")
    add = group.add_argument
    add_files = functools.partial(add, action="append", metavar="FILE")
    add_files("--data", required=True, help="JSON Lines, JSON, CSV or Parquet; repeatable")
    add_files("--eval-data", help="held-out rows, repeatable; or a share of the data, such as 0.1")
    add("--output", required=True, metavar="DIR", help="for the result; a stopped run resumes")
    about = "for GRPO: a reward function in a Python file; repeatable"
    add("--reward", "--rewards", action="append", dest="rewards", metavar="FILE:NAME", help=about)
    add("--teacher", metavar="M", help="for distillation: the model to imitate")
    add("--teacher-quantize", choices=MODES, help="hold the teacher in 8 or 4 bits")
    flags.add_flags(group, TrainingOptions)


def run(args: argparse.Namespace) -> None:
    from gemma_jax.train.finetune import finetune
    from gemma_jax.train.loop import progress_of

    options = flags.given(args, TrainingOptions)
    checked = TrainingOptions.of(options)  # A mistake shouldn't wait for the model to load.
    checked.check_arguments(args.rewards, args.teacher)
    if args.teacher_quantize and not args.teacher:
        raise GemmaJaxError("--teacher-quantize needs --teacher.")
    rewards = _reward_functions(args.rewards) if args.rewards else None
    # Merged, an adapter would leave a base that the new one couldn't name. So it is trained on.
    model = flags.load_model(args, unmerged=checked.output_format == "peft")
    teacher = None
    if args.teacher:
        mesh = cast(Mesh | None, model.target.mesh)  # A loaded model's is never abstract.
        teacher = load(args.teacher, quantize=args.teacher_quantize, mesh=mesh)
    result = finetune(
        model,
        _files(args.data),
        output=args.output,
        eval_data=_held_out(args.eval_data) if args.eval_data else None,
        rewards=rewards,
        teacher=teacher,
        **options,
    )
    name, values = progress_of(result)
    note(
        f"Wrote {args.output} after {counted(len(result.losses), 'step')}. The {name} went from "
        f"{values[0]:.3g} to {values[-1]:.3g}."
    )


def _files(names: list[str]) -> str | list[Path]:
    return names[0] if len(names) == 1 else list(map(Path, names))


def _held_out(names: list[str]) -> float | str | list[Path]:
    first = names[0]
    is_share = len(names) == 1 and re.fullmatch(r"\d*\.?\d+", first) and not Path(first).exists()
    return float(first) if is_share else _files(names)


def _reward_functions(specs: list[str]) -> list[RewardFunction]:
    run_once = functools.cache(_run_file)
    functions = []
    for spec in specs:
        file, _, name = spec.rpartition(":")
        path = Path(file).expanduser().resolve()
        if path.suffix != ".py" or not path.is_file():
            raise GemmaJaxError(
                f"--reward takes an existing Python file and a function in it, such as "
                f"rewards.py:exact_answer, not {spec!r}."
            )
        function = getattr(run_once(path), name, None)
        if not callable(function):
            raise GemmaJaxError(f"{file} has no function {name!r}. Check the name after the colon.")
        functions.append(function)
    return functions


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"rewards_in_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # It may import its neighbours, as a script can.
    try:
        spec.loader.exec_module(module)
    except Exception as error:  # It is the user's code, and may raise anything.
        raise GemmaJaxError(f"Importing {path} raised {type(error).__name__}: {error}") from error
    return module
