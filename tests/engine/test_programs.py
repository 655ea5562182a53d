"""Random programs of views, writes, dropped references, reads and mode switches give the CPU's results.

Donation, aliasing and cuts are where a lazy backend goes silently wrong. Values are small integers held as floats, so
results must be equal. For a longer run: `cd tests && python -m engine.test_programs FIRST COUNT`.
"""

import random
import sys

import environment  # noqa: F401
import pytest
import torch

# The larger is big enough for its dead buffers to be reused by unrelated results.
SHAPES = [(4, 4), (128, 128)]


class Choices(random.Random):
    """Takes one draw for each choice, so that a seed gives the same program at any size."""

    def _randbelow(self, count):
        return int(self.random() * count)


def view_of(x, choose):
    dim = choose.randrange(x.dim()) if x.dim() else None
    if dim is None or x.size(dim) < 2:
        return x[None]
    half = x.size(dim) // 2
    return choose.choice(
        [
            lambda: x.transpose(0, -1),
            lambda: x.select(dim, choose.randrange(x.size(dim))),
            lambda: x.narrow(dim, choose.randrange(half + 1), half),
            lambda: x[choose.randrange(2) :: 2],
            lambda: x.diagonal() if x.dim() > 1 else x.detach(),
            lambda: x.view(-1) if x.is_contiguous() else x.data,
        ]
    )()


def gradient(x, y):
    leaf = x.detach().requires_grad_()
    (leaf * leaf + leaf * y).sum().backward()
    return leaf.grad.clamp(-9, 9).contiguous()


def train(x, choose):
    """Steps that differ in what they hold and when they read, and so borrow each other's programs."""
    weight = x.clone().requires_grad_()
    optimizer, kept = torch.optim.SGD([weight], 1), []
    for _ in range(choose.randrange(3, 8)):
        optimizer.zero_grad()
        loss = (weight * weight).sum()
        loss.backward()
        optimizer.step()
        match choose.randrange(8):
            case 0:
                kept.append(loss.detach().cpu())
            case 1:
                loss.item()
                kept.append(weight.grad)
            case 2:
                kept.append(weight.detach().clone())
    return [weight.detach(), *(t.to(x.device).clamp(-9, 9) if t.dim() == 0 else t for t in kept)]


def noise(x):
    """Zeros, by way of a random draw."""
    return torch.rand_like(x).floor()


def run(seed, device, shape=None):
    choose = Choices(seed)
    shape = shape or choose.choice(SHAPES)
    held = [
        torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed + i)).float().to(device)
        for i in range(2)
    ]
    reads = []
    for _ in range(choose.randrange(5, 25)):
        x = choose.choice(held)
        y = choose.choice([t for t in held if t.shape == x.shape]).clone()
        number = choose.randrange(-2, 3)
        match choose.randrange(16):
            case 0 | 1 | 2:
                held.append(view_of(x, choose))
            case 3:
                held.append(x.clone())
            case 4:
                held.append((x * number + y).clamp(-9, 9))
            case 5:
                x.add_(y, alpha=number).clamp_(-9, 9)
            case 6 if x.dim() and number % 2:
                x.index_add_(0, torch.arange(len(x) - 1, -1, -1, device=device), y).clamp_(-9, 9)
            case 6:
                x.copy_(y)
            case 7:
                x.fill_(number) if number else x.masked_fill_(y > 0, 5)
            case 8:
                torch.maximum(y, noise(y), out=x)
            case 9:
                held.append(gradient(x, y))
            case 10:
                reads.append(x.cpu().clone())
            case 11:
                torch.tpu.eager_mode = choose.choice(list(torch.tpu.EagerMode))
            case 12:
                torch._foreach_clamp_min_([x, choose.choice(held)], number)
            case 13 if x.shape == shape and choose.random() < 0.5:
                held += train(x, choose)
            case _ if len(held) > 1:
                held.pop(choose.randrange(len(held)))
        del x, y
    return reads + [t.cpu() for t in held]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_matches_the_cpu(seed):
    expected = run(seed, "cpu")
    torch.tpu.eager_mode = torch.tpu.EagerMode.FUSED
    with torch.tpu.set_eager_mode(list(torch.tpu.EagerMode)[seed % 3]):
        torch.testing.assert_close(run(seed, "tpu"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(4, 12))])
def test_a_random_program_matches_the_cpu_as_its_sizes_change(seed):
    """From the third shape on its programs are padded, with NaN."""
    sizes = random.Random(seed)
    for _ in range(5):
        shape = (sizes.randrange(8, 36), sizes.randrange(8, 36) if seed % 2 else 6)
        results = []
        for device in ("tpu", "cpu"):
            with torch.tpu.set_eager_mode(torch.tpu.EagerMode.FUSED):
                results.append(run(seed, device, shape))
        torch.testing.assert_close(*results, rtol=0, atol=0)


if __name__ == "__main__":
    failures = []
    for seed in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
        try:
            test_a_random_program_matches_the_cpu(seed)
            if seed % 5 == 0:
                test_a_random_program_matches_the_cpu_as_its_sizes_change(seed)
        except AssertionError as error:
            failures.append(seed)
            print(f"seed {seed}: {' '.join(str(error).split())}", flush=True)
    sys.exit(bool(failures))
