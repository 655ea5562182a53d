"""Questions about a tensor's dtype."""

from torch import Tensor


def is_inexact(x: Tensor) -> bool:
    """Whether it holds floating-point or complex numbers."""
    return x.is_floating_point() or x.is_complex()
