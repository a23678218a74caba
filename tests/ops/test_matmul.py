import functools

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import gemma_jax as gj
from gemma_jax import ops
from gemma_jax.ops import quantize, target
from gemma_jax.ops.cpu import matmul as cpu
from gemma_jax.ops.target import Program, Target
from gemma_jax.ops.weights import Int4, Int8, LowRank
from tests.ops.kernels import interpreted

OUT, IN = 75, 64
F32, BF16 = np.dtype(np.float32), np.dtype(jnp.bfloat16)


def weight_and_matrix(kind):
    """A weight, and the float64 matrix that it stands for, worked out here from its parts."""
    rng = np.random.default_rng(0)
    if kind in ("float32", "bfloat16"):
        weight = rng.normal(size=(OUT, IN)).astype(kind)
        return weight, weight.astype(np.float64)
    if kind == "int8":
        codes, scales = rng.integers(-127, 128, (OUT, IN)), rng.random((OUT, 1), F32)
        return Int8(codes.astype(np.int8), scales, BF16), codes * scales.astype(np.float64)
    if kind == "lora":
        (base, matrix), a, b = weight_and_matrix("int4"), rng.random((4, IN)), rng.random((OUT, 4))
        return LowRank(base, a.astype(F32), b.astype(F32), 0.5), matrix + 0.5 * b @ a
    codes, scales = rng.integers(-8, 8, (OUT, 2, 32)), rng.random((OUT, 2), F32)
    zeros, order = rng.integers(-8, 8, (OUT, 2), np.int8), rng.permutation(IN).astype(np.int32)
    matrix = np.empty((OUT, IN))
    matrix[:, order] = ((codes - zeros[..., None]) * scales[..., None]).reshape(OUT, IN)
    stored = quantize.pack(codes)
    if kind == "tpu int4":
        stored = stored.reshape(OUT, -1)
    return Int4(stored, scales, zeros, order, F32), matrix


def matmul(x, weight):
    return ops.current().matmul(x, weight)


def assert_close(ours, expected):
    assert np.abs(ours - expected).max() < 1e-5 * np.abs(expected).max()


@pytest.fixture(params=[False, True], ids=["native", "emulated"])
def either_cpu(request, monkeypatch):
    monkeypatch.setattr(cpu, "emulates_bfloat16", lambda: request.param)


def assert_products_equal_numpy(kind, compilers):
    weight, matrix = weight_and_matrix(kind)
    # Values that bfloat16 holds exactly, so that every implementation can be exact.
    x = np.random.default_rng(1).normal(size=(130, IN)).astype(BF16).astype(F32)

    def products(x, weight):
        return [matmul(x[:rows], weight) for rows in (1, 2, 9, 130)]

    for compiler in compilers:
        for out in compiler(products)(x, weight):
            assert out.dtype == F32
            assert_close(out, x[: len(out)] @ matrix.T)


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int8", "int4", "lora"])
@pytest.mark.optimized
def test_a_cpus_products_equal_numpy(kind, monkeypatch, either_cpu):
    monkeypatch.setattr(cpu, "_BLOCK", 4 * IN)  # Three blocks, the last of them overlapping.
    assert_products_equal_numpy(kind, [functools.partial(Program, target=Target("cpu")), jax.jit])


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int8", "int4", "tpu int4", "lora"])
def test_an_accelerators_products_and_lookups_equal_numpy(kind):
    targets = [Target("tpu")]
    if kind != "tpu int4":
        targets.append(Target("gpu", native_bfloat16=False))
    assert_products_equal_numpy(kind, [functools.partial(Program, target=t) for t in targets])
    weight, matrix = weight_and_matrix(kind)
    rows = jax.jit(ops.current().take_rows)(weight, np.array([[74, 0]]))
    assert_close(rows, matrix[None, [74, 0]])


@pytest.mark.optimized
def test_a_batch_times_a_large_float32_matrix_equals_numpy(either_cpu):
    x, weight = np.split(np.random.default_rng(0).standard_normal((16 + 256, 256), F32), [16])
    assert_close(Program(matmul, Target("cpu"))(x, weight), x.astype(np.float64) @ weight.T)


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int8"])
@pytest.mark.optimized
def test_a_cpu_loses_nothing_by_narrowing_a_long_row(kind, monkeypatch):
    monkeypatch.setattr(cpu, "_LONG_ROW", IN - 1)
    weight, matrix = weight_and_matrix(kind)
    x = np.random.default_rng(0).standard_normal((1, IN), F32)
    ours = Program(matmul, Target("cpu"))(x, weight)
    assert_close(ours, x.astype(weight.dtype).astype(np.float64) @ matrix.T)


@pytest.mark.optimized
def test_a_cpu_rounds_to_bfloat16_as_numpy_does():
    bits = np.random.default_rng(0).integers(1 << 23, 255 << 23, 4096, np.uint32)
    ties = bits & 0xFFFF0000 | 0x8000
    special = np.array([0, np.inf, np.finfo(F32).max, np.nan], F32).view(np.uint32)
    values = np.concatenate([bits, ties, special, np.uint32([0x7FFFFFFF])]).view(F32)
    values = np.concatenate([values, -values])
    ours = jax.jit(cpu.narrowed, static_argnums=1)(values, BF16)
    np.testing.assert_array_equal(np.asarray(ours, F32), values.astype(BF16).astype(F32))


@pytest.mark.parametrize("mode", [None, "int8", "int4"])
@pytest.mark.optimized
def test_a_cpu_expands_narrow_weights_one_at_a_time(mode, either_cpu):
    def layers(x, weights):
        return functools.reduce(matmul, weights, x)

    shape = (1024, 1024)
    weight = (
        quantize.abstract(shape, mode, BF16, ops.current())
        if mode
        else jax.ShapeDtypeStruct(shape, BF16)
    )
    program = Program(layers, Target("cpu")).jitted.lower(np.ones((128, 1024), F32), [weight] * 12)
    assert program.compile().memory_analysis().temp_size_in_bytes < 2 * 4 * 1024 * 1024


@pytest.mark.parametrize("kind", ["bfloat16", "int4"])
@pytest.mark.optimized
def test_the_gradient_through_a_narrow_weight_equals_numpy(kind, monkeypatch):
    monkeypatch.setattr(cpu, "_BLOCK", 32 * IN)
    weight, matrix = weight_and_matrix(kind)
    out = np.random.default_rng(1).normal(size=(5, OUT)).astype(BF16).astype(F32)
    gradient = jax.jit(jax.grad(lambda x, weight: (matmul(x, weight) * out).sum()))
    assert_close(gradient(np.ones((5, IN), F32), weight), out @ matrix)


@pytest.mark.parametrize(
    ("groups", "rows", "zeros", "devices"),
    [(6, 1, True, 1), (288, 260, False, 1), (256, 4, True, 8)],
)
def test_the_tpus_int4_kernel_equals_numpy(monkeypatch, groups, rows, zeros, devices):
    interpreted(monkeypatch, "tpu.int4")
    rng = np.random.default_rng(0)
    codes = rng.integers(-8, 8, (300, groups, 32))
    scales = rng.choice([-0.5, 1, 3], (300, groups)).astype(BF16)  # Products are exact in bfloat16.
    zero = rng.integers(-8, 8, (300, groups), np.int8) * zeros
    matrix = ((codes - zero[..., None]) * scales[..., None].astype(F32)).reshape(300, -1)
    stored = quantize.pack(codes).reshape(300, -1)
    weight = Int4(stored, scales, zero if zeros else None, None, BF16)
    x = rng.normal(size=(rows, groups * 32)).astype(BF16).astype(F32)
    mesh = Mesh(np.reshape(jax.devices(), (2, 4)), ("data", "model")) if devices > 1 else None
    assert_close(
        Program(matmul, Target("tpu", mesh, kernels_required=True))(x, weight), x @ matrix.T
    )
    gradient = jax.grad(lambda x, weight: matmul(x, weight).sum())
    assert_close(
        Program(gradient, Target("tpu", mesh, kernels_required=True))(x, weight)[0], matrix.sum(0)
    )


@pytest.mark.parametrize(("group", "rows", "zeros"), [(32, 3, False), (128, 20, True)])
def test_the_gpus_int4_kernel_equals_numpy(monkeypatch, group, rows, zeros):
    spy = interpreted(monkeypatch, "gpu.int4")
    rng = np.random.default_rng(0)
    codes = rng.integers(-8, 8, (96, 384 // group, group))
    scales = rng.choice([-0.5, 1, 3], codes.shape[:2]).astype(BF16)
    zero = rng.integers(-8, 8, codes.shape[:2], np.int8) * zeros
    matrix = ((codes - zero[..., None]) * scales[..., None].astype(F32)).reshape(96, -1)
    weight = Int4(quantize.pack(codes), scales, zero if zeros else None, None, BF16)
    x = rng.normal(size=(rows, 384)).astype(BF16).astype(F32)
    assert_close(Program(matmul, Target("gpu", kernels_required=True))(x, weight), x @ matrix.T)
    assert spy.called


def test_rounding_loses_no_more_than_llama_cpps_and_keeps_a_zero_row():
    rows = np.random.default_rng(0).standard_t(5, (200, 256)).astype(F32)
    rows[7] = 0
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    theirs = gguf.dequantize(gguf.quantize(rows, q4_0), q4_0)
    four, eight = (quantize.quantize(rows, mode, F32).dense() for mode in ("int4", "int8"))
    assert np.square(four - rows).sum() < np.square(theirs - rows).sum()
    assert (np.abs(eight - rows) <= np.abs(rows).max(1, keepdims=True) / 253).all()
    assert not four[7].any()


@pytest.mark.parametrize("mode", quantize.MODES)
def test_a_quantised_model_is_small_and_still_counts(mode):
    full, small = gj.load("demo"), gj.load("demo", quantize=mode)
    sizes = [sum(leaf.nbytes for leaf in jax.tree.leaves(m.params)) for m in (full, small)]
    assert sizes[1] / sizes[0] < {"int8": 0.27, "int4": 0.17}[mode]
    assert small.generate("one, two,", max_new_tokens=6).text == " three, four, five,"


@pytest.mark.optimized
def test_a_jax_that_refuses_our_options_warns_and_is_still_right(monkeypatch):
    monkeypatch.setattr(target, "_unsupported", {})  # Or later tests would run untuned.
    monkeypatch.setattr(target, "_CPU_OPTIONS", {"xla_cpu_renamed_option": True})
    weight, matrix = weight_and_matrix("bfloat16")
    with pytest.warns(UserWarning, match="runs slower"):
        assert_close(Program(matmul, Target("cpu"))(np.ones((1, IN), F32), weight), matrix.sum(1))
