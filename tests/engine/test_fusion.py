"""Fusion may change rounding, but makes no NaN, infinity or large error, and hides no NaN."""

import itertools

import jax
import numpy as np
import pytest
import torch
from chipless import recording_for
from helpers import assert_close, assert_matches_cpu, on
from jax.extend.backend import get_backend
from random_models.judge import flushing_denormals

VALUES = [0.0, 1.0, -1.7, 0.3, 41.0, 95.0, -95.0, 1e-20, 1e20, -1e20, 3e38, torch.inf, torch.nan]
TRIPLES = torch.cartesian_prod(*[torch.tensor(VALUES)] * 3).T.contiguous()

FIRST = {
    "add": lambda a, b: a + b,
    "shift": lambda a, b: a + 1e20,
    "shift from": lambda a, b: 1e20 - a,
    "multiply": lambda a, b: a * b,
    "scale": lambda a, b: a * 1e-25,
    "halve": lambda a, b: a / 2,
    "square": lambda a, b: a * a,
    "divide": lambda a, b: a / b,
    "reciprocal": lambda a, b: a.reciprocal(),
    "exp": lambda a, b: a.exp(),
    "power": lambda a, b: a**b,
    "sqrt": lambda a, b: a.abs().sqrt(),
    "rsqrt": lambda a, b: a.abs().rsqrt(),
    "sigmoid": lambda a, b: a.sigmoid(),
    "abs": lambda a, b: a.abs(),
    "relu": lambda a, b: a.relu(),
    "mask": lambda a, b: (a > b).float(),
    "outer": lambda a, b: torch.bmm(a[:, None, None], b[:, None, None]).flatten(),
}

# `y` and `z` are two results of one of the above, and `c` is an input.
SECOND = {
    "y + z": lambda y, z, c: y + z,
    "y - c": lambda y, z, c: y - c,
    "y - 1e20": lambda y, z, c: y - 1e20,
    "y * z": lambda y, z, c: y * z,
    "y * y": lambda y, z, c: y * y,
    "y * c": lambda y, z, c: y * c,
    "y * 1e-25": lambda y, z, c: y * 1e-25,
    "y * small": lambda y, z, c: y * c[7],
    "y / z": lambda y, z, c: y / z,
    "y / c": lambda y, z, c: y / c,
    "c / y": lambda y, z, c: c / y,
    "y / 41": lambda y, z, c: y / 41,
    "y / zero": lambda y, z, c: y / c[0],
    "y ** c": lambda y, z, c: y**c,
    "y ** 1.5": lambda y, z, c: y**1.5,
    "log": lambda y, z, c: y.log(),
    "sqrt": lambda y, z, c: y.sqrt(),
    "acosh": lambda y, z, c: y.acosh(),
    "y >= 0": lambda y, z, c: y >= 0,
    "sign": lambda y, z, c: y.sign() * c,
    "dot": lambda y, z, c: torch.bmm(y[:, None, None], c[:, None, None]),
}

# What the compiler may remove from between the two.
BETWEEN = {
    "nothing": lambda y: y,
    "reshapes": lambda y: y.view(13, -1).T.contiguous().T.reshape(-1),
    "casts": lambda y: y.double().float(),
    "identities": lambda y: (-(-y * 1.0)).unsqueeze(1).amax(1),
    "a slice of a join": lambda y: torch.cat([y, y.flip(0)])[: len(y)] / 1,
}


def pairs(first, between, inputs):
    """Each pair has inputs of its own, since some rewrites apply only to a value with one user."""
    results = {}
    for (name, second), (a, b, c) in zip(SECOND.items(), inputs, strict=True):
        results[name] = second(between(first(a, b)), between(first(c, a)), c)
    return results


def own_inputs():
    return [[x.to("tpu") for x in TRIPLES] for _ in SECOND]


@pytest.mark.parametrize(
    "first, between",
    [
        pytest.param(first, between, marks=[] if (i + k) % len(BETWEEN) == 0 else pytest.mark.long)
        for (i, first), (k, between) in itertools.product(enumerate(FIRST), enumerate(BETWEEN))
    ],
)
def test_two_ops_give_the_same_numbers_together_as_apart(first, between):
    def run(inputs):
        return pairs(FIRST[first], BETWEEN[between], inputs)

    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.STRICT):
        apart = on("cpu", run(own_inputs()))
    torch.compiler.reset()
    for together in (run, torch.compile(run, fullgraph=True)):
        for name, result in on("cpu", together(own_inputs())).items():
            # Inside its own formula for acosh the compiler fuses as it likes.
            exactly = {} if name == "acosh" else {"rtol": 0, "atol": 0}
            assert_close({name: result}, {name: apart[name]}, **exactly)


def rewritable(a, b, c):
    """One of each rewrite of the simplifier, without a product that a CPU could fuse with a sum."""
    quotients = (a / b) / c, a / (c / b), a / b.exp()
    return *quotients, c.abs().exp().log(), (b * b).sqrt(), a * (b > c), a.abs() >= torch.zeros_like(a)


def test_the_form_for_a_tpu_is_out_of_the_simplifiers_reach():
    """XLA's simplifier is the same for all backends, so jaxlib's runs what a TPU would get."""
    with recording_for("v5e-1") as observer:
        held = rewritable(*(x.to("tpu") for x in TRIPLES))
        torch.tpu.synchronize()
    del held
    backend = get_backend("cpu")
    (program,) = observer.programs
    executable = backend.compile_and_load(program.text, backend.devices()[:1])
    results = executable.execute([jax.device_put(x.numpy()) for x in TRIPLES])
    with flushing_denormals():
        expected = rewritable(*TRIPLES)
    assert_close([torch.from_numpy(np.array(x)) for x in results], expected)


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    torch.compiler.reset()
    return torch.compile if request.param == "compiled" else lambda function: function


def test_the_gradient_of_a_quotient_survives_a_divisor_whose_square_overflows(run):
    def gradient(logits):
        shares = (run if logits.is_tpu else lambda f: f)(lambda x: x.exp() / x.exp().sum())(logits)
        return torch.autograd.grad(shares[0], logits)

    assert_matches_cpu(gradient, torch.tensor([50.0, 51.0], requires_grad=True))


def test_a_product_less_its_own_least_is_never_negative(run):
    def lowered(x):
        y = x * 1.7
        return y - y.amin(1, keepdim=True)

    x = torch.randn(16, 50)
    assert torch.equal(run(lowered)(x.to("tpu")).cpu(), lowered(x))


def test_a_softmax_row_that_is_all_padding_is_uniform(run):
    def weights(scores, padding):
        return (scores.masked_fill(padding, -1e20) * 96**-0.5).softmax(-1)

    inputs = torch.randn(2, 8), torch.arange(8) >= torch.tensor([[4], [0]])
    assert_close(run(weights)(*on("tpu", inputs)), weights(*inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
def test_a_mask_hides_no_nan(mode, dtype):
    def masked(x, mask):
        return x * mask, x @ mask.to(dtype), torch.nn.functional.dropout(x.real, 1 - 1e-9)[:2]

    assert_matches_cpu(masked, torch.tensor([torch.nan, torch.nan, 1]).to(dtype), torch.tensor([False, False, True]))


def test_a_number_divided_by_itself_is_one(run):
    def ratios(x):
        peak = x.amax(1, keepdim=True)
        return (x / peak).amax(1), x / (x * x).sqrt(), torch.arange(42.0, device=x.device)[41] / 41

    assert all((ratio == 1).all() for ratio in run(ratios)(torch.rand(64, 50).add(0.1).to("tpu")))


def test_a_constant_zero_keeps_its_sign_as_a_divisor(run):
    def quotients(x):
        return x / 0.0, x / -0.0, x / torch.zeros_like(x)

    x = torch.tensor([1.0, -1.0, 0.0])
    assert_close(run(quotients)(x.to("tpu")), quotients(x))


def test_a_small_loop_may_hold_fences():
    assert_close(torch.tensor([[2.0, 1], [1, 1]]).to("tpu").inverse(), torch.tensor([[1.0, -1], [-1, 2]]))


def test_small_counts_are_summed_before_they_meet_a_large_total(run):
    def counted(total, index):
        return total + torch.zeros_like(total).index_add(0, index, torch.ones_like(index, dtype=total.dtype))

    inputs = torch.full((4,), 2.0**24), torch.zeros(1000, dtype=torch.long)
    assert torch.equal(run(counted)(*on("tpu", inputs)).cpu(), counted(*inputs))
