import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from benchmarks.server_process import answer, started, until
from tests import embedders
from tests.embedders import CONTEXT, PREFIXES, assert_same, expected

TEXTS = ["one, two", "", "three"]
ROUTE = "/v1/embeddings"
LARGE = {"input": [[5] * 1024] * 280}  # Many turns of the worker.


@pytest.fixture(scope="module")
def embedding_server():
    flags = ["--name=tiny", "--warm-up=0.001", "--max-queue=400", "--grace=0"]
    with started("--model", embedders.folder(), *flags) as running:
        yield running


@pytest.fixture(scope="module")
def create(embedding_server):
    with openai.OpenAI(base_url=f"{embedding_server.url}/v1", api_key="-", max_retries=0) as client:
        yield lambda **fields: client.embeddings.create(model="tiny", **fields)


def vectors_in(reply):
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return [item.embedding for item in reply.data]


def test_strings_and_ids_give_the_vectors_of_transformers(create):
    ids = [embedders.ids_of(text) for text in TEXTS]
    reply = create(input=TEXTS)
    assert_same(vectors_in(reply), expected(TEXTS))
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
    assert_same(vectors_in(create(input=ids)), expected(TEXTS))
    for one in (TEXTS[0], ids[0]):
        assert_same(vectors_in(create(input=one)), expected(TEXTS[:1]))


def test_base64_holds_the_same_numbers_as_float(create):
    asked = {"input": TEXTS[0], "dimensions": 8, "extra_body": {"task": "document"}}
    (floats,) = vectors_in(create(**asked, encoding_format="float"))
    (text,) = vectors_in(create(**asked, encoding_format="base64"))
    assert np.frombuffer(base64.b64decode(text), "<f4").tolist() == floats
    assert_same([floats], expected(TEXTS[:1], PREFIXES["document"], 8))


def test_requests_that_run_together_each_get_their_own(create):
    texts = [[2, 10 + index, 1] for index in range(8)]
    with ThreadPoolExecutor(8) as threads:
        replies = threads.map(lambda ids: create(input=ids, dimensions=ids[1]), texts)
    for ids, reply in zip(texts, replies, strict=True):
        assert_same(vectors_in(reply), expected([ids], size=ids[1]))


@pytest.mark.parametrize(
    ("fields", "status", "param", "code"),
    [
        ({"input": None}, 400, "input", None),
        ({"input": []}, 400, "input", None),
        ({"input": ["one", 2]}, 400, "input", None),
        ({"input": [10**30]}, 400, "input", None),
        ({"input": ["one"] * 401}, 400, "input", None),
        ({"input": [[5] * 1024] * 300}, 400, "input", None),
        ({"input": "one, " * CONTEXT}, 400, "input", "context_length_exceeded"),
        ({"dimensions": 49}, 400, "dimensions", None),
        ({"encoding_format": "int8"}, 400, "encoding_format", None),
        ({"task": "other"}, 400, "task", None),
        ({"normalize": False}, 400, "normalize", None),
        ({"model": "other"}, 404, "model", "model_not_found"),
    ],
)
def test_a_bad_request_names_its_field(embedding_server, fields, status, param, code):
    got, body = embedding_server.ask(ROUTE, {"input": "one"} | fields)
    assert (got, body["error"]["param"], body["error"]["code"]) == (status, param, code)


def test_an_embedding_model_refuses_to_generate(embedding_server):
    for route in ("/v1/completions", "/v1/chat/completions"):
        status, body = embedding_server.ask(route, {"prompt": "one"})
        assert status == 400
        assert ROUTE in body["error"]["message"]


def test_a_large_request_holds_up_no_other_and_ends_with_its_client_or_the_server(
    embedding_server, create
):
    server = embedding_server
    before = server.metric("gemma_jax_embedded_tokens_total")
    large = server.send(ROUTE, LARGE)
    until(lambda: server.metric("gemma_jax_waiting"))
    assert server.ask(ROUTE, {"input": [[5]] * 400})[0] == 429
    small = create(input=TEXTS)
    assert server.metric("gemma_jax_waiting")
    large.close()
    assert_same(vectors_in(small), expected(TEXTS))
    until(server.is_idle)
    assert server.metric("gemma_jax_embedded_tokens_total") - before < 1024 * 280

    large = server.send(ROUTE, LARGE)
    until(lambda: server.metric("gemma_jax_waiting"))
    server.process.terminate()
    assert answer(large)[0] == 503
    assert server.process.wait() == 0
