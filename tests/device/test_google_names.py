"""The names that scripts for Google's torch_tpu use. Those for several ranks are tested in tests/distributed/."""

import dataclasses
import functools
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from chipless import compiled_programs, recording_for
from helpers import assert_close, counting, on

from torchtpu.tpu import _left_out
from torchtpu.tpu._devices import DeviceProperties

ops, Version = torch.tpu.ops, torch.tpu.TpuVersion
GIB = 1 << 30


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    return (lambda function: function) if request.param == "eager" else functools.partial(torch.compile, fullgraph=True)


def with_gradients(function, *inputs):
    result = function(*inputs)
    return result, torch.autograd.grad(result.sin().sum(), [x for x in inputs if x.requires_grad])


@pytest.mark.parametrize(("rank", "batch"), [(1, (2,)), (1, ()), (2, (2,)), (3, ())])
def test_max_pooling_and_its_gradient(run, rank, batch):
    x = torch.randn(*batch, 2, *(8, 7, 6)[:rank], requires_grad=True)
    window = [3] * rank, [2] * rank, [1] * rank, [2, 1, 1][:rank], True
    pooled = getattr(F, f"max_pool{rank}d")(x, *window)
    gradient = torch.randn_like(pooled)
    forward, backward = (getattr(ops, f"max_pool{rank}d{suffix}") for suffix in ("", "_backward"))
    both = run(lambda x, gradient: (forward(x, *window), backward(gradient, x, *window)))
    assert_close(both(x.detach().tpu(), gradient.tpu()), (pooled, *torch.autograd.grad(pooled, x, gradient)))


def test_a_barrier_is_in_the_one_program_and_changes_no_value_or_gradient(run):
    def function(barrier, x, counts):
        y, nothing, counts, constant = barrier([x.T.exp(), x[:0], counts, x.detach()])
        assert not constant.requires_grad
        return y * counts + nothing.sum() + constant.T

    inputs = torch.randn(2, 3, requires_grad=True), torch.arange(2)
    moved = on("tpu", inputs)
    with compiled_programs() as programs, counting() as counts:
        actual = with_gradients(run(lambda *inputs: function(ops.optimization_barrier, *inputs)), *moved)
        torch.tpu.synchronize()
    assert_close(actual, with_gradients(functools.partial(function, list), *inputs))
    assert counts["launches"] == 1 and "".join(programs).count("optimization_barrier") >= 2


def test_a_barrier_keeps_strides_and_leaves_its_inputs_alone():
    x = torch.arange(6.0, device="tpu").view(2, 3).T
    y, z = ops.optimization_barrier((x, x))
    y += 1
    assert y.stride() == x.stride() and ops.optimization_barrier([]) == []
    assert_close((y, z), (x + 1, x))
    with pytest.raises(ValueError, match="expected one tpu device"):
        ops.optimization_barrier([x, x.cpu()])


def test_the_ragged_products(run):
    a, b, gradient, sizes = torch.randn(7, 3), torch.randn(3, 3, 4), torch.randn(7, 4), torch.tensor([2, 0, 5])

    def both(a, b, gradient, sizes, out):
        return ops.ragged_dot(a, b, sizes, out=out), ops.ragged_dot_weight_grad(a, gradient, sizes)

    out = torch.empty(7, 4, device="tpu")
    product, weight_grad = run(both)(*on("tpu", (a, b, gradient, sizes)), out)
    groups = list(zip(a.split([2, 0, 5]), b, gradient.split([2, 0, 5]), strict=True))
    assert product is out
    assert_close(out, torch.cat([rows @ matrix for rows, matrix, _ in groups]))
    assert_close(weight_grad, torch.stack([rows.T @ part for rows, _, part in groups]))


@pytest.mark.parametrize(
    ("options", "is_visible"),
    [
        ({"block_q": 128}, torch.ones(6, 6).tril()),
        ({"is_causal": False}, torch.ones(6, 6)),
        ({"is_causal": False, "local_window_size": 2}, torch.ones(6, 6).tril().triu(-2)),
    ],
    ids=["causal", "full", "window"],
)
def test_splash_attention(run, options, is_visible):
    def reference(q, k, v):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return (q @ k.mT * 0.3 + is_visible.log()).softmax(-1) @ v

    inputs = [torch.randn(1, heads, 6, 8, requires_grad=True) for heads in (4, 2, 2)]
    attend = run(lambda q, k, v: ops.splash_sdpa(q, k, v, scale=0.3, enable_gqa=True, **options))
    assert_close(with_gradients(attend, *on("tpu", inputs)), with_gradients(reference, *inputs))
    with pytest.raises(TypeError, match="segment_ids"):
        ops.splash_sdpa(*inputs, segment_ids=None)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_jagged_padding_comes_and_goes(run, is_transposed):
    def function(nested):
        padded = ops.align_jagged_to_multiple(nested, 4, 7.0)
        return padded, ops.strip_jagged_padding(padded * 2, 5)

    values = torch.randn(5, 2, 3)
    moved = values.tpu().requires_grad_()
    nested = torch.nested.nested_tensor_from_jagged(moved, torch.tensor([0, 2, 5], device="tpu"))
    turned = (lambda x, dim=0: x.transpose(dim, dim + 1)) if is_transposed else (lambda x, dim=0: x)
    padded, stripped = run(function)(turned(nested, 1))
    assert_close(padded.values(), turned(torch.cat([values, torch.full((3, 2, 3), 7.0)])))
    assert_close(ops.strip_jagged_padding(padded).values(), turned(values))
    assert_close(stripped.unbind(), [turned(x * 2) for x in values.split([2, 3])])
    stripped.values().sum().backward()
    assert_close(moved.grad, torch.full_like(values, 2))
    assert ops.align_jagged_to_multiple(nested, 5) is nested is ops.strip_jagged_padding(nested)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("v5e-8", (Version.V5E, 1, 16 * GIB, 197 * 10**12, 0, None, (2, 4, 1))),
        ("v5p-16", (Version.V5P, 1, 95 * GIB, 459 * 10**12, 4, 8, (2, 2, 1))),
        ("v6e-1", (Version.V6E, 1, 32 * GIB, 918 * 10**12, 2, 8, (1, 1, 1))),
        ("v7-8", (Version.V7, 2, 96 * GIB, 11535 * 10**11, 2, 16, (2, 2, 1, 2))),
    ],
)
def test_a_rehearsal_gives_its_targets_figures(target, expected):
    with recording_for(target):
        x = torch.tpu.get_device_properties()
        cores = x.sparse_cores_per_device, x.sparse_core_simd_width
        figures = x.version, x.devices_per_chip, x.hbm_bytes_per_device, x.bf16_flops_per_device, *cores, x.topology()
    assert figures == expected
    assert x.bf16_flops_per_device == pytest.approx(x.peak_bf16_flops, rel=1e-3)


def test_a_v8_is_known_by_its_name():
    x = DeviceProperties("TPU8i", "tpu", GIB)
    assert (x.version, x.hbm_bytes_per_chip, x.topology(8)) == (Version.V8I, 309 * 10**9, (4, 1, 1, 2))
    for count in (0, 3, 6):
        with pytest.raises(RuntimeError, match="fill a box"):
            x.topology(count)


@pytest.mark.cpu_plugin
def test_without_a_chip_the_properties_claim_none():
    x = pickle.loads(pickle.dumps(torch.tpu.get_device_properties()))
    assert x == torch.tpu.get_device_properties() and len(dataclasses.fields(x)) == 7
    assert (x.version, x.hbm_bytes_per_device, x.sparse_cores_per_device) == (Version.UNKNOWN, x.total_memory, 0)
    assert math.isnan(1e12 / x.bf16_flops_per_device) and x.topology() == (torch.tpu.device_count(), 1, 1)


def test_named_scopes_are_ranges_and_can_be_compiled():
    @torch.tpu.profiler.named_scope("outer")
    def function(x):
        with torch.tpu.profiler.named_scope("inner/most"):
            return x.sin()

    x = torch.zeros(2, device="tpu")
    with torch.profiler.profile(experimental_config=torch.tpu.profiler.TpuProfilerConfig()) as profile:
        function(x)
    # A range may show on the device too, where it has no parent.
    parents = {event.name: event.cpu_parent.name for event in profile.events() if event.cpu_parent}
    assert (parents["aten::sin"], parents["inner/most"]) == ("inner/most", "outer")
    assert_close(torch.compile(function, fullgraph=True)(x), x)
    with pytest.raises(ValueError, match="expected a name"):
        torch.tpu.profiler.named_scope("a//b")


def test_what_has_no_effect_says_so(tmp_path):
    with pytest.warns(UserWarning, match="no effect"):
        torch.tpu.profiler.TpuProfilerConfig(run_dir=tmp_path)
    with pytest.warns(UserWarning, match="an ordinary stream"):
        stream = torch.tpu.Stream(pinned="sparse")
    assert stream.is_dense and not stream.is_sparse


def test_an_event_is_one_of_pytorch():
    assert issubclass(torch.tpu.Event, torch.Event) and type(torch.tpu.Event()) is torch.Event
    assert isinstance(torch.tpu.Event(), torch.tpu.Event)


@pytest.mark.parametrize("name", _left_out.ADVICE)
def test_a_name_that_is_left_out_says_so(name):
    with pytest.raises(AttributeError, match=r"left out of torchtpu: \w+"):
        functools.reduce(getattr, name.split(".")[1:], torch)
