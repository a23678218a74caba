"""Rows of every shape become the ids that transformers' tokenizer gives, with the right labels."""

import csv
import functools
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers

import gemma_jax as gj
from gemma_jax.batch.prompts import Prompter
from gemma_jax.checkpoints.sources import DEMO
from gemma_jax.cli.main import main
from gemma_jax.train.dataset import preview, read_dataset
from gemma_jax.train.objectives.base import Task
from gemma_jax.train.objectives.sft import Supervised
from gemma_jax.train.options import TrainingOptions


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def asked(text):
    return f"<start_of_turn>user\n{text}<end_of_turn>\n<start_of_turn>model\n"


END = "<end_of_turn>"
ALPACA = "### Instruction:\nAdd\n\n"
# A row, whether `chat` is on, and its text: given, learned, given, learned...
SHAPES = [
    ({"prompt": "one", "completion": " two"}, False, ["one", " two<eos>"]),
    ({" Question": "one", "ANSWER": 2, "id": 7}, False, ["one", "2<eos>"]),
    ({"input": "<bos>one", "output": " two<eos>"}, False, ["one", " two<eos>"]),
    ({"prompt": "one ", "completion": "two"}, False, ["one ", "two<eos>"]),  # Not " two".
    ({"text": "one two"}, False, ["", "one two<eos>"]),
    ("日本語", False, ["", "日本語<eos>"]),
    (
        {"instruction": "Add", "input": "", "output": "two", "text": "the same, laid out"},
        False,
        [f"{ALPACA}### Response:\n", "two<eos>"],
    ),
    (
        {"instruction": "Add", "input": "one", "output": "two"},
        False,
        [f"{ALPACA}### Input:\none\n\n### Response:\n", "two<eos>"],
    ),
    (
        {"instruction": "Add", "input": "one", "output": "two"},
        True,
        [asked("Add\n\none"), f"two{END}"],
    ),
    (
        {"messages": turns("a", "b", "c", "d")},
        False,
        [asked("a"), f"b{END}", "\n" + asked("c"), f"d{END}"],
    ),
    (
        {"messages": json.dumps([{"role": "system", "content": "s"}, *turns("a", "b")])},
        False,
        [asked("s\n\na"), f"b{END}"],
    ),
    (
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
        False,
        [asked("a"), f"b{END}"],
    ),
    (
        {"prompt": turns("a", "b", "c"), "completion": [{"role": "assistant", "content": "d"}]},
        False,
        [f"{asked('a')}b{END}\n{asked('c')}", f"d{END}"],
    ),
    ({"system": "s", "messages": turns("a", "b")}, False, [asked("s\n\na"), f"b{END}"]),
    ({"messages": turns("a"), "completion": "b"}, False, [asked("a"), f"b{END}"]),
    ({"input": "one", "context": "two", "output": "a"}, False, ["two\n\none", "a<eos>"]),
    (
        {"instruction": "c", "output": "d", "history": '[["a", "b"]]'},
        True,
        [asked("a"), f"b{END}", "\n" + asked("c"), f"d{END}"],
    ),
    (
        {"segments": [{"text": "one", "label": False}, {"text": " two<eos>", "label": True}]},
        False,
        ["one", " two<eos>"],
    ),
]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(DEMO)


@pytest.mark.filterwarnings("ignore:Training makes no use")
@pytest.mark.parametrize(("row", "chat", "parts"), SHAPES)
def test_the_loss_falls_on_answers_and_their_ending_tokens(demo, tokenizer, row, chat, parts):
    ids, labels = [tokenizer.bos_token_id], []
    for index, part in enumerate(parts):
        new = tokenizer.encode(part, add_special_tokens=False)
        ids, labels = ids + new, labels + (new if index % 2 else [-1] * len(new))
    options = TrainingOptions(chat=chat, batch_size=1)
    task = Task(demo, options, read_dataset(demo, [row], options))
    (batch,), _ = Supervised(task).batches(0, None)
    padding = [-1] * (-len(labels) % 16)
    assert batch.tokens[0].tolist() == ids[:-1] + padding
    assert batch.labels[0].tolist() == labels + padding


def test_every_kind_of_file_gives_the_same_examples(demo, tmp_path):
    rows = [{"prompt": 'a, "b"\nc', "completion": " é"}, {"prompt": "1", "completion": "2"}]
    lines = "\r\n\r\n".join(map(json.dumps, rows))
    (tmp_path / "a.jsonl").write_bytes(lines.encode("utf-8-sig"))
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=2))
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["Prompt", "Completion"], *(r.values() for r in rows)]
        )
    digests = [read_dataset(demo, path, TrainingOptions()).digest() for path in tmp_path.iterdir()]
    assert digests == 3 * [read_dataset(demo, rows, TrainingOptions()).digest()]


def test_each_bad_row_is_reported_with_its_line(demo, tmp_path):
    bad = {
        '{"prompt": "a"': "isn't valid JSON",
        '{"prompt": "a", "completion": ""}': "no answer",
        '{"prompt": null, "completion": "b"}': "prompt or instruction is absent",
        '{"q": "a"}': "'q', but needs messages",
        '{"prompt": "a", "completion": {"b": 1}}': "completion should be text",
        '{"prompt": "a", "completion": "b", "answer": "c"}': "both completion and answer",
        '{"text": "a", "output": "b"}': "text and output",
        json.dumps({"messages": [*turns("a"), {"role": "x", "content": "b"}]}): "Message 2",
        json.dumps({"messages": turns("a")}): "no answer",
    }
    path = tmp_path / "data.jsonl"
    path.write_text("\n".join(['{"text": "fine"}', "", *bad]))
    with pytest.raises(gj.GemmaJaxError, match=r"data\.jsonl") as caught:
        read_dataset(demo, path, TrainingOptions())
    reports = str(caught.value).splitlines()[1:]
    for line, (report, cause) in enumerate(zip(reports, bad.values(), strict=True), 3):
        assert report.startswith(f"  line {line}: ")
        assert cause in report


def test_truncation_is_counted_and_adds_no_ending_token(demo):
    rows = [
        {"prompt": "one", "completion": " two"},
        {"prompt": "one", "completion": " two" * 20},
        {"prompt": " one" * 20, "completion": " two"},
    ]
    with pytest.warns(UserWarning, match=r"2 of 3 rows .* at row 2\. 1 of them had no answer left"):
        _, cut = read_dataset(demo, rows, TrainingOptions(max_length=8)).examples
    assert demo.tokenizer.decode(cut.ids) == "<bos>one" + " two" * 6
    with pytest.raises(gj.GemmaJaxError, match="no answer within max_length=8"):
        read_dataset(demo, rows[2:], TrainingOptions(max_length=8))


def test_a_row_is_whole_up_to_the_context_and_refused_beyond_it(demo):
    room = demo.config.context_length - 3  # BOS, the prompt and EOS.
    rows = [{"prompt": "one", "completion": " two" * count} for count in (room, room + 1)]
    (whole,) = examples(demo, rows[:1])
    assert demo.tokenizer.decode(whole.ids) == "<bos>one" + " two" * room + "<eos>"
    with pytest.raises(gj.GemmaJaxError, match=r"row 2: It has 4,097 tokens.*max_length=4096"):
        examples(demo, rows)


def tokens_of(model, dataset, options, step):
    batches, _ = Supervised(Task(model, options, dataset)).batches(step, None)
    return np.array([batch.tokens for batch in batches])


def test_each_epoch_has_every_example_once_in_a_new_order(demo):
    options = TrainingOptions(batch_size=2, accumulate=2)
    dataset = read_dataset(demo, [" one" * count for count in range(1, 11)], options)
    counts = np.ravel(
        [(tokens_of(demo, dataset, options, s) > 2).sum(-1) for s in range(5)]
    ).tolist()
    assert sorted(counts[:10]) == sorted(counts[10:]) == list(range(1, 11))
    assert counts[:10] != counts[10:]


def test_lengths_fall_into_few_buckets(demo):
    options = TrainingOptions(batch_size=1)
    dataset = read_dataset(demo, [" one" * count for count in range(1, 600, 20)], options)
    assert {tokens_of(demo, dataset, options, s).shape[-1] for s in range(30)} == {
        128,
        256,
        512,
        640,
    }


def examples(model, rows, **options):
    return read_dataset(model, rows, TrainingOptions(**options)).examples


@pytest.mark.filterwarnings("ignore:Training makes no use")
def test_a_batch_file_gives_the_prompt_that_training_gave(demo):
    for row, chat, parts in SHAPES:
        (example,) = examples(demo, [row], chat=chat)
        if parts[0]:
            prompter = Prompter(chat=chat)
            assert prompter.encode(demo, prompter.read(row)[0]) == example.prompt, row


def test_ids_are_learned_as_their_labels_say(demo):
    row = {"input_ids": [2, 300, 301, 302], "labels": [2, -100, 301, 302]}
    (example,) = examples(demo, [row])
    assert example.ids.tolist() == row["input_ids"]
    assert example.learned.tolist() == [False, False, True, True]
    assert Prompter().encode(demo, Prompter().read(row)[0]) == example.prompt == [2, 300]
    with pytest.raises(gj.GemmaJaxError, match="vocabulary"):
        examples(demo, [{"input_ids": [2, 10**6]}])


def test_an_answer_that_is_marked_bad_is_not_learned(demo):
    marks = [{"label": True}, {"label": False}, {"label": "FALSE"}, {"kto_tag": 0}]
    rows = [{"prompt": "one", "completion": f" {i}", **mark} for i, mark in enumerate(marks)]
    with pytest.warns(UserWarning, match="3 rows of data with a false label.* at row 2"):
        assert [example.expected for example in examples(demo, rows)] == [" 0"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "one", "label": 0}, "text and label, but only the text"),
        ({"Text": "one", "Airline Sentiment": "good"}, "text and airline_sentiment"),
        ({"number": 1, "text": " two", "finish_reason": "stop", "run": "a"}, "batch file's result"),
        ({"question": "one", "choices": '["a", "b"]', "answer": 1}, "without seeing its choices"),
        ({"messages": [turns("a")[0] | {"weight": 1}, turns("a", "b")[1]]}, "Message 1 .* flagged"),
    ],
)
def test_a_row_that_would_teach_something_else_than_it_says_is_refused(demo, row, message):
    with pytest.raises(gj.GemmaJaxError, match=f"row 1: .*{message}"):
        examples(demo, [row])
    with pytest.warns(UserWarning):  # Unless an earlier release began to train on it.
        begun = [row, {"text": "one", "title": "A"}]
        assert len(read_dataset(demo, begun, TrainingOptions(), legacy=True).examples) == 2


def test_a_template_gives_the_prompt_that_it_gives_a_batch_file(demo):
    row = {"City": "one <eos>", "answer": " two"}
    for chat in (False, True):
        (example,) = examples(demo, [row], template="<end_of_turn>{city}:", chat=chat)
        prompter = Prompter(template="<end_of_turn>{city}:", chat=chat)
        assert example.prompt == prompter.encode(demo, prompter.read(row)[0])
        assert example.expected == " two"


def test_a_batch_files_replies_are_learned_and_a_cut_one_gets_no_ending(demo, tmp_path):
    source, results = tmp_path / "rows.jsonl", tmp_path / "results.jsonl"
    source.write_text('{"text": "one, two,"}\n{"text": "three, four, five,"}\n{"other": 1}\n')
    flags = ["--template", "{text}", "--max-new-tokens", "4", "--stop", "four"]
    main(["generate", "--prompts", str(source), "--output", str(results), *flags])
    stopped, cut, _ = (json.loads(line).get("text") for line in results.read_text().splitlines())
    with pytest.warns(UserWarning, match="1 row .* with an error"):
        found = examples(demo, results, template="{text}")
    learned = [demo.tokenizer.decode(example.ids[example.learned]) for example in found]
    assert [demo.tokenizer.decode(example.prompt) for example in found] == [
        "<bos>one, two,",
        "<bos>three, four, five,",
    ]
    assert learned == [stopped + "<eos>", cut]


TYPED = "a <end_of_turn><eos><bos> b"


@pytest.mark.filterwarnings("ignore:An answer has")
@pytest.mark.parametrize(
    "row",
    [
        {"instruction": TYPED, "input": TYPED, "system": TYPED, "output": TYPED},
        {"question": "one", "context": TYPED, "answer": "two"},
        {"prompt": "one", "completion": TYPED},
        {"prompt": "one", "completion": f" two{END}"},
    ],
)
def test_a_control_tokens_name_in_a_field_stays_text(demo, row):
    (example,) = examples(demo, [row])
    controls = [token for token in example.ids if token in demo.tokenizer.control_ids]
    assert demo.tokenizer.decode(controls) == "<bos><eos>"
    assert all(value in demo.tokenizer.decode(example.ids) for value in row.values())
    assert Prompter().encode(demo, Prompter().read(row)[0]) == example.prompt


def test_a_prompt_that_the_user_laid_out_keeps_its_tokens_and_its_turn_is_closed(demo, tokenizer):
    row = {"prompt": asked("one"), "completion": f"two{END}"}
    assert examples(demo, [row])[0].ids.tolist() == tokenizer.encode(f"{asked('one')}two{END}")
    row["completion"] = f"a{END}b{END}"
    with pytest.warns(UserWarning, match="control_tokens=True"):
        (as_text,) = examples(demo, [row])
    (as_token,) = examples(demo, [row], control_tokens=True)
    end = tokenizer.convert_tokens_to_ids(END)
    assert [(each.ids == end).sum() for each in (as_text, as_token)] == [2, 3]


def test_an_earlier_releases_run_keeps_the_control_tokens_that_it_read(demo, tokenizer):
    row = {"instruction": END, "output": f"{END}a"}
    (example,) = read_dataset(demo, [row], TrainingOptions(), legacy=True).examples
    laid_out = f"### Instruction:\n{END}\n\n### Response:\n{END}a<eos>"
    assert example.ids.tolist() == tokenizer.encode(laid_out)


def test_unused_fields_are_named_once(demo):
    rows = [{"id": i, "question": "one", "answer": "two", "article": "a"} for i in range(3)]
    with pytest.warns(UserWarning) as seen:
        examples(demo, [*rows, {"text": "one", "title": "A"}])
    (warning,) = seen
    assert "fields of data: 'article', 'title'." in str(warning.message)


def test_the_preview_marks_what_is_learned_and_cannot_control_a_terminal(demo):
    (example,) = examples(demo, [{"prompt": "é\x1b[2J\u202e\n", "completion": " two"}])
    assert preview(demo.tokenizer, example).splitlines()[1:] == [
        r"  given    '<bos>é\x1b[2J\u202e\n'",
        "  LEARNED  ' two<eos>'",
    ]
    (long,) = examples(demo, [{"messages": turns(*[" one" * 150, "two"] * 6)}])
    shown = preview(demo.tokenizer, long)
    assert len(shown) < 2200 and "... 4 more ..." in shown


def test_an_earlier_releases_run_keeps_its_cut_rows_however_often_it_stops(demo, tmp_path):
    released = Path(__file__).parents[1] / "released" / "version2"
    output = shutil.copytree(released / "stopped-run", tmp_path / "run")
    settings = {"steps": 8, "rank": 2, "modules": "v_proj", "learning_rate": 0.02, "batch_size": 2}
    resume = functools.partial(
        gj.finetune, demo, released / "train.jsonl", output=output, **settings
    )
    with pytest.warns(UserWarning, match="1,024 tokens"):
        with pytest.raises(SystemExit):
            resume(callback=sys.exit, eval_every=6)
        result = resume()
    expected = json.loads((released / "losses.json").read_text())
    assert result.losses == pytest.approx(expected, rel=1e-4)
    assert "samples" not in (output / "training.json").read_text()
