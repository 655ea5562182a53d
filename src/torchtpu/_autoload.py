"""Decides whether to become PyTorch's one out-of-tree device, and then connects all parts of the package to PyTorch.

The parts are imported late. Loading the C++ core claims the device, and most parts are not needed before its first use.
Even `_torch_compat` waits until PyTorch is known to be the right one.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from torchtpu import _other_torch
from torchtpu._targets import platforms
from torchtpu._utils import environment
from torchtpu._utils.imports import after_import

_installed = False
_was_imported_by_torch = False


def on_import() -> None:
    """An import by the user always installs the device. One by PyTorch's autoload leaves that to `autoload`."""
    global _was_imported_by_torch
    _was_imported_by_torch = _is_autoloading()
    if _was_imported_by_torch:
        return
    if problem := _other_torch.problem():
        raise ImportError(problem)
    install()


def _is_autoloading() -> bool:
    """Whether `import torch` is loading its backends on this thread. Only the stack can tell."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "_import_device_backends":
        frame = frame.f_back
    return frame is not None


def autoload() -> None:
    """The entry point that `import torch` calls. It leaves a machine with a GPU and no TPU as it was."""
    if problem := _other_torch.problem():
        if _is_wanted():
            _other_torch.stand_in(problem)
    else:
        from torchtpu import _torch_compat

        if _torch_compat.privateuse1_name() is not None:
            return
        if _is_wanted():
            install()
            return
    if _was_imported_by_torch:
        # Otherwise the user's own `import torchtpu` would find the package loaded, and do nothing.
        for name in [name for name in sys.modules if name.partition(".")[0] == "torchtpu"]:
            del sys.modules[name]


def _is_wanted() -> bool:
    is_asked_for = os.environ.get("TORCH_TPU_PLATFORM") or os.environ.get(environment.TRANSLATION)
    return bool(is_asked_for or platforms.count_chips() or not _has_gpu())


def _has_gpu() -> bool:
    # Counting goes through NVML, which unlike is_available() does not break a later fork.
    return torch.cuda.device_count() > 0 or torch.xpu.device_count() > 0


def install() -> None:
    """Makes "tpu" a device. The plugin is not loaded until the device is used."""
    global _installed
    if _installed:
        return
    _installed = True
    torch.utils.rename_privateuse1_backend("tpu")

    from torchtpu import _C, _sharing, _torch_compat, integrations, tpu
    from torchtpu._distributed import process_group
    from torchtpu._runtime import startup
    from torchtpu._torch_compat import patches

    startup.prepare(on_first_use=_install_the_rest)
    patches.patch_inductor(_compile_backend_for)
    patches.patch_graph_exit(lambda error: _C.fail_capture(f"its block raised {error!r}"))
    patches.patch_fork_rng()
    _patch_for_existing_scripts()
    process_group.register()
    _torch_compat.register_device_module(tpu)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _sharing.install()
    integrations.install()
    if os.environ.get(environment.TRANSLATION):
        tpu.translate_cuda()


def _patch_for_existing_scripts() -> None:
    """Having an accelerator changes what PyTorch does, even for a program that never names this one."""
    from torchtpu import _C
    from torchtpu._runtime import startup
    from torchtpu._torch_compat import cuda_amp, data_parallel, unused_device

    unused_device.patch_queries(_C.current_device, _C.current_stream)
    unused_device.patch_pinning_thread()
    unused_device.patch_first_fake_tensor(startup.start)
    unused_device.patch_backward(_C.prepare_backward)
    if torch.distributed.is_available():
        unused_device.patch_barrier()
    for name, patch in unused_device.PATCHES_OF_MODULES.items():
        after_import(name, functools.partial(patch, is_in_use=startup.has_started))
    is_beside_gpu = _has_gpu()
    data_parallel.patch_module(is_beside_gpu)
    data_parallel.patch_function(is_beside_gpu)
    data_parallel.patch_transfers(is_beside_gpu)
    cuda_amp.patch_autocast(startup.has_started)
    cuda_amp.patch_grad_scaler()


def _compile_backend_for(graph: torch.fx.GraphModule) -> Callable[..., Any] | None:
    from torchtpu._compile import backend

    return backend.tpu if backend.uses_tpu(graph) else None


def _install_the_rest() -> None:
    from torchtpu import _decompositions, _late_errors, _optimizers
    from torchtpu._compile import fakes
    from torchtpu._debug import notices, xprof
    from torchtpu._kernels import attention, ragged  # noqa: F401  (`ragged` adds a decomposition)
    from torchtpu._torch_compat import patches

    patches.patch_tensor_printing()
    notices.install()
    xprof.install()
    attention.install()
    _decompositions.register()
    fakes.register()
    _optimizers.install()
    _late_errors.install()
