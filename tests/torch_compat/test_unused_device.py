"""A program for the CPU never starts the device, and one that turns to it later finds nothing missing."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import run_command, run_python
from patching import restoring
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.checkpoint import filesystem
from torch.nn.attention import flex_attention as flex

from torchtpu._torch_compat import unused_device


def test_a_program_for_the_cpu_leaves_the_device_alone_and_can_fork():
    run_command([sys.executable, Path(__file__).parents[1] / "scripts" / "for_the_cpu.py"])


def test_after_a_backward_pass_on_the_cpu_autograd_serves_the_device_on_any_thread():
    script = """
        from concurrent.futures import ThreadPoolExecutor
        import os, torch

        def gradient(device):
            x = torch.ones(2, device=device, requires_grad=True)
            return torch.autograd.grad((x * 3).sum(), x)[0]

        gradient("cpu")
        if not os.fork():
            with torch._subclasses.FakeTensorMode():
                print(gradient("tpu").device, torch.tpu.is_initialized(), flush=True)
            os._exit(0)
        os.wait()
        torch.tpu.init()
        print([x.tolist() for x in ThreadPoolExecutor(2).map(gradient, ["tpu", "tpu"])])
    """
    assert run_python(script).stdout.splitlines() == ["tpu:0 False", "[[3.0, 3.0], [3.0, 3.0]]"]


def test_compiled_code_can_be_the_first_to_use_the_device():
    script = """
        import torch

        @torch.compile(fullgraph=True)
        def grouped(a):
            return torch._grouped_mm(a.to("tpu"), a.to("tpu"))  # Only our rule gives its shape in float32.

        print(grouped(torch.ones(2, 3, 3)).sum().item())
    """
    assert run_python(script).stdout == "54.0\n"


def test_the_current_device_and_stream_come_from_two_functions():
    with restoring(torch._C, "_accelerator_getDeviceIndex", "_accelerator_getStream"):
        unused_device.patch_queries(lambda: 7, lambda index: f"stream of {index}")
        assert torch.accelerator.current_stream() == "stream of 7"
    with torch.Stream() as side:
        assert torch.accelerator.current_stream() == side


def test_only_the_pinning_thread_selects_no_device():
    with mock.patch.object(torch._C, "_accelerator_setDeviceIndex") as select:
        unused_device.patch_pinning_thread()
        assert len(list(torch.utils.data.DataLoader(range(1), num_workers=1, pin_memory=True))) == 1
        assert not select.called
        torch.accelerator.set_device_index(0)
        select.assert_called_once_with(0)


def test_only_a_fake_tpu_tensor_of_the_compilers_starts_the_device():
    torch.compiler.reset()
    with mock.patch.object(FakeTensor, "__new__", vars(FakeTensor)["__new__"]):
        unused_device.patch_first_fake_tensor(start := mock.Mock())
        with FakeTensorMode():
            torch.ones(1, device="tpu")
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        assert not start.called
        torch.compile(lambda x: x.to("tpu") + 1, backend="eager")(torch.ones(1))
        start.assert_called_once()


def test_both_kinds_of_backward_pass_are_prepared_for():
    x = torch.ones((), requires_grad=True)
    with restoring(torch.autograd, "_make_grads"):
        unused_device.patch_backward(prepare := mock.Mock())
        x.sin().backward()
        torch.autograd.grad(x.sin(), x)
    assert prepare.call_count == 2


@pytest.mark.parametrize("is_in_use", [False, True])
def test_a_checkpoint_is_read_on_a_stream_only_once_the_device_is_in_use(is_in_use):
    torch.tpu.init()
    with restoring(filesystem, "_OverlappingCpuLoader"):
        unused_device.patch_checkpoint_writer(filesystem, lambda: is_in_use)
        assert hasattr(filesystem._OverlappingCpuLoader(None, inflight_threshhold=1), "stream") == is_in_use


def test_a_barrier_of_gloo_ignores_device_ids(one_rank):
    with restoring(dist, "barrier"), restoring(dist.distributed_c10d, "barrier"):
        dist.barrier = dist.barrier.__wrapped__
        with pytest.raises(RuntimeError, match="No backend type associated"):
            dist.barrier(device_ids=[0])
        unused_device.patch_barrier()
        assert dist.barrier(async_op=True, device_ids=[0]).wait()


def test_the_default_mesh_is_the_accelerators(one_rank):
    name = next(x for x, patch in unused_device.PATCHES_OF_MODULES.items() if patch is unused_device.patch_default_mesh)
    fsdp_init = importlib.import_module(name)
    torch.tpu.init()
    assert fsdp_init._init_default_mesh().device_type == "tpu"
    with restoring(fsdp_init, "init_device_mesh"):
        unused_device.patch_default_mesh(fsdp_init, lambda: False)
        assert fsdp_init._init_default_mesh().device_type == "cpu"


@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile(fullgraph=True)], ids=["eager", "compiled"])
def test_a_mask_from_before_the_devices_first_use_follows_its_query(wrap):
    def causal_mask():
        return flex.create_block_mask(mask_mod=lambda _b, _h, q, k: q >= k, B=None, H=None, Q_LEN=2, KV_LEN=2)

    heads = torch.arange(2.0).view(1, 1, 2, 1).to("tpu")
    assert causal_mask().kv_indices.is_tpu
    with restoring(flex, "create_block_mask", "create_mask", "flex_attention"):
        unused_device.patch_block_masks(flex, lambda: False)
        mask = causal_mask()
    assert mask.kv_indices.is_cpu
    assert wrap(flex.flex_attention)(heads * 0, heads, heads, block_mask=mask).flatten().tolist() == [0, 0.5]
