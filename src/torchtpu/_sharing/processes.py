"""torch.multiprocessing: a storage travels as its bytes, and the receiver puts those on its own device.

The bytes are in the message itself, so it outlives its sender. An error on the way is kept for the tensor's first use:
a `Queue` drops a message that it cannot pickle, and a `Pool` loses a task that it cannot unpickle, and both then hang.
"""

import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing import reductions

from torchtpu import _C
from torchtpu._locations import user_code
from torchtpu._torch_compat import tree_leaves
from torchtpu._torch_compat.sharing import storages_in

_Reduced = tuple[Callable[..., Any], tuple[Any, ...]]

# Keys in a storage's own dictionary, which PyTorch keeps for as long as the storage lives.
_IS_SHARED, _PROBLEM = "tpu_is_shared", "tpu_problem"

_NOT_SHARED = (
    "share_memory_() cannot share a tpu tensor: another process gets a copy, and neither sees the other's writes. "
    "Keep what processes update together on the CPU, or use torch.distributed"
)
_CHIPS_ARE_HELD = (
    "a TPU chip serves one process at a time, and the sender has opened its own. Send tensor.cpu(), or if this process "
    "has other chips, use the device here first"
)


class Undelivered(Tensor):
    """Stands in for a tensor that could not be sent or received, and raises the reason at any use."""

    problem: str

    def __new__(cls, problem: str) -> "Undelivered":
        tensor = super().__new__(cls)
        tensor.problem = problem
        return tensor

    def __reduce_ex__(self, _protocol: Any) -> _Reduced:
        return Undelivered, (self.problem,)

    @classmethod
    def __torch_function__(cls, _function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise RuntimeError(next(x.problem for x in tree_leaves((args, kwargs)) if isinstance(x, cls)))


def _warn_at_users_line(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(user_code.INTERNALS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def share(storage: UntypedStorage) -> UntypedStorage:
    _warn_at_users_line(_NOT_SHARED)
    vars(storage)[_IS_SHARED] = True
    return storage


def is_shared(storage: UntypedStorage) -> bool:
    return _IS_SHARED in vars(storage)


def reduce_storage(storage: UntypedStorage) -> _Reduced:
    data = bytearray(storage.nbytes())
    try:
        raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        if data:
            torch.frombuffer(data, dtype=torch.uint8).copy_(raw)
    except Exception as error:
        if threading.current_thread().name != "QueueFeederThread":
            raise
        return _missing_storage, (len(data), f"a tpu tensor could not be sent to this process: {error}")
    # A DataLoader's worker never looks at its batch again, so to write to that is no mistake.
    is_watched = torch.utils.data.get_worker_info() is None
    if is_watched:
        torch.ops.torchtpu.note_sent(raw)
    return _rebuild_storage, (data, storage.device, _C.platform_name() == "tpu", is_watched, is_shared(storage))


def _rebuild_storage(
    data: bytearray, device: torch.device, is_from_chips: bool, is_watched: bool, was_shared: bool
) -> UntypedStorage:
    try:
        # Opening the chips would fail, or wait for a slice's other hosts, or take them from the sender's successor.
        if is_from_chips and not _C.in_forked_child() and not torch.get_device_module("tpu").is_initialized():
            raise RuntimeError(_CHIPS_ARE_HELD)
        host = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8, device="cpu")
        raw = host.to(device)
    except RuntimeError as error:
        return _missing_storage(len(data), f"this process cannot receive a tensor on {device}: {error}")
    if is_watched:
        torch.ops.torchtpu.note_sent(raw)
    storage = raw.untyped_storage()
    if was_shared:
        vars(storage)[_IS_SHARED] = True
    return storage


def _missing_storage(size: int, problem: str) -> UntypedStorage:
    """A subclass of Tensor rebuilds itself, and so ends up on the meta device with only this warning."""
    _warn_at_users_line(problem)
    storage = UntypedStorage(size, device="meta")
    vars(storage)[_PROBLEM] = problem
    return storage


def reduce_tensor(tensor: Tensor) -> _Reduced:
    if tensor.is_leaf and (tensor.is_conj() or tensor.is_neg()):  # PyTorch would drop these flags.
        tensor = tensor.detach().resolve_conj().resolve_neg().requires_grad_(tensor.requires_grad)
    return _rebuild_tensor, reductions.reduce_tensor(tensor)


def _rebuild_tensor(rebuild: Callable[..., Tensor], arguments: tuple[Any, ...]) -> Tensor:
    for storage in storages_in(arguments):
        if problem := vars(storage).get(_PROBLEM):
            return Undelivered(problem)
    return rebuild(*arguments)
