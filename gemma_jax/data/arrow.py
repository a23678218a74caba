"""Plain Python rows from Parquet files, and from the values that Arrow and pandas hold."""

import base64
import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, BinaryIO

from gemma_jax.data.record import Record, check_columns
from gemma_jax.errors import GemmaJaxError

if TYPE_CHECKING:
    import pyarrow as pa

_BATCH_ROWS = 256
_BUFFER_BYTES = 2**20


def read_parquet(file: BinaryIO, name: str) -> Iterator[Record]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise GemmaJaxError(
            f"{name} is a Parquet file, which needs pyarrow: pip install 'gemma-jax[parquet]'."
        ) from None
    if not file.seekable():
        raise GemmaJaxError("Parquet can't be read from a pipe. Name the file.")
    try:
        table = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        check_columns(table.schema_arrow.names, name)
        kind = pa.struct(table.schema_arrow)
        batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Record(number, plain(unpadded_row(row, kind, json_as_text=True)), tabular=True)
    except (pa.ArrowException, ValueError) as error:
        raise GemmaJaxError(f"{name} isn't a whole, valid Parquet file: {error}") from error


def unpadded_row(
    row: Mapping[str, Any], kind: "pa.StructType", json_as_text: bool
) -> dict[str, Any]:
    """Arrow gives each object in a column the keys of all, as nulls. A template would show them."""

    def unpadded(value: Any, kind: "pa.DataType") -> Any:
        if getattr(kind, "extension_name", None) == "arrow.json":
            return json.loads(value) if json_as_text and value is not None else value
        if isinstance(value, list) and hasattr(kind, "item_type"):  # A map, as pairs.
            return {name: unpadded(item, kind.item_type) for name, item in value}
        if isinstance(value, list) and hasattr(kind, "value_type"):
            return [unpadded(item, kind.value_type) for item in value]
        if isinstance(value, dict) and hasattr(kind, "fields"):
            return {name: item for name, item in members(value, kind).items() if item is not None}
        return value

    def members(value: Mapping[str, Any], kind: "pa.StructType") -> dict[str, Any]:
        kinds = {field.name: field.type for field in kind}
        return {name: unpadded(item, kinds.get(name)) for name, item in value.items()}

    return members(row, kind)


def plain(value: Any, padded: bool = False) -> Any:
    """`value` with lists for arrays, None for pandas' missing values, and text for dates."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, Mapping):
        kept = ((name, item) for name, item in value.items() if item is not None or not padded)
        return {str(name): plain(item, padded) for name, item in kept}
    if isinstance(value, list | tuple):
        return [plain(item, padded) for item in value]
    if hasattr(value, "tolist"):  # Objects come in an array where pandas took them from Arrow.
        return plain(value.tolist(), padded=True)
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if type(value).__name__ in ("Decimal", "UUID", "timedelta", "Timedelta"):
        return str(value)
    return value
