"""`x @ weight.T` for 4-bit weights on a GPU, as a Pallas kernel that expands one tile at a time.

Given a dot, XLA writes each matrix out in bfloat16 first: 98 MiB for one of Gemma 2 9B's.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float

from gemma_jax.ops.portable import einsum
from gemma_jax.ops.weights import Int4

_ROWS, _BYTES = 32, 64  # Of the weight, in a tile.


def suits(weight: Int4) -> bool:
    out, groups, span = weight.codes.shape
    return out % _ROWS == 0 and groups * span % _BYTES == 0 and _BYTES % span == 0


@jax.custom_vjp
def matmul(x: Float[Array, "rows inputs"], weight: Int4) -> Float[Array, "rows out"]:
    return product(x, weight)


matmul.defvjp(
    lambda x, weight: (product(x, weight), weight),
    lambda weight, out: (einsum("ro,oi->ri", out, weight.dense(), weight.dtype), None),
)


def product(x: Array, weight: Int4, interpret: bool = False) -> Array:
    out, groups, span = weight.codes.shape
    width, count = groups * span, _BYTES // span
    rows = max(16, pl.next_power_of_2(len(x)))  # Triton multiplies 16 rows or more.

    def kernel(even: Any, odd: Any, codes: Any, scales: Any, *rest: Any) -> None:
        *zeros, result = rest

        def add(tile: Array, sums: Array) -> Array:
            def spread(per_group: Any) -> Array:
                values = per_group[:, pl.ds(tile * count, count)].astype(jnp.float32)
                return jnp.broadcast_to(values[..., None], (_ROWS, count, span)).reshape(_ROWS, -1)

            columns = pl.ds(tile * _BYTES, _BYTES)
            both, scale = codes[:, columns].astype(jnp.int32), spread(scales)
            zero = spread(zeros[0]) if zeros else 0
            for half, shift in ((even, 28), (odd, 24)):
                values = (((both << shift) >> 28).astype(jnp.float32) - zero) * scale
                narrow = values.astype(jnp.bfloat16)
                sums += jnp.dot(half[:, columns], narrow.T, preferred_element_type=jnp.float32)
            return sums

        result[...] = lax.fori_loop(0, width // _BYTES, add, jnp.zeros((rows, _ROWS), jnp.float32))

    padded = jnp.pad(x.astype(jnp.bfloat16), ((0, rows - len(x)), (0, 0)))
    per_group = [leaf for leaf in (weight.scales, weight.zeros) if leaf is not None]
    of_codes, of_groups = (pl.BlockSpec((_ROWS, n), lambda o: (o, 0)) for n in (width, groups))
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((rows, out), jnp.float32),
        grid=(out // _ROWS,),
        in_specs=[pl.no_block_spec, pl.no_block_spec, of_codes, *[of_groups] * len(per_group)],
        out_specs=pl.BlockSpec((rows, _ROWS), lambda o: (0, o)),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="int4_matmul",
    )(padded[:, 0::2], padded[:, 1::2], weight.codes.reshape(out, width), *per_group)[: len(x)]
