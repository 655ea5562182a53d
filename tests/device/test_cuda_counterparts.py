"""What scripts ask of torch.cuda, asked of torch.tpu."""

import copy
import importlib
import inspect

import pytest
import torch
from helpers import assert_close, counting
from torch_features import needs_graphs

MODULES = ["amp", "graphs", "memory", "nvtx", "profiler", "random", "streams"]


@pytest.mark.parametrize("name", [*MODULES, "distributed", "ops", "pallas"])
def test_a_submodule_can_be_imported(name):
    assert importlib.import_module(f"torch.tpu.{name}") is getattr(torch.tpu, name)


def named_parameters(function):
    if inspect.isclass(function):
        function = function.__new__ if function.__name__ in ("Event", "Stream") else function.__init__
    parameters = inspect.signature(function).parameters.values()
    return [x.name for x in parameters if x.name not in ("self", "cls") and x.kind != x.VAR_KEYWORD]


@pytest.mark.parametrize("module", [None, *MODULES])
def test_parameters_have_cudas_names(module):
    ours, theirs = (getattr(x, module) if module else x for x in (torch.tpu, torch.cuda))
    names = getattr(theirs, "__all__", ["Event", "Stream"])
    shared = [name for name in names if callable(getattr(ours, name, None)) and name != "OutOfMemoryError"]
    assert shared
    for name in shared:
        expected = named_parameters(getattr(theirs, name))
        assert named_parameters(getattr(ours, name))[: len(expected)] == expected, name


@pytest.mark.parametrize("name", ["utilization", "temperature", "memory_snapshot", "cudart", "sparse"])
def test_what_has_no_counterpart_is_absent(name):
    assert not hasattr(torch.tpu, name)


@pytest.mark.parametrize("way", ["eager", "whole", "broken"])
def test_autocast(way):
    def product(x):
        with torch.tpu.amp.autocast(dtype=torch.bfloat16):
            y = x @ x
            if way == "broken":
                torch._dynamo.graph_break()
            with torch.tpu.amp.autocast(enabled=False):
                return y, x @ x

    x = torch.arange(4.0).view(2, 2)
    low, high = (product if way == "eager" else torch.compile(product, fullgraph=way == "whole"))(x.tpu())
    assert_close(low, (x @ x).bfloat16())
    assert_close(high, x @ x)
    assert torch.tpu.amp.autocast()(torch.mm)(x.tpu(), x.tpu()).dtype == torch.float16


def test_custom_functions_follow_autocast():
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.tpu.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

        @staticmethod
        @torch.tpu.amp.custom_bwd
        def backward(ctx, gradient):
            return gradient * (gradient @ gradient).element_size()

    x = torch.ones(2, 2, dtype=torch.float16, device="tpu", requires_grad=True)
    with torch.tpu.amp.autocast():
        y = Square.apply(x)
        y.sum().backward()
    assert_close(y, torch.full((2, 2), 2.0))
    assert_close(x.grad, torch.full((2, 2), 4.0).half())


def test_the_scaler_skips_a_step_that_overflowed():
    weight = torch.ones(2, device="tpu", requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], lr=0.5), torch.tpu.amp.GradScaler(8.0)
    for factor in (float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 4
    assert_close(weight, torch.full((2,), 0.5))


def test_the_older_names_for_memory():
    x = torch.ones(1000, device="tpu")
    nested = torch.tpu.memory_stats_as_nested_dict()
    assert nested["allocated_bytes"]["all"]["current"] == torch.tpu.memory.memory_allocated() >= 4000
    assert torch.tpu.max_memory_cached() >= torch.tpu.memory_cached() == torch.tpu.memory_reserved()
    del x
    torch.tpu.ipc_collect()
    torch.tpu.reset_max_memory_allocated()
    assert torch.tpu.max_memory_allocated() == torch.tpu.memory_allocated()
    with pytest.raises(torch.tpu.OutOfMemoryError):
        torch.empty(2**50, device="tpu")


def test_a_stream_context():
    side = torch.tpu.Stream(priority=-1)
    assert (side.priority, side.priority) == torch.tpu.Stream.priority_range()
    with torch.tpu.StreamContext(side), torch.tpu.StreamContext(None):
        assert torch.tpu.current_stream() == side
    assert torch.tpu.current_stream() == torch.tpu.default_stream()
    assert isinstance(torch.tpu.stream(side), torch.tpu.StreamContext)


@needs_graphs
def test_a_graph_replays_its_block():
    x, graph, pool = torch.zeros(3, device="tpu"), torch.tpu.TPUGraph(), torch.tpu.graph_pool_handle()
    with torch.tpu.graph(graph, pool=pool, capture_error_mode="thread_local"):
        assert torch.tpu.is_current_stream_capturing()
        y = x.add_(1) * 2
    assert torch.tpu.current_stream() == torch.tpu.default_stream()
    with counting() as counts:
        graph.replay()
        graph.replay()
        assert_close(y, torch.full((3,), 4.0))
    assert counts["launches"] == 2
    assert graph.pool() == pool != torch.tpu.graph_pool_handle()


@needs_graphs
def test_a_graph_draws_anew_from_a_generator():
    generator, graph = torch.Generator("tpu").manual_seed(1), torch.tpu.TPUGraph()
    expected = [torch.rand(3, device="tpu", generator=generator).cpu() for _ in range(2)]
    graph.register_generator_state(generator.manual_seed(1))
    graph.capture_begin()
    x = torch.rand(3, device="tpu", generator=generator)
    graph.capture_end()
    for draw in expected:
        graph.replay()
        assert_close(x, draw)


@needs_graphs
def test_a_graph_whose_block_raised_refuses_to_replay():
    graph = torch.tpu.TPUGraph()
    with pytest.raises(KeyError), torch.tpu.graph(graph):
        raise KeyError
    assert torch.tpu.current_stream() == torch.tpu.default_stream()
    with pytest.raises(RuntimeError, match="its block raised"):
        graph.replay()


def test_a_torch_without_graphs_is_named(monkeypatch):
    monkeypatch.delattr(torch.accelerator, "Graph", raising=False)
    with pytest.raises(RuntimeError, match=r"expected torch 2\.12 or later"):
        torch.tpu.TPUGraph()


def test_graphed_callables_give_the_values_and_gradients():
    layer, x = torch.nn.Linear(3, 3), torch.randn(2, 3)
    sample = (torch.zeros(2, 3, device="tpu"),)
    graphed, tanh = torch.tpu.make_graphed_callables((copy.deepcopy(layer).tpu(), torch.tanh), (sample, sample))
    results = tanh(graphed(x.tpu())).sum(), layer(x).tanh().sum()
    for result in results:
        result.backward()
    assert_close(*results)
    assert_close(graphed.weight.grad, layer.weight.grad)
    with pytest.raises(ValueError, match="expected 2 tuples"):
        torch.tpu.make_graphed_callables((graphed, tanh), (sample,))


def test_ranges_show_in_a_trace():
    nvtx, x = torch.tpu.nvtx, torch.ones(2, device="tpu")
    with torch.profiler.profile() as profile, torch.tpu.profiler.profile():
        assert [nvtx.range_push("outer"), nvtx.range_push("inner")] == [0, 1]
        with nvtx.range("step {}", 3):
            x.sin()
        nvtx.mark("here")
        assert [nvtx.range_pop() for _ in range(3)] == [1, 0, -1]
    # A range may show on the device too, where it has no parent.
    parents = {event.name: event.cpu_parent.name for event in profile.events() if event.cpu_parent}
    chain = ["aten::sin", "step 3", "inner", "outer", "torch.tpu.profiler"]
    assert [parents[name] for name in chain[:-1]] == chain[1:]
    assert parents["here"] == "inner"


def test_ranges_can_be_compiled():
    def whole(x):
        with torch.tpu.nvtx.range("block"), torch.tpu.stream(None):
            torch.tpu.nvtx.mark("here")
            return x + 1

    def broken(x):
        torch.tpu.nvtx.range_push("block")
        x = x + 1
        return x, torch.tpu.nvtx.range_pop()

    x = torch.zeros(2, device="tpu")
    assert_close(torch.compile(whole, fullgraph=True)(x), torch.ones(2))
    assert torch.compile(broken)(x)[1] == 0
