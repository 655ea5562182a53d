"""A process's place in a slice of chips, from torchrun's variables."""

import contextlib
import fcntl
import os
import socket
import struct

from torchtpu._targets import hardware

_FIRST_PORT = 8476
_NO_BARRIER = "--xla_tpu_use_enhanced_launch_barrier=false"
_GET_ADDRESS = 0x8915  # SIOCGIFADDR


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


def local_ranks() -> int:
    """How many processes share this host's chips, one each. It is 0 outside a launcher."""
    if int(os.environ.get("WORLD_SIZE") or 1) == 1 or "LOCAL_RANK" not in os.environ:
        return 0
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ["WORLD_SIZE"])


def _hosts_of_ranks(rank: int, size: int) -> list[str]:
    if size == local_ranks():
        return ["localhost"] * size
    import torch.distributed as dist

    store, _, _ = next(dist.rendezvous("env://", rank, size))
    keys = [f"torchtpu/hosts/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{other}" for other in range(size)]
    store.set(keys[rank], own_address())
    store.wait(keys)
    _stores.append(store)
    return [host.decode() for host in store.multi_get(keys)]


# Rank 0 may be the store's server, which must outlive the other ranks' reads.
_stores: list[object] = []


def variables(generation: hardware.Generation) -> dict[str, str]:
    """What libtpu must be told before it starts, for one process a device. It waits for the other hosts."""
    size, local_rank = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_RANK"])
    rank = int(os.environ.get("RANK", local_rank))  # Lightning's own launcher does not set it.
    chips, odd = divmod(size, generation.devices_per_chip)
    target = hardware.Slice(generation, max(chips, 1))
    if odd or target.shape_chips != chips:
        raise RuntimeError(f"expected one process for each device of a {generation.name} slice, got {size} processes")
    cores = (generation.devices_per_chip,) * (generation.devices_per_chip > 1)
    bounds = ",".join(map(str, (*target.shape, 1)[:3] + cores))
    single = ",".join("1" * (3 + len(cores)))
    hosts = _hosts_of_ranks(rank, size)
    flags = os.environ.get("LIBTPU_INIT_ARGS", "")
    return {
        "TPU_VISIBLE_CHIPS": str(local_rank),
        "TPU_VISIBLE_DEVICES": str(local_rank),
        "CLOUD_TPU_TASK_ID": str(rank),
        "TPU_PROCESS_BOUNDS": bounds,
        "TPU_HOST_BOUNDS": bounds,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": single,
        "TPU_CHIPS_PER_HOST_BOUNDS": single,
        "TPU_PROCESS_ADDRESSES": ",".join(f"{host}:{_FIRST_PORT + i % local_ranks()}" for i, host in enumerate(hosts)),
        "TPU_PROCESS_PORT": str(_FIRST_PORT + local_rank),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "LIBTPU_INIT_ARGS": flags if "enhanced_launch_barrier" in flags else f"{flags} {_NO_BARRIER}".strip(),
    }


def prepare(generation: hardware.Generation) -> None:
    """A user who has laid out the processes already is left alone."""
    if local_ranks() and "TPU_PROCESS_ADDRESSES" not in os.environ:
        os.environ.update(variables(generation))
