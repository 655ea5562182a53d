"""The patches for torch.multiprocessing and DLPack still take hold, and leave the CPU alone."""

from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.multiprocessing import reductions

from torchtpu._torch_compat import sharing


def test_patch_reductions(monkeypatch):
    monkeypatch.setattr(ForkingPickler, "_extra_reducers", dict(ForkingPickler._extra_reducers))
    sharing.patch_reductions(lambda _: (str, ("tensor",)), lambda _: (str, ("storage",)))
    x, host = torch.ones(2, device="tpu"), torch.ones(0)
    *ours, theirs = ForkingPickler.loads(ForkingPickler.dumps([x, torch.nn.Parameter(x), x.untyped_storage(), host]))
    assert ours == ["tensor", "tensor", "storage"] and theirs.shape == (0,)


def test_storages_in():
    x = torch.ones(2)
    assert sharing.storages_in(reductions.reduce_tensor(x)[1]) == [x.untyped_storage()]


@pytest.fixture
def restored(monkeypatch):
    patched = {
        torch.UntypedStorage: ("share_memory_", "is_shared"),
        torch.Tensor: ("__dlpack__", "__dlpack_device__"),
        torch: ("from_dlpack",),
        torch.utils.dlpack: ("from_dlpack",),
    }
    for owner, names in patched.items():
        for name in names:
            monkeypatch.setattr(owner, name, getattr(owner, name))


@pytest.mark.usefixtures("restored")
def test_patch_shared_memory():
    seen = []
    sharing.patch_shared_memory(seen.append, lambda _: "ours")
    assert torch.ones(2, device="tpu").share_memory_().is_shared() == "ours"
    assert torch.ones(2).share_memory_().is_shared() is True and len(seen) == 1


@pytest.mark.usefixtures("restored")
def test_patch_dlpack_export():
    sharing.patch_dlpack_export(lambda _: "capsule", lambda _: "place")
    x = torch.ones(2, device="tpu")
    assert (x.__dlpack__(), x.__dlpack_device__(), x.cpu().__dlpack_device__()) == ("capsule", "place", (1, 0))


@pytest.mark.usefixtures("restored")
def test_patch_from_dlpack():
    sharing.patch_from_dlpack(lambda original, x, device, copy: (original(x).tolist(), device, copy))
    assert torch.from_dlpack is torch.utils.dlpack.from_dlpack
    assert torch.from_dlpack(torch.ones(1), device="tpu", copy=True) == ([1], "tpu", True)
