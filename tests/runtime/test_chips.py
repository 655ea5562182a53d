"""What is found on a host with chips, and what libtpu would be told there. The hosts are folders."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import device_tree
import pytest
import torch.distributed as dist

from torchtpu import _C
from torchtpu._cache import bundles, disk
from torchtpu._rehearsal import targets
from torchtpu._targets import aot, chips, hardware, platforms, slices
from torchtpu._utils import environment

KAGGLE = {
    "TPU_HOST_BOUNDS": "1,1,1",
    "TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1",
    "TPU_PROCESS_ADDRESSES": "local",
    "CLOUD_TPU_TASK_ID": "0",
}
# The third host of a v5p slice of 1x1x4 hosts.
KUBERNETES = {
    "TPU_HOST_BOUNDS": "1,1,4",
    "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
    "TPU_PROCESS_ADDRESSES": "a:8471,b:8471,c:8471,d:8471",
    "TPU_WORKER_HOSTNAMES": "a,b,c,d",
    "TPU_WORKER_ID": "2",
}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Gives a function that makes the host. Its libtpu is an empty file, which nothing here loads."""
    monkeypatch.setattr(chips, "ROOT", tmp_path)
    monkeypatch.setattr(platforms, "_spares_chips", False)
    with mock.patch.dict(os.environ, TPU_LIBRARY_PATH=str(device_tree.add_file(tmp_path, "lib/libtpu.so"))):
        for name in (
            "TORCH_TPU_PLATFORM",
            "ALLOW_MULTIPLE_LIBTPU_LOAD",
            "TPU_ACCELERATOR_TYPE",
            "TPU_WORKER_HOSTNAMES",
        ):
            del os.environ[name]
        yield lambda *arguments, **options: device_tree.make(tmp_path, *arguments, **options)


def choose(**variables):
    with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}):
        return platforms.choose()


def told(**variables):
    with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}):
        platform = platforms.choose()
        assert not platform.problem
        return platform.layout.variables()


def torchrun(rank, size, local_size=None):
    local_size = local_size or size
    return {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank % local_size, "LOCAL_WORLD_SIZE": local_size}


@pytest.mark.parametrize(
    ("kind", "devices", "count"),
    [("v3", 4, 4), ("v4", 4, 4), ("v5e", 1, 1), ("v7", 8, 4), ("v8t", 4, 4), ("v8i", 8, 4), ("unknown", 4, 4)],
)
def test_each_kind_of_chip_gets_libtpu(host, kind, devices, count):
    host(kind, devices)
    platform = choose()
    assert (platform.plugin, platform.problem) == (os.environ["TPU_LIBRARY_PATH"], "")
    assert (platforms.count_chips(), platform.device_count) == (count, devices)


def test_googles_disks_and_network_cards_are_no_chips(host):
    host()
    assert platforms.count_chips() == 0 and "no TPU chip was found" in choose().announcement
    assert "no TPU chip" in choose(TORCH_TPU_PLATFORM="tpu").problem


def test_the_functions_that_manage_a_chip_are_no_devices(host):
    root = host()
    virtual = {f"virtfn{i}": f"0000:16:01.{i}" for i in range(3)}
    device_tree.add_function(root, "0000:16:00.0", "0x0075", driver="vfio-pci", **virtual)
    for i, address in enumerate(virtual.values()):
        device_tree.add_function(root, address, device_tree.IDS["v7"], physfn="0000:16:00.0", iommu_group=40 + i)
        device_tree.add_file(root, f"dev/vfio/{40 + i}")
    assert (platforms.count_chips(), choose().device_count) == (1, 2)


@pytest.mark.parametrize("kind", ["v4", "v6e"])
def test_a_container_has_only_the_chips_that_it_is_granted(host, kind):
    host(kind, 4, granted=[2, 3])
    assert (platforms.count_chips(), choose().device_count) == (2, 2)
    variables = told()
    assert (variables["TPU_CHIPS_PER_PROCESS_BOUNDS"], variables["TPU_PROCESS_PORT"]) == ("1,2,1", "8478")


@pytest.mark.parametrize("kind", ["v4", "v6e", "unknown"])
def test_chips_without_files_are_an_error_that_says_why(host, kind):
    host(kind, 4, granted=[])
    assert platforms.count_chips() == 0
    assert "none can be opened: they have no files in /dev/vfio" in choose().problem
    assert choose(TORCH_TPU_PLATFORM="cpu").options == {"cpu_device_count": 2}
    insisted = choose(TORCH_TPU_PLATFORM="tpu")
    assert not insisted.problem and "none can be opened" in insisted.advice_after("no device")


def test_files_that_the_user_may_not_open_are_named(host, monkeypatch):
    root = host("v5e", 1)
    monkeypatch.setattr(os, "access", lambda *_: False)  # No file's mode would keep root out.
    assert f"may not read and write {root}/dev/vfio/20." in choose().problem


def test_libtpu_is_where_tpu_library_path_says_and_nowhere_else(host, monkeypatch):
    root = host("v5e", 1)
    packaged = device_tree.add_file(root, "site/libtpu/libtpu.so")
    monkeypatch.syspath_prepend(root / "site")
    monkeypatch.setattr(aot, "topology", aot.topology.__wrapped__)
    assert choose().plugin == choose(TPU_LIBRARY_PATH=f" {root}/lib ").plugin == str(root / "lib/libtpu.so")
    assert choose(TPU_LIBRARY_PATH="").plugin.endswith(os.path.join("libtpu", packaged.name))
    os.environ["TPU_LIBRARY_PATH"] = f"{root}/gone.so"
    assert f"libtpu is missing: TPU_LIBRARY_PATH names {root}/gone.so" in choose().problem
    with pytest.raises(aot.MissingCompilerError, match="TPU_LIBRARY_PATH names"):
        aot.topology(hardware.parse_target("v5e"))


def test_a_path_that_names_libtpu_starts_as_tpu_does(host):
    other = device_tree.add_file(host("v5e", 4), "nightly/libtpu.so")
    assert choose(TORCH_TPU_PLATFORM=other).plugin == str(other)
    for variables in ({}, torchrun(1, 4)):
        assert told(TORCH_TPU_PLATFORM=other, **variables) == told(TORCH_TPU_PLATFORM="tpu", **variables)


@pytest.mark.parametrize("preset", [{}, KUBERNETES])
@pytest.mark.parametrize(("kind", "devices"), [("v5p", 4), ("v7", 8)])
def test_a_lone_process_is_confined_to_its_host(host, kind, devices, preset):
    host(kind, devices)
    variables = preset | told(**preset)
    assert variables["TPU_PROCESS_BOUNDS"] == variables["TPU_HOST_BOUNDS"] == "1,1,1"
    assert variables["TPU_CHIPS_PER_PROCESS_BOUNDS"] == variables["TPU_CHIPS_PER_HOST_BOUNDS"] == "2,2,1"
    assert variables["TPU_PROCESS_ADDRESSES"] == f"{variables['TPU_WORKER_HOSTNAMES']}:8476" == "localhost:8476"
    assert variables["TPU_WORKER_ID"] == variables["CLOUD_TPU_TASK_ID"] == "0"
    assert "TPU_VISIBLE_CHIPS" not in variables


def test_a_notebooks_own_description_of_its_machine_stands(host):
    host("v5e", 8)
    assert told(**KAGGLE) == {"ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}


@pytest.mark.parametrize("preset", [{}, KAGGLE, KAGGLE | {"TPU_PROCESS_BOUNDS": "1,1,1"}])
@pytest.mark.parametrize("name", ["TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"])
def test_two_jobs_share_a_host(host, preset, name):
    host("v5e", 8)
    first, second = told(**preset, **{name: "1"}), told(**preset, **{name: " 4, 5,6,7,"})
    assert first["ALLOW_MULTIPLE_LIBTPU_LOAD"] == "1" and first["TPU_PROCESS_PORT"] != second["TPU_PROCESS_PORT"]
    assert (first["TPU_VISIBLE_CHIPS"], first["TPU_CHIPS_PER_HOST_BOUNDS"]) == ("1", "1,1,1")
    assert (second["TPU_VISIBLE_CHIPS"], second["TPU_CHIPS_PER_HOST_BOUNDS"]) == ("4,5,6,7", "2,2,1")


def test_a_users_own_layout_stands(host):
    host("v4", 4)
    own = {"TPU_PROCESS_BOUNDS": "2,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,2,1", "ALLOW_MULTIPLE_LIBTPU_LOAD": "0"}
    assert told(**own) == {} and choose(**own).device_count == 2
    ranks = told(**torchrun(1, 2), TPU_PROCESS_ADDRESSES="a:1,a:2")
    assert ranks.keys() == {"ALLOW_MULTIPLE_LIBTPU_LOAD", "LIBTPU_INIT_ARGS"}


@pytest.mark.parametrize(
    ("kind", "variables", "problem"),
    [
        ("v5e", {"TPU_VISIBLE_CHIPS": "all"}, "TPU_VISIBLE_CHIPS to be numbers"),
        ("v5e", {"TPU_VISIBLE_CHIPS": "4"}, "devices from 0 to 3, got 4"),
        ("v5e", {"TPU_VISIBLE_CHIPS": "1,1"}, "different devices"),
        ("v5e", {"TPU_VISIBLE_CHIPS": "0,1,2"}, "neighbouring chips, got 3"),
        ("v5e", torchrun(0, 3), "one process for each device of a v5e slice, got 3"),
        ("v7", torchrun(0, 3), "one process for each device of a v7 slice, got 3"),
        ("v5e", torchrun(0, 8), "each of the 4 visible devices, got 8"),
        ("v5e", torchrun(0, 4) | {"TPU_VISIBLE_CHIPS": "0,1"}, "each of the 2 visible devices, got 4"),
        ("v5e", torchrun(0, 2) | {"LOCAL_RANK": "x"}, "LOCAL_RANK to be a number"),
        ("unknown", torchrun(0, 4), "give it as TPU_PROCESS_BOUNDS"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(host, kind, variables, problem):
    host(kind, 4)
    assert problem in choose(**variables).problem


@pytest.mark.parametrize(
    ("kind", "size", "preset", "bounds"),
    [
        ("v4", 4, {}, "2,2,1"),
        ("v4", 2, {}, "1,2,1"),
        ("v6e", 8, {}, "2,4,1"),
        ("v5e", 8, KAGGLE, "2,4,1"),
        ("v5e", 2, KAGGLE, "1,2,1"),
        ("v5p", 4, KUBERNETES, "2,2,1"),
        ("v7", 8, {}, "2,2,1,2"),
        ("v7", 4, {}, "1,2,1,2"),
        ("v7", 2, {}, "1,1,1,2"),
        ("v8i", 8, {}, "4,1,1,2"),
        ("unknown", 4, {"TPU_PROCESS_BOUNDS": "4,1,1"}, "4,1,1"),
    ],
)
def test_libtpus_variables_follow_from_torchruns(host, kind, size, preset, bounds):
    host(kind, 8)
    for rank in range(size):
        variables = told(**preset, **torchrun(rank, size))
        assert variables["TPU_PROCESS_BOUNDS"] == variables["TPU_HOST_BOUNDS"] == bounds
        assert variables["TPU_CHIPS_PER_HOST_BOUNDS"] == ",".join("1" * len(bounds.split(",")))
        assert variables["TPU_VISIBLE_CHIPS"] == variables["CLOUD_TPU_TASK_ID"] == str(rank)
        addresses = variables["TPU_PROCESS_ADDRESSES"].split(",")
        assert addresses[rank] == f"localhost:{variables['TPU_PROCESS_PORT']}" and len(set(addresses)) == size


def test_two_jobs_of_two_ranks_have_their_own_chips_and_ports(host):
    host("v5p", 4)
    ranks = [told(TPU_VISIBLE_CHIPS=visible, **torchrun(rank, 2)) for visible in ("0,1", "2,3") for rank in (0, 1)]
    assert [rank["TPU_VISIBLE_CHIPS"] for rank in ranks] == ["0", "1", "2", "3"]
    assert [rank["TPU_PROCESS_PORT"] for rank in ranks] == ["8476", "8477", "8478", "8479"]
    assert ranks[2]["TPU_PROCESS_ADDRESSES"] == "localhost:8478,localhost:8479"


@pytest.mark.parametrize(
    ("theirs", "added"),
    [("--other", " --xla_tpu_use_enhanced_launch_barrier=false"), ("--noxla_tpu_use_enhanced_launch_barrier", "")],
)
def test_ranks_get_the_flag_against_hangs_unless_the_user_has_chosen(host, theirs, added):
    host("v5p", 4)
    assert told(LIBTPU_INIT_ARGS=theirs, **torchrun(0, 4))["LIBTPU_INIT_ARGS"] == theirs + added


def test_a_list_of_gpus_chooses_chips_only_for_a_script_that_is_translated(host):
    host("v5p", 4)
    translated = {environment.TRANSLATION: "{}"}
    assert told(CUDA_VISIBLE_DEVICES="2", **translated) == told(TPU_VISIBLE_CHIPS="2") != told()
    assert told(CUDA_VISIBLE_DEVICES="2", TPU_VISIBLE_CHIPS="1", **translated) == told(TPU_VISIBLE_CHIPS="1")
    assert told(CUDA_VISIBLE_DEVICES="2") == told(CUDA_VISIBLE_DEVICES="-1", **translated) == told()
    assert "expected CUDA_VISIBLE_DEVICES" in choose(CUDA_VISIBLE_DEVICES="7", **translated).problem


def meet(layouts):
    """The variables of each of those ranks, which exchange their addresses through one store."""
    store = dist.HashStore()
    with (
        mock.patch.object(dist, "rendezvous", lambda _, rank, size: iter([(store, rank, size)])),
        ThreadPoolExecutor(len(layouts)) as pool,
    ):
        return list(pool.map(slices.Layout.variables, layouts))


@pytest.mark.parametrize("launcher", ["torchrun", "lightning"])
def test_ranks_go_host_by_host_on_the_grid_that_the_environment_describes(host, monkeypatch, launcher):
    host("v5p", 4)
    layouts = []
    for rank in range(16):
        others = {"WORLD_SIZE": 16, "LOCAL_RANK": rank % 4, "NODE_RANK": rank // 4}
        preset = KUBERNETES | {"TPU_HOST_BOUNDS": "1,2,2"}
        layouts.append(choose(**preset, **(torchrun(rank, 16, 4) if launcher == "torchrun" else others)).layout)
    gather = slices._gather
    monkeypatch.setattr(slices, "own_address", lambda: "host")
    monkeypatch.setattr(slices, "_gather", lambda *given: gather(*given[:4], f"{given[2] // 4}.{given[4]}"))
    for rank, variables in enumerate(meet(layouts)):
        assert variables["TPU_PROCESS_BOUNDS"] == "2,4,2"
        assert (variables["CLOUD_TPU_TASK_ID"], variables["TPU_VISIBLE_CHIPS"]) == (str(rank), str(rank % 4))
        assert variables["TPU_PROCESS_ADDRESSES"] == ",".join(f"{i // 4}.host:{8476 + i % 4}" for i in range(16))


def test_a_launcher_may_show_each_rank_its_own_chip_but_not_the_same_one(host):
    host("v5p", 4)
    ranks = meet([choose(TPU_VISIBLE_CHIPS=3 - rank, **torchrun(rank, 2)).layout for rank in (0, 1)])
    assert [rank["TPU_VISIBLE_CHIPS"] for rank in ranks] == ["3", "2"]
    assert ranks[0]["TPU_PROCESS_ADDRESSES"] == "localhost:8479,localhost:8478"
    with pytest.raises(ValueError, match="ranks 0 and 1 both take the device"):
        meet([choose(TPU_VISIBLE_CHIPS=0, **torchrun(rank, 2)).layout for rank in (0, 1)])


def test_only_the_holders_of_the_wanted_chips_are_named(host):
    root = host("v5e", 4)
    device_tree.hold(root, 1, 4242, "python3")
    assert f"process 4242 (python3) holds {root}/dev/vfio/21" in choose().advice_after("it failed")
    other = choose(TPU_VISIBLE_CHIPS=0)
    assert other.advice_after("it failed") == ""
    assert "another user or container" in other.advice_after("open(/dev/vfio/20): Device or resource busy")


# ---- Compiling ahead of time ----


@pytest.mark.parametrize(
    ("target", "name", "options"),
    [
        ("v5e-1", "v5e:1x1", {"chips_per_host_bounds": [1, 1, 1]}),
        ("v6e", "v6e:1x1", {"chips_per_host_bounds": [1, 1, 1]}),
        ("v7-2", "tpu7x:1x1x1", {"chips_per_host_bounds": [1, 1, 1]}),
        ("v5e-8", "v5e:2x4", {}),
        ("v5p", "v5p:2x2x1", {}),
        ("v4-32", "v4:2x2x4", {"chip_config_name": "megacore"}),
    ],
)
def test_a_program_is_compiled_for_the_targets_own_topology(host, monkeypatch, target, name, options):
    host("v5e", 4)
    calls, before = [], dict(os.environ)
    monkeypatch.setattr(aot, "topology", aot.topology.__wrapped__)
    monkeypatch.setattr(_C, "Topology", lambda *given: calls.append((given, dict(os.environ))) or mock.Mock())
    aot.compile_for(hardware.parse_target(target), "module {}")
    ((given, variables),) = calls
    assert given == (os.environ["TPU_LIBRARY_PATH"], name, options)
    assert variables["ALLOW_MULTIPLE_LIBTPU_LOAD"] == variables["TPU_SKIP_MDS_QUERY"] == "1"
    assert variables["LIBTPU_INIT_ARGS"] == slices.NO_LAUNCH_BARRIER and os.environ == before


@pytest.mark.parametrize(
    ("target", "variables", "is_same"),
    [
        ("v5e-4", {}, True),
        ("v5e-4", torchrun(3, 4), True),
        ("v5e-2", torchrun(1, 2), True),
        ("v5e-1", {"TPU_VISIBLE_CHIPS": 2}, True),
        ("v5e-1", {}, False),
        ("v5e-4", torchrun(5, 8, 4), False),
    ],
)
def test_a_bundles_compiler_is_that_of_a_live_run_on_the_same_topology(host, monkeypatch, target, variables, is_same):
    host("v5e", 4)
    monkeypatch.setattr(aot, "topology", lambda _: mock.Mock(device_kind=lambda: "TPU v5e"))
    monkeypatch.setattr(_C, "device_kind", lambda _: "TPU v5 lite")
    monkeypatch.setattr(platforms, "pinned", choose(**variables))
    assert (targets.parse(target).describe_compiler() == disk.live_compiler()) == is_same


def test_the_compiler_is_known_by_its_build_and_by_the_flags_that_matter(host):
    def described(library, flags):
        with mock.patch.dict(os.environ, TPU_LIBRARY_PATH=str(library), XLA_FLAGS=flags):
            return disk.describe_compiler(platforms.choose().plugin, "TPU v5e", (1, 1, 1))

    root = host("v5e", 1)
    (root / "nightly.so").write_text("another build")
    first = described(root / "lib", "--a=1 --b=1 --b=2")
    assert first == described(root / "lib", " --b=1 --xla_dump_to=here --b=2  --a=1")
    assert first != described(root / "lib", "--a=1 --b=2 --b=1")
    assert described(root / "lib", "--a 1 --b 2") != described(root / "lib", "--a 2 --b 1")
    assert first != described(root / "nightly.so", "--a=1 --b=1 --b=2")


def test_a_bundle_without_a_topology_and_with_its_flags_as_typed_is_still_read_and_added_to(tmp_path, monkeypatch):
    def program(number):
        return (
            f"func.func @main(%x: tensor<{number}xf32>) -> tensor<{number}xf32> {{ return %x : tensor<{number}xf32> }}"
        )

    ours = {"device": "v5e", "topology": "1x1x1", "XLA_FLAGS": "--a --b"}
    bundles.write(tmp_path, [program(1)], {"device": "v5e", "XLA_FLAGS": "--b  --a"}, _C.compile_here, False)
    assert bundles.write(tmp_path, [program(1), program(2)], ours, _C.compile_here, False) == 1
    monkeypatch.setenv("TORCH_TPU_BUNDLE", str(tmp_path))
    monkeypatch.setattr(disk, "live_compiler", lambda: ours)
    (store,), _ = bundles.open_named()
    assert store.has(program(1)) and store.has(program(2))

    bundles.write(tmp_path / "larger", [], ours | {"topology": "2x2x1"}, _C.compile_here, False)
    monkeypatch.setenv("TORCH_TPU_BUNDLE", str(tmp_path / "larger"))
    with pytest.warns(UserWarning, match="its topology is '2x2x1', not '1x1x1'"):
        assert bundles.open_named() == ([], False)
