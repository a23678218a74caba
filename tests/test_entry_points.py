"""A conversation with tools and a schema means the same in Python, files, HTTP and training."""

import json

import pytest
import transformers
from starlette.testclient import TestClient

import gemma_jax as gj
from gemma_jax.api.engine import Engine
from gemma_jax.cli.main import main
from gemma_jax.engine.scheduler import Scheduler
from gemma_jax.server.app import make_app
from gemma_jax.server.options import ServerOptions
from gemma_jax.server.service import CompletionService
from gemma_jax.train.dataset import read_dataset
from gemma_jax.train.options import TrainingOptions
from tests.calling import TEMPLATES

MESSAGES = [{"role": "user", "content": "Count to four."}]
PARAMETERS = {"type": "object", "properties": {"to": {"enum": [4]}}, "required": ["to"]}
OPENAI_TOOL = {"type": "function", "function": {"name": "count", "parameters": PARAMETERS}}
SCHEMA = {
    "type": "object",
    "properties": {"last": {"enum": ["four"]}},
    "required": ["last"],
    "additionalProperties": False,
}
REPLIES = {  # Whether each is valid.
    '{"last": "four"}': True,
    '{"last": "five"}': False,
    '<call>\n{"name": "count", "arguments": {"to": 4}}\n</call>': True,
    '<call>\n{"name": "count", "arguments": {"to": 5}}\n</call>': False,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("entry-points") / "model"
    gj.convert("demo", folder, format="hf", progress=False)
    (folder / "chat_template.jinja").write_text(TEMPLATES["tags"])
    return folder


@pytest.fixture
def submitted(monkeypatch):
    """Each sequence that reaches a scheduler: its prompt, and its masks along each reply."""
    seen, submit = [], Scheduler.submit
    encode = gj.load("demo").tokenizer.encode

    def recording(scheduler, sequence):
        masks = {reply: masks_along(sequence.constraint, encode(reply)) for reply in REPLIES}
        seen.append((list(sequence.prompt), masks))
        submit(scheduler, sequence)

    monkeypatch.setattr(Scheduler, "submit", recording)
    return seen


def masks_along(grammar, ids):
    """Up to the first token that it forbids."""
    masks, grammar = [], grammar.copy()
    for token in ids:
        if not int(grammar.allowed[token // 32]) >> token % 32 & 1:
            break
        masks.append(grammar.allowed.tobytes())
        grammar.advance(token)
    return masks


@pytest.mark.parametrize(
    ("tool", "response_format"),
    [
        (OPENAI_TOOL, {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}),
        ({"name": "count", "input_schema": PARAMETERS}, {"type": "json_object", "schema": SCHEMA}),
    ],
    ids=["OpenAI's", "other spellings"],
)
def test_every_entry_point_gives_the_same_ids_and_constraints(
    tool, response_format, folder, submitted, tmp_path
):
    model = gj.load(folder)
    row = {"messages": MESSAGES, "tools": [tool], "response_format": response_format}
    model.generate(MESSAGES, tools=[tool], json_schema=response_format, max_new_tokens=1)
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    flags = ["--prompts", str(tmp_path / "rows.jsonl"), "--max-new-tokens", "1"]
    main(["generate", "--model", str(folder), *flags])
    with Engine(model, 1) as engine:
        app = make_app(CompletionService(engine, "m", 8), ServerOptions(), local=True)
        client = TestClient(app, base_url="http://localhost")
        assert client.post("/v1/chat/completions", json=row | {"max_tokens": 1}).status_code == 200
    answered = {"messages": [*MESSAGES, {"role": "assistant", "content": "4"}], "tools": [tool]}
    (example,) = read_dataset(model, [answered], TrainingOptions()).examples

    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        MESSAGES, tools=[OPENAI_TOOL], add_generation_prompt=True, return_dict=False
    )
    assert [*(ids for ids, _ in submitted), example.prompt] == [expected] * 4
    in_python, in_a_file, in_the_server = (masks for _, masks in submitted)
    assert in_python == in_a_file == in_the_server
    whole = [len(in_python[reply]) == len(model.tokenizer.encode(reply)) for reply in REPLIES]
    assert whole == list(REPLIES.values())
