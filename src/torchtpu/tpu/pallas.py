"""`torch.tpu.pallas`: kernels that are written in JAX or Pallas."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torchtpu.tpu._left_out import refusal

__all__ = ["jax_op"]

__getattr__ = refusal("torch.tpu.pallas")


def jax_op(
    name: str,
    fn: Callable[..., Any] | None = None,
    *,
    donate_argnums: int | Sequence[int] = (),
    differentiable: bool = False,
) -> Any:
    """Defines the op `name`, such as "mine::add", that runs the JAX function `fn`. Without `fn` it is a decorator.

    Parameters that are annotated as `jax.Array` take tensors, and the others are static. A donated argument gives its
    buffer to a result of its type, once nothing else needs it. With `differentiable`, the gradient is JAX's own.
    """
    from torchtpu._kernels.jax_op import define

    donated = [donate_argnums] if isinstance(donate_argnums, int) else donate_argnums
    decorate = partial(define, name, donated, differentiable)
    return decorate if fn is None else decorate(fn)
