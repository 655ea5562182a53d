"""Changing sizes share padded programs. Padding holds NaN or -1, so a missing mask changes a result."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from chipless import compile_for_v5e, compiled_programs
from helpers import assert_close, counting, on, without_warm_up
from torch import nn
from torch_features import needs

from torchtpu import _C

LENGTHS = (17, 19, 21, 23, 25, 27)  # Those from the third on share a bucket.


@pytest.fixture(autouse=True)
def nothing_learned():
    _C.forget_programs()


def with_gradient(function):
    def both(x):
        y = function(x.requires_grad_())
        return y.detach(), torch.autograd.grad(y.sin().sum(), x)[0]

    return both


def written(x):
    y = x.new_zeros(3, 2 * x.size(1), 4)
    y[:, : x.size(1)] = x
    return y


def kernel(x, *shape):
    return x[:, :4].flatten()[: torch.Size(shape).numel()].view(shape)


def recurrent(x):
    return torch.rnn_tanh(x, x[None, :, 0], [x[0, :4] / 4, x[1, :4] / 4], False, 1, 0, False, False, True)


# Each takes a tensor of shape [3, length, 4].
CASES = {
    "pointwise": lambda x: x.exp() * x[:, :1],
    "sum": lambda x: (x.sum(1), x.mean(), x.var(1), x.prod(1)),
    "extremes": lambda x: (x.amax(1), x.argmin(1), x.argmax(), (x > 9).any(), (x < 9).all()),
    "softmax": with_gradient(lambda x: x.log_softmax(1)),
    "products": with_gradient(lambda x: x @ x.mT @ x / 100),
    "attention": with_gradient(lambda x: F.scaled_dot_product_attention(*[x[None]] * 3, is_causal=True)),
    "merge outer": lambda x: x.reshape(-1, 4) + 1,
    "merge inner": lambda x: x.reshape(3, -1) + 1,
    "merge all": lambda x: (x.flatten() + 1).view(4, -1, 3) * 2,
    "slices": with_gradient(lambda x: x[:, 2:-2] * x[:, 4:]),
    "steps": lambda x: x[:, ::2] + 1,
    "tail": lambda x: x[:, -3:] + 1,
    "write": written,
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(5, 1),
    "cat": lambda x: torch.cat([x, x[:, :2], -x], 1),
    "cat across": lambda x: torch.cat([x, -x], 2),
    "pad": lambda x: F.pad(x, (1, 0, 2, 3), value=7),
    "crop": lambda x: F.pad(x, (0, 0, -2, -3)),
    "scan": lambda x: (x.cumsum(1), x.cumsum(2)),
    "triangle": lambda x: (x @ x.mT).tril(),
    "gather": with_gradient(lambda x: x.gather(1, (x.abs() * 3).long().clamp(max=4))),
    "embedding": with_gradient(lambda x: F.embedding((x.abs() * 3).long().clamp(max=2), x[:, 0])),
    "sort": lambda x: (*x.sort(1), x.log().sort(1, descending=True).values, *x.topk(3, 1), x.median(1).values),
    "interpolation": with_gradient(lambda x: F.interpolate(x.mT, scale_factor=2)),
    "greatest of windows": with_gradient(lambda x: F.max_pool2d(x[None], 3, 2, 1)),
    "window at an offset": lambda x: torch.cat([x.narrow(1, start, x.size(1) - 4) for start in (0, 3)]),
    "sort across": lambda x: (x.sort(2).values, x.topk(2).values),
    "loss": with_gradient(lambda x: F.cross_entropy(x.reshape(-1, 4), (x[..., 0] > 0).long().flatten())),
    "norms": with_gradient(lambda x: F.layer_norm(F.batch_norm(x.mT, None, None, training=True).mT, (4,))),
    "convolution": with_gradient(lambda x: F.conv1d(x.mT, kernel(x, 2, 4, 3), padding=1)),
    "convolution of a batch": with_gradient(lambda x: F.conv1d(x.transpose(0, 1), kernel(x, 3, 1, 2), groups=3)),
    "pooling": with_gradient(lambda x: F.avg_pool1d(x.mT, 3, 1, 1)),
    "pooling of a batch": with_gradient(lambda x: F.max_pool2d(x.transpose(0, 1)[:, None], 2)),
    "loop": lambda x: torch.linalg.lu_factor(x.transpose(0, 1)),
    "loop along the length": recurrent,
    "division": lambda x: 100 // ((x.abs() * 3).long() + 1),
    "complex": lambda x: torch.fft.fft(x).sum(1),
}


def run_case(function, lengths):
    """Gives the compiles that each length took."""
    compiles = []
    for length in lengths:
        x = torch.randn(3, length, 4)
        with counting() as counts:
            actual = function(on("tpu", x))
            assert_close(actual, function(x), rtol=1e-4, atol=1e-4)
        compiles.append(counts["compiles"])
    return compiles


@pytest.mark.parametrize("name", CASES)
def test_a_bucket_shares_one_program(name):
    assert run_case(CASES[name], LENGTHS)[3:] == [0, 0, 0]


@pytest.mark.libtpu
@pytest.mark.parametrize("name", CASES)
def test_a_buckets_program_compiles_for_a_v5e(name):
    with compiled_programs() as programs:
        run_case(CASES[name], LENGTHS)
    assert compile_for_v5e(programs[-1]) > 0


@pytest.mark.parametrize("name", CASES)
def test_sizes_at_and_across_the_bounds(name):
    run_case(CASES[name], (9, 14, 16, 17, 32, 33, 6, 48))


def test_what_has_no_rule_compiles_for_the_exact_shape():
    assert all(run_case(lambda x: torch.fft.fft(x, dim=1), LENGTHS))


def test_a_loop_that_takes_its_length_from_data_compiles_for_the_exact_shape():
    assert all(run_case(lambda x: torch.special.hermite_polynomial_h(x, (x > 0) * 3.0), LENGTHS[:4]))


def test_sizes_that_depend_on_data_share_programs():
    compiles = []
    for count in LENGTHS:
        x = torch.randperm(100).float()
        with counting() as counts:
            assert_close((lambda x, count: (x[x < count] * 2).cumsum(0))(x.tpu(), count), (x[x < count] * 2).cumsum(0))
        compiles.append(counts["compiles"])
    assert compiles[3:] == [0, 0, 0]


@pytest.mark.parametrize(("most", "lengths"), [(None, LENGTHS), (300, (21, 9, 300, 130))])
def test_a_hint_spares_the_learning(most, lengths):
    def marked(x):
        torch.tpu.mark_dynamic(x, 1, max=most)
        return x[:, 1:].reshape(-1, 4).softmax(0)

    assert sum(run_case(marked, lengths)) == 1
    with pytest.raises(ValueError, match="expected max to be between the size 5"):
        torch.tpu.mark_dynamic(torch.ones(5), 0, max=4)


@pytest.mark.parametrize("size", range(2, 8))
def test_a_hint_that_equals_the_size_of_a_launchs_own_arrays(size):
    table = torch.randn(50, 9)
    moved = table.tpu()
    with counting() as counts:
        for length in (size, 8):
            ids = torch.randint(50, (length, 1))
            torch.tpu.mark_dynamic(marked := ids.tpu(), 0)
            assert_close((F.embedding(marked, moved) * 2 + 3) * 0.5 - 1, F.embedding(ids, table) + 0.5)
    assert counts["compiles"] <= 2


def test_a_hint_that_equals_the_size_of_a_report_of_several_checks():
    table, ids = torch.randn(50, 9), torch.randint(50, (4, 1))
    torch.tpu.mark_dynamic(marked := ids.tpu(), 0)
    moved = table.tpu()
    assert_close(F.embedding(marked, moved) + moved[marked], 2 * table[ids])


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint32])
@pytest.mark.parametrize("ends_in_a_check", [False, True])
def test_a_hint_on_an_array_that_looks_like_a_launchs_own(dtype, ends_in_a_check):
    def function(x, ids):
        scaled = x * ids.float()[:, None]
        return x[ids.long()] + scaled if ends_in_a_check else scaled.argmax(1)

    for length in (2, 5, 7, 2):
        x, ids = torch.randn(length, 3), torch.randint(2, (length,)).to(dtype)
        torch.tpu.mark_dynamic(marked := x.tpu(), 0)
        assert_close(function(marked, ids.tpu()), function(x, ids))


@pytest.mark.parametrize("way", ["automatic", "dynamic", "bounded"])
def test_compiled_graphs_share_programs(way):
    torch.compiler.reset()
    layer = nn.Linear(4, 4)
    compiled = torch.compile(
        lambda x, w: F.linear(x, w).softmax(1).square().mean(), dynamic=True if way == "dynamic" else None
    )
    weight = on("tpu", layer.weight)
    with counting() as counts:
        for length in (*LENGTHS, *(60, 9) * (way == "bounded")):
            x = torch.randn(3, length, 4)
            moved = x.tpu()
            if way == "bounded":
                torch._dynamo.mark_dynamic(moved, 1, min=2, max=100)
            expected = torch.autograd.grad(layer(x).softmax(1).square().mean(), layer.weight)
            assert_close(torch.autograd.grad(compiled(moved, weight), weight), expected)
    assert counts["compiles"] <= 2


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x.quantile(0.3, 0), marks=needs(torch.__version__ >= (2, 12), "symbolic quantile")),
        lambda x: x.softmax(0) if len(x) < 50_000 else x,
    ],
    ids=["an op's check", "a branch"],
)
def test_a_limit_that_tracing_finds_is_no_size_to_pad_to(function):
    torch.compiler.reset()
    x = torch.randn(5)
    with compiled_programs() as programs:
        assert_close(torch.compile(function, dynamic=True)(x.tpu()), function(x))
    assert max(int(size) for size in re.findall(r"(\d+)x", "".join(programs))) <= 64


@pytest.mark.parametrize("target", [pytest.param("cpu", marks=pytest.mark.cpu_plugin), "v5e-1"])
def test_a_rehearsal_pads_as_a_live_run_does(target):
    with torch.tpu.rehearse(target) as report:
        for length in LENGTHS:
            torch.ones(length, 128).tpu().softmax(0).cpu()
    assert [program.launches for program in report.programs] == [1, 1, 4]


def test_generate_with_a_growing_cache():
    model = small_llama().eval()
    moved, compiles = copy.deepcopy(model).tpu(), []
    for length, count in ((7, 150), (11, 9), (13, 9), (12, 9)):
        ids, options = torch.randint(3, 300, (1, length)), {"min_new_tokens": count, "max_new_tokens": count}
        with counting() as counts:
            assert_close(moved.generate(ids.tpu(), **options), model.generate(ids, **options))
        compiles.append(counts["compiles"])
    assert compiles[0] <= 25
    assert compiles[-1] == 0


def test_a_text_that_grows_without_a_read_is_padded_too():
    layers = (torch.nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True) for _ in range(4))
    model = torch.nn.Sequential(torch.nn.Embedding(30, 8), *layers, torch.nn.Linear(8, 30)).requires_grad_(False)

    def write(model, ids):
        for _ in range(25):
            ids = torch.cat([ids, model(ids)[:, -1:].argmax(-1)], 1)
        return ids.cpu()

    ids = torch.randint(30, (1, 35))
    with without_warm_up(), counting() as counts:
        assert_close(write(copy.deepcopy(model).tpu(), ids.tpu()), write(model, ids))
    assert counts["launches"] >= 20 and counts["compiles"] + counts["loads"] <= 5


def test_random_numbers_are_those_of_the_exact_shape():
    def draw(mode):
        with torch.tpu.set_eager_mode(mode):
            torch.manual_seed(1)
            return [F.dropout(torch.ones(3, length, 4, device="tpu")).cpu() for length in LENGTHS]

    assert_close(draw(torch.tpu.EagerMode.FUSED), draw(torch.tpu.EagerMode.STRICT))


def test_an_index_is_checked_against_the_true_size():
    def look_up(length, last):
        return torch.arange(float(length)).tpu()[torch.tensor([*range(length - 1), last]).tpu()].cpu()

    for length in LENGTHS:
        assert_close(look_up(length, length - 1), torch.arange(float(length)))
    with pytest.raises(IndexError, match="26"):
        look_up(26, 26)


@pytest.mark.two_devices
def test_padded_tensors_serve_any_later_use():
    kept = []
    for length in LENGTHS:
        x = torch.randn(length, 4)
        kept.append((x.tpu() + 1, x + 1))
        torch.tpu.synchronize()
    actual, expected = kept[-1]
    assert_close(actual.to("tpu:1"), expected)
    assert_close(actual.add_(1).sort(0).values, expected.add_(1).sort(0).values)
    assert_close(torch.cat([x for x, _ in kept]), torch.cat([x for _, x in kept]))


def test_two_shapes_are_never_padded_and_a_size_that_settles_gets_an_exact_program():
    def shapes_compiled(lengths):
        with compiled_programs() as programs:
            for length in lengths:
                torch.ones(length).tpu().exp().cpu()
        return [int(program.partition("tensor<")[2].partition("x")[0]) for program in programs]

    assert shapes_compiled([20, 20, 11, 20, 11]) == [20, 11]
    assert shapes_compiled([20, 11, *[21] * 150]) == [20, 11, 32, 21]


def train_on_both(model, batches, loss_of):
    """Gives the compiles on the device."""
    models = model, copy.deepcopy(model).tpu()
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in models]
    with counting() as counts:
        for batch in batches:
            losses = []
            for each, optimizer, device in zip(models, optimizers, ("cpu", "tpu"), strict=True):
                losses.append(loss_of(each, *on(device, batch)))
                losses[-1].backward()
                optimizer.step()
                optimizer.zero_grad()
            assert_close(losses[1].item(), losses[0].item(), rtol=1e-4, atol=1e-5)
    assert_close(models[1].state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)
    return counts["compiles"]


def small_llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=300, **sizes))


@pytest.mark.long
def test_a_transformer_trains_over_sixty_lengths():
    batches = []
    for length in (9 + torch.randperm(242)[:60]).tolist():
        mask = torch.arange(length) < torch.tensor([length, length - 3, 5])[:, None]
        batches.append((torch.randint(300, (3, length)), mask.long()))
    with compiled_programs() as programs:
        train_on_both(small_llama(), batches, lambda net, ids, mask: net(ids, mask, labels=ids, use_cache=False).loss)
    assert len(programs) <= 40
    assert sum(program.count("stablehlo.") > 50 for program in programs) <= 16


def test_batch_norm_trains_over_forty_batch_sizes():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 5)
    batches = [(torch.randn(size, 3, 8, 8), torch.randint(5, (size,))) for size in (2 + torch.randperm(40)).tolist()]
    assert train_on_both(nn.Sequential(*layers), batches, lambda net, x, y: F.cross_entropy(net(x), y)) <= 16
