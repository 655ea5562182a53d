"""A memo's key holds all that its Function is built from. conftest.py has every test check that; here is the proof."""

import itertools

import pytest
import torch
from helpers import assert_close, assert_matches_cpu

from torchtpu import _C

_numbers = itertools.count()
_library = torch.library.Library("memo_tests", "FRAGMENT")


def decomposed(decomposition):
    """A new op of one tensor."""
    torch.tpu.init()
    name = _library.define(f"op_{next(_numbers)}(Tensor x) -> Tensor")
    _C.register_decomposition(f"memo_tests::{name}", "", decomposition)
    return getattr(torch.ops.memo_tests, name)


@pytest.mark.parametrize(
    "forms",
    [
        (lambda x: x * 2.0, lambda x: x * 3.0),
        (lambda x: x * 0.0, lambda x: x * -0.0),
        (lambda x: x + 1, lambda x: (x.t().contiguous() + 1).t()),
        (lambda x: x + 1, lambda x: x.view(5)),
    ],
    ids=["constant", "sign of zero", "strides", "error"],
)
def test_an_op_that_reads_what_its_key_lacks_is_caught(forms):
    chosen = [0]
    op, x = decomposed(lambda x: forms[chosen[0]](x)), torch.ones(2, 3, device="tpu")
    op(x), op(x)
    assert _C.take_memo_collisions() == []
    chosen[0] = 1
    op(x)
    (collision,) = _C.take_memo_collisions()
    assert collision.startswith(op.__name__)


def test_a_graph_that_reads_what_its_key_lacks_is_caught():
    factors = iter([2, 2, 3])
    graph, x = _C.Graph(lambda given: [given[0] * next(factors)]), torch.ones(3, device="tpu")
    graph.run([x]), graph.run([x])
    assert _C.take_memo_collisions() == []
    graph.run([x])
    assert _C.take_memo_collisions() == ["compiled graph: the same key stands for two Functions"]


@pytest.mark.trusts_memos
def test_without_the_check_a_hit_builds_nothing():
    traces = []
    op, x = decomposed(lambda x: traces.append(x) or x + 1), torch.ones(3, device="tpu")
    op(x), op(x)
    assert len(traces) == 1


def test_a_list_given_twice_does_not_stand_for_two_lists():
    def multiply(a: list[torch.Tensor], b: list[torch.Tensor]):
        return torch._foreach_mul(a, a), torch._foreach_mul(a, b)

    a, b = torch.randn(2, 7, 3), torch.randn(2, 7, 3)
    with torch.inference_mode():
        # Only a script hands the kernel its own lists.
        assert_close(torch.jit.script(multiply)([*a.to("tpu")], [*b.to("tpu")]), multiply([*a], [*b]))


def test_equal_numbers_of_other_kinds_get_their_own_functions():
    def program(x):
        numbers = (0.0, -0.0, 0, False, 1, 1.0, True, 1 + 0j)
        return [
            (x * n, torch.full_like(x, n), torch.copysign(x, n.real), torch.logaddexp(x + n.real, x)) for n in numbers
        ]

    assert_matches_cpu(program, torch.arange(3.0))
