import json
from pathlib import Path

import numpy as np
import pytest

from gemma_jax.batch import embeddings
from tests import embedders
from tests.embedders import PREFIXES, assert_same, expected

TEXTS = ["one, two", "three", "four, five"]


@pytest.fixture
def embed(cli):
    return lambda *argv, **more: cli("embed", "--model", embedders.folder(), *argv, **more)


def rows_in(text):
    return [json.loads(line) for line in text.splitlines()]


def test_lines_from_a_pipe_come_out_as_json_lines(embed):
    typed = "\ufeffone, two\r\n\r\nthree\r\nfour, five"
    result = embed("--task", "query", "--dimensions", 8, stdin=typed.encode())
    rows = rows_in(result.out)
    assert result.status == 0
    assert [(row["line"], row["text"]) for row in rows] == list(zip([1, 3, 4], TEXTS, strict=True))
    assert_same([row["embedding"] for row in rows], expected(TEXTS, PREFIXES["query"], 8))


def test_a_table_keeps_its_other_columns(embed):
    Path("in.csv").write_text('id,Body,embedding\n7,"one, two",old\n8,,old\n')
    assert embed("in.csv", "--field", "body", "--output", "out.jsonl").status == 0
    rows = rows_in(Path("out.jsonl").read_text())
    assert [(row["id"], row["input_embedding"]) for row in rows] == [("7", "old"), ("8", "old")]
    assert_same([row["embedding"] for row in rows], expected(["one, two", ""]))


def test_a_bad_row_fails_alone_and_keeps_its_place_in_an_array(embed, monkeypatch):
    monkeypatch.setattr(embeddings, "_MAX_ROWS", 2)
    lines = [{"text": TEXTS[0]}, {"text": "one, " * 2000}, {"text": None}, {"body": "one"}]
    lines += [{"text": text} for text in TEXTS[1:]]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    result = embed("in.jsonl", "--output", "out.npy")
    assert result.status == 1
    assert "line 2: The text is longer" in result.err
    assert "pass --truncate" in result.err
    assert "6 rows in out.npy, 3 with an error." in result.err
    found = np.load("out.npy")
    assert np.isnan(found[1:4]).all()
    assert_same(found[[0, 4, 5]], expected(TEXTS))


def test_an_output_is_replaced_only_when_told_and_only_by_a_whole_one(embed, monkeypatch):
    Path("in.txt").write_text("\n".join(TEXTS))
    Path("out.jsonl").write_text("old")
    assert "pass --overwrite" in embed("in.txt", "--output", "out.jsonl").err
    assert "itself" in embed("in.txt", "--output", "in.txt", "--overwrite").err

    def interrupt(row):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(embeddings, "_floats", interrupt)
        assert embed("in.txt", "--output", "out.jsonl", "--overwrite").status == 130
    assert Path("out.jsonl").read_text() == "old"
    assert embed("in.txt", "--output", "out.jsonl", "--overwrite").status == 0
    assert len(rows_in(Path("out.jsonl").read_text())) == 3
    assert {path.name for path in Path().iterdir()} == {"in.txt", "out.jsonl", "stdin"}


@pytest.mark.parametrize(
    ("argv", "stdin", "message"),
    [
        ([], b"\n", "has no texts"),
        ([], b'{"body": "one"}', "only 'body'. Name the text's field with --field"),
        (["--output", "out.csv"], b"one", "Name a .jsonl or a .npy"),
        (["--overwrite"], b"one", "only applies to --output"),
        (["--task", "other"], b"one", "no --task other. Its tasks are: query, document"),
        (["--model", "demo"], b"one", "demo generates text"),
    ],
)
def test_a_mistake_gets_one_message(embed, argv, stdin, message):
    result = embed(*argv, stdin=stdin)
    assert (result.status, result.out) == (1, "")
    assert message in result.err


def test_other_verbs_describe_an_embedding_model_or_refuse_it(cli):
    model = embedders.folder()
    assert "embedding size     48" in cli("info", model).out
    for verb in (["generate", "one"], ["chat"], ["bench"]):
        assert "this is an embedding model" in cli(*verb, "--model", model).err
    for verb in ("plan", "verify"):
        assert "this is an embedding model" in cli(verb, model).err
