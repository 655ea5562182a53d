"""Random functions of views and writes give under torch.compile what they give eagerly on the CPU.

That covers results, what becomes of the inputs, which of them all share memory, and gradients.
"""

import random

import pytest
import torch

VIEWS = [
    lambda x, _: x.t(),
    lambda x, _: x.view_as(x),
    lambda x, _: x[:, :],
    lambda x, _: x.detach(),
    lambda x, _: x[None].permute(2, 1, 0).squeeze(2),
    lambda x, _: x.unflatten(0, (2, -1)).flatten(0, 1),
]
PURE = [
    lambda x, y: (x * y).clamp(-4, 4),
    lambda x, y: (x @ y.t()).clamp(-4, 4),
    lambda x, y: x + y[1],
    lambda x, y: x[:, :1].expand_as(y) - y,
    lambda x, y: torch.cat([x[:2], y[2:]]),
    lambda x, _: x.clone(),
    lambda x, _: x.t().contiguous(),
    lambda x, _: x.relu(),
]
WRITES = [
    lambda x, y: x.add_(y.clone()),
    lambda x, y: x.copy_(y.clone()),
    lambda x, y: x[1:3].sub_(y[:2].clone()),
    lambda x, y: x.diagonal().copy_(y[0].clone()),
    lambda x, _: x[:, ::2].fill_(1),
    lambda x, y: x.masked_fill_(y > 0, 2),
]


def make_function(seed):
    """Every value is square, so that any step takes any two. A write gives its target."""
    choose = random.Random(seed)
    steps = [
        (choose.choice(choose.choice([VIEWS, PURE, PURE, WRITES])), choose.randrange(count), choose.randrange(count))
        for count in range(3, choose.randrange(6, 14))
    ]
    steps = [(step, step in WRITES, first, second) for step, first, second in steps]
    shown = choose.sample(range(len(steps) + 3), 3)

    def function(*inputs):
        values = list(inputs)
        for step, writes, first, second in steps:
            result = step(values[first], values[second])
            values.append(values[first] if writes else result)
        return [values[place] for place in shown]

    return function


def outcome(function, seed, device):
    generator = torch.Generator().manual_seed(seed)
    leaves = [torch.randint(-2, 3, (4, 4), generator=generator).float().to(device) for _ in range(3)]
    inputs = [x.requires_grad_(seed % 2 == 1 and place > 0) * 1 for place, x in enumerate(leaves)]
    everything = [*function(inputs[0], inputs[1].t(), inputs[2]), *inputs]
    if tracked := [x.sum() * weight for weight, x in enumerate(everything, 1) if x.requires_grad]:
        sum(tracked).backward()
    values = [x.detach().cpu().clone() for x in everything]
    for place, x in enumerate(everything):
        x.detach()[0].add_(2**place)
    gradients = [torch.zeros(4, 4) if x.grad is None else x.grad.cpu() for x in leaves]
    return values, [x.detach().cpu() for x in everything], gradients


def seeds():
    for seed in range(150):
        try:
            outcome(make_function(seed), seed, "cpu")
        except RuntimeError:
            continue  # Eager mode refuses a write to what the backward pass needs.
        yield pytest.param(seed, marks=pytest.mark.long if seed >= 10 else ())


@pytest.mark.parametrize("seed", list(seeds()))
def test_a_random_function_matches_the_cpu(seed):
    torch.compiler.reset()
    function = make_function(seed)
    compiled = torch.compile(function, fullgraph=True, dynamic=seed % 5 == 4)
    torch.testing.assert_close(outcome(compiled, seed, "tpu"), outcome(function, seed, "cpu"), rtol=0, atol=0)
