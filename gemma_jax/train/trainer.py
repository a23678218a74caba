"""The compiled step: a gradient for each batch, and then one update. It knows no objective.

Only `Trainer.start` needs real arrays, so a step can be compiled from shapes alone.
"""

import collections
import ctypes
import functools
import math
import platform
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.typing import ArrayLike

from gemma_jax import sharding
from gemma_jax.api.loaded import LoadedModel
from gemma_jax.config import ModelConfig
from gemma_jax.devices.plan import device_bytes
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.model.params import Params, named_tensors
from gemma_jax.ops.target import Program, Target, is_out_of_memory
from gemma_jax.ops.weights import is_weight
from gemma_jax.train.lora import (
    Lora,
    Trainable,
    all_trained,
    attach,
    factors_of,
    in_model_dtype,
    with_dropout,
)
from gemma_jax.train.loss import PADDING, Batch, Loss, LossAndMetrics, Metrics, Network
from gemma_jax.train.options import TrainingOptions

_CPU_ACTIVATION_BYTES = 768 << 20  # A CPU is short of time, so it keeps this much for the gradient.
_HEAD = frozenset({"embedding", "final_norm", "head"})


class State(NamedTuple):
    trainable: Trainable  # float32, whatever the model's dtype.
    moments: optax.OptState


class Frozen(NamedTuple):
    params: Params  # As the run began: the base under an adapter, and also the reference.
    teacher: Params | None


class Trainer:
    """`params` are arrays, or shapes with shardings."""

    def __init__(
        self,
        config: ModelConfig,
        params: Params,
        target: Target,
        options: TrainingOptions,
        loss: Loss,
        teacher: LoadedModel | None = None,
        optimizer: optax.GradientTransformation | None = None,
    ) -> None:
        if options.full and any(map(is_weight, named_tensors(params).values())):
            raise GemmaJaxError(
                "A full fine-tune needs plain float weights, and these are quantised or have an "
                "unmerged adapter. Load the model without ",
                Option("quantize"),
                ", merge the adapter with convert and load the result, or train a LoRA.",
            )
        self.config, self.params, self.options = config, params, options
        self.lora = options.lora_for(params)
        self._target = target
        self._frozen = Frozen(params, teacher.params if teacher else None)
        remat = True if options.remat is None and target.platform != "cpu" else options.remat
        teacher_config = teacher.config if teacher else None
        forward = _Forward(config, teacher_config, loss, self.lora, options.dropout or 0.0, remat)
        update = _Update(optimizer, options.weight_decay, options.max_grad_norm)
        self.abstract_state = self._abstract_state(update)

        whole = self._sharding()
        state = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        program = functools.partial(_program, target)
        self._start = program(_Update.start, (update,), state)
        self._zeros = program(_zeros, (), state.trainable)
        self._add_gradient = program(_Forward.add_gradient, (forward,), (state.trainable, whole), 0)
        self._measure = program(_Forward.loss_of, (forward,), whole)
        self._norm = program(_norm, (), whole)
        self._update = program(_Update.apply, (update,), whole if self.lora else state, 0)
        # A user's optimiser may look at all the tensors together, but AdamW takes each alone.
        self._updates_by_tensor = self.lora is not None and optimizer is None
        self.copy = program(_copy, (), state.trainable)
        self._cast = program(in_model_dtype, (), state.trainable)

    def start(self) -> State:
        self._return_freed_memory()
        if self.lora is None:
            return self._start(all_trained(self.params))
        return self._start(self.lora.start(self.config, self.params, self.options.seed))

    def step(
        self, state: State, batches: Sequence[Batch], step: int, learning_rate: float
    ) -> tuple[State, Metrics]:
        """The next state, and the loss, `grad_norm` and the loss's metrics. It consumes `state`."""
        self._return_freed_memory()
        gradient, results = self._zeros(state.trainable), []
        for batch, key in zip(batches, self._dropout_keys(step, len(batches)), strict=True):
            inputs = state.trainable, self._frozen, self._place(batch), key
            gradient, result = self._add_gradient(gradient, *inputs)
            # Passes that were queued together could each hold their activations at once.
            results.append(jax.device_get(result))
        metrics = _summed(results)
        norm = self._norm(gradient)
        scalars = norm, np.float32(metrics["loss"]), np.float32(learning_rate)
        update = self._update_by_tensor if self._updates_by_tensor else self._update
        return update(state, gradient, *scalars), metrics | {"grad_norm": float(norm)}

    def measure(self, trainable: Trainable, batches: Sequence[Batch]) -> Metrics:
        """The loss and its metrics, with no gradient and no dropout."""
        results = (self._measure(trainable, self._frozen, self._place(each)) for each in batches)
        return _summed(list(map(jax.device_get, results)))

    def params_with(self, trainable: Trainable) -> Params:
        """Weights to generate with. They outlive `trainable`, which the next step consumes."""
        # An adapter stays in float32, as in PEFT, so that saving it loses nothing.
        trained = self.copy(trainable) if self.lora else self._cast(trainable, self.params)

        def on_devices(leaf: Array | float) -> Array:  # A new adapter's scale is a plain number.
            if isinstance(leaf, Array):
                return leaf
            return sharding.placed(np.asarray(leaf, np.float32), self._sharding())

        return jax.tree.map(on_devices, attach(self.config, self.params, trained, self.lora))

    def lower(self, batch: Batch) -> jax.stages.Lowered:
        """The gradient of a batch of this shape, to compile and see what memory it needs."""
        placed = self._sharding("data")
        shapes = jax.tree.map(
            lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=placed),
            self._with_rows_to_divide(batch),
        )
        trainable, (key,) = self.abstract_state.trainable, self._dropout_keys(0, 1)
        return self._add_gradient.jitted.lower(trainable, trainable, self._frozen, shapes, key)

    def step_bytes(self, batch: Batch) -> float:
        """What a step of such batches needs on a device, beside the model's weights.

        The step itself reuses this compilation. It is infinite if the compiler finds no room.
        """
        state = device_bytes(self.abstract_state) + device_bytes(self.abstract_state.trainable)
        try:
            memory = self.lower(batch).compile().memory_analysis()
        except Exception as error:  # Pallas and the kernels' compilers share no class of error.
            # After any other failure, the step falls back to plain XLA or raises it again.
            return math.inf if is_out_of_memory(error) else state
        if memory is None:
            return state
        not_in_place = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return state + memory.temp_size_in_bytes + not_in_place

    def _update_by_tensor(self, state: State, gradient: Trainable, *scalars: ArrayLike) -> State:
        """Tensors of one shape share a program. One for all 210 of SmolLM2's compiles for 5 s."""

        def by_name(node: object) -> bool:
            return isinstance(node, dict)

        def part(name: str) -> State:
            # Every call needs the counts of steps, so it gets a copy, which it may consume.
            return jax.tree.map(
                lambda node: node[name] if by_name(node) else np.array(node), state, is_leaf=by_name
            )

        def joined(old: object, *new: object) -> object:
            return dict(zip(gradient, new, strict=True)) if by_name(old) else new[0]

        parts = [self._update(part(name), gradient[name], *scalars) for name in gradient]
        return jax.tree.map(joined, state, *parts, is_leaf=by_name)

    def _return_freed_memory(self) -> None:
        """glibc keeps what the compiler and the rollouts freed, and activations would add to it."""
        if self._target.platform == "cpu" and platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    def _dropout_keys(self, step: int, count: int) -> list[Array | None]:
        """They depend on the seed and the step alone, so a run can resume."""
        if not self.options.dropout:
            return [None] * count
        seed = np.random.default_rng(self.options.seed).integers(2**31)  # Ours may be any size.
        key = jax.random.fold_in(jax.random.key(seed), step)
        return [jax.random.fold_in(key, index) for index in range(count)]

    def _abstract_state(self, update: "_Update") -> State:
        """An adapter is small, so each device has all of it. Full weights keep their shards."""
        whole = self._sharding()
        shaped = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32, sharding=whole)
        if self.lora is None:
            trainable: Trainable = {
                name: shaped(weight.shape, sharding=getattr(weight, "sharding", whole))
                for name, weight in all_trained(self.params).items()
            }
        elif factors := factors_of(self.params):
            trainable = jax.tree.map(lambda factor: shaped(factor.shape), factors)
        else:
            trainable = {
                name: {"a": shaped((self.lora.rank, columns)), "b": shaped((rows, self.lora.rank))}
                for name, (rows, columns) in self.lora.shapes(self.config).items()
            }

        def like_its_weight(path: jax.tree_util.KeyPath, leaf: Array) -> jax.ShapeDtypeStruct:
            weight = trainable.get(getattr(path[-1], "key", "")) if path else None
            if weight is not None and getattr(weight, "shape", None) == leaf.shape:
                return shaped(leaf.shape, dtype=leaf.dtype, sharding=weight.sharding)
            return shaped(leaf.shape, dtype=leaf.dtype)

        moments = update.abstract_moments(trainable)
        return State(trainable, jax.tree.map_with_path(like_its_weight, moments))

    def _sharding(self, *axes: str) -> Sharding:
        if self._target.mesh is None:
            return self.params.final_norm.sharding
        return NamedSharding(self._target.mesh, PartitionSpec(*axes))

    def _place(self, batch: Batch) -> Batch:
        by_rows = self._sharding("data")
        return jax.tree.map(lambda x: sharding.placed(x, by_rows), self._with_rows_to_divide(batch))

    def _with_rows_to_divide(self, batch: Batch) -> Batch:
        """Rows are split over the mesh's data axis, so empty ones are added."""
        extra = ((0, -len(batch.tokens) % self._target.shards("data")), (0, 0))
        shape = batch.tokens.shape
        padded = jax.tree.map(lambda array: np.pad(np.broadcast_to(array, shape), extra), batch)
        tokens, labels = (np.pad(ids, extra, constant_values=PADDING) for ids in batch[:2])
        return padded._replace(tokens=tokens, labels=labels)


@dataclass(frozen=True)
class _Forward:
    """All that the program for a batch depends on."""

    config: ModelConfig
    teacher_config: ModelConfig | None
    loss: Loss
    lora: Lora | None
    dropout: float
    remat: bool | None  # None: the layers whose activations don't fit in a CPU's budget.

    def add_gradient(
        self,
        total: Trainable,
        trainable: Trainable,
        frozen: Frozen,
        batch: Batch,
        key: Array | None,
    ) -> tuple[Trainable, LossAndMetrics]:
        loss_of = functools.partial(self.loss_of, frozen_head=_HEAD.isdisjoint(trainable))
        result, gradient = jax.value_and_grad(loss_of, has_aux=True)(trainable, frozen, batch, key)
        return jax.tree.map(jnp.add, total, gradient), result

    def loss_of(
        self,
        trainable: Trainable,
        frozen: Frozen,
        batch: Batch,
        key: Array | None = None,
        frozen_head: bool = False,
    ) -> LossAndMetrics:
        params = self._attached(frozen.params, trainable)
        if key is not None:
            params = with_dropout(self.config, params, key, self.dropout)
        policy = Network(self.config, params, self._recomputed_layers(batch), frozen_head)
        if self.teacher_config and frozen.teacher:
            return self.loss(policy, Network(self.teacher_config, frozen.teacher), batch)
        # An adapter that the run began with is rounded as the policy's is, so the two start equal.
        reference = self._attached(frozen.params, factors_of(frozen.params))
        return self.loss(policy, Network(self.config, reference), batch)

    def _attached(self, params: Params, trainable: Trainable) -> Params:
        return attach(self.config, params, in_model_dtype(trainable, params), self.lora)

    def _recomputed_layers(self, batch: Batch) -> int:
        config = self.config
        if self.remat is not None:
            return config.num_layers if self.remat else 0
        widest = max(2 * s.mlp_width + 4 * s.num_heads * s.head_dim for s in config.layers)
        values = widest + (3 + 3 * config.experts_per_token) * config.width
        layer_bytes = 4 * values * batch.tokens.size
        return max(0, config.num_layers - _CPU_ACTIVATION_BYTES // layer_bytes)


@dataclass(frozen=True)
class _Update:
    """All that the optimiser's programs depend on. The learning rate is an argument."""

    optimizer: optax.GradientTransformation | None
    weight_decay: float
    max_grad_norm: float

    def start(self, trainable: Trainable) -> State:
        trainable = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.float32), trainable)
        return State(trainable, self._optimizer(0.0).init(trainable))

    def apply(
        self, state: State, gradient: Trainable, norm: Array, loss: Array, learning_rate: Array
    ) -> State:
        gradient = optax.tree.scale(jnp.minimum(1, self.max_grad_norm / norm), gradient)
        optimizer = self._optimizer(learning_rate)
        updates, moments = optimizer.update(gradient, state.moments, state.trainable, value=loss)
        return State(optax.apply_updates(state.trainable, updates), moments)

    def abstract_moments(self, trainable: Trainable) -> optax.OptState:
        if self.optimizer is None:
            return jax.eval_shape(self.start, trainable).moments
        try:
            state = jax.eval_shape(self.start, trainable)
            return jax.eval_shape(self.apply, state, trainable, 1.0, 0.0, 0.0).moments
        except (TypeError, ValueError) as error:
            raise GemmaJaxError(
                Option("optimizer"),
                f" needs more than the gradient, the weights and the loss: {error!s:.200}",
            ) from error

    def _optimizer(self, learning_rate: Array | float) -> optax.GradientTransformationExtraArgs:
        if self.optimizer is not None:
            return optax.with_extra_args_support(self.optimizer)
        return optax.adamw(
            lambda _: learning_rate,  # As a schedule, it has the state that checkpoints hold.
            weight_decay=self.weight_decay,
            mask=lambda trainable: jax.tree.map(lambda leaf: leaf.ndim > 1, trainable),
        )


def _norm(gradient: Trainable) -> Array:
    return optax.tree.norm(gradient)


def _zeros(trainable: Trainable) -> Trainable:
    return jax.tree.map(jnp.zeros_like, trainable)


def _copy(trainable: Trainable) -> Trainable:
    return jax.tree.map(jnp.copy, trainable)


def _summed(results: Sequence[LossAndMetrics]) -> Metrics:
    totals: Metrics = collections.defaultdict(float)
    counts: Metrics = collections.defaultdict(float)
    for _, means in results:
        for name, mean in means.items():
            totals[name] += float(mean.total)
            counts[name] += float(mean.size)
    averages = {name: total / max(counts[name], 1) for name, total in totals.items()}
    return {"loss": sum(float(loss) for loss, _ in results)} | averages


def _program(
    target: Target,
    function: Callable[..., Any],
    static: tuple[Hashable, ...],
    out_shardings: object,
    donated: int | tuple[()] = (),
) -> Program:
    """A later run with the same settings gets the same program, and so compiles nothing."""
    shardings, structure = jax.tree.flatten(out_shardings)
    return _cached_program(target, function, static, structure, tuple(shardings), donated)


@functools.lru_cache(maxsize=64)
def _cached_program(
    target: Target,
    function: Callable[..., Any],
    static: tuple[Hashable, ...],
    structure: jax.tree_util.PyTreeDef,
    shardings: tuple[Sharding, ...],
    donated: int | tuple[()],
) -> Program:
    def bound(*args: object) -> object:
        return function(*static, *args)

    bound.__name__ = function.__name__  # For profiles.
    out_shardings = structure.unflatten(shardings)
    return Program(bound, target, out_shardings=out_shardings, donate_argnums=donated)
