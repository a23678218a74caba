"""Tables in memory, Parquet, open files and lists of files, each made by its own library."""

import datetime
import gzip
import io
import json
import sys

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gemma_jax import GemmaJaxError
from gemma_jax.data.readers import placed_records
from gemma_jax.data.record import is_empty


def call(**arguments):
    return [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}]


ROWS = [{"messages": call(city="Oslo"), "system": "s"}, {"messages": call(unit="C")}]
LINES = "\r\n".join(map(json.dumps, ROWS))


def read(data):
    records = (record.fields for _, record in placed_records(data, "data"))
    return [{name: v for name, v in fields.items() if not is_empty(v)} for fields in records]


def test_tables_give_their_rows_without_the_nulls_that_arrow_pads_them_with(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.Table.from_pylist(ROWS), path)
    dataset = datasets.Dataset.from_list(ROWS)
    frame = pd.read_parquet(path)
    tables = [frame, frame.convert_dtypes(), frame.to_dict("records"), pd.DataFrame(ROWS)]
    for data in (path, dataset, dataset.to_iterable_dataset(), *tables):
        assert read(data) == ROWS


def test_a_column_of_json_keeps_its_nulls(tmp_path):
    rows = [{"tools": [{"name": "f", "default": None}]}]
    features = datasets.Features({"tools": datasets.List(datasets.Json())})
    dataset = datasets.Dataset.from_list(rows, features=features)
    dataset.to_parquet(tmp_path / "a.parquet")
    assert read(dataset) == read(tmp_path / "a.parquet") == rows


def test_parquet_values_become_json(tmp_path):
    rows = [{"day": datetime.date(2020, 1, 2), "raw": b"a"}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "no suffix")
    assert read(tmp_path / "no suffix") == [{"day": "2020-01-02", "raw": {"base64": "YQ=="}}]


def test_parquet_that_cannot_be_read_says_why(tmp_path, monkeypatch):
    path = tmp_path / "a.parquet"
    path.write_bytes(b"PAR1 and no more")
    with pytest.raises(GemmaJaxError, match="whole, valid Parquet"):
        read(path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(GemmaJaxError, match=r"gemma-jax\[parquet\]"):
        read(path)


def test_an_open_file_is_read_as_its_name_would_be(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_bytes(LINES.encode("utf-8-sig"))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(LINES.encode()))
    with path.open() as text, path.open("rb") as raw, gzip.open(f"{path}.gz") as packed:
        for file in (text, raw, packed, io.StringIO(LINES)):
            assert read(file) == ROWS
            assert not file.closed
    assert read(io.StringIO("prompt,completion\na,b")) == [{"prompt": "a", "completion": "b"}]


def test_a_list_of_files_is_their_rows_in_order(tmp_path):
    first, second = tmp_path / "a.jsonl", tmp_path / "b c.csv"
    first.write_text(LINES)
    second.write_text("text\nlast\n")
    for files in ([first, second], (str(first), str(second)), map(str, [first, second])):
        assert read(files) == [*ROWS, {"text": "last"}]
    assert list(placed_records([first, second], "data"))[-1][0] == f"{second}, line 2"
    texts = ["setup.txt", "is a name. So is a.txt"]
    assert read(texts) == [{"text": text} for text in texts]
    with pytest.raises(GemmaJaxError, match=r"missing\.jsonl: No such file"):
        read([first, "missing.jsonl"])
    with pytest.raises(GemmaJaxError, match="only files, or only rows"):
        read([first, ROWS[0]])


def test_splits_are_not_taken_for_rows():
    with pytest.raises(GemmaJaxError, match=r"Pass one: data\['train'\]"):
        read(datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)))
