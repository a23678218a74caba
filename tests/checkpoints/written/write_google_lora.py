"""Have Google's `gemma` package put a LoRA on two tiny models, save them and run them.

The files here are from its 3.3.0, installed as for write_google.py. Run it with no network.
Kauldron imports TensorFlow only to name its tensor types, so a module of empty classes is enough.

`fused` has one einsum for queries, keys and values, as Gemma 7B does, and is from `save_params`.
`trainer` is Gemma 3, saved with its optimizer state by the checkpointer of Kauldron's trainer.
`factors` is the LoRA of `trainer` alone.
"""

import shutil
from typing import Any, NamedTuple

import flax
import jax
import numpy as np
import optax
from gemma import gm, peft
from kauldron import kd
from write_google import FOLDER, IDS, MODELS, SHARED

OUTPUT = (FOLDER / "google-lora").resolve()


@flax.struct.dataclass
class TrainState(kd.ckpts.items.StandardCheckpointItem):
    """The saved fields of `kd.train.TrainState`, whose module needs all of TensorFlow."""

    step: Any
    params: Any
    opt_state: Any


class _Items(NamedTuple):
    train_state: TrainState
    DEFAULT_ITEM = "train_state"


class Items(_Items, kd.ckpts.items.TopLevelCheckpointItem):
    pass


def random_lora(name, fields):
    """Its parameters, with the factors in the library's default bfloat16. Saves its logits."""
    config = gm.nn.config.TransformerConfig(**SHARED | fields)
    model = gm.nn.LoRA(rank=2, model=gm.nn.Transformer(config=config, dtype=np.float32))
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens=IDS)["params"]
    random = np.random.default_rng(0)
    params = jax.tree.map(lambda x: random.normal(0, 0.4, x.shape).astype(x.dtype), shapes)
    # In float32, so that the expected values don't depend on the order of an einsum's roundings.
    exact = jax.tree.map(lambda x: x.astype(np.float32), params)
    logits = model.apply({"params": exact}, tokens=IDS).logits
    np.savez(OUTPUT / f"{name}.npz", ids=IDS, logits=logits)
    return params


def write_params(name, params):
    gm.ckpts.save_params(params, OUTPUT / name, wait_until_finished=True)


def write_training_run(name, params):
    optimizer = kd.optim.partial_updates(optax.adafactor(0.005), mask=kd.optim.select("lora"))
    state = TrainState(np.array(500), params, optimizer.init(params))
    with kd.ckpts.Checkpointer(workdir=OUTPUT / name, save_interval_steps=500) as checkpointer:
        checkpointer.save(Items(state), step=500)
        checkpointer.wait_until_finished()


if __name__ == "__main__":
    shutil.rmtree(OUTPUT, ignore_errors=True)
    OUTPUT.mkdir()
    write_params("fused", random_lora("fused", MODELS["gemma2"] | {"num_kv_heads": 4}))
    params = random_lora("trainer", MODELS["gemma3"])
    write_training_run("trainer", params)
    write_params("factors", peft.split_params(params).lora)
    for note in OUTPUT.rglob("commit_success.txt"):
        note.unlink()  # It names the folder where this ran.
