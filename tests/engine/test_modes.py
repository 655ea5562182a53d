"""Where each eager mode cuts, and what makes a new program."""

import threading

import pytest
import torch
from chipless import compiled_programs
from helpers import assert_close, counting, without_warm_up
from torch import nn

EagerMode = torch.tpu.EagerMode


def make_trainer(make_optimizer, width=8):
    model = nn.Sequential(nn.Linear(width, 16), nn.Dropout(0.1), nn.ReLU(), nn.Linear(16, 3)).to("tpu")
    optimizer = make_optimizer(model.parameters())

    def backward():
        loss = nn.functional.cross_entropy(model(torch.randn(4, width).to("tpu")), torch.randint(3, (4,)).to("tpu"))
        loss.backward()
        return loss

    return model, optimizer, backward


def test_launches_in_each_mode(mode):
    x = torch.randn(4, 4).to("tpu")
    with counting() as counts:
        y = (x.t()[1:] * 2).sin()
        torch._foreach_add_([x, y], 1)
        y.cpu()
    assert counts["launches"] == (1 if mode is EagerMode.FUSED else 3)


def test_the_modes_share_one_cache_and_can_be_switched():
    x = torch.randn(7, 13).to("tpu")
    with counting() as counts:
        for mode in EagerMode:
            with torch.tpu.set_eager_mode(mode):
                assert_close(x.cos(), x.cpu().cos())
    assert (counts["compiles"], counts["cache_hits"]) == (1, 2)
    assert torch.tpu.eager_mode is EagerMode.DEFER_AND_FUSE
    with pytest.raises(TypeError, match="EagerMode"):
        torch.tpu.eager_mode = "strict"


def test_what_nobody_holds_is_not_computed():
    x = torch.randn(4).to("tpu")
    with compiled_programs() as programs:
        x.exp().sum()
        _held = x.cos()
        torch.tpu.synchronize()
    assert [("cosine" in program, "exponential" in program) for program in programs] == [(True, False)]


def test_numbers_are_data(mode):
    def step(x, a, b):
        x = (x * a + b).add(x, alpha=float(a)).clamp(max=b + 9).masked_fill(x > a, b)
        return x + torch.arange(b, b + 4, device=x.device) + torch.full_like(x, a)

    x = torch.randn(4)
    step(x.to("tpu"), 0.5, 7).cpu()
    with counting() as counts:
        for a, b in ((0.0, 0), (1.0, 1), (3.0, 3), (-2.5, 2)):
            assert_close(step(x.to("tpu"), a, b), step(x, a, b))
    assert counts["compiles"] == 0


def test_an_offset_is_a_constant_until_it_moves():
    data = torch.randn(41, 3)
    on_device = data.to("tpu")
    with compiled_programs() as programs:
        for i in range(12):
            assert_close(on_device[i : i + 5].sum(0), data[i : i + 5].sum(0))
    assert ["dynamic_slice" in program for program in programs] == [False, True]


OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.01),
    "adamw": lambda p: torch.optim.AdamW(p),
    "adam, one tensor at a time": lambda p: torch.optim.Adam(p, foreach=False),
    "fused adamw": lambda p: torch.optim.AdamW(p, fused=True),
}


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_steady_step_is_one_launch_and_compiles_nothing(make_optimizer):
    model, optimizer, backward = make_trainer(make_optimizer)

    def step(rate, read):
        optimizer.param_groups[0]["lr"] = rate
        loss = backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item() if read else loss

    for _ in range(3):
        step(0.1, read=True)
    with counting() as counts:
        for i, rate in enumerate([0.0, 1.0, 0.9, 0, 1, 0.01, 0.02]):
            kept = step(rate, read=i % 3 == 0)  # noqa: F841
    assert (counts["launches"], counts["compiles"]) == (7, 0)


@pytest.mark.parametrize("options", [{}, {"nesterov": True, "weight_decay": 0.1}, {"foreach": False}])
def test_the_first_step_with_momentum_is_the_same_program_as_the_second(options):
    _, optimizer, backward = make_trainer(lambda p: torch.optim.SGD(p, 0.1, 0.9, **options), width=37 + len(options))
    compiles = []
    for _ in range(3):
        with counting() as counts:
            loss = backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
        compiles.append(counts["compiles"])
    assert compiles[0] > 0 and compiles[1:] == [0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"dampening": 0.5}, {"maximize": True}, {"foreach": False}, {"fused": True}])
def test_momentum_starts_as_the_gradient_to_the_bit(mode, dtype, options):
    grad = torch.tensor([[0.0, -0.0, 1.5], [torch.inf, -torch.inf, -3e-20]], dtype=dtype).T
    weight = torch.ones_like(grad, device="tpu")
    weight.grad = grad.to("tpu")
    optimizer = torch.optim.SGD([weight], 0.5, 0.9, **options)
    optimizer.step()
    buffer = optimizer.state[weight]["momentum_buffer"]
    expected = -grad if options.get("maximize") else grad
    assert torch.equal(buffer.cpu(), expected) and torch.equal(buffer.cpu().signbit(), expected.signbit())
    assert buffer.stride() == grad.stride()
    assert_close(weight, 1 - 0.5 * expected)


def test_accumulating_gradients_cuts_after_each_backward_pass():
    _, _, backward = make_trainer(OPTIMIZERS["sgd"], width=9)
    with counting() as counts:
        for _ in range(20):
            backward()
        torch.tpu.synchronize()
    assert counts["launches"] == 20
    assert counts["compiles"] <= 3


def test_an_updated_tensor_gives_up_its_buffer_unless_it_is_still_held(mode):
    with compiled_programs() as programs:
        x = torch.randn(11, 18 + mode.value).to("tpu")
        expected = x.mul_(2).cpu()
        kept = x.clone()
        x.mul_(2).cpu()
    assert ["tf.aliasing_output" in program for program in programs] == [True, False]
    assert_close((kept, x), (expected, 2 * expected))


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("sizes", [(128, 256, 256), (128, 256, 384), (64, 64, 64), (512, 512, 512)])
def test_a_product_sees_each_update_of_a_weight_that_keeps_its_address(mode, batch, sizes):
    """The CPU plugin has a kernel that does not, and picks it for some of these sizes on an AMD Zen 4."""
    rows, depth, columns = sizes
    x, weight = (torch.randint(-2, 3, batch + shape).float() for shape in ((rows, depth), (depth, columns)))
    x_there, weight_there = x.to("tpu"), weight.to("tpu")
    for _ in range(3):
        assert torch.equal((x_there @ weight_there).cpu(), x @ weight)
        weight.neg_()
        weight_there.neg_()
        torch.tpu.synchronize()


def test_a_loop_with_no_read_is_cut_at_the_same_points():
    def simulate(position, velocity, stiffness):
        for _ in range(6000):
            velocity = velocity - 0.001 * stiffness * position.sin()
            position = position + 0.001 * velocity
        return position, velocity

    start = torch.rand(3, 5, dtype=torch.float64)
    with counting() as counts:
        assert_close(simulate(*(x.to("tpu") for x in start)), simulate(*start))
    assert counts["launches"] > 50
    assert counts["compiles"] <= 8


def test_a_deep_stack_of_layers_is_not_taken_for_a_loop():
    weights = [torch.rand(2).to("tpu") for _ in range(700)]
    x = torch.ones(2).to("tpu")
    with without_warm_up(), counting() as counts:
        for weight in weights:
            x = x * weight + 1
        x.cpu()
    assert counts["launches"] == 1


def test_threads_share_pending_tensors(mode):
    shared = torch.arange(4.0).to("tpu") * 2
    results = {}

    def work(index):
        total = shared
        for _ in range(20):
            total = total + shared
            results[index] = total.sum().item()

    threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == dict.fromkeys(range(3), 21 * 12)


def test_matmul_precision_reaches_the_program():
    x = torch.randn(5, 19).to("tpu")
    with compiled_programs() as programs:
        (x @ x.t()).cpu()
        with torch.tpu.precision(torch.tpu.Precision.DEFAULT):
            (x @ x.t()).cpu()
        torch.set_float32_matmul_precision("high")
        try:
            (x @ x.t()).cpu()
        finally:
            torch.set_float32_matmul_precision("highest")
    for program, level in zip(programs, ("HIGHEST", "DEFAULT", "HIGH"), strict=True):
        assert f"<precision {level}>" in program
