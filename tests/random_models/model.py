"""Draws a model, its data and its steps from a seed."""

import math
import random
from types import SimpleNamespace

import torch

from random_models.layers import LAYERS, POINTWISE, PRODUCTS, REDUCING

DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float16]

# (batch, position, feature), by how often each is drawn. The last has long attention's backward pass.
SHAPES = {(2, 12, 32): 10, (3, 60, 48): 6, (2, 128, 256): 3, (1, 1028, 16): 1}


def sprinkled(x, count, *values):
    for value in values:
        x.view(-1)[torch.randint(x.numel(), (count,))] = value
    return x


# Each changes normal draws. `large` is 1e20, or what float16 has for it.
VALUES = {
    "normal": lambda x, large: x,
    "positive": lambda x, large: x.abs() + 0.1,
    "wide": lambda x, large: x * 30,
    "ties": lambda x, large: x.round(),
    "zeros": lambda x, large: x.relu(),
    "equal": lambda x, large: torch.full_like(x, 41.3),
    "large mean": lambda x, large: x * 0.6 + 250,
    "logits": lambda x, large: x + 50,
    "huge": lambda x, large: x * large,
    "tiny": lambda x, large: x / large,
    "outliers": lambda x, large: sprinkled(x, 3, large, -large, 1 / large, 0),
    "infinities": lambda x, large: sprinkled(x, 1, math.inf, -math.inf),
    "nan": lambda x, large: sprinkled(x, 2, math.nan),
}


class Model:
    def __init__(self, seed):
        choose = random.Random(seed)
        self.dtype = choose.choice(DTYPES)
        (self.shape,) = choose.choices(list(SHAPES), SHAPES.values())
        self.values = [choose.choice(list(VALUES)), choose.choice(["normal", choose.choice(list(VALUES))])]
        # A layer reads the latest array, and any earlier one. The first two are the inputs.
        self.layers = [
            (choose.choice(list(choose.choice([POINTWISE, POINTWISE, REDUCING, PRODUCTS]))), choose.randrange(2 + i))
            for i in range(choose.randint(2, 6))
        ]
        self.also_kept = choose.randrange(2, 2 + len(self.layers))
        self.gap = choose.randrange(2)  # Between the rows of an input.
        offset = choose.choice([0, 5])
        self.offsets = [offset, choose.choice([offset, offset, offset, 133])]  # A new one costs a compile.
        large = 1e3 if self.dtype == torch.float16 else 1e20
        self.numbers = [choose.choice([1.7, 41.0, -3.0, 0.5, large, 1 / large]) for _ in range(2)]
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            self._draw_data(large)

    def _draw_data(self, large):
        batch, length, width = self.shape
        count = batch * length * (width + 1) + 200
        self.buffers = [VALUES[name](torch.randn(count), large).to(self.dtype) for name in self.values]
        self.cotangent = torch.randn(self.shape).to(self.dtype)
        self.visible = torch.rand(length, length) < torch.rand(length, 1) * 1.2 - 0.1  # Some rows see nothing.
        weights = {
            "matrix": torch.randn(width, width) / width**0.5,
            "kernel": torch.randn(width, 8, 3, 3) / 8,
            "gain": torch.randn(width),
            "bias": torch.randn(width),
        }
        self.weights = {name: weight.to(self.dtype) for name, weight in weights.items()}

    def __str__(self):
        layers = ", ".join(f"{name}({other})" for name, other in self.layers)
        return f"{self.dtype} {self.shape} of {self.values} with {self.numbers}: {layers}"

    def forward(self, second, first, given):
        arrays = [second, first]
        for name, other in self.layers:
            arrays.append(LAYERS[name](arrays[-1], arrays[other], given))
        return arrays[-1], arrays[self.also_kept]

    def run(self, device, dtype=None, wrap=lambda forward: forward):
        """Two steps, at two offsets into flat buffers, with the weights updated in place between them."""

        def moved(x):
            return x.to(device, dtype or self.dtype, copy=True)

        batch, length, width = self.shape
        buffers, cotangent = [moved(x) for x in self.buffers], moved(self.cotangent)
        weights = {name: moved(x).requires_grad_() for name, x in self.weights.items()}
        given = SimpleNamespace(**weights, visible=self.visible.to(device), numbers=self.numbers)
        forward, results = wrap(self.forward), {}
        for step, offset in enumerate(self.offsets):
            rows = [x[offset:][: batch * length * (width + self.gap)].view(batch, length, -1) for x in buffers]
            first, second = (x[..., :width].requires_grad_() for x in rows)
            output, kept = forward(second, first, given)
            leaves = {"first": first, "second": second, **weights}
            grads = torch.autograd.grad(output, list(leaves.values()), cotangent, allow_unused=True)
            found = {f"gradient of {name}": x for name, x in zip(leaves, grads, strict=True) if x is not None}
            found |= {"output": output.detach(), "kept": kept.detach()}
            with torch.no_grad():
                for weight in weights.values():
                    weight.mul_(-0.5)
            results |= {f"{name} in step {step}": x.cpu() for name, x in found.items()}
        return results
