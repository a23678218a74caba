"""The compiled training step. Only `start` needs real arrays, so it lowers from shapes alone."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from gemma_jax import sharding
from gemma_jax.api.adapters import unmerged
from gemma_jax.config import ModelConfig
from gemma_jax.devices.plan import device_bytes
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.model.params import Params, named_tensors, tensor_specs
from gemma_jax.ops.target import Program, Target, is_out_of_memory
from gemma_jax.ops.weights import is_weight
from gemma_jax.train.lora import Trainable, all_trained, attach, narrowed, with_dropout
from gemma_jax.train.loss import PADDING, Batch, data_shards, summed_loss_and_gradient
from gemma_jax.train.options import TrainingOptions

_KEPT_ACTIVATION_BYTES = 768 << 20  # On a CPU.


class State(NamedTuple):
    trainable: Trainable  # float32, whatever the model's dtype.
    moments: Any


class Trainer:
    """The programs of one run. `params` are arrays, or shapes with shardings."""

    def __init__(
        self,
        config: ModelConfig,
        params: Params,
        target: Target,
        options: TrainingOptions,
        steps: int,
    ) -> None:
        if options.full and any(map(is_weight, named_tensors(params).values())):
            raise GemmaJaxError(
                "A full fine-tune needs plain float weights, and these are quantised or have an "
                "unmerged adapter. Load the model without ",
                Option("quantize"),
                ", merge the adapter with convert and load the result, or train a LoRA.",
            )
        self.config = config
        self.params = params
        self.options = options
        self.steps = steps
        self.lora = options.lora_for(params)
        self._rate = jax.jit(schedule(options, steps))
        self._mesh = target.mesh
        self._platform = target.platform
        specs = tensor_specs(config)
        self._optimizer = optax.adamw(
            schedule(options, steps),
            weight_decay=options.weight_decay,
            mask=lambda trainable: {name: len(specs[name].shape) > 1 for name in trainable},
        )
        self.abstract_state = self._abstract_state()
        placed = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        whole = self._sharding()
        self._start = Program(self._fresh_state, target, out_shardings=placed)
        self._step = Program(
            self._update, target, donate_argnums=0, out_shardings=(placed, whole, whole)
        )
        self._copy = Program(self._copied, target, out_shardings=placed.trainable)

    def start(self) -> State:
        if self.lora is None:
            return self._start(all_trained(self.params))
        return self._start(self.lora.start(self.config, self.params, self.options.seed))

    def step(self, state: State, batch: Batch) -> tuple[State, float, float]:
        """The next state, the mean loss and the gradient's norm, for [accumulate, batch, time]."""
        state, loss, norm = self._step(state, self.params, self._place(batch))
        return state, float(loss), float(norm)

    def current_params(self, state: State) -> Params:
        """Weights to generate with. They outlive `state`, which the next step consumes."""
        params = attach(self.config, self.params, self._copy(state.trainable), self.lora)

        def on_devices(leaf: Array | float) -> Array:  # A new adapter's scale is a plain number.
            if isinstance(leaf, Array):
                return leaf
            return sharding.placed(np.asarray(leaf, np.float32), self._sharding())

        return jax.tree.map(on_devices, params)

    def learning_rate(self, step: int) -> float:
        """Of a step, counted from 1."""
        return float(self._rate(step - 1))

    def lower(self, length: int) -> jax.stages.Lowered:
        """The step for rows of `length` tokens, to compile and see what memory it needs."""
        shards = data_shards(self._mesh)
        rows = math.ceil(self.options.batch_size / shards) * shards
        shape = (self.options.accumulate, rows, length)
        ids = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=self._sharding(None, "data"))
        return self._step.jitted.lower(self.abstract_state, self.params, Batch(ids, ids))

    def step_bytes(self, length: int) -> float:
        """What the step for rows of `length` tokens needs on a device, beside the model's weights.

        The step itself reuses this compilation. It is infinite if the compiler finds no room.
        """
        state = device_bytes(self.abstract_state)
        try:
            memory = self.lower(length).compile().memory_analysis()
        except Exception as error:  # Pallas and the kernels' compilers share no class of error.
            # After any other failure, the step falls back to plain forms or raises it again.
            return math.inf if is_out_of_memory(error) else state
        if memory is None:
            return state
        not_in_place = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return state + memory.temp_size_in_bytes + not_in_place

    def _update(self, state: State, params: Params, batches: Batch) -> tuple[State, Array, Array]:
        def add(sums: Any, inputs: tuple[Batch, Array | None]) -> tuple[Any, None]:
            batch, key = inputs
            assemble = functools.partial(self._assemble, params, key)
            found = summed_loss_and_gradient(
                self.config, assemble, state.trainable, batch, self._remat(batch)
            )
            return jax.tree.map(jnp.add, sums, found), None

        zeros = jax.tree.map(jnp.zeros_like, (0.0, state.trainable))
        sums, _ = jax.lax.scan(add, zeros, (batches, self._dropout_keys(state)))
        # Every token counts the same, however the step is split into batches.
        count = (batches.labels != PADDING).sum()
        loss, gradient = jax.tree.map(lambda total: total / count, sums)
        norm = optax.tree.norm(gradient)
        gradient = optax.tree.scale(jnp.minimum(1, self.options.max_grad_norm / norm), gradient)
        updates, moments = self._optimizer.update(gradient, state.moments, state.trainable)
        return State(optax.apply_updates(state.trainable, updates), moments), loss, norm

    def _assemble(self, params: Params, key: Array | None, trainable: Trainable) -> Params:
        params = attach(self.config, params, narrowed(trainable, params), self.lora)
        if key is None or not self.options.dropout:
            return params
        return with_dropout(self.config, params, key, self.options.dropout)

    def _dropout_keys(self, state: State) -> Array | None:
        """One for each batch. They depend on the seed and the step alone, so a run can resume."""
        if not self.options.dropout:
            return None
        seed = np.random.default_rng(self.options.seed).integers(2**31)  # Ours may be any size.
        steps_taken = state.moments[0].count
        key = jax.random.fold_in(jax.random.key(seed), steps_taken)
        return jax.random.split(key, self.options.accumulate)

    def _copied(self, trainable: Trainable) -> Trainable:
        """An adapter stays in float32, as in PEFT, so that saving it loses nothing."""
        return jax.tree.map(jnp.copy, trainable) if self.lora else narrowed(trainable, self.params)

    def _remat(self, batch: Batch) -> int:
        """How many layers to recompute. A CPU is short of time, so by default it keeps some."""
        config = self.config
        asked = self.options.remat
        if asked is not None or self._platform != "cpu":
            return 0 if asked is False else config.num_layers
        widest = max(5 * s.mlp_width + 4 * s.num_heads * s.head_dim for s in config.layers)
        values = widest + (10 + 3 * config.experts_per_token) * config.width
        layer_bytes = 4 * values * batch.tokens.size
        return max(0, config.num_layers - _KEPT_ACTIVATION_BYTES // layer_bytes)

    def _fresh_state(self, trainable: Trainable) -> State:
        trainable = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.float32), trainable)
        return State(trainable, self._optimizer.init(trainable))

    def _abstract_state(self) -> State:
        """An adapter is small, so each device has all of it. Full weights keep their shards."""
        whole = self._sharding()
        shaped = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32, sharding=whole)
        if self.lora is None:
            trainable: Trainable = {
                name: shaped(weight.shape, sharding=getattr(weight, "sharding", whole))
                for name, weight in all_trained(self.params).items()
            }
        elif held := unmerged(self.params):
            trainable = {
                name: {"a": shaped(weight.a.shape), "b": shaped(weight.b.shape)}
                for name, weight in held.items()
            }
        else:
            trainable = {
                name: {"a": shaped((self.lora.rank, columns)), "b": shaped((rows, self.lora.rank))}
                for name, (rows, columns) in self.lora.shapes(self.config).items()
            }
        moments = optax.tree_map_params(
            self._optimizer,
            lambda _, abstract: abstract,
            jax.eval_shape(self._optimizer.init, trainable),
            trainable,
            transform_non_params=lambda leaf: shaped(leaf.shape, dtype=leaf.dtype),
        )
        return State(trainable, moments)

    def _sharding(self, *axes: str | None) -> jax.sharding.Sharding:
        if self._mesh is None:
            return self.params.final_norm.sharding
        return NamedSharding(self._mesh, PartitionSpec(*axes))

    def _place(self, batch: Batch) -> Batch:
        """Rows are split over the mesh's data axis, with empty rows added to make them divide."""

        def place(ids: np.ndarray) -> Array:
            leading = ids.ndim - 2
            extra = (0, -ids.shape[-2] % data_shards(self._mesh))
            ids = np.pad(ids, [*[(0, 0)] * leading, extra, (0, 0)], constant_values=PADDING)
            return sharding.placed(ids, self._sharding(*[None] * leading, "data"))

        return Batch(*map(place, batch))


def schedule(options: TrainingOptions, steps: int) -> optax.Schedule:
    """The learning rate after so many steps. It is never 0, so no step is wasted."""
    peak = options.learning_rate or (2e-5 if options.full else 2e-4)
    warmup = steps // 20 if options.warmup_steps is None else options.warmup_steps
    after = {
        "cosine": optax.cosine_decay_schedule(peak, steps - warmup),
        "linear": optax.linear_schedule(peak, 0, steps - warmup),
        "constant": optax.constant_schedule(peak),
    }[options.schedule]
    return optax.join_schedules([lambda done: peak * (done + 1) / (warmup + 1), after], [warmup])
