"""SwiGLU as one Pallas kernel, with its gradient as another."""

from typing import Any

import jax
import torch
from jax.experimental import pallas as pl

tpu: Any = torch.get_device_module("tpu")


def by_rows(body: Any, results: int, *arrays: jax.Array) -> list[jax.Array]:
    (rows, width), dtype = arrays[0].shape, arrays[0].dtype
    block = pl.BlockSpec((8, width), lambda i: (i, 0))
    shapes = [jax.ShapeDtypeStruct((rows, width), dtype)] * results
    grid = (pl.cdiv(rows, 8),)
    call = pl.pallas_call(body, shapes, grid=grid, in_specs=[block] * len(arrays), out_specs=[block] * results)
    return call(*arrays)


def forward(gate: jax.Array, x: jax.Array) -> jax.Array:
    def body(gate: Any, x: Any, result: Any) -> None:
        result[...] = jax.nn.silu(gate[...]) * x[...]

    return by_rows(body, 1, gate, x)[0]


def backward(grad: jax.Array, gate: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    def body(grad: Any, gate: Any, x: Any, gate_grad: Any, x_grad: Any) -> None:
        share = jax.nn.sigmoid(gate[...])
        gate_grad[...] = grad[...] * x[...] * share * (1 + gate[...] * (1 - share))
        x_grad[...] = grad[...] * gate[...] * share

    gate_grad, x_grad = by_rows(body, 2, grad, gate, x)
    return gate_grad, x_grad


swiglu = tpu.pallas.jax_op("examples::swiglu", forward)
swiglu_backward = tpu.pallas.jax_op("examples::swiglu_backward", backward)
swiglu.register_autograd(
    lambda ctx, grad: swiglu_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def main() -> None:
    theirs = [torch.randn(64, 256, requires_grad=True) for _ in range(2)]
    ours = [x.detach().to("tpu").requires_grad_() for x in theirs]
    actual = torch.autograd.grad(swiglu(*ours).square().sum(), ours)
    expected = torch.autograd.grad((torch.nn.functional.silu(theirs[0]) * theirs[1]).square().sum(), theirs)
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-4, atol=1e-5)
    print("The gradients match PyTorch's.")


if __name__ == "__main__":
    main()
