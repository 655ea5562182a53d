"""A process's place in a slice of chips, and the variables that tell it to libtpu."""

import contextlib
import fcntl
import math
import os
import re
import socket
import struct
from dataclasses import dataclass
from typing import Any

from torchtpu._targets import chips
from torchtpu._utils import environment

_FIRST_PORT = 8476
_GET_ADDRESS = 0x8915  # SIOCGIFADDR
_MOST_RANKS = 1 << 20

# libtpu has an older name for each of these, in which a process is a host. Colab, Kaggle and Kubernetes set the older
# ones to describe the machine, so only the newer ones count as a user's own layout.
_PROCESSES = ("TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS")
_CHIPS_OF_EACH = ("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS")
_VISIBLE = ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES")
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"

# Without it, libtpu's lock file admits one process to a host, whichever chips it wants.
SHARED_HOST = {"ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
# Ranks can hang in this barrier.
NO_LAUNCH_BARRIER = "--xla_tpu_use_enhanced_launch_barrier=false"


def own_address() -> str:
    """Where other ranks can reach this one. It is chosen as Gloo chooses, so that one setting serves both."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        with socket.socket() as probe:
            try:
                answer = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("256s", os.fsencode(interface)[:15]))
            except OSError as error:
                raise RuntimeError(f"GLOO_SOCKET_IFNAME={interface} has no IPv4 address: {error}") from None
        return socket.inet_ntoa(answer[20:24])
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return str(address[0])
    return "127.0.0.1"


@dataclass(frozen=True)
class Rank:
    number: int
    world_size: int
    local: int
    local_size: int
    store: Any = None  # Where the ranks meet, if not at MASTER_ADDR.


_joined: Rank | None = None
# Rank 0 may be the store's server, which must outlive the other ranks' reads.
_stores: list[object] = []


def _gather(store: Any, subject: str, rank: int, size: int, value: str) -> list[str]:
    if store is None:
        import torch.distributed as dist

        store, _, _ = next(dist.rendezvous("env://", rank, size))
        _stores.append(store)
    keys = [f"torchtpu/{subject}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{other}" for other in range(size)]
    store.set(keys[rank], value)
    store.wait(keys)
    return [entry.decode() for entry in store.multi_get(keys)]


def join(store: Any, rank: int, size: int) -> None:
    """Finds this rank's place through its group's store, where no launcher has told it. It waits for the others."""
    global _joined
    hosts = _gather(store, "hosts", rank, size, socket.gethostname())
    _joined = Rank(rank, size, hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank]), store)


def _rank(devices_here: int) -> Rank | None:
    """None for a lone process."""
    if _joined or "LOCAL_RANK" not in os.environ or os.environ["LOCAL_RANK"].strip() == "-1":
        return _joined
    size = environment.count("WORLD_SIZE", 1, _MOST_RANKS)
    if size == 1:
        return None
    # Only torchrun sets them all.
    local_size = environment.count("LOCAL_WORLD_SIZE", min(size, devices_here), size)
    local = environment.count("LOCAL_RANK", 0, local_size - 1, least=0)
    node = environment.count("NODE_RANK", 0, size - 1, least=0)
    return Rank(environment.count("RANK", node * local_size + local, size - 1, least=0), size, local, local_size)


def _numbers(*names: str) -> tuple[int, ...]:
    """The list in the first of those variables that is set."""
    for name in names:
        if text := os.environ.get(name, "").strip(" \t\"'[]"):
            if not re.fullmatch(r"[0-9]{1,9}([ ,x]+[0-9]{1,9})*[ ,]*", text):
                raise ValueError(f"expected {name} to be numbers with commas between them, got {text!r}")
            return tuple(map(int, re.findall("[0-9]+", text)))
    return ()


def _visible_variable() -> str:
    """For a script that was written for CUDA, a list of GPUs counts too. One that hides them all is no list."""
    lists_gpus = re.fullmatch(r"[0-9][0-9, ]*", os.environ.get(_VISIBLE_GPUS, ""))
    return (
        _VISIBLE_GPUS
        if lists_gpus and environment.TRANSLATION in os.environ and not _numbers(*_VISIBLE)
        else _VISIBLE[0]
    )


def _listed(numbers: tuple[int, ...]) -> str:
    return ",".join(map(str, numbers))


def _size(bounds: tuple[int, ...]) -> int:
    return math.prod(bounds) if bounds else 0


def _stated_grid(count: int) -> chips.Grid | None:
    """That of a slice of `count` chips, if the environment describes one. Slices of one size come in several shapes."""
    processes, each = _numbers(*_PROCESSES)[:3], _numbers(*_CHIPS_OF_EACH)[:3]
    grids = _numbers(_PROCESSES[0])[:3], tuple(a * b for a, b in zip(processes, each, strict=False))
    return next((grid for grid in grids if len(grid) == 3 and _size(grid) == count), None)


def with_flag(flags: str, flag: str) -> str:
    """`flags`, with `flag` added unless they set it already, in any of its spellings."""
    name = flag.lstrip("-").partition("=")[0]
    return flags if re.search(rf"(^|\s)--?(no)?{name}\b", flags) else f"{flags} {flag}".strip()


class Layout:
    """Which of a host's devices this process takes, and with whom it forms a slice.

    A rank takes one. A lone process takes all that are visible, as a slice of their own. Making a layout waits for
    nothing, and raises ValueError for one that cannot work.
    """

    def __init__(self, host: chips.Host, usable: tuple[chips.Device, ...]) -> None:
        self.host, self._usable = host, usable
        self._chosen = _numbers(variable := _visible_variable(), *_VISIBLE)
        if len(set(self._chosen)) < len(self._chosen) or max(self._chosen, default=0) >= len(host.devices):
            raise ValueError(
                f"expected {variable} to list different devices from 0 to {len(usable) - 1}, "
                f"got {_listed(self._chosen)}"
            )
        self._visible = self._chosen or tuple(range(len(usable)))
        self.rank = _rank(len(usable))
        if self.rank:
            self._lay_out_rank(self.rank)
        else:
            self._lay_out_alone()

    def _lay_out_alone(self) -> None:
        kind, self._own = self.host.kind, self._visible
        processes, each = _size(_numbers(_PROCESSES[0])), _numbers(*_CHIPS_OF_EACH)[:3]
        if each and (processes or _numbers(_CHIPS_OF_EACH[0])):
            self._own = self._visible[: _size(each) * kind.devices_per_chip]
        self.device_count = len(self._own)
        count = -(-self.device_count // kind.devices_per_chip)
        self.grid = each if _size(each) == count else (1, 1, 1) if count == 1 else kind.grid(count)
        # Bounds for one process do not stand against a list of fewer chips.
        self._is_the_users = processes > 1 or (processes == 1 and (self.grid == each or not self._chosen))
        if not self.grid and kind.axes and not self._is_the_users:
            raise ValueError(
                f"expected 1, 2, 4 or 8 neighbouring chips, got {count}; TPU_VISIBLE_CHIPS can choose some of them"
            )

    def _lay_out_rank(self, rank: Rank) -> None:
        kind, self.device_count = self.host.kind, rank.local_size
        addresses = os.environ.get("TPU_PROCESS_ADDRESSES", "").split(",")
        # Kubernetes lists one address for each host, which may happen to be as many as there are ranks.
        lists_hosts = not _numbers(*_PROCESSES[:1], *_CHIPS_OF_EACH[:1]) and _size(_numbers(_CHIPS_OF_EACH[1])) > 1
        self._is_the_users = len(addresses) == rank.world_size and not lists_hosts
        # Some launchers show each rank its own device alone.
        self._sees_only_its_own = len(self._chosen) == 1
        if len(self._visible) < rank.local_size and not self._sees_only_its_own and not self._is_the_users:
            raise ValueError(
                f"expected at most one process for each of the {len(self._visible)} visible devices, "
                f"got {rank.local_size} on this host"
            )
        self._own = self._visible[rank.local : rank.local + 1] or self._visible[:1]
        count, odd = divmod(rank.world_size, kind.devices_per_chip)
        self.grid = _stated_grid(count) or kind.grid(count)
        if self._is_the_users or (self.grid and not odd):
            return
        if not kind.axes:
            raise ValueError(
                f"the grid of these chips ({kind.name}) is not known: give it as TPU_PROCESS_BOUNDS, such as 2,2,1"
            )
        raise ValueError(
            f"expected one process for each device of a {kind.name} slice, got {rank.world_size} processes"
        )

    @property
    def has_peers(self) -> bool:
        return bool(self.rank) or (self._is_the_users and _size(_numbers(_PROCESSES[0])) > 1)

    @property
    def devices(self) -> tuple[chips.Device, ...]:
        return tuple(map(self._device, self._own))

    def _device(self, number: int) -> chips.Device:
        return self._usable[number] if number < len(self._usable) else self.host.devices[number]

    def _port(self, number: int) -> int:
        """A device has a port of its own, so jobs that share a host need not agree on theirs."""
        return _FIRST_PORT + self._device(number).position

    def variables(self) -> dict[str, str]:
        """What libtpu must be told before it starts. Ranks on several hosts wait for each other's addresses."""
        told = {} if "ALLOW_MULTIPLE_LIBTPU_LOAD" in os.environ else dict(SHARED_HOST)
        if self.rank:
            told["LIBTPU_INIT_ARGS"] = with_flag(os.environ.get("LIBTPU_INIT_ARGS", ""), NO_LAUNCH_BARRIER)
        if self._is_the_users:
            return told
        return told | (self._of_rank(self.rank) if self.rank else self._of_lone_process())

    def _of_lone_process(self) -> dict[str, str]:
        """Told nothing, libtpu on one host of a larger slice would wait for the other hosts for ever."""
        is_whole_host = len(self._own) == len(self.host.devices)
        if is_whole_host and _size(_numbers(*_PROCESSES)) == 1 and not _numbers(_CHIPS_OF_EACH[0]):
            return {}  # The machine is described as a slice of its own, as in a notebook.
        told = self._place(0, (1, 1, 1), [f"localhost:{self._port(self._own[0])}"])
        told |= {"TPU_WORKER_ID": "0", "TPU_WORKER_HOSTNAMES": "localhost"}
        told |= dict.fromkeys(_CHIPS_OF_EACH, _listed(self.grid)) if self.grid else {}
        is_narrowed = bool(self._chosen) or len(self._own) < len(self._usable)
        return told | (dict.fromkeys(_VISIBLE, _listed(self._own)) if is_narrowed else {})

    def _of_rank(self, rank: Rank) -> dict[str, str]:
        assert self.grid
        per_chip = self.host.kind.devices_per_chip
        bounds = self.grid + (per_chip,) * (per_chip > 1)
        told = self._place(rank.number, bounds, self._addresses(rank))
        told |= dict.fromkeys(_CHIPS_OF_EACH, _listed((1,) * len(bounds)))
        return told | dict.fromkeys(_VISIBLE, _listed(self._own))

    def _place(self, number: int, bounds: chips.Grid, addresses: list[str]) -> dict[str, str]:
        return dict.fromkeys(_PROCESSES, _listed(bounds)) | {
            "CLOUD_TPU_TASK_ID": str(number),
            "TPU_PROCESS_ADDRESSES": ",".join(addresses),
            "TPU_PROCESS_PORT": str(self._port(self._own[0])),
            "SKIP_MEGASCALE_PJRT_CLIENT": "true",  # Where several slices are described, it would wait for the others.
        }

    def _addresses(self, rank: Rank) -> list[str]:
        is_one_host = rank.world_size == rank.local_size
        if is_one_host and rank.number == rank.local and not self._sees_only_its_own:
            return [f"localhost:{self._port(number)}" for number in self._visible[: rank.local_size]]
        own = f"{'localhost' if is_one_host else own_address()}:{self._port(self._own[0])}"
        addresses = _gather(rank.store, "addresses", rank.number, rank.world_size, own)
        firsts: dict[str, int] = {}
        for other, address in enumerate(addresses):
            if (first := firsts.setdefault(address, other)) != other:
                raise ValueError(
                    f"ranks {first} and {other} both take the device at {address}. List a device for each local rank "
                    "in TPU_VISIBLE_CHIPS; on several hosts, name the interface between them in GLOO_SOCKET_IFNAME"
                )
        return addresses

    def awaited(self) -> str:
        """What a start that takes long may be waiting for, in words."""
        if self.rank:
            whom = (
                f"This is rank {self.rank.number}, and all {self.rank.world_size} ranks must use the device before any "
                f"can go on. Is the job running on every host, with the ports from {_FIRST_PORT} open between them?"
            )
        elif self.has_peers:
            whom = f"It waits for all {_size(_numbers(_PROCESSES[0]))} processes that TPU_PROCESS_BOUNDS describes."
        else:
            whom = "It waits for no other host. libtpu's log is in /tmp/tpu_logs."
        return " ".join([whom, *(f"The {holder}." for holder in chips.holders(self.devices))])

    def advice_after(self, failure: str) -> str:
        """What may be done about libtpu's refusal to start, or ""."""
        if not self.host.granted:
            return self.host.why_none_is_granted()
        holders = chips.holders(self.devices)
        if not holders and not re.search("busy|already in use", failure, re.I):
            return ""
        unseen = "its holder is of another user or container, or is JAX or torch_xla in this process"
        return (
            f"A chip is in use, and serves one process at a time: {'; '.join(holders) or unseen}. End that process, "
            "which may be another notebook's kernel, or start each job with chips of its own in TPU_VISIBLE_CHIPS. "
            "The ranks of one job need LOCAL_RANK and WORLD_SIZE, or init_process_group(), before using the device"
        )
