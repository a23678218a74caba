"""Parses and checks the options `tools` and `tool_choice`, for generation and training alike."""

import json
import re
from dataclasses import dataclass

from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.messages import Json, plain
from gemma_jax.text.schemas import bounded_json, from_json

_MODES = ("auto", "none", "required")
_NAME = re.compile(r"[\w./:-]{1,128}")
_NO_PARAMETERS: Json = {"type": "object", "properties": {}}
_ALIASES = {"input_schema": "parameters", "inputSchema": "parameters"}  # Anthropic's and MCP's.


@dataclass(frozen=True)
class Callables:
    """What a reply may call."""

    schemas: dict[str, Json]  # Of each function's arguments. Empty if it may call none.
    required: bool
    several: bool
    strict: frozenset[str]  # The functions whose schemas must be enforced in full.


def read_tools(given: object) -> list[Json] | None:
    """From a list or its JSON text to OpenAI's format, which templates take. None for no tools."""
    return list(map(_tool, tool_list(given))) or None


def tool_list(given: object) -> list[object]:
    """The tools as plain JSON values, not yet checked."""
    tools = from_json("tools", given)
    try:
        tools = plain(tools)
    except GemmaJaxError as error:
        raise GemmaJaxError(Option("tools"), " ", error) from None
    if not isinstance(tools, list | None):
        raise _not_a_function(tools)
    return tools or []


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
