"""The grammar of a reply that may call tools, in llguidance's Lark: JSON, or Gemma's notation.

llguidance's own grammar for a schema fixes the order of properties, and refuses a schema that it
can't enforce whole. Here properties come in any order, and a keyword with no rule restricts
nothing, so a valid call is never forbidden. Only numbers and JSON's strings are left to llguidance.
"""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import llguidance

from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.grammar import quoted
from gemma_jax.text.messages import Json
from gemma_jax.text.schemas import (
    TYPES,
    constants_of,
    has_exclusive_branches,
    referenced,
    type_of,
    types_of,
)
from gemma_jax.text.tool_parser import BARE_KEY, CALL_ID, CALL_ID_PATTERN, CONTROL, CallFormat
from gemma_jax.text.tools import Callables

_ANY_TEXT = "/(?s:.*)/"

_MAX_TRACKED_KEYS = 64  # A rule's parameter has a bit for each key that has been written.
_MAX_TUPLE_LENGTH = 16
_MAX_COUNT = 10**7  # No reply has this many items or characters, so a larger bound is none.
# The rules of one function's objects and arrays. llguidance follows them on a stack, which held
# 1,800 inside one another and overflowed at 4,600.
_MAX_NESTING_RULES = 1_200

_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
_ARRAY_KEYWORDS = ("items", "prefixItems", "minItems", "maxItems")
_OBJECT_KEYWORDS = ("properties", "required", "additionalProperties", "patternProperties")
_BOUNDS = (*_NUMBER_KEYWORDS, *_STRING_KEYWORDS, *_ARRAY_KEYWORDS, *_OBJECT_KEYWORDS)
_UNSUPPORTED = (
    *("not", "if", "$dynamicRef", "$recursiveRef", "uniqueItems", "contains", "unevaluatedItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedProperties"),
)

_DAY = "(0[1-9]|[12][0-9])"
_DATE = f"[0-9]{{4}}-((0[1-9]|1[0-2])-{_DAY}|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:([0-5][0-9]|60)(\.[0-9]+)?([Zz]|[+-]{_MINUTE})ZONE"
# Tools read the other formats too freely to enforce them: a "uri" may be a path, or have accents.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}

_SPACE = r"/( |\n {0,8})?/"  # Enough to indent, but no way to run on.
_ESCAPE = r'\\["\\bfnrt]|\\u([0-9a-cA-Ce-fE-F][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2}'  # No surrogate.
_JSON_KEY = rf'/"([^"\\\x00-\x1f]|{_ESCAPE})*"/'
# With a space or a " in front, it is more likely a slip into JSON than a key.
_BARE_KEY_START = r'/[^:,{}\s"][^:,{}]*:/'
_AFTER_A_COLON = r'/([^:,{}\s"\[][^:,{}]*)?:/'  # As in "og:title".
_REGEX_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)

Schemas = Sequence[Any]  # A value must fit all of them.


def calls_grammar(syntax: CallFormat, callables: Callables, free: Iterable[int] | None) -> str:
    """The grammar of a reply that may call the functions in `callables`, if it has any.

    `free` are the control tokens that text may have, before the calls or in place of them. With
    None, there is no text.
    """
    trigger = syntax.trigger
    more = ""
    if callables.several and syntax.separator is not None:
        more = f"({_literal(syntax.separator)} call)*"
    calls = f"{_literal(syntax.opening.removeprefix(trigger))} call {more} {_literal(syntax.last)}"
    rules: list[str] = []
    if free is None:
        start = f"{_literal(trigger)} {calls}"
    else:
        start = _text_then(syntax, calls if callables.schemas else None, sorted(free), rules)
    if callables.schemas:
        rules.append(_call_rules(syntax, json.dumps(callables.schemas), callables.strict))
    return "\n".join([f"start: {start}", *rules])


@functools.lru_cache(maxsize=8)  # An agent sends the same tools with every request.
def _call_rules(syntax: CallFormat, schemas_json: str, strict: frozenset[str]) -> str:
    rules = _Rules()
    choices = []
    for name, schema in json.loads(schemas_json).items():
        arguments = _SchemaCompiler(schema, syntax.quote, name in strict, rules).compile()
        choices.append(f"{_literal(name + syntax.middle)} {arguments}")
    return "\n".join([f"call: ({' | '.join(choices)}) {_literal(syntax.closing)}", *rules.lines])


def _text_then(syntax: CallFormat, calls: str | None, free: list[int], rules: list[str]) -> str:
    """Text can't hold what opens a call, so that `ToolCallParser` finds just the calls."""
    trigger = syntax.trigger
    if CONTROL.fullmatch(trigger):
        rules.append(f"TEXT: {_ANY_TEXT}")
        opened = f"TEXT {_literal(trigger)}"
    else:
        before = _ANY_TEXT if syntax.marker else r"/[ \n]*/"
        plain, *rest = re.split(f"(?=[\ud800{CALL_ID}])", trigger, maxsplit=1)
        rules.append(f"TEXT: {_ANY_TEXT} & ~({before} {quoted(plain)} {_ANY_TEXT})")
        rules.append(f"OPENED: {'TEXT' if syntax.marker else before} {quoted(plain)}")
        opened = f"OPENED {_literal(''.join(rest))}"
    ending = f"(TEXT | {opened} {calls})" if calls else "TEXT"
    if not free or syntax.marker is None:
        return ending
    return f"(TEXT <[{','.join(map(str, free))}]>)* {ending}"


def _literal(text: str) -> str:
    symbols = []
    for part in filter(None, re.split(f"(\ud800[0-9]+\ud801|{CALL_ID})", text)):
        if token := CONTROL.fullmatch(part):
            symbols.append(f"<[{token[1]}]>")
        else:
            symbols.append(f"/{CALL_ID_PATTERN}/" if part == CALL_ID else quoted(part))
    return " ".join(symbols)


class _Rules:
    """The rules and terminals of one grammar. Equal bodies share a name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._numbers = itertools.count()

    def new_name(self, prefix: str = "rule") -> str:
        return f"{prefix}_{next(self._numbers)}"

    def rule(self, body: str, prefix: str = "rule") -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = self.new_name(prefix)
            self.lines.append(f"{name}: {body}")
        return self._names[prefix, body]

    def terminal(self, body: str) -> str:
        return self.rule(body, "TERMINAL")


class _SchemaCompiler:
    """Adds the rules for one function's parameters. `quote` is that of a `CallFormat`."""

    def __init__(self, root: Json, quote: str | None, strict: bool, rules: _Rules) -> None:
        self._root, self._quote, self._strict, self._rules = root, quote, strict, rules
        self._values: dict[frozenset[int], str] = {}
        self._choices: dict[frozenset[int], list[str]] = {}
        self._queue: list[tuple[str, Schemas]] = []
        self._steps_left = 1_000 + len(json.dumps(root))
        self._nesting_rules = 0
        before, after = ("", "") if quote else (f"{_SPACE} ", f" {_SPACE}")
        self._open = {mark: rules.terminal(f'"{mark}"{after}') for mark in "{["}
        self._close = {mark: rules.terminal(f'{before}"{mark}"') for mark in "}]"}
        self._comma = rules.terminal(f'{before}","{after}')
        self._colon = rules.terminal(f'{before}":"{after}')

    def compile(self) -> str:
        start = self._value([_without_unlisted_arguments(self._root)])
        # The queue grows meanwhile. It also keeps alive each schema whose id is a key.
        for name, schemas in self._queue:
            choices = self._all_choices(schemas)
            if not choices:
                self._loosen("no value fits a part of it")
                choices = ['"{}"' if name == start else self._value([])]
            self._rules.lines.append(f"{name}: {' | '.join(choices)}")
        return start

    def _loosen(self, cause: str) -> None:
        """Called wherever the grammar allows more than the schema does."""
        if self._strict:
            raise GemmaJaxError(
                Option("tools"),
                f" can't be enforced: {cause}. Change that, or take strict out of the function.",
            )

    def _get(self, schema: Json, keyword: str, kind: Any, default: Any) -> Any:
        value = schema.get(keyword)
        if isinstance(value, kind):
            return value
        if value is not None:
            self._loosen(f"it has {value!r:.40} for {keyword}")
        return default

    def _count(self, schemas: Schemas, keyword: str) -> list[int]:
        counts = [self._get(schema, keyword, int | float, None) for schema in schemas]
        return [int(count) for count in counts if count is not None and 0 <= count < _MAX_COUNT]

    def _value(self, schemas: Schemas) -> str:
        """The name of a rule that is written later, so that a schema can hold itself."""
        schemas = [schema for schema in schemas if schema is not True]
        key = frozenset(map(id, schemas))
        if key not in self._values:
            self._values[key] = self._rules.new_name()
            self._queue.append((self._values[key], schemas))
        return self._values[key]

    def _all_choices(self, schemas: Schemas) -> list[str]:
        choices = []
        for branch in self._branches(schemas):
            if any(schema.get("nullable") is True for schema in branch):  # OpenAPI's.
                choices.append('"null"')
            own = [
                s for s in branch if not s.keys().isdisjoint(("type", "enum", "const", *_BOUNDS))
            ]
            key = frozenset(map(id, own))
            if key not in self._choices:
                self._choices[key] = self._branch_choices(own)
            choices += self._choices[key]
        return list(dict.fromkeys(choices))

    def _branches(self, schemas: Schemas) -> Iterator[list[Json]]:
        """The schemas that apply on each path through the anyOfs, following $ref and allOf."""
        stack: list[tuple[dict[int, Json], list[Any]]] = [({}, list(schemas))]
        while stack:
            taken, pending = stack.pop()
            if not pending:
                yield list(taken.values())
                continue
            schema, *rest = pending
            if not isinstance(schema, dict | bool):
                self._loosen(f"it has {schema!r:.40} for a schema")
            if isinstance(schema, dict) and id(schema) not in taken:
                parts, unions = self._parts(schema)
                for chosen in itertools.product(*unions):
                    self._spend(1 + (len(taken) + len(parts) + len(rest)) // 8)
                    stack.append((taken | {id(schema): schema}, [*chosen, *parts, *rest]))
            elif schema is not False:
                stack.append((taken, rest))

    def _parts(self, schema: Json) -> tuple[list[Any], list[list[Any]]]:
        """The other schemas that a value must fit: all of the first, and one of each union."""
        for keyword in _UNSUPPORTED:
            if keyword in schema and (keyword, schema[keyword]) != ("uniqueItems", False):
                self._loosen(f"a grammar has no rule for {keyword}")
        parts = list(self._get(schema, "allOf", list, []))
        if "$ref" in schema:
            target = referenced(self._root, schema["$ref"])
            if target is None:
                self._loosen(f"the $ref {schema['$ref']!r:.80} leads nowhere")
            parts.append(True if target is None else target)
        if self._strict and "oneOf" in schema and not has_exclusive_branches(self._root, schema):
            self._loosen("the branches of a oneOf may overlap, which needs an anyOf")
        unions = [self._get(schema, keyword, list, []) for keyword in ("anyOf", "oneOf")]
        return parts, [union for union in unions if union]

    def _spend(self, steps: int, nesting_rules: int = 0) -> None:
        """A small schema can have exponentially many paths through its anyOfs and allOfs."""
        self._steps_left -= steps
        self._nesting_rules += nesting_rules
        if self._steps_left < 0 or self._nesting_rules > _MAX_NESTING_RULES:
            raise GemmaJaxError(
                Option("tools"),
                " can't be enforced: it has too many objects, arrays or alternatives. Simplify it.",
            )

    def _branch_choices(self, schemas: list[Json]) -> list[str]:
        kinds = set(TYPES)
        for schema in schemas:
            if (own := types_of(schema)) is None:
                self._loosen(f"it has the unknown type {schema['type']!r:.40}")
            kinds &= own or kinds
        listed = [values for schema in schemas if (values := constants_of(schema)) is not None]
        if listed:
            for keyword in _BOUNDS:
                if any(keyword in schema for schema in schemas):
                    self._loosen(f"it has {keyword} beside enum or const")
            shared = [value for key, value in listed[0].items() if all(key in v for v in listed)]
            return self._constants([value for value in shared if type_of(value) in kinds])
        choices = []
        if "string" in kinds:
            choices += [self._string(schemas)]
        if "integer" in kinds:
            choices += self._numbers("number" if "number" in kinds else "integer", schemas)
        if "boolean" in kinds:
            choices += ['"true"', '"false"']
        if "null" in kinds:
            choices += ['"null"']
        if "array" in kinds:
            choices += self._arrays(schemas)
        if "object" in kinds:
            choices += self._objects(schemas)
        return choices

    def _constants(self, values: list[Any]) -> list[str]:
        choices = []
        if texts := [value for value in values if isinstance(value, str)]:
            choices.append(self._one_of_texts(texts))
        scalars = [value for value in values if not isinstance(value, str | list | dict)]
        scalars += [int(v) for v in scalars if isinstance(v, float) and v.is_integer()]
        if scalars:
            choices.append(self._rules.terminal(" | ".join(quoted(json.dumps(v)) for v in scalars)))
        for value in values:
            if isinstance(value, list):
                self._spend(len(value), nesting_rules=1)
                items = f" {self._comma} ".join(self._value([{"const": item}]) for item in value)
                choices.append(f"{self._open['[']} {items} {self._close[']']}")
            elif isinstance(value, dict):
                properties = {key: {"const": item} for key, item in value.items()}
                exact = {"required": list(value), "additionalProperties": False}
                choices += self._objects([{"properties": properties} | exact])
        return choices

    def _numbers(self, kind: str, schemas: Schemas) -> list[str]:
        bounds = _with_only(_NUMBER_KEYWORDS, schemas)
        if not _is_grammar(_scalar(kind, bounds)):
            self._loosen(f"a grammar has no rule for the numbers in {bounds!r:.80}")
            bounds = []
        choices = [self._rules.rule(_scalar(kind, bounds))]
        if kind == "number" and bounds and all(map(_allows_all_fractions, bounds)):
            # llguidance writes no exponent within bounds, which would turn 1e-05 into 1.
            choices.append(r"/[1-9](\.[0-9]+)?[eE]-0?[1-9][0-9]?/")
        return choices

    def _string(self, schemas: Schemas) -> str:
        bounds: list[Json] = []
        if min_length := max(self._count(schemas, "minLength"), default=0):
            bounds.append({"minLength": min_length})
        if max_lengths := self._count(schemas, "maxLength"):
            bounds.append({"maxLength": min(max_lengths)})
        for schema in schemas:
            if pattern := self._get(schema, "pattern", str, None):
                bounds.append({"pattern": pattern})
            if name := self._get(schema, "format", str, None):
                bounds += self._format(name)
        kept: list[Json] = []
        for bound in bounds:
            has_rule = not self._quote or _is_grammar(_text_regex(bound))
            if has_rule and _is_grammar(_scalar("string", [*kept, bound])):
                kept.append(bound)
            else:
                self._loosen(f"a grammar has no rule for the strings with {bound!r:.80}")
        if self._quote:
            return self._between_quotes(" & ".join(map(_text_regex, kept)) or _ANY_TEXT)
        return self._rules.rule(_scalar("string", kept))

    def _format(self, name: str) -> list[Json]:
        if self._strict and not self._quote:
            return [{"format": name}]
        if name not in _FORMATS:
            self._loosen(f"Gemma's notation has no rule for the format {name!r:.40}")
            return []
        # RFC 3339 demands a time zone, but pydantic writes this format for local times too.
        regex = _FORMATS[name].replace("ZONE", "" if self._strict else "?")
        return [{"pattern": f"^{regex}$"}]

    def _one_of_texts(self, texts: Sequence[str]) -> str:
        if self._quote:
            return self._between_quotes(" | ".join(map(quoted, texts)))
        return self._rules.terminal(_json_spellings(texts))

    def _between_quotes(self, body: str) -> str:
        assert self._quote
        if token := CONTROL.fullmatch(self._quote):
            return f"<[{token[1]}]> {self._rules.terminal(body)} <[{token[1]}]>"
        quote = quoted(self._quote)
        return self._rules.terminal(f"{quote} ({self._without_quote(body)}) {quote}")

    def _without_quote(self, body: str) -> str:
        assert self._quote
        if CONTROL.fullmatch(self._quote):  # No terminal matches a control token.
            return body
        return f"({body}) & ~({_ANY_TEXT} {quoted(self._quote)} {_ANY_TEXT})"

    def _arrays(self, schemas: Schemas) -> list[str]:
        layouts = list(map(self._layout, schemas))
        min_items = max(self._count(schemas, "minItems"), default=0)
        max_items = min(self._count(schemas, "maxItems"), default=_MAX_COUNT)
        length = max([1, *(len(prefix) for prefix, _ in layouts)])
        items = []  # The rule of each place, and lastly of all further places.
        for place in range(length + 1):
            own = [prefix[place] if place < len(prefix) else rest for prefix, rest in layouts]
            if any(schema is False for schema in own):
                max_items = min(max_items, place)
            if place < max_items:
                items.append(self._value(own))
        self._spend(length * len(schemas), nesting_rules=1 + length)
        if min_items > max_items:
            return []
        body = ""
        if max_items > length:
            upper = "" if max_items == _MAX_COUNT else max_items - length
            body = f"({self._comma} {items.pop()}){{{max(min_items - length, 0)},{upper}}}"
        for place, item in reversed(list(enumerate(items))):
            body = f"{self._comma if place else ''} {item} {body}"
            if place >= min_items:
                body = f"{self._rules.rule(body)}?"
        return [f"{self._open['[']} {body} {self._close[']']}"]

    def _layout(self, schema: Json) -> tuple[list[Any], Any]:
        """The schemas of an array's first items, and that of the others."""
        prefix, rest = self._get(schema, "prefixItems", list, []), schema.get("items", True)
        if isinstance(rest, list):  # Before draft 2020-12.
            prefix, rest = rest, schema.get("additionalItems", True)
        if len(prefix) > _MAX_TUPLE_LENGTH:
            self._loosen(f"it has over {_MAX_TUPLE_LENGTH} prefixItems")
            return [], True
        return prefix, rest

    def _objects(self, schemas: Schemas) -> list[str]:
        listings = [self._get(schema, "properties", dict, {}) for schema in schemas]
        # Which of the patternProperties a key has, if any, is left to the check afterwards.
        others = ["patternProperties" in s or s.get("additionalProperties", True) for s in schemas]
        names = (name for schema in schemas for name in self._get(schema, "required", list, []))
        required = dict.fromkeys(name for name in names if isinstance(name, str))
        keys = list(dict.fromkeys(itertools.chain(required, *listings)))
        self._spend(len(keys) * len(schemas), nesting_rules=4)
        members = []  # The required ones come first.
        for key in keys:
            own = [listed.get(key, other) for listed, other in zip(listings, others, strict=True)]
            if all(schema is not False for schema in own):
                members.append(f"{self._key(key)} {self._value(own)}")
            elif key in required:
                return []
        repeatable = members[_MAX_TRACKED_KEYS:]
        if len(required) > _MAX_TRACKED_KEYS:
            self._loosen(f"an object has over {_MAX_TRACKED_KEYS} required properties")
        if all(other is not False for other in others):
            repeatable.append(f"{self._other_key(keys)} {self._value(others)}")
        body = self._in_any_order(members[:_MAX_TRACKED_KEYS], len(required), repeatable)
        optional = "?" if body and not required else ""
        return [f"{self._open['{']} {body}{optional} {self._close['}']}"]

    def _in_any_order(self, once: list[str], required: int, repeatable: list[str]) -> str:
        """One member or more, among them the first `required`. Bit i says that `once[i]` came."""
        other = self._rules.rule(" | ".join(repeatable)) if repeatable else None
        if not once:
            return self._rules.rule(f"{other} ({self._comma} {other})*") if other else ""
        member, rest = self._rules.new_name(), self._rules.new_name()
        choices = [f"{each} {rest}::set_bit({i}) %if bit_clear({i})" for i, each in enumerate(once)]
        if other:
            choices.append(f"{other} {rest}::_")
        may_end = f" %if is_ones([0:{min(required, len(once))}])" if required else ""
        may_go_on = "" if other else f" %if not(is_ones([0:{len(once)}]))"
        self._rules.lines += [
            f"{member}::_: {' | '.join(choices)}",
            f'{rest}::_: ""{may_end} | {self._comma} {member}::_{may_go_on}',
        ]
        return self._rules.rule(f"{member}::0")

    def _key(self, key: str) -> str:
        in_quotes = f"{self._one_of_texts([key])} {self._colon}"
        if self._quote and re.fullmatch(BARE_KEY, key):
            return self._rules.rule(f"{quoted(key + ':')} | {in_quotes}")
        return in_quotes

    def _other_key(self, listed: list[str]) -> str:
        def but(body: str, taken: str) -> str:
            return f"{body} & ~({taken})" if listed else body

        if not self._quote:
            return f"{self._rules.terminal(but(_JSON_KEY, _json_spellings(listed)))} {self._colon}"
        in_quotes = self._between_quotes(but(_ANY_TEXT, " | ".join(map(quoted, listed))))
        bare = but(_BARE_KEY_START, " | ".join(quoted(key + ":") for key in listed))
        start, more = (self._rules.terminal(self._without_quote(t)) for t in (bare, _AFTER_A_COLON))
        return self._rules.rule(f"{start} {more}* | {in_quotes} {self._colon}")


def _without_unlisted_arguments(schema: Json) -> Json:
    """A function takes no arguments but its own, though JSON Schema allows others by default."""
    listed, required = schema.get("properties"), schema.get("required") or []
    is_composed = not schema.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf", *_UNSUPPORTED))
    if is_composed or not isinstance(listed, dict) or not isinstance(required, list):
        return schema
    if all(isinstance(key, str) and key in listed for key in required):
        return {"additionalProperties": False} | schema
    return schema


def _with_only(keywords: Sequence[str], schemas: Schemas) -> list[Json]:
    parts = [{k: schema[k] for k in keywords if schema.get(k) is not None} for schema in schemas]
    return [part for part in parts if part]


def _allows_all_fractions(bounds: Json) -> bool:
    """Whether every number between 0 and 1 fits."""
    lows = [bounds.get(keyword, 0) for keyword in ("minimum", "exclusiveMinimum")]
    highs = [bounds.get(keyword, 1) for keyword in ("maximum", "exclusiveMaximum")]
    return "multipleOf" not in bounds and max(lows) <= 0 and min(highs) >= 1


def _scalar(kind: str, bounds: list[Json]) -> str:
    options = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
    schema = {"type": kind, "x-guidance": options} | ({"allOf": bounds} if bounds else {})
    return f"%json {json.dumps(schema)}"


def _json_spellings(texts: Sequence[str]) -> str:
    spellings = (json.dumps(text, ensure_ascii=only) for text in texts for only in (False, True))
    return " | ".join(map(quoted, dict.fromkeys(spellings)))


def _text_regex(bound: Json) -> str:
    """The texts within a bound, or "" if it can't be written."""
    if "pattern" not in bound:
        return f"/(?s:.{{{bound.get('minLength', 0)},{bound.get('maxLength', '')}}})/"
    branches: list[list[str]] = [[]]
    depth = 0
    for part in _REGEX_PART.findall(bound["pattern"]):
        depth += {"(": 1, ")": -1}.get(part, 0)
        if part == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(part)
    if len(branches) > 1 and re.search(r"\(\?[a-z-]+\)", bound["pattern"]):
        return ""  # A flag holds for the later branches too.
    searches = []
    for parts in branches:  # A pattern matches anywhere, unless it is anchored.
        before = "" if parts[:1] == ["^"] else _ANY_TEXT
        after = "" if parts[-1:] == ["$"] else _ANY_TEXT
        core = parts[0 if before else 1 : None if after else -1]
        if not {"^", "$", r"\A", r"\z"}.isdisjoint(core):
            return ""
        regex = llguidance.regex_to_lark(f"(?:{''.join(core)})", "dw")
        searches.append(f"{before} /{regex}/ {after}")
    return f"({' | '.join(searches)})"


@functools.lru_cache(maxsize=1024)
def _is_grammar(body: str) -> bool:
    return bool(body) and not llguidance.LLMatcher.validate_grammar(f"start: {body}")
