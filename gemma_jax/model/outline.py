"""Whether two traced functions compute the same thing. JAX compares them only by identity."""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike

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
