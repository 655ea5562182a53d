"""A blocked product in Pallas, as a PyTorch op. It is compiled for a TPU, and interpreted on the CPU plugin."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.experimental import pallas as pl

tpu: Any = torch.get_device_module("tpu")


def accumulate(a: Any, b: Any, result: Any) -> None:
    @pl.when(pl.program_id(2) == 0)
    def start() -> None:
        result[...] = jnp.zeros_like(result)

    result[...] += jnp.dot(a[...], b[...], precision="highest")


@tpu.pallas.jax_op("examples::matmul")  # type: ignore[untyped-decorator]
def matmul(a: jax.Array, b: jax.Array, block: int = 128) -> jax.Array:
    (rows, depth), columns = a.shape, b.shape[1]
    if rows % block or depth % block or columns % block:
        raise ValueError(f"expected sizes that are multiples of {block}, got {a.shape} and {b.shape}")
    return pl.pallas_call(
        accumulate,
        jax.ShapeDtypeStruct((rows, columns), a.dtype),
        grid=(rows // block, columns // block, depth // block),
        in_specs=[
            pl.BlockSpec((block, block), lambda i, j, k: (i, k)),
            pl.BlockSpec((block, block), lambda i, j, k: (k, j)),
        ],
        out_specs=pl.BlockSpec((block, block), lambda i, j, k: (i, j)),
    )(a, b)


def main() -> None:
    a, b = torch.randn(256, 384), torch.randn(384, 512)
    result = matmul(a.to("tpu"), b.to("tpu")).relu()
    torch.testing.assert_close(result.cpu(), (a @ b).relu(), rtol=1e-4, atol=1e-4)
    print("The product matches PyTorch's.")


if __name__ == "__main__":
    main()
