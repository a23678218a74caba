import csv
import io
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemma_jax import GemmaJaxError
from gemma_jax.data import readers, record
from gemma_jax.data.readers import read_records

ROWS = [{"id": "1", "prompt": 'say "hi", 篇;\n\nthen\u2028go'}, {"id": "2", "prompt": " naïve"}]


def table(rows, **dialect):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FORMS = [
    ("a.jsonl", LINES),
    ("a.json", LINES),
    ("no suffix", LINES),
    ("a.jsonl", LINES.replace("}\n", "},\n \n")),
    ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
    ("a.jsonl", json.dumps(ROWS)),
    ("A.JSON", json.dumps(ROWS, indent=2)),
    ("a.csv", table(ROWS)),
    ("a.csv", table(ROWS, quoting=csv.QUOTE_ALL) + ",\n\n"),
    ("a.csv", table(ROWS, delimiter=";")),
    ("a.csv", "sep=;\n" + table(ROWS, delimiter=";")),
    ("a.tsv", table(ROWS, delimiter="\t")),
    ("a.csv", table(ROWS, quoting=csv.QUOTE_ALL).replace('","', '", "')),
]


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(r.line, r.error or r.fields) for r in read_records(tmp_path / name, **options)]

    return read


@pytest.mark.parametrize(("name", "text"), FORMS)
def test_every_form_gives_the_same_records_however_it_is_saved(read, name, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
        for variant in (text, text.replace("\n", "\r\n"), "\n" + text.rstrip("\n")):
            assert [fields for _, fields in read(name, variant.encode(encoding))] == ROWS


def test_a_text_line_is_kept_as_typed(read):
    found = read("a.txt", 'sound, text, film\r\n\r\n  {"a": 1}, \r\n')
    assert found == [(1, {"text": "sound, text, film"}), (3, {"text": '  {"a": 1}, '})]
    assert read("prompts", "[INST] hi\n") == [(1, {"text": "[INST] hi"})]


def test_commas_in_a_lone_column_are_text(read):
    found = read("a.csv", 'prompt\none, two\n"three, four"\n')
    assert found == [(2, {"prompt": "one, two"}), (3, {"prompt": "three, four"})]


def test_a_title_above_the_header_is_skipped_with_a_warning(read):
    with pytest.warns(UserWarning, match="header is on line 3"):
        assert read("a.csv", "My prompts;\n;\nid;Prompt\n1;a\n") == [
            (4, {"id": "1", "Prompt": "a"})
        ]
    with pytest.warns(UserWarning, match="header is on line 2"):
        assert read("a.csv", "My prompts\nprompt\na\n") == [(3, {"prompt": "a"})]


@pytest.mark.parametrize(
    ("name", "content", "line", "message"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": \n{"a": 3}', 3, "isn't valid JSON"),
        ("a.jsonl", b'{"a": 1}\n[1]\n{"a": 3}', 2, "object or string"),
        ("a.jsonl", b'{"a": 1}\n{"a": "\xe9"}\n{"a": 3}', 2, "UTF-8"),
        ("a.json", b'[{"a":\n1},\n null,\n{"a": 3}]', 3, "object or string"),
        ("a.txt", b"a\ncaf\xe9\nc", 2, "UTF-8"),
        ("a.txt", b"a\n" + b"b" * 250 + b"\nc", 2, "longer than the limit"),
        ("a.csv", b'a,b\n"1\n1",1\n2,2,2\n3,3', 4, "3 cells, but the header has 2"),
        ("a.csv", b'a,b\n1,1\n"2"2,2\n3,3', 3, "isn't valid CSV"),
    ],
)
def test_a_bad_record_has_its_line_and_reading_goes_on(
    read, name, content, line, message, monkeypatch
):
    for module in (record, readers):
        monkeypatch.setattr(module, "MAX_CHARACTERS", 100)
    first, bad, last = read(name, content)
    assert bad[0] == line and message in bad[1]
    assert isinstance(first[1], dict) and isinstance(last[1], dict)


@pytest.mark.parametrize(
    "text", ['[{"a": 1},\n{"a": 2', '[{"a": 1},\n', '[{"a": 1},\n' + "[" * 10**5]
)
def test_an_array_that_is_cut_off_is_reported(read, text):
    good, bad = read("a.json", text)
    assert good == (1, {"a": 1})
    assert bad[0] == 2 and "isn't valid JSON" in bad[1]


def test_a_file_that_cannot_be_read_is_refused(read, tmp_path):
    with pytest.raises(GemmaJaxError, match="two columns named 'a'"):
        read("a.csv", "a,a\n1,2\n")
    with pytest.raises(GemmaJaxError, match="Markdown fence"):
        read("a.csv", "```csv\ntext\na\n```\n")
    with pytest.raises(GemmaJaxError, match="workbook"):
        read("a.xlsx", b"PK\x03\x04")
    with pytest.raises(GemmaJaxError, match=r"missing\.txt: No such file"):
        next(read_records(tmp_path / "missing.txt"))


@pytest.mark.filterwarnings("ignore:.*the header is on line")
def test_arbitrary_text_gives_records_or_our_error(read):
    parts = [*'[]{}",;:\n\r\\ a1\0', "prompt", "sep=", '{"a": 1}']

    @given(st.sampled_from(["csv", "json", "jsonl", "x"]), st.lists(st.sampled_from(parts)))
    def survives(suffix, text):
        try:
            lines = [line for line, _ in read(f"a.{suffix}", "".join(text))]
        except GemmaJaxError:
            return
        assert lines == sorted(lines)

    survives()


@pytest.mark.parametrize("name", ["a.json", "b.json", "a.jsonl", "a.csv"])
def test_a_large_file_is_never_held_whole(name, tmp_path):
    rows = [{"id": str(i), "prompt": "x" * 2000} for i in range(2500)]
    forms = {"a.json": json.dumps(rows), "b.json": json.dumps(rows, indent=1), "a.csv": table(rows)}
    (tmp_path / name).write_text(forms.get(name) or "\n".join(map(json.dumps, rows)))
    tracemalloc.start()
    try:
        assert all(
            r.fields == row for r, row in zip(read_records(tmp_path / name), rows, strict=True)
        )
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("names", [("question", "answer"), ("q", "a")])
@pytest.mark.parametrize("cell", ["sound; text; film", "See:\n| id | text |\n| 1 | a |"])
def test_a_row_that_mentions_a_usual_column_is_no_header(read, names, cell):
    rows = [dict(zip(names, cells, strict=True)) for cells in (("a", "b"), ("c", cell))]
    assert [fields for _, fields in read("a.csv", table(rows, quoting=csv.QUOTE_ALL))] == rows


def test_a_title_is_skipped_above_any_column_that_can_be_used(read, tmp_path):
    with pytest.warns(UserWarning, match="header is on line 2"):
        assert read("a.csv", "Mine,\nquestion,answer\na,b") == [
            (3, {"question": "a", "answer": "b"})
        ]
    (tmp_path / "b.csv").write_text('"Towns,\nby size"\n\nid;Town Name\n1;Oslo\n')
    with pytest.warns(UserWarning, match="header is on line 4"):
        (only,) = read_records(tmp_path / "b.csv", {"town_name"})
    assert (only.line, only.fields) == (5, {"id": "1", "Town Name": "Oslo"})


def test_a_quote_never_swallows_rows_unseen(read):
    text = 'id\tprompt\n1\t"Start\n2\tmiddle\n3\t6"\n4\t"Hi" he said\n5\t"if a:\n\tb"\n'
    swallowed, literal, cell = read("a.tsv", text)
    assert "quote opens on line 2 and closes on line 4" in swallowed[1]
    assert literal == (5, {"id": "4", "prompt": '"Hi" he said'})
    assert cell == (6, {"id": "5", "prompt": "if a:\n\tb"})
    swallowed, last = read("a.csv", 'id,prompt\n1,"Start\n2,6"\n3,end\n')
    assert "quote opens on line 2 and closes on line 3" in swallowed[1]
    assert last == (4, {"id": "3", "prompt": "end"})


def test_sentences_with_commas_in_a_cell_are_not_taken_for_rows(read):
    row = {"id": "1", "prompt": "Dear Ann\nWell, yes"}
    assert read("a.csv", table([row])) == [(2, row)]


def test_the_header_of_a_second_table_is_no_row(read):
    with pytest.warns(UserWarning, match="line 3 repeats the header"):
        assert [line for line, _ in read("a.csv", "id,prompt\n1,a\n" * 2)] == [2, 4]


@pytest.mark.parametrize(
    ("text", "suffix"),
    [
        ("id, prompt\n1, a\n", "csv"),
        ("id\tTown Name\tPrompt\n1\ta\tb\n", "tsv"),
        ("prompt\na\n", "csv"),
        (LINES, "jsonl"),
    ],
)
def test_a_table_or_json_under_another_name_is_not_read_as_text(read, text, suffix):
    with pytest.raises(GemmaJaxError, match=f"named .*{suffix}"):
        read("a.txt", text)
    assert read("a.txt", text, legacy=True)[0] == (1, {"text": text.split("\n")[0]})


def test_a_table_can_be_very_wide(read):
    row = {f"c{i}": str(i) for i in range(100_000)}
    assert read("a.csv", table([row])) == [(2, row)]
