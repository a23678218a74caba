"""The process in which templates and schemas run: a line of JSON in, and a line of JSON out.

It is run by its path and imports nothing of the package, so that it starts at once.
"""

import contextlib
import datetime
import faulthandler
import functools
import json
import sys
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NoReturn

MEMORY_BYTES = 2**30


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> Any:
    """With the settings and the extra names that templates written for transformers expect."""
    from jinja2 import ext, sandbox

    class Generation(ext.Extension):
        """`{% generation %}` marks a reply for trainers, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    return environment.from_string(source)


def _render(source: str, variables: dict[str, Any], now: str) -> str:
    variables["strftime_now"] = datetime.datetime.fromisoformat(now).strftime
    return _compile(source).render(variables)


def _validate(schema: dict[str, Any], value: Any) -> str:
    import jsonschema
    import referencing

    draft = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    schema.pop("$schema", None)  # Or a $ref to the root would go back to the plain draft.
    keywords = {name: _unless_nullable(draft.VALIDATORS[name]) for name in ("type", "enum", "$ref")}
    extended = jsonschema.validators.extend(draft, keywords | {"multipleOf": _multiple_of})
    # With its default registry, jsonschema downloads any $ref that is a URL.
    errors = extended(schema, registry=referencing.Registry()).iter_errors(value)
    error = jsonschema.exceptions.best_match(errors)
    return f"{error.json_path:.200}: {error.message:.300}" if error else ""


def _unless_nullable(check: Any) -> Any:
    """OpenAPI's `nullable`, which transformers writes and Gemma 4's template shows."""

    def errors(validator: Any, wanted: Any, value: Any, schema: Any) -> Iterator[Any]:
        if value is not None or schema.get("nullable") is not True:
            yield from check(validator, wanted, value, schema)

    return errors


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[Any]:
    """In exact arithmetic. By jsonschema's, 19.99 is no multiple of 0.01."""
    from jsonschema import ValidationError

    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def main() -> None:
    sys.path[:] = json.loads(sys.argv[1])
    import jinja2.sandbox  # noqa: F401 (loaded before the clock starts)

    with contextlib.suppress(ImportError, ValueError, OSError):  # Not every system has the limit.
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    print("ready", flush=True)
    for line in sys.stdin:
        task, arguments, seconds = json.loads(line)
        # This watchdog needs no interpreter lock, so it also ends one endless operation.
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            text = _render(*arguments) if task == "render" else _validate(*arguments)
            if len(text) > 2**16 + 8 * len(line):
                raise ValueError("it writes far more text than it was given")
            reply = {"text": text}
        except MemoryError:
            reply = {"error": "it needs too much memory"}
        except Exception as error:
            reply = {"error": str(error)[:300] or type(error).__name__}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
