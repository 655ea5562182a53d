"""Special functions that PyTorch has no decomposition for."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchtpu._decompositions.table import aten, decomposes, expect, fori_loop, implement, iota, upcast

_EULER = 0.5772156649015329

# Gives the polynomial of degree k + 1 from x, k, and those of degrees k and k - 1.
Recurrence = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def _polynomial(first: Callable[[Tensor], Tensor], rule: Recurrence, x: Tensor | float, n: Tensor | float) -> Tensor:
    dtype = torch.result_type(x, n)
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    like = next(t for t in (x, n) if isinstance(t, Tensor) and t.device.type == "tpu")
    points, degrees = torch.broadcast_tensors(*(like.new_zeros((), dtype=dtype) + t for t in (x, n)))
    points, degrees = points.to(dtype), degrees.long()
    if points.numel() == 0:
        return points

    def step(i: Tensor, now: Tensor, before: Tensor, x: Tensor, n: Tensor) -> list[Tensor]:
        return [torch.where(i + 1 < n, rule(x, (i + 1).to(dtype), now, before), now), now]

    result, _ = fori_loop(degrees.max() - 1, step, [first(points), torch.ones_like(points)], [points, degrees])
    return torch.where(degrees > 0, result, (degrees == 0).to(dtype))


def _add(name: str, first: Callable[[Tensor], Tensor], rule: Recurrence) -> None:
    decomposes(getattr(aten, f"special_{name}").default)(functools.partial(_polynomial, first, rule))


for _kind, (_slope, _offset) in {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}.items():
    _first = functools.partial(lambda a, b, x: a * x + b, _slope, _offset)
    _add(f"chebyshev_polynomial_{_kind}", _first, lambda x, k, p, q: 2 * x * p - q)
    _shifted = functools.partial(lambda a, b, x: a * (2 * x - 1) + b, _slope, _offset)
    _add(f"shifted_chebyshev_polynomial_{_kind}", _shifted, lambda x, k, p, q: 2 * (2 * x - 1) * p - q)
_add("hermite_polynomial_h", lambda x: 2 * x, lambda x, k, p, q: 2 * x * p - 2 * k * q)
_add("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * p - k * q)
_add("laguerre_polynomial_l", lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1))
_add("legendre_polynomial_p", lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1))


def _bessel_k(order: int, scaled: bool, x: Tensor) -> Tensor:
    """The integral of exp(-x cosh t) cosh(order t), on which the trapezoid rule converges geometrically."""
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    points = 256
    step = 2 * (25 / x).sqrt().asinh() / points
    t = (iota(points, x).to(x.dtype) + 0.5) * step[..., None]
    integral = ((-2 * x[..., None] * (t / 2).sinh() ** 2).exp() * (order * t).cosh()).sum(-1) * step
    # At both ends the integrand leaves the type's range, and there the leading term is exact.
    precision = torch.finfo(x.dtype).eps
    near = 1 / x.abs() if order else math.log(2) - _EULER - x.log()
    integral = torch.where(x < precision**0.5 / 8, near * x.exp(), integral)
    integral = torch.where(x > 1 / precision, math.sqrt(math.pi / 2) * x.rsqrt(), integral)
    return torch.where(x < 0, torch.nan, integral if scaled else integral * (-x).exp())


for _order in (0, 1):
    for _prefix in ("", "scaled_"):
        _op = getattr(aten, f"special_{_prefix}modified_bessel_k{_order}").default
        decomposes(_op)(functools.partial(_bessel_k, _order, bool(_prefix)))


@decomposes(aten.frexp.Tensor)
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    values = upcast(x)
    is_plain = values.isfinite() & (values != 0)
    guess = torch.where(is_plain, values.abs().log2().floor() + 1, 0)
    # In two halves, because a power of two as large as x's reciprocal may not exist.
    half = (guess / 2).floor()
    mantissa = values * (-half).exp2() * (half - guess).exp2()
    correction = torch.where(is_plain, (mantissa.abs() >= 1).int() - (mantissa.abs() < 0.5).int(), 0)
    return (mantissa * (-correction).exp2()).to(x.dtype), guess.int() + correction


def _conjugate_into(x: Tensor, *, out: Tensor) -> Tensor:
    """Only the out= variant: the functional one is a composite op, which a kernel of ours would leave no gradient."""
    expect(x.dtype == out.dtype, f"conj_physical(): expected out= to have dtype {x.dtype}, got {out.dtype}")
    return out.resize_(x.shape).copy_(x.conj())


implement("conj_physical.out", _conjugate_into, "PrivateUse1")
