"""Tensors have the CPU's strides, views and aliases."""

import random

import pytest
import torch
from helpers import assert_close, assert_matches_cpu, counting

VIEWS = {
    "row": lambda x: x[1],
    "column": lambda x: x[:, :, 2],
    "window": lambda x: x[1:, 1:3, 2:5],
    "steps": lambda x: x[::2, 1::2, ::4],
    "permuted": lambda x: x.permute(2, 0, 1),
    "merged": lambda x: x.view(12, 6)[3:9],
    "across rows": lambda x: x.view(-1)[5:25].view(4, 5).t(),
    "diagonal": lambda x: x.diagonal(1, 1, 2),
    "scalar": lambda x: x[2, 3, 4],
    "empty": lambda x: x[:, 2:2],
    "irregular": lambda x: x.as_strided((3, 4), (7, 3), 5),
    "as integers": lambda x: x.view(torch.int32)[1],
    "as complex": lambda x: torch.view_as_complex(x.view(3, 4, 3, 2))[:, 1],
    "conjugate": lambda x: torch.view_as_complex(x.view(3, 4, 3, 2)).conj(),
    "negative": lambda x: torch.view_as_complex(x.view(3, 4, 3, 2)).conj().imag,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_write_through_a_view_reaches_its_base_and_its_other_views(view, mode):
    def program(x):
        other = x.transpose(0, 2)
        before = view(x) * 1
        view(x).add_(2)
        return before, view(x), x, other * 1

    assert_matches_cpu(program, torch.randn(3, 4, 6))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.unfold(1, 3, 1),
        lambda x: x[:, :1].expand(4, 5, 6),
        lambda x: x.view(torch.uint8)[1],
        lambda x: x.view(torch.int64),
    ],
)
def test_overlapping_and_retyped_views_read_right(view):
    assert_matches_cpu(lambda x: view(x) + 0, torch.randn(4, 5, 6))


def test_random_strided_views_read_and_write_right():
    choose = random.Random(0)

    def program(x):
        results = []
        for sizes, strides, offset in geometries:
            view = x.as_strided(sizes, strides, offset)
            results.append(view.contiguous() + 0)
            if torch.arange(120).as_strided(sizes, strides, offset).unique().numel() == view.numel():
                view.copy_(results[-1] * 2 + 1)
        return results, x

    geometries = []
    while len(geometries) < 60:
        rank = choose.randint(1, 3)
        sizes, strides = [choose.randint(1, 4) for _ in range(rank)], choose.choices([0, 1, 2, 3, 6, 7, 12, 30], k=rank)
        span = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        if span < 120:
            geometries.append((sizes, strides, choose.randrange(120 - span)))
    assert_matches_cpu(program, torch.arange(120).reshape(4, 5, 6))


def test_parts_written_one_by_one_join_into_a_whole(mode):
    def program(a, b):
        bucket = a.new_empty(32)
        bucket[:12].view(3, 4).copy_(a)
        bucket[12:].view(4, 5).t().copy_(b)
        bucket[10:14] *= 2
        return bucket + 0, bucket[12:].view(4, 5)

    assert_matches_cpu(program, torch.randn(3, 4), torch.randn(5, 4))


def test_one_storage_holds_several_dtypes():
    def program(floats, integers, flags):
        raw = floats.new_zeros(40, dtype=torch.uint8)
        raw[:16].view(torch.float32).copy_(floats)
        raw[16:32].view(torch.int64).copy_(integers)
        raw[33:36].view(torch.bool).copy_(flags)
        return raw + 0, raw[:16].view(torch.float32) + 0

    assert_matches_cpu(program, torch.randn(4), torch.tensor([-5, 2**40]), torch.tensor([True, False, True]))


def test_more_rows_than_a_storage_keeps_apart():
    rows = torch.empty(600, 2, device="tpu")
    for i in range(600):
        rows[i] = torch.tensor([i, -i])
    assert_close(rows, torch.arange(600.0)[:, None] * torch.tensor([1, -1]))


def test_a_clone_keeps_its_values_when_its_source_changes(mode):
    def program(x):
        copy = x.clone()
        x.mul_(2)
        return copy, x

    assert_matches_cpu(program, torch.randn(200, 200))


def test_data_set_and_resize(mode):
    def program(x, y):
        x.data.add_(1)
        window = x.new_empty(0).set_(x.untyped_storage(), 2, (2, 2), (3, 1))
        window.zero_()
        grown = y.clone().resize_(4, 3)
        grown[2:] = 5
        shrunk = y.clone().resize_(2)
        y.data = x
        y[0] = 9
        return x, grown, shrunk, y

    assert_matches_cpu(program, torch.randn(3, 3), torch.randn(2, 3))


def test_a_storage_resized_to_nothing_and_back_keeps_its_views():
    x = torch.ones(4, 4, device="tpu")
    row, storage = x[1], x.untyped_storage()
    storage.resize_(0)
    with pytest.raises(RuntimeError, match="expected a storage of at least"):
        row + 1
    storage.resize_(64)
    x.fill_(3)
    assert row.tolist() == [3] * 4


def test_a_shrunk_storage_keeps_its_first_bytes():
    x = torch.arange(12.0).reshape(3, 4).to("tpu")
    x.untyped_storage().resize_(20)
    assert x.new_empty(0).set_(x.untyped_storage()).add(0).tolist() == [0, 1, 2, 3, 4]


def test_channels_last_is_kept_through_a_network(mode):
    def program(x, weight):
        x = x.contiguous(memory_format=torch.channels_last)
        y = torch.nn.functional.batch_norm(torch.conv2d(x, weight, padding=1), None, None, training=True).relu()
        return torch.max_pool2d(y, 2), y.permute(0, 2, 3, 1).view(-1) + 0

    assert_matches_cpu(program, torch.randn(2, 3, 6, 6), torch.randn(4, 3, 3, 3))


def test_addresses_tell_aliases_apart():
    tensors = [torch.empty(size, device="tpu") for size in (1, 128, 129, 129, 5000)]
    spans = sorted((t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors)
    assert all(start % 64 == 0 for start, _ in spans)
    assert all(spans[i][1] <= spans[i + 1][0] for i in range(len(spans) - 1))
    address = tensors[1].data_ptr()
    assert tensors[1].fill_(1)[4:].data_ptr() == address + 16


def test_views_and_reads_of_small_views_run_no_program():
    x = torch.randn(6, 8).to("tpu")
    with counting() as counts:
        assert_close(x.t()[2:5, ::2], x.cpu().t()[2:5, ::2])
        assert repr(x[1, :2]) == repr(x.cpu()[1, :2])[:-1] + ", device='tpu:0')"
    assert counts["launches"] == 0


def test_a_write_does_not_see_itself_through_another_view():
    def update(x):
        x.add_(x.clone(), alpha=-2).clamp_(-9, 9)
        x[1::2, 40:104].add_(x[58:122, 40:104].clone(), alpha=-1).clamp_(-9, 9)
        return x

    x = torch.randint(9, (128, 128)).float()
    assert update(x.to("tpu")).cpu().equal(update(x))


@pytest.mark.parametrize("lengths", [(1 << 15, 128), (40_000, 24), (40_001, 7)])
def test_long_rows_are_split_and_joined(mode, lengths):
    def through_flat_buffers(a, b):
        joined = torch._chunk_cat([a, b], 0, 2, out=a.new_empty(2 * sum(lengths), dtype=torch.double).view(2, -1))
        parts = [joined.new_empty(2 * length) for length in lengths]
        torch.split_with_sizes_copy(joined, lengths, 1, out=[part.view(2, -1) for part in parts])
        return joined, parts

    a, b = torch.randn(2 * lengths[0]), torch.randn(2 * lengths[1] - 1)
    assert_matches_cpu(through_flat_buffers, a, b)


@pytest.mark.libtpu
def test_a_complex_view_of_pairs_costs_a_tpu_no_padded_rows():
    """Llama's rotary embedding is written so."""
    with torch.tpu.rehearse("v5e") as report:
        x = torch.ones(1024, 32, 128, device="tpu")
        report.clear()
        _turned = torch.view_as_real(torch.view_as_complex(x.view(1024, 32, 64, 2)) * 1j).flatten(2)
    assert max(program.hbm_bytes for program in report.programs) < 6 * x.nbytes


def test_each_slice_of_a_concatenation_has_its_own_elements():
    def slices(a, b, c):
        joined = torch.cat([a, b, c])
        return [joined[start:end:step] * 2 for start in range(6) for end in range(start + 1, 7) for step in (1, 2)]

    assert_matches_cpu(slices, torch.randn(2), torch.randn(2), torch.randn(2))


def test_each_batch_of_a_token_buffer_has_its_own_tokens(mode):
    def batches(tokens):
        return [tokens[start : start + 36].view(4, 9)[:, :-1] + 0 for start in (0, 5, 333, 0)]

    assert_matches_cpu(batches, torch.arange(900))


@pytest.mark.parametrize("seed", range(12))
def test_one_geometry_is_read_and_written_at_any_offsets_in_any_order(seed):
    """What is memoised for one offset must not serve another, which may need a gather where the first had a slice."""
    draws = random.Random(seed)
    rows, columns, step = draws.randint(2, 4), draws.randint(2, 6), draws.randint(1, 2)
    pitch = columns * step + draws.randint(1, 3)
    offsets = draws.sample(range(1, 3 * pitch), 5)
    offsets.insert(draws.choice([0, 0, 2]), 0)

    def program(x):
        windows = [x.as_strided((rows, columns), (pitch, step), offset) for offset in offsets]
        return [window * 2 for window in windows], [window.add_(i).clone() for i, window in enumerate(windows)], x

    assert_matches_cpu(program, torch.arange(8.0 * pitch).view(draws.choice([(-1,), (8, pitch), (2, -1)])))
