"""The kernels' numbers, in Pallas's interpreter. tests/devices compiles them for real."""

import dataclasses

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh

from gemma_jax import ops
from gemma_jax.engine.speculative import PromptLookup
from gemma_jax.ops import backend
from gemma_jax.ops.attention import NO_POSITION, CacheRows, KeyValues, Queries
from gemma_jax.ops.target import Program, Target
from gemma_jax.ops.weights import Int8
from tests import tiny
from tests.ops.kernels import interpreted, needs_triton

HEADS, KV_HEADS, TIME, SLOTS = 4, 2, 130, 600
STOP_IDS = tuple(range(40, 60))
DECODE_KERNELS = [("tpu", "tpu.decode"), ("gpu", "gpu.decode")]
BOTH_KERNELS = [("tpu", ("tpu.splash", "tpu.decode")), ("gpu", ("gpu.flash", "gpu.decode"))]


def inputs(head_dim):
    """A padded chunk over a cache that has wrapped, and one over a cache that is mostly empty."""
    rng = np.random.default_rng(0)
    queries = rng.normal(0, 1.5, (2, TIME, HEADS, head_dim)).astype(np.float32)
    keys, values = rng.normal(0, 1, (2, 2, KV_HEADS, SLOTS, head_dim)).astype(np.float32)
    slots, steps = np.arange(SLOTS), np.arange(TIME)
    cached = np.stack([np.roll(slots + 1000, 77), np.where(slots < 30, slots, NO_POSITION)])
    positions = np.stack([steps + 1600 - TIME, np.where(steps >= 100, steps - 100, NO_POSITION)])
    return queries, positions.astype(np.int32), KeyValues(keys, values, cached.astype(np.int32))


def reference(queries, positions, seen, window, cap):
    q = torch.tensor(queries).transpose(1, 2).double()
    k, v = (torch.tensor(x).repeat_interleave(2, 1).double() for x in (seen.keys, seen.values))
    scores = q @ k.transpose(2, 3)
    assert scores.max() > 50
    scores = torch.tanh(scores / cap) * cap if cap else scores
    age = torch.tensor(positions)[:, None, :, None] - torch.tensor(seen.positions)[:, None, None]
    hidden = (age < 0) | (age >= (window or NO_POSITION))
    return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v).transpose(1, 2).numpy()


@pytest.mark.parametrize(
    ("window", "cap", "head_dim", "devices"),
    [(200, 50.0, 512, 1), (None, None, 256, 1), (200, 50.0, 256, 8)],
)
@pytest.mark.parametrize(("platform", "kernel"), [("tpu", "tpu.splash"), ("gpu", "gpu.flash")])
def test_a_kernel_equals_dense_attention(
    monkeypatch, platform, kernel, window, cap, head_dim, devices
):
    interpreted(monkeypatch, kernel)
    mesh = Mesh(np.reshape(jax.devices(), (2, 4)), ("data", "model")) if devices > 1 else None
    queries, positions, seen = inputs(head_dim)
    run = Program(
        lambda *args: ops.current().attend_cache(*args, None),
        Target(platform, mesh, "fused", kernels_required=True),
    )
    chunk = Queries(queries, positions, window, cap, queries.dtype)
    ours, real = np.asarray(run(chunk, seen)), positions != NO_POSITION
    expected = reference(queries, positions, seen, window, cap)
    np.testing.assert_allclose(ours[real], expected[real], atol=2e-4)
    assert not ours[~real].any()


@pytest.mark.parametrize(
    ("slots", "window", "head_dim", "int8", "shape"),
    [(384, 200, 512, False, None), (1280, None, 128, False, (2, 2)), (640, 200, 128, True, (2, 4))],
    ids=["heads of 512", "a mesh", "int8 with fewer heads than devices"],
)
@pytest.mark.parametrize(("platform", "kernel"), DECODE_KERNELS)
def test_a_decode_kernel_equals_dense_attention_and_reads_no_empty_block(
    monkeypatch, platform, kernel, slots, window, head_dim, int8, shape
):
    interpreted(monkeypatch, kernel)
    mesh = shape and Mesh(np.reshape(jax.devices()[: np.prod(shape)], shape), ("data", "model"))
    target = Target(platform, mesh, "fused", kernels_required=True)
    assert_decodes(target, slots, window, head_dim, int8)


def test_a_card_with_no_kernels_reads_no_empty_slot_either():
    assert_decodes(Target("gpu", native_bfloat16=False), 640, 200, 128, int8=False)


def assert_decodes(target, slots, window, head_dim, int8):
    rng = np.random.default_rng(0)
    newest = np.array([[1000], [0], [130], [NO_POSITION]], np.int32)  # The last row is idle.
    cached = newest - (newest - np.arange(slots, dtype=np.int32)) % slots
    queries = rng.normal(0, 2, (4, 1, HEADS, head_dim)).astype(np.float32)
    keys, values = rng.normal(0, 1, (2, 4, KV_HEADS, slots, head_dim)).astype(np.float32)
    cached, scales = np.where(cached < 0, NO_POSITION, cached), (1, 1)
    if int8:
        keys, values = (np.rint(x * 20).astype(np.int8) for x in (keys, values))
        scales = rng.uniform(0.03, 0.07, (2, 4, KV_HEADS, slots, 1)).astype(np.float32)
    seen = KeyValues(keys * scales[0], values * scales[1], cached)
    expected = reference(queries, newest, seen, window, 50.0)
    marked = scales[1] if int8 else seen.values
    marked[1:, :, 512:] = marked[3] = np.nan  # Any read of these would show.
    if int8:
        stored = (Int8(*pair, queries.dtype) for pair in zip((keys, values), scales, strict=True))
        seen = KeyValues(*stored, cached)

    run = Program(lambda *args: ops.current().attend_cache(*args, None), target)
    ours = np.asarray(run(Queries(queries, newest, window, 50.0, queries.dtype), seen))
    np.testing.assert_allclose(ours[:3], expected[:3], atol=2e-4)
    assert target.attention == "xla" or not ours[3].any()


@pytest.mark.parametrize(
    ("rows", "devices", "has_kernel"),
    [(32, 1, True), (33, 1, False), (65, 1, True), (128, 2, False)],
)
def test_the_gpus_kernel_gets_no_int8_keys_that_its_offsets_cannot_reach(
    monkeypatch, rows, devices, has_kernel
):
    """Gemma 4 E2B's global layers, where a row of 131,072 tokens is 64 MiB."""
    kernel = interpreted(monkeypatch, "gpu.decode")
    mesh = Mesh(np.reshape(jax.devices()[:devices], (devices, 1)), ("data", "model"))
    shaped, slots, dtype = jax.ShapeDtypeStruct, 131072, jax.numpy.dtype("bfloat16")
    codes, scales = shaped((rows, 1, slots, 512), "int8"), shaped((rows, 1, slots, 1), "float32")
    keys = Int8(codes, scales, dtype)
    cached = KeyValues(keys, keys, shaped((rows, slots), "int32"))
    vectors, positions = shaped((rows, 1, 8, 512), "float32"), shaped((rows, 1), "int32")
    run = Program(
        lambda *args: ops.current().attend_cache(*args, None), Target("gpu", mesh, "fused")
    )
    run.jitted.eval_shape(Queries(vectors, positions, None, None, dtype), cached)
    assert kernel.called == has_kernel


def test_rows_of_a_cache_give_the_same_result_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(backend, "COPIED_SLOTS", 2 * SLOTS)
    queries, positions, seen = inputs(256)
    rows = np.array([1, 0, 0, 1, 1, 1])
    chunk = Queries(queries[rows, -5:], positions[rows, -5:], 200, 50.0, queries.dtype)
    run = Program(lambda *args: ops.current().attend_cache(*args), Target("tpu"))
    expected = reference(chunk.vectors, chunk.positions, seen.take(rows), 200, 50.0)
    np.testing.assert_allclose(run(chunk, seen, CacheRows(rows, 0)), expected, atol=2e-4)


def on_accelerator(platform, **fields):
    theirs, ours = tiny.pair(head_dim=128, query_pre_attn_scalar=100)
    return theirs, dataclasses.replace(ours, target=Target(platform, attention="fused", **fields))


@pytest.mark.parametrize(("platform", "kernels"), BOTH_KERNELS)
def test_generating_through_the_kernels_gives_the_reference_tokens(monkeypatch, platform, kernels):
    spies = [interpreted(monkeypatch, kernel) for kernel in kernels]
    theirs, ours = on_accelerator(platform, kernels_required=True)
    prompts = [tiny.random_ids(200), tiny.random_ids(5)]
    outs = ours.generate(prompts, max_new_tokens=11, ignore_eos=True)
    assert [out.tokens for out in outs] == [tiny.reference_greedy(theirs, p, 11) for p in prompts]
    assert {call.kwargs["window"] for call in spies[0].call_args_list} == {tiny.WINDOW, None}
    assert spies[1].called


@pytest.mark.parametrize(("platform", "kernels"), BOTH_KERNELS)
def test_layers_that_share_keys_use_the_kernels_at_both_head_sizes(monkeypatch, platform, kernels):
    spies = [interpreted(monkeypatch, kernel) for kernel in kernels]
    sizes = {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 2}
    # Experts and per-layer embeddings don't touch attention, and are slow to compile.
    plain = {"enable_moe_block": False, "hidden_size_per_layer_input": 0}
    theirs, ours = tiny.pair("gemma4", sliding_window=112, **sizes, **plain)  # 128 slots.
    ours = dataclasses.replace(ours, target=Target(platform, None, "fused", kernels_required=True))
    prompt = tiny.random_ids(200)
    out = ours.generate(prompt, max_new_tokens=8, ignore_eos=True)
    assert out.tokens == tiny.reference_greedy(theirs, prompt, 8)
    for spy in spies:
        assert {call.args[0].shape[-1] for call in spy.call_args_list} == {256, 512}


@needs_triton
def test_a_kernel_that_will_not_compile_gives_way_to_xla_with_one_warning_unless_asked_for():
    """No CPU can compile the GPU's kernels, so here they really fail."""
    theirs, ours = on_accelerator("gpu")
    ids = tiny.random_ids(40)
    with pytest.warns(UserWarning, match="compile our attention kernels") as caught:
        out = ours.generate(ids, max_new_tokens=4, ignore_eos=True)
    assert (out.tokens, len(caught)) == (tiny.reference_greedy(theirs, ids, 4), 1)
    with pytest.raises(ValueError, match="interpret"):
        on_accelerator("gpu", kernels_required=True)[1].generate(ids, max_new_tokens=4)


def test_a_loop_with_no_branch_draws_the_same_samples_and_ends_rows_on_their_own():
    _, ours = tiny.pair("gemma2")
    ours = dataclasses.replace(ours, stop_ids=STOP_IDS)
    unbranched = dataclasses.replace(ours, target=Target("gpu"))
    prompts = [tiny.random_ids(length, length) for length in (3, 40)]
    options = {"max_new_tokens": 21, "temperature": 3.0, "top_k": 30, "top_p": 0.9, "seed": 0}
    expected = [out.tokens for out in ours.generate(prompts, **options)]
    assert [out.tokens for out in unbranched.generate(prompts, **options)] == expected


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"draft": "prompt"}],
    ids=["beams", "draft"],
)
def test_beams_and_draft_tokens_give_the_same_tokens_with_no_branch(monkeypatch, options):
    monkeypatch.setattr(PromptLookup, "propose", lambda self, request, count: [7] * count)
    theirs, ours = tiny.pair("gemma2")
    unbranched = dataclasses.replace(ours, stop_ids=STOP_IDS, target=Target("gpu"))
    prompt = tiny.random_ids(40)
    settings = {"num_beams": options.get("num_beams", 1), "eos_token_id": list(STOP_IDS)}
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=11, **settings)[
        0, 40:
    ].tolist()
    monkeypatch.setattr(jax.lax, "cond", None)  # So that tracing a branch fails.
    assert unbranched.generate(prompt, max_new_tokens=11, **options).tokens == expected
