"""Shows tools to a model whose chat template has none, or reads only simple schemas.

Fine-tunes learn this wording, so it must not change. docs/output.md shows it.
"""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gemma_jax.text.messages import Json, Message
from gemma_jax.text.schemas import referenced, type_of

_DECLARATIONS = """\
You can call these functions:
<tools>
{tools}
</tools>
To call one, write:
<tool_call>
{{"name": "NAME", "arguments": {{"PARAMETER": VALUE}}}}
</tool_call>
Its result will come in a <tool_response>. If you need no function, just answer.

"""
_TAG_START = re.compile(r"<(?=/?tool(s|_call|_response)\b)")
_COMPOSING = ("$ref", "allOf", "anyOf", "oneOf", "$defs", "definitions")
# Definitions that use each other twice would double at each level.
_MAX_INLINED_CHARACTERS, _MAX_INLINED_DEPTH = 100_000, 24


def as_plain_turns(messages: Sequence[Message], tools: list[Json] | None) -> list[Message]:
    """The conversation with its tools, calls and results written as ordinary text.

    Results make one user's turn, along with whatever the user says next.
    """
    turns: list[Message] = []
    calls: tuple[Json, ...] = ()
    follows_results = False
    for are_results, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            turns.append(Message("user", _results(list(group), calls)))
            follows_results = True
            continue
        for message in group:
            calls = message.tool_calls
            if follows_results and message.role == "user":
                turns[-1] = replace(message, content=f"{turns[-1].text}\n\n{message.text}")
            else:
                turns.append(_with_calls_written(message) if calls else message)
            follows_results = False
    if tools:
        listed = "\n".join(_json(tool.get("function", tool)) for tool in tools)
        first = next(index for index, turn in enumerate(turns) if turn.role == "user")
        text = _DECLARATIONS.format(tools=listed) + turns[first].text
        turns[first] = replace(turns[first], content=text)
    return turns


def _with_calls_written(message: Message) -> Message:
    lines = [message.text] if message.text else []
    for call in message.tool_calls:
        function = {key: call["function"][key] for key in ("name", "arguments")}
        lines += ["<tool_call>", _json(function), "</tool_call>"]
    return replace(message, content="\n".join(lines), tool_calls=())


def _results(results: list[Message], calls: tuple[Json, ...]) -> str:
    """In the order of their calls, since the prompt shows no ids."""
    places = {call["id"]: place for place, call in enumerate(calls) if "id" in call}
    lines = []
    for result in sorted(results, key=lambda result: places.get(result.tool_call_id, len(calls))):
        text = _TAG_START.sub("&lt;", result.text)  # Or a result could close its own tag.
        lines += ["<tool_response>", text, "</tool_response>"]
    return "\n".join(lines)


def _json(value: object) -> str:
    return _TAG_START.sub(r"\\u003c", json.dumps(value, ensure_ascii=False))


def with_flat_schemas(tools: list[Json]) -> list[Json]:
    """For a template like Gemma 4's, which reads no $ref, allOf, anyOf, oneOf or const."""
    flattener = _Flattener()
    flat = []
    for tool in tools:
        function = tool["function"]
        if isinstance(root := function.get("parameters"), dict):
            function = function | {"parameters": flattener.flat(root, root, (id(root),))}
        flat.append(tool | {"function": function})
    return flat


class _Flattener:
    def __init__(self) -> None:
        self._characters_left = _MAX_INLINED_CHARACTERS

    def flat(self, schema: Any, root: Json, ancestors: tuple[int, ...]) -> Any:
        """`ancestors` has the ids of the schemas that contain this one."""
        if not isinstance(schema, dict) or len(ancestors) > 4 * _MAX_INLINED_DEPTH:
            return schema

        def inner(child: Any) -> Any:
            return self.flat(child, root, (*ancestors, id(child)))

        def listed(keyword: str) -> list[Json]:
            parts = schema[keyword] if isinstance(schema.get(keyword), list) else []
            return [inner(part) for part in parts if isinstance(part, dict)]

        flat = {key: value for key, value in schema.items() if key not in _COMPOSING}
        if isinstance(flat.get("properties"), dict):
            flat["properties"] = {key: inner(each) for key, each in flat["properties"].items()}
        for keyword in flat.keys() & {"items", "additionalProperties"}:
            flat[keyword] = inner(flat[keyword])
        if "const" in flat:
            flat["enum"] = [flat.pop("const")]
            flat.setdefault("type", type_of(flat["enum"][0]))
        flat = _with_enum_shown(_with_one_type(flat))
        if isinstance(target := referenced(root, schema.get("$ref")), dict):
            if (
                id(target) in ancestors
                or len(ancestors) > _MAX_INLINED_DEPTH
                or self._characters_left < 0
            ):
                target = {key: target[key] for key in ("type", "description") if key in target}
            else:
                self._characters_left -= len(json.dumps(target))
            flat = _merged(flat, inner(target))
        for part in listed("allOf"):
            flat = _merged(flat, part)
        for branches in filter(None, (listed("anyOf"), listed("oneOf"))):
            flat = _merged(flat, _union(branches))
        if flat.get("type") == "object" and schema.get("type") != "object":
            flat.setdefault("properties", {})  # Or the template lists its keywords as properties.
        return flat


def _with_one_type(schema: Json) -> Json:
    """The template shows an enum, items or properties only under a single type."""
    match schema.get("type"):
        case [kind, "null"] | ["null", kind] if schema.keys() & {"enum", "items", "properties"}:
            return schema | {"type": kind, "nullable": True}
    return schema


def _with_enum_shown(schema: Json) -> Json:
    """The template shows only an enum of strings."""
    if "enum" not in schema or str(schema.get("type")).lower() == "string":
        return schema
    return _merged(schema, {"description": f"One of {_json(schema['enum'])}."})


def _merged(own: Json, other: Json) -> Json:
    merged = other | own
    match own.get("properties"), other.get("properties"):
        case dict(ours), dict(theirs):
            merged["properties"] = theirs | ours
            for key in ours.keys() & theirs.keys():
                if isinstance(ours[key], dict) and isinstance(theirs[key], dict):
                    merged["properties"][key] = _merged(ours[key], theirs[key])
    match own.get("required"), other.get("required"):
        case list(first), list(second):
            merged["required"] = first + [name for name in second if name not in first]
    match own.get("description"), other.get("description"):
        case str(before), str(after) if before != after:
            merged["description"] = f"{before} {after}"
    return merged


def _union(branches: list[Json]) -> Json:
    """One schema that shows them all. Where no keyword can, its description lists them."""
    others = [branch for branch in branches if branch.get("type") != "null"] or branches
    union: Json = {"nullable": True} if len(others) < len(branches) else {}
    if len(others) == 1:
        return others[0] | union
    kinds = list(dict.fromkeys(b["type"] for b in others if isinstance(b.get("type"), str)))
    if kinds:
        union["type"] = kinds[0] if len(kinds) == 1 else kinds
    if all(isinstance(branch.get("enum"), list) for branch in others):
        union["enum"] = [value for branch in others for value in branch["enum"]]
    shown = {"type", "enum"} if union.get("type") == "string" and "enum" in union else {"type"}
    if any(branch.keys() - shown for branch in others):
        union["description"] = f"Any of {_unquoted(others)}."
    return union


def _unquoted(value: object) -> str:
    """JSON without its quotes, whose backslashes would double at each level of nested unions."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_unquoted(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_unquoted, value))}]"
    return value if isinstance(value, str) else json.dumps(value)
