"""A rehearsed program, and what its target's compiler makes of it."""

import re
import time
from dataclasses import dataclass, field

from torchtpu import _C
from torchtpu._rehearsal import hlo
from torchtpu._rehearsal.targets import Target
from torchtpu._targets import aot

_TOO_LARGE = re.compile(
    r"Used ([\d.]+)([KMGT]?) of [\d.]+[KMGT]? hbm|\(([\d.]+)([KMGT]?)\) exceeds available HBM", re.I
)


@dataclass(frozen=True)
class Compiled:
    hbm_bytes: int
    seconds: float
    instructions: list[hlo.Instruction] = field(default_factory=list)
    kernels: list[hlo.Kernel] = field(default_factory=list)
    refusal: str = ""  # The compiler's message, if the program is too large for the chip.


class Program:
    """One program of a rehearsal, with how often it was launched. It is compiled when its cost is first asked for."""

    def __init__(self, noted: _C.NotedProgram, target: Target) -> None:
        self.launches = 0
        self._noted, self._target = noted, target

    @property
    def stablehlo(self) -> str:
        """Its text, with the op, the line and the module of each instruction as a location."""
        return self._target.assign_devices(self._noted.located_text)

    @property
    def hbm_bytes(self) -> int:
        """What one launch needs: its arguments, its results and its temporaries. For "cpu" that is not HBM."""
        return self._compiled.hbm_bytes

    @property
    def cycles(self) -> int | None:
        """The TPU compiler's estimate for one launch, in which loops count as nothing. None for "cpu"."""
        return self._cycles if self._target.slice else None

    @property
    def compile_seconds(self) -> float:
        return self._compiled.seconds

    @property
    def _cycles(self) -> int:
        return sum(instruction.cycles for instruction in self._compiled.instructions)

    @property
    def _compiled(self) -> Compiled:
        # Python 3.11's cached_property would let only one program compile at a time.
        if "_outcome" not in vars(self):
            self._outcome = self._compile()
        return self._outcome

    def _compile(self) -> Compiled:
        text, start = self.stablehlo, time.perf_counter()
        try:
            binary = self._target.compile(text)
        except aot.RefusedProgramError as error:
            if not aot.is_too_large(error):
                message = f"the compiler for {self._target.name} refused a program: {error}"
                raise aot.RefusedProgramError(message) from None
            return Compiled(self._bytes_refused(str(error)), time.perf_counter() - start, refusal=str(error))
        seconds = time.perf_counter() - start
        if not self._target.slice:
            return Compiled(sum(binary.footprint()), seconds)
        optimized = binary.optimized_program()
        return Compiled(sum(binary.footprint()), seconds, hlo.instructions(optimized), hlo.kernels(optimized))

    def _bytes_refused(self, message: str) -> int:
        """At least this much. The compiler says how much only for some of the ways in which a program is too large."""
        known = [self._noted.input_bytes + self._noted.output_bytes, self._target.capacity_bytes + 1]
        if match := _TOO_LARGE.search(message):
            number, unit = match.group(1, 2) if match[1] else match.group(3, 4)
            size = int(float(number) * 1024 ** " KMGT".index(unit or " "))
            # What it calls temporaries include the results.
            known.append(size if match[1] else size + self._noted.input_bytes)
        known += [int(size) for size in re.findall(r"Allocation \(size=(\d+)\)", message)]
        return max(known)
