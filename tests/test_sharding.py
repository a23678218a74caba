import functools
import json
import os
import socket
import subprocess
import sys
import tempfile

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import gemma_jax as gj
from tests import tiny

PROMPTS = [tiny.random_ids(30, 1), tiny.random_ids(3, 2)]
OPTIONS = {"max_new_tokens": 24, "ignore_eos": True}


@functools.cache
def saved(family, **overrides):
    folder = tempfile.TemporaryDirectory()
    theirs = tiny.reference(family, **overrides)
    theirs.save_pretrained(folder.name)
    return theirs, folder


def load(family, mesh, overrides=(), **options):
    theirs, folder = saved(family, **dict(overrides))
    return theirs, gj.load(folder.name, dtype="float32", mesh=mesh, **options)


def tokens(model, **options):
    return [out.tokens for out in model.generate(PROMPTS, **OPTIONS, **options)]


@pytest.mark.parametrize(
    ("family", "mesh", "overrides"),
    [
        ("gemma", "data=2,model=4", {"num_key_value_heads": 1}),
        ("gemma2", "auto", {}),
        ("gemma3", "data=4,model=2", {"vocab_size": 259}),
        ("llama", "auto", {}),
    ],
    ids=str,
)
def test_every_family_gives_the_reference_tokens_on_8_devices(family, mesh, overrides):
    theirs, ours = load(family, mesh, overrides)
    assert tokens(ours) == [tiny.reference_greedy(theirs, ids, 24) for ids in PROMPTS]
    for weight in (ours.params.embedding, ours.params.layers[0].mlp.down):
        assert len(weight.devices()) == 8
        assert (
            weight.addressable_shards[0].data.size == weight.size // ours.target.mesh.shape["model"]
        )


@pytest.mark.parametrize(
    ("loading", "options"),
    [
        (
            {"quantize": "int8", "cache_dtype": "int8"},
            {"temperature": 2.0, "top_p": 0.9, "seed": 0},
        ),
        ({"quantize": "int4"}, {"num_beams": 3}),
    ],
    ids=str,
)
def test_quantised_samples_and_beams_are_the_same_as_on_one_device(loading, options):
    one_layer = {"num_hidden_layers": 1}  # A local one, whose cache wraps.
    one, many = (load("gemma2", mesh, one_layer, **loading)[1] for mesh in (None, "data=4,model=2"))
    assert tokens(many, **options) == tokens(one, **options)


@pytest.mark.parametrize("how", ["eager", "jit", "own layout", "explicit mesh"])
def test_a_cache_comes_back_from_forward_as_it_went_in(how):
    mesh = jax.make_mesh((2, 4), ("model", "data"))
    theirs, ours = load("gemma2", mesh)
    ids = np.array([PROMPTS[0]] * 4)
    cache = gj.init_cache(ours.config, 4, 40, mesh=mesh)
    assert cache.layers[0].keys.addressable_shards[0].data.shape[:2] == (1, 1)
    if how == "own layout":
        cache = jax.device_put(cache, NamedSharding(ours.target.mesh, PartitionSpec()))
    forward = functools.partial(gj.forward, ours.config)
    forward = jax.jit(forward) if how == "jit" else forward
    with jax.set_mesh(mesh if how == "explicit mesh" else None):
        logits, after = forward(ours.params, ids, cache=cache)

    def kind(leaf):
        return leaf.shape, leaf.dtype, leaf.sharding

    assert jax.tree.map(kind, after) == jax.tree.map(kind, cache)
    tiny.assert_same_logits(np.asarray(logits)[3], tiny.reference_logits(theirs, PROMPTS[0]))


def test_plain_forward_and_scoring_work_on_a_mesh():
    theirs, ours = load("gemma2", "auto")
    expected = tiny.reference_logits(theirs, PROMPTS[0])
    tiny.assert_same_logits(gj.forward(ours.config, ours.params, PROMPTS[:1])[0][0], expected)
    with jax.set_mesh(jax.make_mesh((8,), ("x",))):
        assert ours.score(PROMPTS[0], [int(expected[-1].argmax())]).is_greedy


@pytest.mark.parametrize(
    ("mesh", "cause"),
    [
        ("model=4", "doesn't divide this model's 6 query heads"),
        ("data=4,model=3", "needs 12 devices, but there are 8"),
        ("tensor=2", "not 'tensor'"),
        ("data=0", "Can't read"),
        ("data=2,data=2", "Can't read"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused_with_one_that_would(mesh, cause):
    with pytest.raises(gj.GemmaJaxError, match=f'{cause}.* Use "data=4,model=2"'):
        load("llama", mesh)


TOGETHER = """
import os, sys, gemma_jax as gj
from gemma_jax.cli.main import main
port, process, folder = sys.argv[1:]
flags = ["--coordinator", f"127.0.0.1:{port}", "--num-processes", "2", "--process-id", process]
assert not main(["generate", "one two three", "--max-new-tokens", "3", "--json", *flags])
os.dup2(2, 1)  # Outside the command, JAX's own messages would reach standard output.
model = gj.load("demo", mesh="auto")
assert not model.params.embedding.is_fully_addressable
samples = model.generate(["", "one"], max_new_tokens=9, temperature=5.0)
with gj.Engine(model, batch_size=2) as engine:
    endless = engine.submit("one", max_new_tokens=400, ignore_eos=True)
    requests = [engine.submit("one two three", max_new_tokens=n, top_k=1) for n in (1, 2)]
    assert [request.result().text for request in requests] == [" four", " four five"]
    if process == "0":
        endless.cancel()
    assert list(engine.submit("five six seven", max_new_tokens=1)) == [" eight"]
open(f"{folder}/{process}.txt", "w").write(str([sample.tokens for sample in samples]))
model.save(f"{folder}/saved")
"""


def test_two_processes_load_generate_and_save_together_and_one_prints(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", TOGETHER, port, str(index), tmp_path],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"},
        )
        for index in range(2)
    ]
    try:
        first, second = (process.communicate(timeout=180)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert (json.loads(first)["text"], second) == (" four five six", "")
    assert (tmp_path / "0.txt").read_text() == (tmp_path / "1.txt").read_text()
    whole, reloaded = gj.load("demo").params, gj.load(tmp_path / "saved").params
    jax.tree.map(np.testing.assert_array_equal, reloaded, whole)
