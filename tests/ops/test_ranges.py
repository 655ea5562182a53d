"""Pointwise ops, their gradients and casts over the whole range of each floating-point type."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from chipless import recording_for
from helpers import assert_close, flushing_denormals
from sweep.comparison import second_tolerance
from torch import special
from torch.testing._comparison import default_tolerances

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


UNARY = (
    named(torch, "exp expm1 exp2 log log1p log2 sqrt rsqrt sin cos tan asin atan sinh cosh tanh asinh acosh atanh")
    | named(torch, "erf erfc erfinv sigmoid logit")
    | named(special, "ndtr i0e")
    | named(F, "gelu silu mish softplus logsigmoid elu")
    | {"gelu by tanh": functools.partial(F.gelu, approximate="tanh")}
)
BINARY = (
    named(torch, "pow hypot atan2 logaddexp logaddexp2 xlogy")
    | {"smooth_l1_loss": functools.partial(F.smooth_l1_loss, reduction="none")}
)  # fmt: skip


def with_edges(sizes, dtype):
    limits = torch.finfo(dtype)
    sizes = torch.cat([sizes, sizes.new_tensor([0, limits.tiny, limits.max, math.inf])]).to(dtype).unique()
    sizes = sizes[(sizes == 0) | (sizes >= limits.tiny)]
    return torch.cat([sizes, -sizes, sizes.new_tensor([math.nan])])


def whole_range(dtype):
    spread = torch.logspace(-307, 308, 2000, dtype=torch.float64)
    tails = torch.arange(0, 760, 0.0625, dtype=torch.float64) + 0.013
    near_one = 2 ** -torch.arange(1, 30, dtype=torch.float64)
    return with_edges(torch.cat([spread, tails, 1 - near_one, 1 + near_one]), dtype)


def pairs(dtype):
    sizes = [1e-300, 1e-30, 1e-7, 0.1, 0.5, 0.999, 1, 2, 2.5, 3, 100, 1001, 1e7, 1e20, 1e300]
    points = with_edges(torch.tensor(sizes, dtype=torch.float64), dtype)
    return torch.cartesian_prod(points, points).unbind(1)


def with_gradients(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs)
    return [x.detach().cpu().double() for x in (result, *torch.autograd.grad(result, inputs, torch.ones_like(result)))]


def answers_of_the_cpu(function, inputs):
    """Its vector loop, which takes contiguous tensors, and its scalar loop disagree at some edges."""
    strided = [torch.stack([x, x], 1)[:, 0] for x in inputs]
    answers = [with_gradients(function, form) for form in ([x.contiguous() for x in inputs], strided)]
    with flushing_denormals():
        return [*answers, with_gradients(function, inputs)]


def assert_right_everywhere(function, *inputs):
    """As the sweep judges, but each element at its own scale, so that a huge one excuses no other."""
    relative, absolute = default_tolerances(inputs[0])
    actual = with_gradients(function, [x.to("tpu") for x in inputs])
    exact = with_gradients(function, [x.double() for x in inputs])
    for ours, true, *answers in zip(actual, exact, *answers_of_the_cpu(function, inputs), strict=True):
        is_right = torch.zeros_like(ours, dtype=torch.bool)
        for theirs in answers:
            is_right |= torch.isclose(ours, theirs, relative, absolute, equal_nan=True)
            allowed = second_tolerance((theirs - true).abs(), true.abs(), inputs[0].dtype)
            is_right |= allowed.isfinite() & ((ours - true).abs() <= allowed)
        wrong = torch.stack([*(x.double() for x in inputs), ours, answers[0]], 1)[~is_right]
        assert len(wrong) == 0, f"inputs, ours and the CPU's:\n{wrong}"


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", UNARY | BINARY)
def test_values_and_gradients_over_the_whole_range(name, dtype):
    assert_right_everywhere((UNARY | BINARY)[name], *([whole_range(dtype)] if name in UNARY else pairs(dtype)))


def test_the_logarithm_of_a_normal_tail():
    assert_right_everywhere(special.log_ndtr, with_edges(torch.logspace(-30, 2, 500), torch.float32))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_odd_functions_keep_the_sign_of_zero(dtype):
    functions = named(torch, "expm1 log1p sqrt sin tan asin atan sinh tanh asinh atanh erf erfinv neg round trunc ceil")
    zeros = torch.tensor([0.0, -0.0], dtype=dtype)
    actual, expected = ({n: f(x).signbit() for n, f in functions.items()} for x in (zeros.to("tpu"), zeros))
    assert_close(actual, expected)


def test_erf_reaches_one_where_the_cpus_does():
    x = torch.tensor([3.5, 3.8, 3.9, 3.95, 4, 10, 1e30, math.inf])
    x = torch.cat([x, -x])
    assert_close(x.to("tpu").erf().abs() == 1, x.erf().abs() == 1)


def test_tanh_keeps_its_distance_from_one():
    x = torch.linspace(2, 10, 4001)
    x = torch.cat([x, -x])
    assert_close(x.to("tpu").tanh(), x.tanh(), rtol=0, atol=2**-24)
    x = torch.tensor([7.5, 8, 8.3, 8.9, 9.1, -8.3])
    assert_close(x.to("tpu").tanh().atanh(), x.tanh().atanh())


def test_a_tpu_keeps_its_own_tanh():
    with recording_for("v5e-1") as observer:
        torch.ones(8).to("tpu").tanh().cpu()
    text = "".join(program.text for program in observer.programs)
    assert "stablehlo.tanh" in text
    assert "exponential" not in text


SPECIAL = {
    "lgamma": (torch.lgamma, [1, 2]),
    "i0e": (special.i0e, [1e38, -3e38]),
    "i0": (special.i0, [1e38, -3e38]),
    "trigamma": (functools.partial(special.polygamma, 1), [1e20, 1e30, math.inf, -math.inf]),
    "polygamma": (functools.partial(special.polygamma, 3), [-1e-7, -1e-20, 1e10, -math.inf]),
    "zeta of a large order": (lambda s: special.zeta(s, 2.0), [200, 1001, math.nan]),
    **{
        name: (function, [2e-38, 1e-20, 1e-6, 1e35, 3e38, 0, -1e38, math.inf])
        for kind in ("modified_bessel_k0 modified_bessel_k1", "scaled_modified_bessel_k0 scaled_modified_bessel_k1")
        for name, function in named(special, kind).items()
    },
}


@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_at_their_ends(name):
    function, points = SPECIAL[name]
    x = torch.tensor(points, dtype=torch.float32)
    assert_close(function(x.to("tpu")), function(x), rtol=default_tolerances(x)[0], atol=0)


def every_value(dtype):
    if dtype.itemsize <= 2:
        bits = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
        return bits.view(dtype)
    if not dtype.is_floating_point:
        return every_value(torch.int16).to(dtype) * 7
    # Each tie between two float8 numbers is a bfloat16, so these lie on it and just to either side.
    ties = every_value(torch.bfloat16).to(dtype)
    return torch.cat([ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties)])


@pytest.mark.parametrize("source", [*FLOAT8, *FLOATS, torch.int16, torch.int64], ids=str)
def test_casts_of_every_value_to_and_from_float8(source):
    values = every_value(source)
    targets = [*FLOAT8, *FLOATS, torch.bool] if source in FLOAT8 else FLOAT8
    on_device = values.to("tpu")
    for ours, target in zip([on_device.to(target) for target in targets], targets, strict=True):
        actual, expected = ours.cpu().double(), values.to(target).double()
        assert_close(actual, expected, rtol=0, atol=0)
        assert_close(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())
