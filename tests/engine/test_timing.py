"""Work that a script times is computed, although nothing reads it. An ordinary step is left as it is."""

import contextlib
import timeit
import warnings

import pytest
import torch
from chipless import compiled_programs
from helpers import assert_close, counting
from torch import nn
from torch.utils.benchmark import Timer

pytestmark = pytest.mark.filterwarnings("error:most of the work")


def matrix(size=16):
    return (torch.randn(size, size) / size).to("tpu")


def layers():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)).to("tpu")


def products_in(programs):
    return [text.count("stablehlo.dot_general") + text.count("stablehlo.convolution") for text in programs]


def dropped():
    a = matrix()
    return lambda: (a @ a) is None


def overwritten():
    a = matrix()
    return lambda: a @ a


def kept():
    a, results = matrix(), []
    return lambda: results.append(a @ a)


def accumulated():
    a, total = matrix(), matrix()
    return lambda: total.add_(a @ a)


def written_out():
    a, out = matrix(), matrix()
    return lambda: torch.mm(a, a, out=out)


def elementwise():
    a = matrix()
    return lambda: a.sin() * 2


def drawn():
    return lambda: torch.randn(16, device="tpu") is None


def without_gradients():
    model, x = layers(), matrix()
    return torch.no_grad()(lambda: model(x))


def with_a_graph():
    model, x = layers(), matrix()
    return lambda: model(x)


def on_new_batches():
    model = layers()
    return torch.no_grad()(lambda: model(matrix()))


def with_dropout():
    model, x = nn.Sequential(nn.Dropout(), layers()), matrix()
    return torch.no_grad()(lambda: model(x))


def with_running_statistics():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 16)).to("tpu")
    x = matrix()
    return torch.no_grad()(lambda: model(x))


def three_projections():
    heads, x = [nn.Linear(16, 16).to("tpu") for _ in range(3)], matrix()
    return torch.no_grad()(lambda: torch.stack([head(x) for head in heads]))


def compiled():
    function, a = torch.compile(lambda x: (x @ x).relu(), backend="tpu"), matrix()
    return lambda: function(a)


def gradients_dropped():
    model, x = layers(), matrix()
    return lambda: (model(x).sum().backward(), model.zero_grad())


def gradients_zeroed_first():
    model, x = layers(), matrix()
    return lambda: (model.zero_grad(), model(x).sum().backward())


def gradients_discarded():
    model, x = layers(), matrix()
    return lambda: torch.autograd.grad(model(x).sum(), list(model.parameters())) is None


def compiled_gradients_dropped():
    model, x = torch.compile(layers(), backend="tpu"), matrix()
    return lambda: (model(x).sum().backward(), model.zero_grad())


# With the products of one turn.
TURNS = {
    dropped: 1,
    overwritten: 1,
    kept: 1,
    accumulated: 1,
    written_out: 1,
    elementwise: 0,
    drawn: 0,
    without_gradients: 3,
    with_a_graph: 3,
    on_new_batches: 3,
    with_dropout: 3,
    with_running_statistics: 2,
    three_projections: 3,
    compiled: 1,
    gradients_dropped: 8,
    gradients_zeroed_first: 8,
    gradients_discarded: 8,
    compiled_gradients_dropped: 8,
}


def launches_of(turn, turns, wait=torch.tpu.synchronize):
    with counting() as added:
        for _ in range(turns):
            _held = turn()
        wait()
    return added["launches"]


@pytest.mark.parametrize("make", TURNS, ids=lambda make: make.__name__)
def test_each_turn_is_a_launch_of_all_its_products(make):
    turn = make()
    launches_of(turn, 1)
    with compiled_programs() as programs:
        assert [launches_of(turn, turns) for turns in (1, 2, 3, 20)] == [1, 2, 3, 20]
    assert set(products_in(programs)) == {TURNS[make]}


@pytest.mark.parametrize("make", [dropped, accumulated, drawn, without_gradients], ids=lambda make: make.__name__)
def test_a_long_loop_runs_the_program_of_its_warm_up(make):
    turn = make()
    launches_of(turn, 3)
    with counting() as added:
        assert launches_of(turn, 1500) == 1500
    assert added["compiles"] == 0


def timed_event():
    event = torch.tpu.Event(enable_timing=True)
    event.record()
    event.synchronize()


WAITS = {
    "accelerator": torch.accelerator.synchronize,
    "stream": lambda: torch.tpu.current_stream().synchronize(),
    "event": timed_event,
}


@pytest.mark.parametrize("wait", WAITS)
def test_every_wait_computes_what_was_dropped(wait):
    turn = dropped()
    assert [launches_of(turn, turns, WAITS[wait]) for turns in (1, 9)] == [1, 9]


def test_events_around_each_turn():
    turn = dropped()
    pairs = [[torch.tpu.Event(enable_timing=True) for _ in range(2)] for _ in range(5)]
    with counting() as added:
        for start, end in pairs:
            start.record()
            turn()
            end.record()
        torch.tpu.synchronize()
    assert added["launches"] == 5
    assert all(start.elapsed_time(end) > 0 for start, end in pairs)


def test_a_loop_that_ends_in_a_read_of_its_last_result():
    a = matrix()
    with counting() as added:
        for _ in range(10):
            y = a @ a
        assert_close(y.sum().item(), (a.cpu() @ a.cpu()).sum().item())
    assert added["launches"] == 10 + 1


def test_the_values_of_a_timed_loop():
    a, total, results = matrix(), torch.zeros(16, 16, device="tpu"), []
    for _ in range(10):
        total += a @ a
        results.append(a @ a)
    assert_close(total.cpu(), 10 * (a.cpu() @ a.cpu()))
    assert_close(torch.stack(results).cpu(), (a.cpu() @ a.cpu()).expand(10, -1, -1))


def test_loops_in_a_row_and_in_each_other():
    a, b = matrix(), matrix(24)

    def turn():
        for _ in range(6):
            a @ a
        for _ in range(5):
            b @ b

    assert [launches_of(turn, turns) for turns in (1, 3)] == [11, 33]


def test_a_loop_of_backward_passes_alone():
    model = layers()
    loss = model(matrix()).sum()
    assert launches_of(lambda: torch.autograd.grad(loss, list(model.parameters()), retain_graph=True), 8) == 8


def test_a_dropped_backward_pass_gives_the_gradients_of_a_convolution():
    model, x = nn.Sequential(nn.Conv1d(2, 2, 3), nn.Conv1d(2, 2, 3)).to("tpu"), torch.randn(1, 2, 9).to("tpu")
    with compiled_programs() as programs:
        launches_of(lambda: (model(x).sum().backward(), model.zero_grad()), 3)
    assert set(products_in(programs)) == {5}


def test_timers():
    a = matrix()
    with counting() as added:
        Timer("a @ a", globals={"a": a}).timeit(50)
    assert added["launches"] == 2 + 50
    with counting() as added:
        timeit.timeit(lambda: (a @ a, torch.tpu.synchronize()), number=7)
    assert added["launches"] == 7


@pytest.mark.parametrize("method", ["blocked_autorange", "adaptive_autorange"])
def test_a_timer_that_chooses_its_turns(method):
    turns = []
    timer = Timer("turns.append(a @ a is None)", globals={"a": matrix(), "turns": turns})
    limits = {"max_run_time": 0.05} if method == "adaptive_autorange" else {}
    with counting() as added:
        getattr(timer, method)(min_run_time=0.01, **limits)
    assert added["launches"] == len(turns)


def test_strict_mode():
    turn = dropped()
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.STRICT):
        assert launches_of(turn, 9) == 9


def test_a_model_that_reads_its_mask_before_each_turn():
    mask, a = matrix(2), matrix(400)

    def turn():
        assert mask.isfinite().all()
        a @ a

    with compiled_programs() as programs:
        assert launches_of(turn, 4) == 4 + 1
    # The check alone, the check with the product before it, and the last product.
    assert sorted(products_in(programs)) == [0, 1, 1]


def test_a_recurrence_that_prepares_its_weight_at_each_turn_is_one_launch():
    weight, start = matrix(), matrix()[:1]

    def step():
        x = start
        for _ in range(20):
            x = x @ (weight.round() * 2 + 1).tanh().neg().exp()
        return x

    assert launches_of(step, 1) == 1


def test_work_that_may_or_may_not_be_timed_is_warned_of_once_at_its_line():
    x, weight = matrix(256), matrix(256)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.tpu.synchronize()
            for _ in range(10):
                x = x + 1
                line = (x @ weight, (lambda: None).__code__.co_firstlineno)[1]
            torch.tpu.synchronize()
    assert [str(warning.message).rsplit(" at ", 1)[1] for warning in warned] == [f"{__file__}:{line}"]


class WithDeadOps(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head, self.unused = nn.Linear(16, 16), nn.Linear(16, 256), nn.Linear(16, 64)

    def forward(self, x):
        self.unused(x)
        for _ in range(6):
            x = self.cell(x).tanh() * self.cell.bias.sigmoid()
            logits = self.head(x)
        return logits


@pytest.mark.parametrize("wait", [torch.tpu.synchronize, timed_event], ids=["synchronize", "event"])
@pytest.mark.parametrize("kind", ["inference", "optimizer", "by hand"])
def test_an_ordinary_step_with_dead_ops_is_the_same_launch_with_a_clock(kind, wait):
    model, x = WithDeadOps().to("tpu"), matrix()
    optimizer = torch.optim.SGD(model.cell.parameters(), 0.1)

    def step():
        with torch.no_grad() if kind == "inference" else contextlib.nullcontext():
            loss = model(x).mean()
        if kind != "inference":
            loss.backward()
        if kind == "optimizer":
            optimizer.step()
        elif kind == "by hand":
            model.cell.weight.data -= model.cell.weight.grad
        model.zero_grad()
        return loss

    with compiled_programs() as unclocked:
        step().item()
    with compiled_programs() as clocked:
        assert [launches_of(step, 1, wait) for _ in range(3)] == [1, 1, 1]
    assert clocked == unclocked
    assert kind != "inference" or products_in(clocked) == [7]


def test_what_is_dropped_after_a_read_is_not_computed():
    a = matrix()

    def step():
        (a @ a).sum().item()
        a.softmax(0)

    assert launches_of(step, 1) == 1


def test_weights_that_a_checkpoint_overwrites_are_not_drawn():
    torch.tpu.synchronize()
    state = nn.Sequential(*(nn.Linear(16, 16) for _ in range(8))).state_dict()
    with counting() as added:
        model = nn.Sequential(*(nn.Linear(16, 16, device="tpu") for _ in range(8)))
        model.load_state_dict(state)
        with torch.no_grad():
            model(matrix()).cpu()
    assert added["launches"] == 1
