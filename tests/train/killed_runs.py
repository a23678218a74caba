"""A short run of each method. As a program, it brings them all to step 5 and is then killed.

It imports no reference library, so that its process starts quickly.
"""

import os
import signal
import sys
from pathlib import Path

import gemma_jax as gj

WORDS = ["one", "two", "three", "four", "five", "six"]
PAIRS = [{"prompt": word, "chosen": " ten!", "rejected": " nine, ten"} for word in WORDS]
ANSWERED = [{"prompt": word, "completion": " ten!"} for word in WORDS]
PROMPTS = [{"prompt": word, "answer": index} for index, word in enumerate(WORDS)]
LORA = {"modules": "v_proj,down_proj", "learning_rate": 1e-2, "progress": False}


def short(completions, **_):
    return [-len(text) for text in completions]


GRPO = LORA | {"method": "grpo", "rewards": short, "max_new_tokens": 4, "temperature": 2.0}
GRPO |= {"num_generations": 4, "batch_size": 8}


def arguments_by_method(student_folder, teacher_folder):
    """Those of `finetune`, apart from `output`."""
    student, teacher = gj.load(student_folder), gj.load(teacher_folder, quantize="int8")
    distill = {"method": "distill", "teacher": teacher, "max_new_tokens": 4, "batch_size": 8}
    runs = {
        "dpo": (student, PAIRS, LORA | {"method": "dpo"}),
        "grpo": (gj.load("demo"), PROMPTS, GRPO),
        "distill": (student, [*ANSWERED[:3], *({"prompt": w} for w in WORDS)], LORA | distill),
        "pack": (student, ANSWERED, LORA | {"pack": True}),
    }
    common = {"steps": 8, "save_every": 3}
    return {
        method: {"model": model, "data": rows, "eval_data": rows[-2:], **options, **common}
        for method, (model, rows, options) in runs.items()
    }


def kill_in_the_middle(runs, root):
    """Each run starts the next from its own fifth step, so one signal finds them all training."""
    if not runs:
        os.kill(os.getpid(), signal.SIGKILL)
    method, arguments = runs.popitem()

    def on_step(line):
        if line["step"] == 5:
            kill_in_the_middle(runs, root)

    gj.finetune(output=root / method, on_step=on_step, **arguments)


if __name__ == "__main__":
    root, *folders = sys.argv[1:]
    kill_in_the_middle(arguments_by_method(*folders), Path(root))
