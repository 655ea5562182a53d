"""Each patch works, and PyTorch still has the fault that it answers. If that part fails, the patch can go."""

import importlib
import inspect
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch._inductor.exc
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from patching import parameters_of, restoring
from torch import nn
from torch.distributed import distributed_c10d as c10d
from torch.nn.attention import flex_attention as flex
from torch_features import needs_graphs

from torchtpu._torch_compat import patches


def test_plain_torch_compile_goes_through_inductors_wrapper():
    with restoring(torch._TorchCompileInductorWrapper, "__call__"):
        patches.patch_inductor(lambda _graph: lambda _graph, _inputs: lambda x: (x + 7,))
        assert torch.compile(lambda x: x + 1)(torch.zeros(1)).item() == 7


def test_inductor_cannot_compile_for_the_device():
    inductor = inspect.getclosurevars(torch._TorchCompileInductorWrapper.__call__).nonlocals["inductor"]
    with (
        mock.patch.object(torch._TorchCompileInductorWrapper, "__call__", inductor),
        pytest.raises(torch._inductor.exc.InductorError),
    ):
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device="tpu"))


@needs_graphs
def test_a_graph_ends_its_capture_even_if_its_block_has_raised():
    graph, seen = mock.Mock(), []
    with mock.patch.object(torch.accelerator.Graph, "__exit__", inspect.unwrap(torch.accelerator.Graph.__exit__)):
        torch.accelerator.Graph.__exit__(graph, KeyError, error := KeyError(), None)
        assert graph.mock_calls == [mock.call.capture_end()]
        patches.patch_graph_exit(seen.append)
        for exception in ((KeyError, error, None), (None, None, None)):
            torch.accelerator.Graph.__exit__(graph, *exception)
    assert (seen, graph.capture_end.call_count) == ([error], 3)


def test_printing_goes_through_one_function_and_moves_only_other_devices():
    x = torch.ones(1, device="tpu")  # The device's first use applies the package's own patch.
    with mock.patch.object(torch._tensor_str, "_tensor_str", lambda x, _indent: f"<{x.device.type}>"):
        assert "<tpu>" in str(x)
        patches.patch_tensor_printing()
        assert "<cpu>" in str(x)


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW])
def test_adam_calls_its_functional_form_with_six_lists_and_known_options(optimizer):
    weight, seen = nn.Parameter(torch.ones(1)), []
    weight.grad = torch.ones(1)
    module = importlib.import_module("torch.optim.adam")
    with restoring(module, "adam"):
        patches.patch_adam(lambda lists, options: seen.append((len(lists), set(options))) or True)
        optimizer([weight]).step()
    # An option that is new would be ignored by our step.
    options = "amsgrad has_complex beta1 beta2 lr weight_decay eps maximize foreach capturable differentiable fused "
    assert seen == [(6, set((options + "grad_scale found_inf decoupled_weight_decay").split()))] and weight.item() == 1
    lists = "params grads exp_avgs exp_avg_sqs max_exp_avg_sqs state_steps"
    assert parameters_of(module.adam)[:6] == lists.split()


def test_sgd_makes_its_buffers_in_its_functional_form_unless_they_are_there():
    weight, seen = nn.Parameter(torch.ones(1)), []
    weight.grad = torch.ones(1)

    def prepare(lists, options):
        seen.append((list(lists[2]), options["momentum"], options["dampening"], options["fused"]))
        lists[2][0] = torch.full((1,), 10.0)

    optimizer = torch.optim.SGD([weight], momentum=0.5)
    with restoring(importlib.import_module("torch.optim.sgd"), "sgd"):
        patches.patch_sgd(prepare)
        optimizer.step()
    assert seen == [([None], 0.5, 0, None)] and optimizer.state[weight]["momentum_buffer"].item() == 6


def test_only_an_outermost_backward_pass_gets_its_initial_gradients_adjusted():
    x = torch.ones(1, requires_grad=True)
    with restoring(torch.autograd, "_make_grads"):
        patches.patch_initial_gradients(lambda grad, _output, _given: grad * 3)
        torch.utils.checkpoint.checkpoint(torch.clone, x, use_reentrant=True).backward()
        assert x.grad.item() == torch.autograd.grad(x.clone(), x)[0].item() == 3


@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_save_opens_its_file_through_two_functions_before_it_reads_a_value(is_zip, tmp_path):
    class Failing:
        def __reduce__(self):
            raise ValueError

    torch.tpu.init()
    module, opened = torch.serialization, []
    pytorchs_own = inspect.getclosurevars(module._open_zipfile_writer).nonlocals["open_zip"]
    open_file = inspect.getclosurevars(module._open_file_like).nonlocals["open_file"]
    (path := tmp_path / "weights.pt").write_text("the last checkpoint")
    with mock.patch.multiple(module, _open_zipfile_writer=pytorchs_own, _open_file_like=open_file):
        patches.patch_save(lambda open_target, target: opened.append(target) or open_target(target))
        with pytest.raises(ValueError):
            torch.save(Failing(), path, _use_new_zipfile_serialization=is_zip)
    assert list(map(str, opened)) == [str(path)] and path.read_bytes() != b"the last checkpoint"


def test_forking_the_generators_takes_the_devices_by_default():
    patches.patch_fork_rng()
    state = torch.tpu.get_rng_state()
    with torch.random.fork_rng(devices=[0]):
        torch.rand(3, device="tpu")
        assert not torch.tpu.get_rng_state().equal(state)
    assert torch.tpu.get_rng_state().equal(state)


def test_a_chrome_trace_is_exported_through_the_profilers_base_class(tmp_path):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.ones(1)
    exported, path = [], str(tmp_path / "trace.json")
    with restoring(torch.profiler.profiler._KinetoProfile, "export_chrome_trace"):
        patches.patch_chrome_trace(lambda path: exported.append(Path(path).exists()))
        profile.export_chrome_trace(path)
    assert exported == [True]


PREFERS_THE_DEVICE = torch.__version__ >= (2, 14)  # Since then its backend is the default of a group with several.


def test_a_group_without_a_named_backend_is_made_by_one_helper_and_would_not_be_ours():
    assert parameters_of(c10d._new_process_group_helper)[:4] == [
        "group_size",
        "group_rank",
        "global_ranks_in_group",
        "backend",
    ]
    seen = []
    with mock.patch.object(c10d, "_new_process_group_helper", inspect.unwrap(c10d._new_process_group_helper)):
        patches.patch_process_groups(lambda name: seen.append(name) or name)
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert seen == ["undefined"] and dist.group.WORLD.name() == ("custom" if PREFERS_THE_DEVICE else "gloo")
    finally:
        dist.destroy_process_group()


def test_a_list_of_backends_would_leave_a_group_without_a_default():
    def name_of_group():
        dist.init_process_group("cpu:gloo,tpu:tpu_dist", store=dist.HashStore(), rank=0, world_size=1)
        name = dist.group.WORLD.name()
        dist.destroy_process_group()
        return name

    assert name_of_group() == ("custom" if PREFERS_THE_DEVICE else "gloo")
    with mock.patch.object(c10d, "_new_process_group_helper", inspect.unwrap(c10d._new_process_group_helper)):
        assert name_of_group() == ("custom" if PREFERS_THE_DEVICE else "undefined")


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing checkpoint")
def test_a_sharded_save_is_planned_before_it_overwrites_its_files_in_place(tmp_path):
    x, seen = torch.ones(2), []
    checkpoint.save({"x": x}, checkpoint_id=tmp_path)
    (shard,) = tmp_path.glob("*.distcp")
    before = shard.read_bytes()
    with restoring(checkpoint.DefaultSavePlanner, "create_local_plan"), shard.open("rb") as old_file:
        patches.patch_save_planner(checkpoint.default_planner, lambda values: seen.append((values, shard.read_bytes())))
        checkpoint.save({"x": x.mul_(2)}, checkpoint_id=tmp_path)
        assert seen == [([x], before)] and old_file.read() != before


def test_flex_attention_refuses_unknown_devices_and_takes_kernels():
    op = torch.ops.higher_order.flex_attention
    x, validate = torch.ones(1, device="tpu"), inspect.getclosurevars(flex._validate_device).nonlocals["validate"]
    with pytest.raises(ValueError, match="only supported on"):
        validate(x, x, x)
    with mock.patch.object(flex, "_validate_device", validate):
        patches.patch_flex_attention(flex, None, None)  # Ours are there already, and stay.
        flex._validate_device(x, x, x)
    assert "_validate_device(query, key, value)" in inspect.getsource(flex.flex_attention)
    assert callable(op.py_kernels[torch._C.DispatchKey.PrivateUse1])
    assert torch.amp.autocast_mode._cast((x,), "tpu", torch.bfloat16)[0].dtype == torch.bfloat16


def test_init_process_group_looks_up_its_rendezvous_by_name():
    original = c10d.rendezvous
    with patches.patched_rendezvous(lambda url, rank, size, timeout: iter([(dist.HashStore(), 0, 1)])):
        dist.init_process_group("gloo")
    dist.destroy_process_group()
    assert c10d.rendezvous is original
    with pytest.raises(RuntimeError, match="already registered"):
        dist.register_rendezvous_handler("env", original)


def test_an_archive_is_opened_past_pythons_open(tmp_path):
    wrapped = []
    with (
        mock.patch("builtins.open") as opened,
        patches.patched_zip_writer(lambda f: lambda x: wrapped.append(x) or f(x)),
    ):
        torch.save(1, tmp_path / "one.pt")
    assert len(wrapped) == 1 and not opened.called and torch.load(tmp_path / "one.pt") == 1


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_sharded_save_can_be_skipped_by_its_writer(tmp_path):
    with patches.patched_sharded_save(lambda writer: Path(writer.path) == tmp_path):
        checkpoint.save({"x": torch.ones(1)}, checkpoint_id=tmp_path)
    assert not list(tmp_path.iterdir())
