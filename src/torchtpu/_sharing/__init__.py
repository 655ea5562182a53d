"""Passes tensors to other processes and libraries. Both get copies, since the device's memory has no address."""

from torchtpu._sharing import dlpack, processes
from torchtpu._torch_compat import sharing


def install() -> None:
    sharing.patch_reductions(processes.reduce_tensor, processes.reduce_storage)
    sharing.patch_shared_memory(processes.share, processes.is_shared)
    sharing.patch_dlpack_export(dlpack.export, dlpack.locate)
    sharing.patch_from_dlpack(dlpack.convert)
