"""The HTTP side of every route: reading a JSON body, writing one, and errors in OpenAI's format."""

import asyncio
import itertools
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import NoReturn, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive

from gemma_jax.errors import ContextLengthError, GemmaJaxError, Option
from gemma_jax.server.options import MAX_BODY_BYTES, MAX_BODY_DEPTH, MAX_BODY_VALUES
from gemma_jax.text.messages import Json
from gemma_jax.text.sandbox import TEMPLATE_ADVICE

Result = TypeVar("Result")

TOO_LONG = "context_length_exceeded"  # Clients know this code, and may then drop old turns.

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")


class APIError(Exception):
    """An error response. `param` is the field at fault."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message.replace(TEMPLATE_ADVICE, ""))  # Only the operator can follow it.
        self.status, self.param, self.code = status, param, code

    def as_json(self) -> Json:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(self.status, usual)
        # LangChain looks for that code in the message alone.
        message = f"{self} ({TOO_LONG})" if self.code == TOO_LONG else str(self)
        error = {"message": message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def response(self) -> Response:
        return json_response(self.as_json(), self.status, _ERROR_HEADERS.get(self.status))


def bad_field(name: str, complaint: str) -> APIError:
    return APIError(400, f"{name} {complaint}", name)


def rejected(
    error: GemmaJaxError, param: str | None, field_of: Callable[[str], str] = str
) -> APIError:
    """A client's error, in which each option is written as the field that sets it."""

    def spell(option: Option) -> str:
        value = "" if option.value is None else f"={json.dumps(option.value, default=str):.80}"
        return field_of(option.name) + value

    code = TOO_LONG if isinstance(error, ContextLengthError) else None
    return APIError(400, error.spelled(spell), param, code)


def unavailable(reason: GemmaJaxError) -> APIError:
    """For an engine that has stopped. A failure's own message may quote another client's prompt."""
    failed = "The engine failed. The server's log says where."
    return APIError(503, failed if reason.__cause__ else str(reason))


def to_json(value: object) -> bytes:
    """In ASCII, since some clients split a stream at Unicode's other line ends."""
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(value), status, headers, "application/json")


async def read_body(request: Request) -> bytearray:
    too_large = APIError(
        413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send fewer prompts."
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return body


def parse_fields(body: bytearray) -> Json:
    """A request's fields, without those that are null."""
    _check_structure(body)
    try:
        fields = json.loads(body.decode("utf-8-sig"), parse_constant=_refuse_constant)
    except ValueError as error:
        raise APIError(400, f"The body isn't valid JSON: {error!s:.200}.") from None
    if not isinstance(fields, dict):
        raise APIError(400, 'The body must be a JSON object, such as {"prompt": "one, two,"}.')
    return {name: value for name, value in fields.items() if value is not None}


def boolean_field(fields: Json, name: str, default: bool = False) -> bool:
    value = fields.get(name)
    if value is not None and not isinstance(value, bool):
        raise bad_field(name, f"must be true or false, not {value!r:.80}.")
    return default if value is None else value


async def unless_disconnected(work: Awaitable[Result], receive: Receive) -> Result:
    """Await `work`, but cancel it and raise `ClientDisconnect` if the client hangs up first."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(disconnect())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


def _check_structure(body: bytearray) -> None:
    """Refuse what would be costly to parse, or too deep for the code that reads it."""
    too_many = APIError(
        400, f"The body has over {MAX_BODY_VALUES:,} strings, lists and objects. Split the request."
    )
    # Without these two escapes, each quote begins or ends a string.
    text = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    strings = text.count(b'"') // 2
    if strings > MAX_BODY_VALUES:
        raise too_many
    between_strings = b"".join(text.split(b'"')[::2])
    brackets = between_strings.translate(None, delete=_NOT_BRACKETS)
    if strings + len(brackets) // 2 > MAX_BODY_VALUES:
        raise too_many
    depths = itertools.accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    if max(depths, default=0) > MAX_BODY_DEPTH:
        raise APIError(400, f"The body is nested over {MAX_BODY_DEPTH} levels deep. Flatten it.")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")
