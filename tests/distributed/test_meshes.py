"""torch.tpu.distributed, on rehearsed slices and mock hosts."""

import itertools
import math
import os
from unittest import mock

import device_tree
import pytest
import torch
import torch.distributed as dist
from chipless import recording_for

from torchtpu._targets import chips, hardware, meshes, platforms

topology_aware_mesh = torch.tpu.distributed.topology_aware_mesh


def places(target):
    """The x, y and z of each rank's chip, from libtpu's numbering of the devices."""
    numbers = torch.tensor([target.device_of(rank) for rank in range(target.devices)])
    grid = chips.kind_of(target.generation).grid(target.chips)
    return torch.stack(torch.unravel_index(numbers // target.generation.devices_per_chip, grid[::-1])[::-1], 1)


def extents(mesh, axis, places):
    """Those of the box of chips that each group along `axis` lies in."""
    groups = places[mesh.movedim(axis, -1).reshape(-1, mesh.size(axis))]
    return set(map(tuple, (groups.amax(1) - groups.amin(1) + 1).tolist()))


@pytest.mark.parametrize(
    ("name", "shape", "boxes"),
    [
        ("v5e-8", (2, 4), [(2, 1, 1), (1, 4, 1)]),
        ("v5e-8", (4, 2), [(1, 4, 1), (2, 1, 1)]),
        ("v6e-256", (16, 16), [(1, 16, 1), (16, 1, 1)]),
        ("v5p-256", (8, 16), [(1, 1, 8), (4, 4, 1)]),
        ("v5p-256", (16, 1, 8), [(4, 4, 1), (1, 1, 1), (1, 1, 8)]),
        ("v7-128", (16, 4, 2), [(1, 4, 4), (4, 1, 1), (1, 1, 1)]),
    ],
)
def test_each_axis_gets_whole_sides_of_the_grid(name, shape, boxes):
    with recording_for(name):
        dist.init_process_group()
        mesh = topology_aware_mesh(shape)
        assert topology_aware_mesh(shape, contiguous_submeshes=True).flatten().tolist() == list(range(mesh.numel()))
    assert (mesh.shape, mesh.dtype, mesh.device.type) == (shape, torch.int64, "cpu")
    where = places(hardware.parse_target(name))
    assert [extents(mesh, axis, where) for axis in range(len(shape))] == [{box} for box in boxes]


@pytest.mark.parametrize("name", ["v5e-1", "v5e-4", "v5e-32", "v6e-64", "v4-32", "v5p-384", "v7-8", "v7-128"])
def test_any_shape_has_each_rank_once_in_rising_groups_and_a_last_axis_of_neighbours(name):
    target = hardware.parse_target(name)
    count, per_chip, where = target.devices, target.generation.devices_per_chip, places(target)
    divisors = [n for n in range(1, count + 1) if count % n == 0]
    for shape in [(count // a // b, a, b) for a, b in itertools.product(divisors, divisors) if count % (a * b) == 0]:
        mesh = meshes.arrange(chips.kind_of(target.generation).grid(target.chips), per_chip, shape)
        assert sorted(mesh.flatten().tolist()) == list(range(count))
        assert all((mesh.diff(dim=axis) > 0).all() for axis in range(3))
        assert all(shape[2] in (math.prod(box), math.prod(box) * per_chip) for box in extents(mesh, 2, where)), shape


@pytest.mark.cpu_plugin
def test_a_rank_on_chips_uses_the_grid_that_it_told_libtpu(tmp_path, monkeypatch):
    monkeypatch.setattr(chips, "ROOT", device_tree.make(tmp_path, "v5e", 4))
    variables = {"RANK": "5", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "16", "TORCH_TPU_PLATFORM": ""}
    with mock.patch.dict(os.environ, variables, TPU_LIBRARY_PATH=str(device_tree.add_file(tmp_path, "libtpu.so"))):
        monkeypatch.setattr(platforms, "_spares_chips", False)
        monkeypatch.setattr(platforms, "pinned", platforms.choose())
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 16)
    assert torch.tpu.topology_aware_mesh((4, 4)).tolist() == [
        [0, 1, 4, 5],
        [2, 3, 6, 7],
        [8, 9, 12, 13],
        [10, 11, 14, 15],
    ]


def test_a_mesh_that_cannot_be_is_refused():
    with pytest.raises(RuntimeError, match="init_process_group"):
        topology_aware_mesh((1,))
    with recording_for("v5e-4"):
        dist.init_process_group()
        for shape in ((2, 4), (-2, -2), ()):
            with pytest.raises(ValueError, match="a shape of 4 ranks"):
                topology_aware_mesh(shape)
        with pytest.raises(ValueError, match="a world is one slice"):
            topology_aware_mesh((2, 2), dcn_mesh_shape=(2, 1))
        assert topology_aware_mesh((2, 2), dcn_mesh_shape=(1, 1)).tolist() == [[0, 1], [2, 3]]


def test_the_launch_environment_tells_hosts_where_to_meet():
    set_environment = torch.tpu.distributed.set_tpu_launch_env
    with mock.patch.dict(os.environ, clear=True):
        set_environment(nnodes=1)
        assert not os.environ
        os.environ.update(TPU_WORKER_HOSTNAMES="first,second", MASTER_PORT="7")
        with pytest.raises(ValueError, match="expected 3 hosts"):
            set_environment(nnodes=3)
        with pytest.raises(ValueError, match="JOB_COMPLETION_INDEX"):
            set_environment()
        os.environ["JOB_COMPLETION_INDEX"] = "1"
        set_environment(nproc_per_node=4)
        names = "NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT", "TORCH_TPU_CPU_DEVICES"
        assert [os.environ[name] for name in names] == ["2", "1", "first", "7", "4"]
