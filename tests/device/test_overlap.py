"""A target that shares memory with itself or an input is refused where the CPU refuses it, and else has its value."""

import pytest
import torch
from helpers import assert_close, assert_matches_cpu, counting


def index(x, *places):
    return torch.tensor(places, device=x.device)


def mask(x):
    return index(x, [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]).bool()


# Each takes a target and a source of shape (3, 4).
WRITES = {
    "add_": lambda t, s: t.add_(s),
    "mul": lambda t, s: torch.mul(s, s, out=t),
    "heaviside_": lambda t, s: t.heaviside_(s),
    "mse_loss": lambda t, s: torch._C._nn.mse_loss(s, s * 2, 0, out=t),
    "index_add_": lambda t, s: t.index_add_(0, index(t, 2, 0, 1), s),
    "index_add": lambda t, s: torch.index_add(s, 0, index(t, 2, 0, 1), s * 2, out=t),
    "index_copy_": lambda t, s: t.index_copy_(0, index(t, 2, 0, 1), s),
    "index_reduce_": lambda t, s: t.index_reduce_(0, index(t, 2, 0, 1), s, "amax"),
    "index_put_": lambda t, s: t.index_put_((index(t, 0, 1), index(t, 1, 2)), s[0, :2]),
    "accumulating index_put_": lambda t, s: t.index_put_((index(t, 0, 1), index(t, 2, 2)), s[0, :2], accumulate=True),
    "index_put_ by a mask": lambda t, s: t.index_put_((mask(t),), s[0, 1]),
    "index_fill_": lambda t, s: t.index_fill_(0, index(t, 1), s[0, 1]),
    "masked_fill_": lambda t, s: t.masked_fill_(mask(t), s[0, 1]),
    "put_": lambda t, s: t.put_(index(t, 5, 2), s[0, :2]),
    "scatter_": lambda t, s: t.scatter_(0, index(t, [2, 0, 1, 1]), s),
    "scatter_add_": lambda t, s: t.scatter_add_(0, index(t, [2, 0, 1, 1]), s),
    "scatter_reduce_": lambda t, s: t.scatter_reduce_(0, index(t, [2, 0, 1, 1]), s, "prod"),
    "gather": lambda t, s: torch.gather(s, 0, mask(t).long(), out=t),
    "index_select": lambda t, s: torch.index_select(s, 0, index(t, 2, 0, 1), out=t),
    "cat": lambda t, s: torch.cat([s[:1], s[1:]], out=t),
    "cumsum": lambda t, s: torch.cumsum(s, 0, out=t),
    "logcumsumexp": lambda t, s: torch.logcumsumexp(s, 0, out=t),
    "mvlgamma": lambda t, s: torch.mvlgamma(s, 1, out=t),
    "sort": lambda t, s: torch.sort(s, out=(t, mask(t).long())),
    "addmm": lambda t, s: torch.addmm(s, s[:, :3] * 2, s * 2, out=t),
    "sum": lambda t, s: torch.sum(torch.stack([s, s]), 0, out=t),
    "amax": lambda t, s: torch.amax(torch.stack([s, -s]), 0, out=t),
    "triu_": lambda t, s: t.triu_(-1),
    "threshold": lambda t, s: torch.threshold(s * 2, 0.1, 5, out=t),
    "bmm": lambda t, s: torch.bmm(s[:, None] * 2, torch.stack([s.t() @ s] * 3), out=t[:, None]),
    "max of all": lambda t, s: torch.max(s, out=t[1, 1]),
}

LAYOUTS = {
    "the same": lambda x: (x[:3], x[:3]),
    "shifted": lambda x: (x[:3], x.view(-1)[1:13].view(3, 4)),
    "expanded": lambda x: (x[:1].expand(3, 4), x[3:]),
}


def outcome(write, x):
    try:
        write(x)
    except RuntimeError as error:
        assert "single memory location" in str(error)
        return "refused", x
    return "written", x


@pytest.mark.filterwarnings("ignore:Use of .* on expanded tensors", "ignore:index_reduce")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", WRITES)
def test_shared_memory_is_refused_or_written_as_on_the_cpu(name, layout):
    def write(x):
        WRITES[name](*LAYOUTS[layout](x))

    x = torch.randn(6, 4)
    actual, expected = outcome(write, x.to("tpu")), outcome(write, x.clone())
    assert actual[0] == expected[0]
    if actual[0] == "written":
        assert_close(actual[1], expected[1])


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.index_put_((x,), x + 1),
        lambda x: x.scatter_(0, x, 1),
        lambda x: x.index_fill_(0, x[:2], 1),
        lambda x: x.put_(x, x + 1),
        lambda x: torch.take(x + 1, x, out=x),
    ],
)
def test_an_index_in_the_target_is_refused(write):
    x = torch.tensor([2, 0, 1])
    assert outcome(write, x.to("tpu"))[0] == outcome(write, x)[0] == "refused"


def test_a_mask_may_clear_itself():
    def clear(flags):
        flags[flags] = False
        return flags

    assert_matches_cpu(clear, torch.tensor([True, False, True]))


def test_an_op_that_runs_on_the_cpu_still_sees_shared_memory():
    def write(x):
        torch.special.airy_ai(x[1:], out=x[:-1])

    x = torch.randn(4)
    assert outcome(write, x.to("tpu"))[0] == outcome(write, x)[0] == "refused"
    assert torch.tpu.stats()["fallbacks"]
    torch.tpu.reset_stats()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[1:, ::2].t(),
        lambda x: x[0, 0],
        lambda x: x[:0],
        lambda x: x.new_empty(0),
        lambda x: torch.view_as_complex(x.view(3, 2, 2)).conj(),
    ],
)
def test_a_lazy_clone_and_its_source_go_their_own_ways(view, mode):
    def program(x):
        source = view(x * 2)
        first, second = source._lazy_clone(), source._lazy_clone()
        third = first._lazy_clone()
        first.add_(1)
        source.mul_(3)
        return source, first, second, third, second.storage_offset()

    assert_matches_cpu(program, torch.randn(3, 4))


def test_a_lazy_clone_copies_nothing_and_has_a_gradient():
    x = torch.randn(3, 4).to("tpu").requires_grad_()
    with counting() as counts:
        assert_close(x._lazy_clone().cpu(), x.cpu())
    assert counts["launches"] == 0
    assert_matches_cpu(lambda x: torch.autograd.grad(x._lazy_clone().square().sum(), x), x)


def test_a_copy_on_write_tensor_of_the_cpu_is_uploaded_and_downloaded_to():
    source = torch.randn(3, 4)
    before, clone = source.clone(), source._lazy_clone()
    uploaded = clone.to("tpu")
    assert torch._C._is_cow_tensor(clone)
    clone.copy_(uploaded * 2)
    assert_close((source, clone), (before, before * 2))
