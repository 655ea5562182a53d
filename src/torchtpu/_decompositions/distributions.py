"""Samplers. A rejection sampler draws a fixed number of candidates at once, and keeps the first that it accepts."""

import math

import torch
from torch import Generator, Tensor

from torchtpu._decompositions.table import aten, decomposes, expect, iota, upcast

# Each sampler accepts over 70% of its candidates, so all of them fail less than once in 10^12 draws.
_CANDIDATES = 24
# Below this mean a count is drawn by inversion, and is above _LARGEST_SMALL_COUNT less than once in 10^17 draws.
_SMALL_MEAN = 10
_LARGEST_SMALL_COUNT = 48


def _uniform(shape: tuple[int, ...], like: Tensor, generator: Generator | None) -> Tensor:
    return like.new_empty(shape).uniform_(generator=generator)


def _first_accepted(candidates: Tensor, accepted: Tensor) -> Tensor:
    return candidates.gather(0, accepted.byte().argmax(0, keepdim=True))[0]


def _expect_float(name: str, x: Tensor) -> None:
    expect(x.is_floating_point(), f"{name}(): expected a floating-point tensor, got {x.dtype}", NotImplementedError)


@decomposes(aten.multinomial.default)
def multinomial(weights: Tensor, count: int, replacement: bool, *, generator: Generator | None) -> Tensor:
    expect(weights.dim() in (1, 2), f"multinomial(): expected 1 or 2 dimensions, got shape {weights.shape}")
    expect(weights.is_floating_point(), f"multinomial(): expected a floating-point tensor, got {weights.dtype}")
    most = math.inf if replacement and weights.size(-1) > 0 else weights.size(-1)
    expect(0 < count <= most, f"multinomial(): cannot draw {count} samples from {weights.size(-1)} categories")
    weights = upcast(weights)
    is_valid = (weights.isfinite() & (weights >= 0)).all() & (weights.sum(-1) > 0).all()
    torch._assert_async(is_valid, "expected finite probabilities, none negative, with a positive sum")
    if count == 1 or not replacement:
        return (weights / torch.empty_like(weights).exponential_(generator=generator)).topk(count).indices
    # A parallel sum is not quite monotonic, and a category of weight 0 must never get an interval.
    bounds = torch.where(weights > 0, weights.cumsum(-1), 0).cummax(-1).values
    drawn = 1 - _uniform((*weights.shape[:-1], count), weights, generator)
    return torch.searchsorted(bounds, drawn * bounds[..., -1:])


def _log_gamma(shape: Tensor, generator: Generator | None) -> Tensor:
    """The logarithm of a gamma variate, by Marsaglia and Tsang's method."""
    d = torch.where(shape < 1, shape + 1, shape) - 1 / 3
    x = shape.new_empty((_CANDIDATES, *shape.shape)).normal_(generator=generator)
    v = (1 + x * (9 * d).rsqrt()) ** 3
    accepted = (v > 0) & (_uniform(x.shape, x, generator).log() < x * x / 2 + d * (1 - v + v.log()))
    boost = torch.where(shape < 1, -torch.empty_like(shape).exponential_(generator=generator) / shape, 0)
    return (d * _first_accepted(v, accepted)).log() + boost


@decomposes(aten._standard_gamma.default)
def standard_gamma(shape: Tensor, generator: Generator | None) -> Tensor:
    _expect_float("_standard_gamma", shape)
    return _log_gamma(upcast(shape), generator).exp().clamp(min=torch.finfo(shape.dtype).tiny).to(shape.dtype)


@decomposes(aten._sample_dirichlet.default)
def dirichlet(concentration: Tensor, generator: Generator | None) -> Tensor:
    _expect_float("_sample_dirichlet", concentration)
    limits = torch.finfo(concentration.dtype)
    shares = _log_gamma(upcast(concentration), generator).softmax(-1)
    return shares.clamp(limits.tiny, 1 - limits.eps / 2).to(concentration.dtype)


def _counts_like(x: Tensor) -> Tensor:
    return iota(_LARGEST_SMALL_COUNT, x).to(x.dtype).reshape(-1, *[1] * x.dim())


def _by_inversion(log_masses: Tensor, generator: Generator | None) -> Tensor:
    bounds = log_masses.exp().cumsum(0)
    return (bounds <= _uniform(bounds.shape[1:], bounds, generator) * bounds[-1]).sum(0).to(bounds.dtype)


def _transformed_rejection(a: Tensor, b: Tensor, center: Tensor, generator: Generator | None) -> tuple[Tensor, Tensor]:
    """Hörmann's candidates, and the logarithm of a uniform height under his hat function, less its constant."""
    u = _uniform((_CANDIDATES, *a.shape), a, generator) - 0.5
    margin = 0.5 - u.abs()
    height = _uniform(u.shape, u, generator) / (a / (margin * margin) + b)
    return ((2 * a / margin + b) * u + center).floor(), height.log()


@decomposes(aten.poisson.default)
def poisson(rates: Tensor, generator: Generator | None) -> Tensor:
    _expect_float("poisson", rates)
    torch._assert_async((rates >= 0).all(), "expected rates of at least 0")
    rate = rates.double()  # The terms of a large count's mass nearly cancel.

    def log_mass(k: Tensor) -> Tensor:
        return k.xlogy(rate) - rate - (k + 1).lgamma()

    b = 0.931 + 2.53 * rate.sqrt()
    k, height = _transformed_rejection(-0.059 + 0.02483 * b, b, rate + 0.43, generator)
    large = _first_accepted(k, (k >= 0) & (height + (1.1239 + 1.1328 / (b - 3.4)).log() <= log_mass(k)))
    return torch.where(rate < _SMALL_MEAN, _by_inversion(log_mass(_counts_like(rate)), generator), large).to(
        rates.dtype
    )


@decomposes(aten.binomial.default)
def binomial(counts: Tensor, probabilities: Tensor, generator: Generator | None) -> Tensor:
    is_float = counts.is_floating_point() and probabilities.is_floating_point()
    expect(
        is_float,
        f"binomial(): expected floating-point tensors, got {counts.dtype} and {probabilities.dtype}",
        ValueError,
    )
    n, probability = torch.broadcast_tensors(counts.double().clamp(min=0), probabilities.double().clamp(0, 1))
    p = torch.minimum(probability, 1 - probability)

    def log_mass(k: Tensor) -> Tensor:
        ways = (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()
        return torch.where((k >= 0) & (k <= n), ways + k.xlogy(p) + (n - k) * (-p).log1p(), -math.inf)

    deviation = (n * p * (1 - p)).sqrt()
    b = 1.15 + 2.53 * deviation
    k, height = _transformed_rejection(-0.0873 + 0.0248 * b + 0.01 * p, b, n * p + 0.5, generator)
    bound = log_mass(k) - log_mass(((n + 1) * p).floor())
    large = _first_accepted(k, height + ((2.83 + 5.1 / b) * deviation).log() <= bound)
    rarer = torch.where(n * p < _SMALL_MEAN, _by_inversion(log_mass(_counts_like(n)), generator), large)
    return torch.where(probability > 0.5, n - rarer, rarer).to(counts.dtype)


def _normal(mean: Tensor | float, deviation: Tensor | float, *, generator: Generator | None) -> Tensor:
    tensors = [x for x in (mean, deviation) if isinstance(x, Tensor)]
    if isinstance(deviation, Tensor):
        expect(not deviation.is_complex(), "normal(): expected a real standard deviation")
        torch._assert_async((deviation >= 0).all(), "expected all elements of std >= 0")
    else:
        expect(deviation >= 0, f"normal(): expected std >= 0, got {deviation}")
    noise = tensors[0].new_empty(torch.broadcast_shapes(*(x.shape for x in tensors))).normal_(generator=generator)
    return noise.mul_(deviation).add_(mean)


decomposes(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)(_normal)


@decomposes(aten.rrelu_with_noise.default)
def rrelu(x: Tensor, noise: Tensor, low: float, high: float, training: bool, generator: Generator | None) -> Tensor:
    if not training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2)
    noise.copy_(torch.where(x <= 0, torch.empty_like(x).uniform_(low, high, generator=generator), 1))
    return x * noise


decomposes(aten.rrelu_with_noise_.default)(rrelu)
