"""Parses a JSON schema or a `response_format`, limits its size, and inspects its keywords."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.messages import Json
from gemma_jax.text.tokenizer import checked_text

MAX_GRAMMAR_CHARACTERS = 256_000  # In a schema, a regex, or all choices together.
MAX_NESTING = 100  # Objects and arrays inside one another, in a schema's own JSON.
# The depths of its different $refs, added up. llguidance follows them on a stack that can overflow.
MAX_REFERENCE_DEPTH = 1_000

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")


def schema_text(given: object) -> str | None:
    """The JSON of a schema, given as a mapping, text, a pydantic model or a `response_format`."""
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    given = from_json("json_schema", given)
    match given:  # None of these is a schema.
        case {"type": "text" | "json_object" | "json_schema"}:
            given = response_schema(given)
        case {"format": dict(response_format)}:  # As the Responses API wraps it.
            given = response_schema(response_format)
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise GemmaJaxError(
            Option("json_schema"),
            f' must be an object, such as {{"type": "string"}}, not {given!r:.80}.',
        )
    return bounded_json("json_schema", dict(given))


def response_schema(response_format: object) -> Json | None:
    """The schema in OpenAI's `response_format`. llama.cpp's has it beside the type."""
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object" | "json_schema" as kind, **fields}:
            wrapped = fields.get("json_schema")
            if wrapped is None and (kind == "json_object" or "schema" in fields):
                wrapped = {}
            if isinstance(wrapped, Mapping):
                return _one_schema(fields, wrapped)
    raise _not_a_format(response_format)


def _one_schema(*holders: Mapping[Any, Any]) -> Json:
    """OpenAI's `schema` is optional, but one that is misplaced mustn't pass for an absent one."""
    schemas = [holder["schema"] for holder in holders if holder.get("schema") is not None]
    if not schemas:
        for holder in holders:
            if holder.keys() - {"name", "description", "strict", "schema", "json_schema"}:
                raise _not_a_format(holder)
        return {"type": "object"}
    if not isinstance(schemas[0], Mapping):
        raise _not_a_format(schemas[0])
    if schemas[0] != schemas[-1]:
        raise GemmaJaxError(Option("json_schema"), " has two different schemas. Keep one.")
    return dict(schemas[0])


def _not_a_format(given: object) -> GemmaJaxError:
    return GemmaJaxError(
        Option("json_schema"),
        ' must be {"type": "text"}, {"type": "json_object"} or '
        f'{{"type": "json_schema", "json_schema": {{"schema": {{...}}}}}}, but has {given!r:.80}.',
    )


def from_json(name: str, given: object) -> object:
    if not isinstance(given, str):
        return given
    try:
        return json.loads(given)
    except RecursionError:
        raise _too_deep(name) from None
    except ValueError as error:
        raise GemmaJaxError(Option(name), f" isn't valid JSON: {error!s:.200}.") from None


def bounded_json(name: str, value: object) -> str:
    """`value` as JSON text, if it is within the limits on a schema."""
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False)
    except RecursionError:
        raise _too_deep(name) from None
    except (TypeError, ValueError) as error:
        raise GemmaJaxError(Option(name), f" must be plain JSON data: {error!s:.200}.") from None
    check_size(name, checked_text(text))
    level, depths = [value], {}
    has_scopes = text.count('"$id"') > 1  # Then $refs that are spelled alike can differ.
    for depth in range(1, MAX_NESTING + 2):
        for node in level:
            if isinstance(node, dict) and isinstance(node.get("$ref"), str):
                depths[id(node) if has_scopes else node["$ref"]] = depth
        level = [child for node in level for child in _children(node)]
    if level:
        raise _too_deep(name)
    if sum(depths.values()) > MAX_REFERENCE_DEPTH:
        raise GemmaJaxError(
            Option(name),
            f" has {len(depths):,} different $refs, whose depths add up to over "
            f"{MAX_REFERENCE_DEPTH:,}. Use fewer definitions.",
        )
    return text


def _children(node: object) -> list[object]:
    if isinstance(node, dict):
        return list(node.values())
    return list(node) if isinstance(node, list | tuple) else []


def _too_deep(name: str) -> GemmaJaxError:
    return GemmaJaxError(Option(name), f" is nested over {MAX_NESTING} levels deep. Flatten it.")


def check_size(name: str, text: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise GemmaJaxError(
            Option(name),
            f" has {len(text):,} characters; the limit is {MAX_GRAMMAR_CHARACTERS:,}. Shorten it.",
        )


def nodes_of(value: object) -> Iterator[Json]:
    """Every object within some JSON."""
    stack = [value]
    while stack:
        node = stack.pop()
        stack += _children(node)
        if isinstance(node, dict):
            yield node


def referenced(root: Json, pointer: object) -> Any:
    """What a $ref within `root` leads to, or None."""
    start, *steps = unquote(str(pointer)).split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


def type_of(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}
    return names.get(type(value), "null")


def types_of(schema: Json) -> set[str] | None:
    """The types that the schema allows, as `type_of` names them. None if one is unknown."""
    given = schema.get("type") or list(TYPES)
    names = given if isinstance(given, list) else [given]
    if not all(name in TYPES for name in names):
        return None
    return {*names, "integer"} if "number" in names else set(names)


def constants_of(schema: object) -> dict[str, Any] | None:
    """The values of its `const` or `enum`, under keys by which 1 is 1.0, but isn't true."""
    match schema:
        case {"const": value}:
            values = [value]
        case {"enum": list(values)}:
            pass
        case _:
            return None

    def number(text: str) -> float | int:
        return int(float(text)) if float(text).is_integer() else float(text)

    keys = (
        json.dumps(json.loads(json.dumps(v), parse_float=number), sort_keys=True) for v in values
    )
    return dict(zip(keys, values, strict=True))


def has_exclusive_branches(root: Json, schema: Json) -> bool:
    """Whether types or constants show that no value fits two branches of its `oneOf`."""

    def followed(node: Any) -> Json:
        if isinstance(node, dict) and "$ref" in node:
            node = referenced(root, node["$ref"])
        return node if isinstance(node, dict) else {}

    def allows(node: Json, kind: str) -> bool:
        constants = constants_of(node)
        has_one = constants is None or kind in map(type_of, constants.values())
        return has_one and kind in (types_of(node) or TYPES)

    def tag(branch: Json, key: str) -> Json:
        match branch:
            case {"required": list(required), "properties": dict(listed)} if key in required:
                return followed(listed.get(key))
        return {}

    if not isinstance(schema["oneOf"], list):
        return False
    branches = list(map(followed, schema["oneOf"]))
    for kind in types_of(schema) or TYPES:
        rivals = [branch for branch in branches if allows(branch, kind)]
        if len(rivals) < 2 or _have_different_constants(rivals):
            continue
        keys = rivals[0].get("properties") if kind == "object" else None
        if not isinstance(keys, dict):
            return False
        if not any(_have_different_constants(tag(each, key) for each in rivals) for key in keys):
            return False
    return True


def _have_different_constants(schemas: Iterable[Json]) -> bool:
    seen: set[str] = set()
    for constants in map(constants_of, schemas):
        if constants is None or not seen.isdisjoint(constants):
            return False
        seen.update(constants)
    return True
