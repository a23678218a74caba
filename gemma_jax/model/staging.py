"""An edit as an argument of a compiled program, and the comparison of two edits' jaxprs.

A Python function can only be compiled in, and each new closure would compile the model again. So an
edit is traced alone, and split into its structure and its numbers. Equal ones share a program.
"""

import functools
import hashlib
import inspect
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from gemma_jax.errors import GemmaJaxError
from gemma_jax.model.hooks import Edit, Edits, SiteShape

_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")


class JaxprKey(NamedTuple):
    steps: Hashable  # The operations, their wiring and their constants.
    objects: tuple[object, ...]  # Their other settings. A callback is new in every trace.
    has_rules: bool  # For its derivative, which `steps` doesn't describe.


def outline(traced: core.ClosedJaxpr) -> JaxprKey:
    objects: list[object] = []
    primitives: set[str] = set()

    def setting(value: object) -> Hashable:
        if isinstance(value, core.ClosedJaxpr):
            return program(value.jaxpr), tuple(map(mark, value.consts))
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
            return numbers[atom] if isinstance(atom, core.Var) else mark(atom.val)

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


def mark(value: ArrayLike) -> Hashable:
    """Equal for the same JAX array, which can't change, and for equal values on the host."""
    if isinstance(value, jax.Array):
        return _Same(id(value), value)
    array = np.asarray(value)
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return array.dtype.name, array.shape, hashlib.sha256(content.data).digest()


@dataclass(frozen=True)
class _Same:
    address: int
    array: jax.Array = field(compare=False)  # It keeps the address from being used again.


@dataclass(frozen=True)
class EditStructure:
    traced: core.ClosedJaxpr = field(compare=False)  # A function of (*numbers, x, positions).
    outline: JaxprKey
    gradient: object  # Its outline, where a custom rule decides it.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Staged:
    """An `Edit` for one shape, as a pytree."""

    numbers: list[Array]
    structure: EditStructure = field(metadata={"static": True})

    def __call__(self, x: Array, positions: Int[Array, "batch time"]) -> Array:
        (edited,) = core.jaxpr_as_fun(self.structure.traced)(*self.numbers, x, positions)
        return edited


StagedEdits: TypeAlias = dict[str, list[Staged]]


def staged(edits: Edits, shapes: dict[str, SiteShape]) -> StagedEdits:
    done: dict[tuple[int, SiteShape], Staged] = {}  # A pattern gives one edit to many sites.

    def once(site: str, edit: Edit) -> Staged:
        key = id(edit), shapes[site]
        if key not in done:
            done[key] = stage(site, edit, shapes[site])
        return done[key]

    return {site: [once(site, edit) for edit in edits[site]] for site in edits}


def stage(site: str, edit: Edit, shape: SiteShape) -> Staged:
    x = jax.ShapeDtypeStruct(shape.x, jnp.float32)
    positions = jax.ShapeDtypeStruct(shape.positions, jnp.int32)
    jaxpr, numbers = _split(jax.make_jaxpr(functools.partial(_checked, site, edit))(x, positions))

    def apply(numbers: list[Array], x: Array, positions: Array) -> Array:
        return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, numbers))(x, positions)[0]

    def gradient(numbers: list[Array], x: Array, positions: Array) -> object:
        return jax.vjp(functools.partial(apply, positions=positions), numbers, x)[1](x)

    # Tracing it again drops the conversions that tell a Python number from a JAX one.
    types = [jax.ShapeDtypeStruct(number.shape, number.dtype) for number in numbers]
    traced = jax.make_jaxpr(apply)(types, x, positions)
    own, of_gradient = outline(traced), None
    if own.has_rules:
        try:
            of_gradient = outline(jax.make_jaxpr(gradient)(types, x, positions))
        except (ValueError, NotImplementedError):  # It has none, as with a `while_loop`.
            return Staged(numbers, EditStructure(traced, own, object()))
    return Staged(numbers, EditStructure(traced, own, of_gradient))


def _split(traced: core.ClosedJaxpr) -> tuple[core.Jaxpr, list[Array]]:
    """Each use of a constant or a literal becomes a variable, in the order of the steps."""
    constants = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
    numbers: dict[core.Var, Any] = {}

    def as_variable(atom: core.Var | core.Literal) -> core.Var:
        if isinstance(atom, core.Var) and atom not in constants:
            return atom
        value = constants[atom] if isinstance(atom, core.Var) else atom.val
        variable, kind = core.Var(atom.aval), cast(jax.core.ShapedArray, atom.aval)
        if not isinstance(value, jax.Array):
            value = np.asarray(value, kind.dtype)
        elif kind.weak_type:
            value = jax.lax.convert_element_type(value, kind.dtype)
        numbers[variable] = value
        return variable

    steps = [step.replace(invars=list(map(as_variable, step.invars))) for step in traced.jaxpr.eqns]
    results = list(map(as_variable, traced.jaxpr.outvars))
    jaxpr = traced.jaxpr.replace(constvars=list(numbers), eqns=steps, outvars=results)
    return jaxpr, list(numbers.values())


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
        result = (
            f"shape {list(edited.shape)}" if hasattr(edited, "shape") else type(edited).__name__
        )
        raise GemmaJaxError(
            f"The edit of {site} must return an array of the shape of x, not {result}. "
            f"Here {given}, {varies}."
        )
    return jnp.asarray(edited, jnp.float32)


def _takes_two_arguments(edit: Edit) -> bool:
    try:
        inspect.signature(edit).bind(None, None)
    except TypeError:
        return False
    return True
