"""Patches for `nn.DataParallel` and the functions of `nn.parallel`, whose transfers PyTorch has only for CUDA.

PyTorch would also move a CPU model to the device as it wraps it. Here a model runs where it is, on the whole batch.
Beside a GPU, all that is not on the tpu device is left to PyTorch.
"""

import functools
import importlib
import itertools
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import _functions, scatter_gather
from torch.utils._pytree import tree_leaves, tree_map_only

_Device = int | str | torch.device
_has_warned = False


def _device(named: _Device) -> torch.device:
    """As in `nn.parallel`, -1 is the CPU, and of any other device only the index counts."""
    if not isinstance(named, int):
        named = torch.device(named)
        if named.type == "cpu":
            return named
        named = torch.accelerator.current_device_index() if named.index is None else named.index
    return torch.device("cpu") if named < 0 else torch.device("tpu", named)


def _index(named: _Device) -> int:
    device = _device(named)
    return -1 if device.type == "cpu" else device.index


def _home(module: nn.Module) -> torch.device | None:
    """The module's device, if that is a tpu device."""
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        return tensor.device if tensor.device.type == "tpu" else None
    return None


def _count(device_ids: Sequence[_Device] | None) -> int:
    return torch.accelerator.device_count() if device_ids is None else len(device_ids)


def _depth_of_caller() -> int:
    """The `stacklevel` of the first frame outside PyTorch and these patches."""
    inside = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))
    frames = enumerate(traceback.walk_stack(sys._getframe(1)), start=1)
    return next((depth for depth, (frame, _) in frames if not frame.f_code.co_filename.startswith(inside)), 1)


def _warn_of_idle_devices(home: torch.device) -> None:
    global _has_warned
    if torch.compiler.is_compiling() or _has_warned:
        return
    _has_warned = True
    warnings.warn(
        f"DataParallel runs the whole batch on {home}. To use the other tpu devices, use DistributedDataParallel (DDP) "
        "under torchrun",
        stacklevel=_depth_of_caller(),
    )


def _run(module: nn.Module, scattered: tuple[Any, Any], output_device: _Device | None) -> Any:
    inputs, kwargs = scattered
    output = module(*inputs[0], **kwargs[0]) if inputs else module()
    return output if output_device is None else tree_map_only(Tensor, lambda x: x.to(_device(output_device)), output)


def patch_module(is_beside_gpu: bool) -> None:
    """A model may be moved after it is wrapped, so each call looks where it is."""
    initialize, forward = nn.DataParallel.__init__, nn.DataParallel.forward

    @functools.wraps(initialize)
    def initialize_ours(
        self: Any, module: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0
    ) -> None:
        home = _home(module) if isinstance(module, nn.Module) else None
        if is_beside_gpu and not home:
            return initialize(self, module, device_ids, output_device, dim)
        super(nn.DataParallel, self).__init__()
        self.module, self.dim, self.device_ids = module, dim, []
        self._spans_devices = _count(device_ids) > 1
        # With one device PyTorch leaves the output where it is.
        self._asked_output = output_device if self._spans_devices else None
        if not home:
            return None
        if device_ids is not None and len(device_ids) == 1:
            module.to(home := _device(device_ids[0]))
        self.device_ids, self.src_device_obj = [home.index], home
        self.output_device = home.index if self._asked_output is None else _index(self._asked_output)
        if self._spans_devices:
            _warn_of_idle_devices(home)
        return None

    @functools.wraps(forward)
    def forward_ours(self: Any, *inputs: Any, **kwargs: Any) -> Any:
        home = _home(self.module) if isinstance(self.module, nn.Module) else None
        if home is None:
            return forward(self, *inputs, **kwargs) if is_beside_gpu else self.module(*inputs, **kwargs)
        if getattr(self, "_spans_devices", False):  # One that was pickled elsewhere lacks our attributes.
            _warn_of_idle_devices(home)
        if torch.compiler.is_dynamo_compiling() and type(self).scatter is nn.DataParallel.scatter:
            scattered = tree_map_only(Tensor, lambda x: x.to(home), ([inputs], [kwargs]))  # Without a graph break.
        else:
            scattered = self.scatter(inputs, kwargs, [home if is_beside_gpu else home.index])
        return _run(self.module, scattered, getattr(self, "_asked_output", None))

    nn.DataParallel.__init__ = initialize_ours  # type: ignore[method-assign]
    nn.DataParallel.forward = forward_ours  # type: ignore[method-assign]


def patch_function(is_beside_gpu: bool) -> None:
    """`nn.parallel.data_parallel` does the same without a wrapper."""
    source: Any = importlib.import_module("torch.nn.parallel.data_parallel")  # The function hides its module.
    original = source.data_parallel

    @functools.wraps(original)
    def data_parallel(
        module: nn.Module,
        inputs: Any,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        module_kwargs: Any = None,
    ) -> Any:
        home = _home(module)
        if is_beside_gpu and not home:
            return original(module, inputs, device_ids, output_device, dim, module_kwargs)
        if not isinstance(inputs, tuple):
            inputs = () if inputs is None else (inputs,)
        if not home:
            return module(*inputs, **(module_kwargs or {}))
        if spans_devices := _count(device_ids) > 1:
            _warn_of_idle_devices(home)
        scattered = scatter_gather.scatter_kwargs(inputs, module_kwargs, [home], dim)
        return _run(module, scattered, output_device if spans_devices else None)

    source.data_parallel = nn.parallel.data_parallel = data_parallel


def _scatter(devices: Sequence[_Device], sizes: Sequence[int] | None, dim: int, x: Tensor) -> tuple[Tensor, ...]:
    if len(devices) == 1:
        return (x.to(_device(devices[0])),)
    parts = x.chunk(len(devices), dim) if sizes is None else x.split(list(sizes), dim)
    return tuple(part.to(_device(device)) for part, device in zip(parts, devices, strict=False))


def _gather(device: _Device, dim: int, *parts: Tensor) -> Tensor:
    return torch.cat([torch.atleast_1d(part).to(_device(device)) for part in parts], dim)


def _replicate(tensors: Sequence[Tensor], devices: Sequence[_Device], detach: bool = False) -> list[list[Tensor]]:
    """A view, unlike the parameter itself, does not become a parameter of the replica."""
    aliases = [x.detach() if detach else x.view_as(x) for x in tensors]
    return [[x.to(_device(device)) for x in aliases] for device in devices]


def _names_tpu(arguments: Any) -> bool:
    devices = (x.device if isinstance(x, Tensor) else x for x in tree_leaves(arguments))
    return any(isinstance(device, torch.device) and device.type == "tpu" for device in devices)


def patch_transfers(is_beside_gpu: bool) -> None:
    """`scatter`, `gather` and `replicate` each rest on one function, for which ordinary ops can stand in."""

    def replace(owner: Any, name: str, ours: Callable[..., Any], always: bool = False) -> None:
        original = getattr(owner, name)

        def choose(*args: Any, **kwargs: Any) -> Any:
            return (ours if always or _names_tpu(args) else original)(*args, **kwargs)

        setattr(owner, name, staticmethod(choose) if isinstance(owner, type) else choose)

    replace(_functions.Scatter, "apply", _scatter, always=not is_beside_gpu)
    replace(_functions.Gather, "apply", _gather)
    replace(importlib.import_module("torch.nn.parallel.replicate"), "_broadcast_coalesced_reshape", _replicate)
