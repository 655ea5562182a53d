"""What a program sends between chips, and a projection of how long that takes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from torchtpu._rehearsal.hlo import Instruction, Transfer
from torchtpu._targets import hardware

_HOP_SECONDS = 1e-6

METHOD = (
    "Projected times add the collectives to the compiler's estimates, in its schedule and at the published link "
    "speeds, halved on a slice without wraparound. They assume that a group gets all links, and 1 µs a hop."
)


@dataclass
class Traffic:
    """Of one device. Bytes are by the kind of collective."""

    sent: Counter[str] = field(default_factory=Counter)
    overlapped: Counter[str] = field(default_factory=Counter)  # Those that travel while something computes.
    seconds: float = 0  # Of compute, and of the waits for collectives.


def _duration(transfer: Transfer, target: hardware.Slice) -> float:
    share = 1 if target.wraps_around else 0.5
    hops = sum(side - 1 for side in target.shape) / (2 * share)
    return transfer.sent_bytes / (share * target.generation.link_bytes_per_second) + hops * _HOP_SECONDS


def project(instructions: Iterable[Instruction], target: hardware.Slice) -> Traffic:
    """The links carry one collective at a time."""
    traffic, links_free_at, computed = Traffic(), 0.0, 0
    in_flight: dict[Transfer, tuple[float, int]] = {}
    for instruction in instructions:
        for transfer in instruction.begins:
            links_free_at = max(links_free_at, traffic.seconds) + _duration(transfer, target)
            in_flight[transfer] = links_free_at, computed
        for transfer in instruction.ends:
            arrives_at, computed_before = in_flight.pop(transfer)
            traffic.seconds = max(traffic.seconds, arrives_at)
            traffic.sent[transfer.kind] += transfer.sent_bytes
            traffic.overlapped[transfer.kind] += transfer.sent_bytes * (computed > computed_before)
        traffic.seconds += instruction.cycles / target.generation.hertz
        computed += instruction.cycles
    return traffic
