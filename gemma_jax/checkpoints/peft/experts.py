"""LoRA on Gemma 4's experts, which PEFT reaches with `target_parameters`.

Their matrices are parameters of one module, so PEFT wraps that module once for each. The keys show
only how deep a wrapper lies: "experts" is the outer one, and "experts.base_layer" the inner.
"""

import re
from collections.abc import Container

PARAMETERS = ("gate_up_proj", "down_proj")  # In the order in which they are wrapped.

_WRAPPER = re.compile(r"(.*\.experts)((?:\.base_layer)*)")


def parameter_path(path: str, targets: list[str]) -> str:
    """The parameter that the wrapper at `path` adapts. Any other path stays as it is."""
    if not (match := _WRAPPER.fullmatch(path)):
        return path
    endings = tuple(f".{target}" for target in targets)
    paths = [f"{match[1]}.{name}" for name in reversed(PARAMETERS)]
    outer_first = [each for each in paths if f".{each}".endswith(endings)]
    depth = match[2].count(".")
    return outer_first[depth] if depth < len(outer_first) else path


def wrapper_path(path: str, adapted: Container[str]) -> str:
    """The reverse, given the paths of all that is adapted."""
    module, _, name = path.rpartition(".")
    is_inner = name == PARAMETERS[0] and f"{module}.{PARAMETERS[1]}" in adapted
    return f"{module}.base_layer" if is_inner else module
