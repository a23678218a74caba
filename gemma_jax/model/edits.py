"""Edits of activations, as arguments of a compiled program.

A Python function can only be compiled in, and each new closure would compile the model again. So an
edit is traced alone, and split into its jaxpr and its constants. Equal jaxprs share a program.
"""

import functools
import hashlib
import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import Sharding
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError, warn
from gemma_jax.model.hooks import Edit, Edits, SiteShape, site_shapes, sites_named
from gemma_jax.sharding import NO_MESH

Made = TypeVar("Made")

_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
# The batch, time and keys of a first trial. An edit is unlikely to have an array that fits them.
_TRIAL = 7, 13, 512


class JaxprKey(NamedTuple):
    """Two jaxprs with equal keys compute the same thing."""

    steps: Hashable  # The operations, their wiring and their constants.
    objects: tuple[object, ...]  # Their other parameters. A callback is new in every trace.
    has_rules: bool  # Whether it has custom derivatives, which `steps` doesn't describe.


@dataclass(frozen=True)
class EditStructure:
    traced: core.ClosedJaxpr = field(compare=False)  # A function of (*constants, x, positions).
    key: JaxprKey
    gradient: object  # The gradient's key, where a custom rule decides it.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Staged:
    """An `Edit` for one shape, as a pytree."""

    constants: list[Array]
    structure: EditStructure = field(metadata={"static": True})

    def __call__(self, x: Array, positions: Int[Array, "batch time"]) -> Array:
        (edited,) = core.jaxpr_as_fun(self.structure.traced)(*self.constants, x, positions)
        return edited


StagedEdits: TypeAlias = dict[str, list[Staged]]


class FrozenEdit:
    """An edit as it was when the model was made.

    A new shape needs a new trace, which reads the function's variables again. If they had changed,
    a prompt and its continuation could get different edits, so that is refused.
    """

    def __init__(self, site: str, edit: Edit, trial: SiteShape) -> None:
        self._site, self._edit, self._trial = site, edit, trial
        self._first = self._fingerprint()
        self._staged: dict[tuple[SiteShape, Sharding], Staged] = {}
        self._copies: dict[tuple[Hashable, Sharding], Array] = {}

    def check_unchanged(self) -> None:
        if self._fingerprint() != self._first:
            raise GemmaJaxError(
                f"The edit of {self._site} uses a value that has changed since with_edits was "
                "called. Call with_edits again for the new value. To keep the old one, as in a "
                "loop, bind it: lambda x, positions, strength=strength: ..."
            )

    def for_call(self, shape: SiteShape, sharding: Sharding) -> Staged:
        if (shape, sharding) not in self._staged:
            self.check_unchanged()
            with jax.set_mesh(NO_MESH):
                ready = stage(self._site, self._edit, shape)
                placed = jax.tree.map(lambda constant: self._placed(constant, sharding), ready)
            self._staged[shape, sharding] = placed
        return self._staged[shape, sharding]

    def _fingerprint(self) -> Hashable:
        with jax.set_mesh(NO_MESH):
            ready = stage(self._site, self._edit, self._trial)
        return ready.structure.key.steps, tuple(map(_value_key, ready.constants))

    def _placed(self, constant: Array, sharding: Sharding) -> Array:
        """A constant is placed once for all shapes: it may be an autoencoder of a gigabyte."""
        key = _value_key(constant), sharding
        if key not in self._copies:
            # A CPU would share the memory of a NumPy array, which its owner can still change.
            own = constant if isinstance(constant, jax.Array) else np.array(constant)
            self._copies[key] = jax.device_put(own, sharding)
        return self._copies[key]


FrozenEdits: TypeAlias = Mapping[str, tuple[FrozenEdit, ...]]  # By site, in the order applied.


def add_edits(config: ModelConfig, held: FrozenEdits, given: Mapping[str, Edit]) -> FrozenEdits:
    new = _for_each(edits_by_site(config, given), site_shapes(config, *_TRIAL), FrozenEdit)
    return {site: (*held.get(site, ()), *new.get(site, ())) for site in {**held, **new}}


def check_edits(config: ModelConfig, held: FrozenEdits) -> None:
    if not held:
        return
    if lost := held.keys() - site_shapes(config, *_TRIAL).keys():
        raise GemmaJaxError(
            f"The model has an edit of {min(lost)}, which its new config lacks. Call replace "
            "before with_edits."
        )
    for edit in {edit: None for edits in held.values() for edit in edits}:
        edit.check_unchanged()


def edits_for_call(
    config: ModelConfig, held: FrozenEdits, batch: int, time: int, keys: int, sharding: Sharding
) -> StagedEdits:
    shapes = site_shapes(config, batch, time, keys) if held else {}
    return {site: [edit.for_call(shapes[site], sharding) for edit in held[site]] for site in held}


def staged(edits: Edits, shapes: dict[str, SiteShape]) -> StagedEdits:
    return _for_each(edits, shapes, stage)


def _for_each(
    edits: Edits, shapes: dict[str, SiteShape], make: Callable[[str, Edit, SiteShape], Made]
) -> dict[str, list[Made]]:
    """A pattern gives one edit to many sites, so `make` runs once for each edit and shape."""
    made: dict[tuple[int, SiteShape], Made] = {}

    def once(site: str, edit: Edit) -> Made:
        key = id(edit), shapes[site]
        if key not in made:
            made[key] = make(site, edit, shapes[site])
        return made[key]

    return {site: [once(site, edit) for edit in edits[site]] for site in edits}


def stage(site: str, edit: Edit, shape: SiteShape) -> Staged:
    """Trace an edit for one shape, and take its constants out."""
    x = jax.ShapeDtypeStruct(shape.x, jnp.float32)
    positions = jax.ShapeDtypeStruct(shape.positions, jnp.int32)
    jaxpr, constants = _split(jax.make_jaxpr(functools.partial(_checked, site, edit))(x, positions))

    def apply(constants: list[Array], x: Array, positions: Array) -> Array:
        return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, constants))(x, positions)[0]

    def gradient(constants: list[Array], x: Array, positions: Array) -> object:
        return jax.vjp(functools.partial(apply, positions=positions), constants, x)[1](x)

    # Tracing it again drops the conversions that tell a Python number from a JAX one.
    types = [jax.ShapeDtypeStruct(constant.shape, constant.dtype) for constant in constants]
    traced = jax.make_jaxpr(apply)(types, x, positions)
    own, of_gradient = _jaxpr_key(traced), None
    if own.has_rules:
        try:
            of_gradient = _jaxpr_key(jax.make_jaxpr(gradient)(types, x, positions))
        except (ValueError, NotImplementedError):  # It has none, as with a `while_loop`.
            return Staged(constants, EditStructure(traced, own, object()))
    return Staged(constants, EditStructure(traced, own, of_gradient))


def _split(traced: core.ClosedJaxpr) -> tuple[core.Jaxpr, list[Array]]:
    """Each use of a constant or a literal becomes a variable, in the order of the steps."""
    known = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
    constants: dict[core.Var, Any] = {}

    def as_variable(atom: core.Var | core.Literal) -> core.Var:
        if isinstance(atom, core.Var) and atom not in known:
            return atom
        value = known[atom] if isinstance(atom, core.Var) else atom.val
        variable, kind = core.Var(atom.aval), cast(jax.core.ShapedArray, atom.aval)
        if not isinstance(value, jax.Array):
            value = np.asarray(value, kind.dtype)
        elif kind.weak_type:
            value = jax.lax.convert_element_type(value, kind.dtype)
        constants[variable] = value
        return variable

    steps = [step.replace(invars=list(map(as_variable, step.invars))) for step in traced.jaxpr.eqns]
    results = list(map(as_variable, traced.jaxpr.outvars))
    jaxpr = traced.jaxpr.replace(constvars=list(constants), eqns=steps, outvars=results)
    return jaxpr, list(constants.values())


def _checked(site: str, edit: Edit, x: Array, positions: Array) -> Array:
    given = f"x has shape {list(x.shape)} and positions {list(positions.shape)}"
    varies = "but the batch and time differ from call to call"
    try:
        edited = edit(x, positions)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise GemmaJaxError(
            f"The edit of {site} is compiled, so it can't see the values of x or positions. Use "
            "jax.numpy in place of NumPy, and jnp.where in place of `if` or a boolean index. To "
            "get the values, use trace's read."
        ) from error
    except Exception as error:
        if not _takes_two_arguments(edit):
            raise GemmaJaxError(f"The edit of {site} must take (x, positions): {error}.") from None
        raise GemmaJaxError(
            f"The edit of {site} failed. Here {given}, {varies}. {type(error).__name__}: {error}"
        ) from error
    if not isinstance(edited, jax.Array | np.ndarray) or edited.shape != x.shape:
        got = f"shape {list(edited.shape)}" if hasattr(edited, "shape") else type(edited).__name__
        raise GemmaJaxError(
            f"The edit of {site} must return an array of the shape of x, not {got}. "
            f"Here {given}, {varies}."
        )
    return jnp.asarray(edited, jnp.float32)


def _takes_two_arguments(edit: Edit) -> bool:
    try:
        inspect.signature(edit).bind(None, None)
    except TypeError:
        return False
    return True


def edits_by_site(config: ModelConfig, given: object) -> Edits:
    if not isinstance(given, Mapping) or not all(map(callable, given.values())):
        raise GemmaJaxError(
            "Edits must map sites to functions, such as "
            '{"layers.0.output": lambda x, positions: x + vector}.'
        )
    _warn_of_late_binding(given)
    edits: dict[str, list[Edit]] = {}
    for pattern, edit in given.items():
        for site in sites_named(config, pattern):
            edits.setdefault(site, []).append(edit)
    return edits


def _warn_of_late_binding(given: Mapping[str, Edit]) -> None:
    """Functions that a loop makes all read its variables' last values."""
    seen: dict[object, tuple[str, Edit]] = {}
    for site, edit in given.items():
        if not inspect.isfunction(edit) or edit.__defaults__ or edit.__kwdefaults__:
            continue
        cells = tuple(map(id, edit.__closure__ or ()))
        other_site, other = seen.setdefault((id(edit.__code__), cells), (site, edit))
        if other is edit:
            continue
        outer = inspect.getclosurevars(edit)
        variables = {**outer.globals, **outer.nonlocals}
        if names := [name for name, value in variables.items() if _is_data(value)]:
            warn(
                f"The edits of {other_site} and {site} were made in a loop, but both see only the "
                f"last value of {', '.join(sorted(names))}. Bind what should differ, as in "
                "`lambda x, positions, layer=layer: ...`, or else make one function for all."
            )
            return


def _is_data(value: object) -> bool:
    return not inspect.ismodule(value) and not callable(value)


def _jaxpr_key(traced: core.ClosedJaxpr) -> JaxprKey:
    objects: list[object] = []
    primitives: set[str] = set()

    def setting(value: object) -> Hashable:
        if isinstance(value, core.ClosedJaxpr):
            return program(value.jaxpr), tuple(map(_value_key, value.consts))
        if isinstance(value, core.Jaxpr):
            return program(value)
        if isinstance(value, tuple):
            return tuple(map(setting, value))
        if isinstance(value, int | float | str | np.generic | np.dtype | None):
            return repr(value)
        objects.append(value)
        return None

    def program(jaxpr: core.Jaxpr) -> Hashable:
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        made = [variable for step in jaxpr.eqns for variable in step.outvars]
        numbers = {variable: number for number, variable in enumerate(inputs + made)}

        def operand(atom: core.Var | core.Literal) -> Hashable:
            return numbers[atom] if isinstance(atom, core.Var) else _value_key(atom.val)

        steps = []
        for step in jaxpr.eqns:
            name, params = step.primitive.name, step.params
            primitives.add(name)
            keys = ["call_jaxpr"] if name in _CUSTOM_RULES else sorted(params)
            settings = tuple((key, setting(params[key])) for key in keys)
            steps.append((name, settings, tuple(map(operand, step.invars))))
        types = tuple(variable.aval.str_short() for variable in inputs + made)
        return types, tuple(steps), tuple(map(operand, jaxpr.outvars))

    steps = setting(traced)
    return JaxprKey(steps, tuple(objects), not primitives.isdisjoint(_CUSTOM_RULES))


def _value_key(value: ArrayLike) -> Hashable:
    """Equal for the same JAX array, which can't change, and for equal values on the host."""
    if isinstance(value, jax.Array):
        return _ArrayIdentity(id(value), value)
    array = np.asarray(value)
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return array.dtype.name, array.shape, hashlib.sha256(content.data).digest()


@dataclass(frozen=True)
class _ArrayIdentity:
    address: int
    array: jax.Array = field(compare=False)  # It keeps the address from being used again.
