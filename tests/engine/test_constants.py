"""The plugins fold constants with other code than they run, and that code has had faults of its own."""

import itertools
import math

import pytest
import torch
from helpers import assert_close

from torchtpu import _C

BINARY = [
    "add",
    "sub",
    "mul",
    "div",
    "floor_divide",
    "remainder",
    "fmod",
    "maximum",
    "minimum",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "bitwise_and",
    "bitwise_xor",
]
UNARY = [
    "neg",
    "abs",
    "sign",
    "sqrt",
    "rsqrt",
    "log",
    "exp",
    "floor",
    "round",
    "trunc",
    "bool",
    "int",
    "long",
    "double",
    "logical_not",
]
NUMBERS = {
    torch.int64: [-7, -1, 3, 2**40],
    torch.uint8: [1, 3, 200],
    torch.float32: [math.nan, -math.inf, -2.5, -0.0, 0.5, 3.0],
    torch.bool: [True, False],
}


def apply(name, *operands):
    return getattr(torch.Tensor, name)(*operands)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_ops_on_constants_match_the_cpu(dtype):
    cases, expected = [], []
    for names, arity in ((UNARY, 1), (BINARY, 2)):
        for name, numbers in itertools.product(names, itertools.product(NUMBERS[dtype], repeat=arity)):
            if name in ("int", "long") and not math.isfinite(numbers[0]):
                continue  # Undefined in C++.
            try:
                expected.append(apply(name, *(torch.tensor(n, dtype=dtype) for n in numbers)).double())
            except RuntimeError:
                continue
            cases.append((name, numbers))

    # Within a trace, numbers become constants.
    def body(state):
        results = [apply(name, *(state[0].new_full((), n, dtype=dtype) for n in numbers)) for name, numbers in cases]
        return [state[0] + 1, torch.stack([x.double() for x in results])]

    start = [torch.zeros((), device="tpu"), torch.zeros(len(cases), dtype=torch.float64, device="tpu")]
    actual = _C.while_loop(lambda state: [state[0] < 1], body, start, False)[1].cpu()
    assert_close(
        dict(zip(map(str, cases), actual, strict=True)),
        dict(zip(map(str, cases), expected, strict=True)),
        rtol=1.3e-6,
        atol=0,
    )
