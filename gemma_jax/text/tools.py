"""The tools that a model is offered, for generation and training alike.

The options `tools` and `tool_choice` are read and checked here. The tools are then adapted for a
chat template that has no place for them, or that reads only simple schemas.
"""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.messages import Json, Message, plain
from gemma_jax.text.schemas import bounded_json, from_json, referenced, type_of

_MODES = ("auto", "none", "required")
_NAME = re.compile(r"[\w./:-]{1,128}")
_NO_PARAMETERS: Json = {"type": "object", "properties": {}}
_ALIASES = {"input_schema": "parameters", "inputSchema": "parameters"}  # Anthropic's and MCP's.

# Fine-tunes learn this wording, so it must not change. docs/output.md shows it.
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


@dataclass(frozen=True)
class Callables:
    """What a reply may call."""

    schemas: dict[str, Json]  # Each function's parameters. It is empty if none may be called.
    required: bool
    several: bool
    strict: frozenset[str]  # The functions whose schemas must be enforced in full.


def read_tools(given: object, legacy: bool = False) -> list[Json] | None:
    """From a list or its JSON text to OpenAI's format, which templates take. None for no tools."""
    tools = from_json("tools", given)
    try:
        tools = plain(tools)
    except GemmaJaxError as error:
        raise GemmaJaxError(Option("tools"), " ", error) from None
    if not isinstance(tools, list | None):
        raise _not_a_function(tools)
    return list(map(_legacy_tool if legacy else _tool, tools or [])) or None


def tools_text(given: object) -> str | None:
    """`read_tools` as JSON text, if it is within the limits of a grammar."""
    given = from_json("tools", given)
    bounded_json("tools", given)
    tools = read_tools(given)
    return json.dumps(tools, ensure_ascii=False) if tools else None


def choice_value(given: object) -> object:
    if isinstance(given, str) and given.lstrip().startswith("{"):
        return from_json("tool_choice", given)
    return "auto" if given is None else json.loads(bounded_json("tool_choice", given))


def callables(tools: str | None, choice: object, parallel: bool) -> Callables:
    functions = [tool["function"] for tool in json.loads(tools or "[]")]
    schemas: dict[str, Json] = {}
    for function in functions:
        name = function["name"]
        if name in schemas:
            raise GemmaJaxError(Option("tools"), f" has two functions named {name}. Rename one.")
        schemas[name] = _parameters(function)
    if isinstance(choice, str) and choice in _MODES:
        mode, names = choice, [] if choice == "none" else list(schemas)
    elif isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        mode, names = _allowed(choice.get("allowed_tools", choice))
    else:
        mode, names, parallel = "required", [_chosen_name(choice)], False
    if mode == "required" and not schemas:
        raise GemmaJaxError(
            Option("tool_choice"), " asks for a call. Pass ", Option("tools"), " with it."
        )
    if unknown := [name for name in names if name not in schemas]:
        raise GemmaJaxError(
            Option("tool_choice"),
            f" names {unknown[0]!r:.60}. Use {', '.join(_MODES)}, or one of the tools: "
            f"{', '.join(schemas):.400}.",
        )
    strict = frozenset(function["name"] for function in functions if function.get("strict"))
    return Callables({name: schemas[name] for name in names}, mode == "required", parallel, strict)


def _allowed(given: object) -> tuple[str, list[str]]:
    match given:
        case {"mode": "auto" | "required" as mode, "tools": [_, *_] as tools}:
            return mode, list(map(_chosen_name, tools))
    raise GemmaJaxError(
        Option("tool_choice"),
        f' needs a "mode", auto or required, and a list of "tools", not {given!r:.80}.',
    )


def _chosen_name(given: object) -> str:
    match given:
        case str(name) | {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise GemmaJaxError(
        Option("tool_choice"),
        f" must be {', '.join(_MODES)}, or a function's name, not {given!r:.80}.",
    )


def _tool(tool: object) -> Json:
    if not isinstance(tool, dict) or tool.get("type", "function") not in ("function", None):
        raise _not_a_function(tool)
    function = tool.get("function", {key: value for key, value in tool.items() if key != "type"})
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise _not_a_function(tool)
    renamed: Json = {}
    for given, value in function.items():
        key = _ALIASES.get(given) or str(given)
        if renamed.get(key) and value and renamed[key] != value:
            cause = f" gives {function['name']!r:.60} two different schemas. Keep one."
            raise GemmaJaxError(Option("tools"), cause)
        renamed[key] = renamed.get(key) or value
    if "function" in tool and tool.get("strict"):  # Some clients put it beside the function.
        renamed["strict"] = True
    return {"type": "function", "function": renamed}


def _legacy_tool(tool: object) -> Json:
    """0.2.0 only wrapped a bare function, and didn't rename `input_schema`."""
    if not isinstance(tool, dict):
        raise _not_a_function(tool)
    function = {key: value for key, value in tool.items() if key != "type"}
    return tool if "function" in tool else {"type": "function", "function": function}


def _parameters(function: Json) -> Json:
    """Only a grammar needs these checks. A prompt can show any name and any parameters."""
    name, parameters = function["name"], function.get("parameters") or _NO_PARAMETERS
    if not _NAME.fullmatch(name):
        raise GemmaJaxError(
            Option("tools"), f" has the name {name!r:.60}. Use up to 128 letters, digits and _-./:"
        )
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise GemmaJaxError(
            Option("tools"),
            f' must give {name} parameters like {{"type": "object", "properties": ...}}, '
            f"not {parameters!r:.80}.",
        )
    if not isinstance(function.get("strict"), bool | None):
        raise GemmaJaxError(Option("tools"), f" must give {name} a strict of true or false.")
    return {"type": "object"} | parameters


def _not_a_function(given: object) -> GemmaJaxError:
    return GemmaJaxError(
        Option("tools"),
        ' must be a list like [{"type": "function", "function": {"name": ..., "parameters": ...}}]'
        f", but has {given!r:.80}.",
    )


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
    """The results go in the order of their calls, since the prompt shows no ids."""
    places = {call["id"]: place for place, call in enumerate(calls) if "id" in call}
    lines = []
    for result in sorted(results, key=lambda result: places.get(result.tool_call_id, len(calls))):
        text = _TAG_START.sub("&lt;", result.text)  # Or a result could close its own tag.
        lines += ["<tool_response>", text, "</tool_response>"]
    return "\n".join(lines)


def _json(value: object) -> str:
    return _TAG_START.sub(r"\\u003c", json.dumps(value, ensure_ascii=False))


def with_flat_schemas(tools: list[Json]) -> list[Json]:
    """Inline $ref, allOf, anyOf, oneOf and const, which a template like Gemma 4's doesn't read."""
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
