"""Our LoRA step. Arguments: a checkpoint, and a dtype or quantisation, with "-remat" or not."""

import sys

import numpy as np

import gemma_jax as gj
from benchmarks.engines import serve
from gemma_jax.train.loss import Batch
from gemma_jax.train.objectives.sft import cross_entropy
from gemma_jax.train.options import TrainingOptions
from gemma_jax.train.trainer import Trainer

kind, _, remat = sys.argv[2].partition("-")
model = gj.load(sys.argv[1], **{"quantize" if kind.startswith("int") else "dtype": kind})
options = TrainingOptions(remat=True if remat else None)
trainer = Trainer(model.config, model.params, model.target, options, cross_entropy)
state = trainer.start()


def step(rows: list[list[int]], _: int) -> None:
    global state
    ids = np.array(rows, np.int32)
    batch = Batch(ids[:, :-1], ids[:, 1:], weights=1 / ids[:, 1:].size)
    state, metrics = trainer.step(state, [batch], 0, learning_rate=2e-4)
    print(f"loss {metrics['loss']:.4f}")


serve(step)
