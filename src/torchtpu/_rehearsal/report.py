"""`torch.tpu.rehearse`, and the report that it gives."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any

from torchtpu import _C
from torchtpu._distributed import fake_world
from torchtpu._rehearsal import advice, files, links, targets, text
from torchtpu._rehearsal.observer import Notes, Observer, Stop
from torchtpu._rehearsal.programs import Program
from torchtpu._targets import aot, hardware

MAX_LAUNCHES = 10_000
_OPS_SHOWN = 15

NOT_COVERED = (
    "Times are the compiler's estimates, not measurements. They leave out the host, transfers, launch overhead, "
    "loops, custom kernels and collectives."
)

_CPU_SOURCE = "XLA's CPU plugin, not a TPU's HBM"
_CPU_NOTE = (
    'The memory figures for "cpu" are the CPU plugin\'s, and "fits" compares them with this machine\'s memory. '
    "A TPU's compiler fuses and pads otherwise, so its HBM will differ. "
    "The plugin estimates no cycles, so there is no step time, no cost for a price, and no gain beside the advice."
)


@dataclass(frozen=True)
class Step:
    """The mean of the last steps, which can be a fraction of a launch."""

    launches: dict[Program, float]
    events: dict[tuple[str, str], float]
    samples: float


class Report:
    """What a rehearsal has launched so far, as it would go on `target`. `str()` gives a table.

    Without libtpu a TPU's report has its `programs` and a table of what was recorded, and its figures raise.
    """

    def __init__(self, observer: Observer, target: targets.Target) -> None:
        self._observer, self._target = observer, target
        self._all: list[Program] = []
        self._files: list[str] = []

    @property
    def programs(self) -> list[Program]:
        """In the order of their first launch. During a program's warm-up, its pieces stand in its place."""
        self._collect_programs()
        counts = Counter(number for launch in self._observer.notes.launches for number in launch.programs)
        for number, count in counts.items():
            self._all[number].launches = count
        return [self._all[number] for number in counts]

    @property
    def _steady_programs(self) -> list[Program]:
        self._collect_programs()
        return list(dict.fromkeys(self._all[n] for launch in self._observer.notes.launches for n in launch.steady))

    @property
    def hbm_bytes(self) -> int:
        """The peak on one chip: a program's needs, and the other tensors that live while it runs.

        For "cpu" it is the CPU plugin's peak in this machine's memory.
        """
        return max(self._timeline(), default=0)

    @property
    def fits(self) -> bool:
        return self.hbm_bytes <= self._target.capacity_bytes

    @property
    def kernels(self) -> list[dict[str, str]]:
        """Each op that has a kernel or a core of its own: its `op`, `kernel`, `core` and `line`."""
        self._compile()
        return [
            asdict(kernel) for kernel in dict.fromkeys(k for p in self._steady_programs for k in p._compiled.kernels)
        ]

    def clear(self) -> None:
        """Forgets what has been launched so far, such as the steps of a warm-up."""
        self._observer.flush()
        self._observer.notes = Notes()

    def to_dict(self, price: float | None = None) -> dict[str, Any]:
        """The whole report as plain data. `price` is that of one chip for an hour."""
        observer, tpus, peak, step = self._observer, self._target.slice, self.hbm_bytes, self._step()
        parameters = min(observer.parameter_bytes, peak)
        state = min(observer.state_bytes, peak - parameters)
        return {
            "format": 1,
            "target": self._target.name,
            "chips": self._target.chips,
            "fits": self.fits,
            "hbm": {
                "peak_bytes": peak,
                "capacity_bytes": self._target.capacity_bytes,
                "parameter_bytes": parameters,
                "optimizer_state_bytes": state,
                "activation_bytes": peak - parameters - state,
                "at_each_launch": self._timeline(),
                **({} if tpus else {"source": _CPU_SOURCE}),
            },
            "step": self._describe_step(step, tpus, price) if tpus else None,
            "compile_seconds": sum(program.compile_seconds for program in self.programs),
            "programs": [
                {name: getattr(program, name) for name in ("launches", "hbm_bytes", "cycles", "compile_seconds")}
                for program in self.programs
            ],
            "costliest_ops": self._costliest(step),
            "kernels": self.kernels,
            "advice": advice.for_step(step.launches, step.events, tpus.generation if tpus else None),
            **self._placeholder_effects(),
            "notes": self._remarks(any(program._compiled.refusal for program in self._steady_programs)),
        }

    def __str__(self) -> str:
        try:
            return text.render([self.to_dict()])
        except aot.MissingCompilerError as error:
            return text.render([self._recording(why=str(error))])

    def _recording(self, why: str) -> dict[str, Any]:
        """The parts of `to_dict` that need no compiler."""
        step = self._step()
        return {
            "target": self._target.name,
            "chips": self._target.chips,
            "programs": [{"launches": program.launches} for program in self.programs],
            "advice": advice.for_step(step.launches, step.events, None),
            **self._placeholder_effects(),
            "notes": [f"Memory, times and kernels are left out, because {why}.", *self._remarks(has_refusal=False)],
        }

    def _placeholder_effects(self) -> dict[str, list[str]]:
        reads = [line for event, line in self._observer.notes.events if event == "placeholder read"]
        return {"placeholder_reads": reads, "files_not_written": self._files}

    def _collect_programs(self) -> None:
        self._observer.flush()
        self._all += (Program(noted, self._target) for noted in self._observer.programs[len(self._all) :])

    def _compile(self) -> None:
        self._target.load_compiler()
        # Each compile is parallel in part, and a large one takes several GB.
        pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 4))
        try:
            list(pool.map(lambda program: program.hbm_bytes, dict.fromkeys(self._steady_programs + self.programs)))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for the compiler.

    def _timeline(self) -> list[int]:
        self._compile()
        return [self._needed_by(launch.steady) + launch.other_bytes for launch in self._observer.notes.launches]

    def _needed_by(self, numbers: list[int]) -> int:
        if len(numbers) == 1:
            return self._all[numbers[0]].hbm_bytes
        pieces = [self._all[number] for number in numbers]
        return max(piece.hbm_bytes - piece._noted.input_bytes - piece._noted.output_bytes for piece in pieces)

    def _step(self) -> Step:
        self._collect_programs()
        notes = self._observer.notes
        boundaries = notes.optimizer_steps or notes.model_calls
        # A step is launched after its boundary, so the launches between two boundaries belong to the earlier step.
        cuts = [i for i in range(1, len(boundaries)) if boundaries[i].launches > boundaries[i - 1].launches]
        if len(cuts) >= 2:
            first, last = boundaries[cuts[-2]], boundaries[cuts[-1]]
            count, launches = cuts[-1] - cuts[-2], notes.launches[first.launches : last.launches]
            events, samples = last.events - first.events, last.samples - first.samples
        else:
            count, launches = max(len(boundaries), 1), notes.launches[notes.first_model_launch :]
            events, samples = notes.events, notes.samples
        programs = Counter(self._all[number] for launch in launches for number in launch.steady)
        return Step(
            {program: n / count for program, n in programs.items()},
            {event: n / count for event, n in events.items()},
            samples / count,
        )

    def _describe_step(self, step: Step, tpus: hardware.Slice, price: float | None) -> dict[str, Any] | None:
        generation = tpus.generation
        cycles = sum(program._cycles * n for program, n in step.launches.items())
        if not cycles or any(program._compiled.refusal for program in step.launches):
            return None
        seconds = cycles / generation.hertz
        flops = sum(program._noted.flops * n for program, n in step.launches.items())
        between_chips = self._describe_links(step, tpus)
        whole = between_chips["projected_step_seconds"] if between_chips else seconds
        hours_a_million = whole / 3600 / generation.devices_per_chip * 1e6 / step.samples if step.samples else None
        return {
            "estimated_cycles": round(cycles),
            "estimated_seconds": seconds,
            "estimated_utilization": flops / seconds / generation.bf16_flops,
            "launches": sum(step.launches.values()),
            "uncosted_ops": sum(i.is_uncosted for program in step.launches for i in program._compiled.instructions),
            "samples": step.samples,
            "estimated_cost_per_million_samples": None
            if price is None or not hours_a_million
            else price * hours_a_million,
            "not_covered": NOT_COVERED,
            "collectives": between_chips,
        }

    def _describe_links(self, step: Step, tpus: hardware.Slice) -> dict[str, Any] | None:
        each = [(links.project(program._compiled.instructions, tpus), n) for program, n in step.launches.items()]
        kinds = {
            kind: {
                "bytes_sent": round(sum(traffic.sent[kind] * n for traffic, n in each)),
                "bytes_overlapped": round(sum(traffic.overlapped[kind] * n for traffic, n in each)),
            }
            for kind in sorted({kind for traffic, _ in each for kind in traffic.sent})
        }
        seconds = sum(traffic.seconds * n for traffic, n in each)
        return {"kinds": kinds, "projected_step_seconds": seconds, "method": links.METHOD} if kinds else None

    def _costliest(self, step: Step) -> list[dict[str, Any]]:
        cycles: dict[tuple[str, str, str], float] = defaultdict(float)
        modules: dict[str, set[str]] = defaultdict(set)
        for program, count in step.launches.items():
            for item in program._compiled.instructions:
                # The layers of a stack are one entry.
                stack = ".".join("*" if part.isdecimal() else part for part in item.origin.module.split("."))
                cycles[item.op + " (backward)" * item.origin.is_backward, stack, item.origin.line] += (
                    item.cycles * count
                )
                modules[stack].add(item.origin.module)
        names = {stack: stack if len(members) > 1 else min(members) for stack, members in modules.items()}
        total = sum(cycles.values())
        return [
            {"op": op, "module": names[module], "line": line, "estimated_cycles": round(cost), "share": cost / total}
            for (op, module, line), cost in sorted(cycles.items(), key=lambda item: -item[1])[:_OPS_SHOWN]
            if cost
        ]

    def _remarks(self, has_refusal: bool) -> list[str]:
        observer, target, remarks = self._observer, self._target, []
        if observer.trains_on_cpu or not observer.notes.launches:
            remarks.append(
                'The model was left on the CPU, or nothing ran on the device. Move the model and its inputs to "tpu"; '
                "torch.cuda.is_available() is false on a TPU machine, unless you pass --cuda."
            )
        if observer.stopped_because:
            remarks.append(f"The script was stopped, because {observer.stopped_because}.")
        if any(launch.programs != launch.steady for launch in observer.notes.launches):
            remarks.append(
                "Repeated layers share their programs during a warm-up, and those are the programs listed. "
                "The peak and the step are for what is compiled in the background and then takes over."
            )
        if has_refusal:
            remarks.append(
                "The compiler gave up on a program that is too large, so the peak is at least what is shown."
            )
        if observer.worlds:
            remarks.append(f"The script played rank 0 of {max(observer.worlds)}. The figures are for its device.")
        elif target.devices > 1:
            remarks.append(
                f"A process uses one of the slice's {target.devices} devices, and this one joined no process group. "
                "The figures are for that one, and the cost assumes that each runs a copy."
            )
        return remarks if target.slice else [*remarks, _CPU_NOTE]


@contextlib.contextmanager
def observing(observer: Observer, run: bool, target: hardware.Slice | None = None) -> Iterator[list[str]]:
    """Rehearses the block as rank 0 of `target`. Gives a list of the files that were kept from being written."""
    world = (target.devices, target.devices_per_host) if target else (1, 1)
    with observer.watching(run, target), fake_world.as_rank_zero(*world) as observer.worlds:
        has_ranks = world[0] > 1

        # What the other ranks send is made up, whether or not the tensors hold data.
        def is_tainted() -> bool:
            return observer.has_read_placeholder or max(observer.worlds, default=1) > 1

        # On a target of one device, a script can still ask for a larger world by its size.
        def is_at_risk() -> bool:
            return has_ranks or not run or is_tainted()

        with files.guarding(is_at_risk, is_tainted, has_ranks) as not_written:
            yield not_written


@contextlib.contextmanager
def rehearse(target: str, run: bool = False, *, max_launches: int = MAX_LAUNCHES) -> Iterator[Report]:
    """Gives a report of how the block would go on `target`: a TPU such as "v5e-1", or "cpu" for the CPU plugin.

    It needs no chip, and only a TPU's figures need libtpu.
    Unless `run` is true, large tensors and all that depends on weights hold no data.
    """
    parsed = targets.parse(target)
    observer = Observer(max_launches, stops_when_steady=False, for_tpu=parsed.slice is not None)
    report = Report(observer, parsed)
    with contextlib.suppress(aot.MissingCompilerError):
        parsed.load_compiler()
    try:
        with observing(observer, run, parsed.slice) as report._files:
            yield report
    except Stop:
        lines = report._placeholder_effects()["placeholder_reads"]
        hint = f"; a loop may be waiting on the placeholders read at {', '.join(sorted(lines))}" if lines else ""
        raise RuntimeError(f"the rehearsal was stopped, because {observer.stopped_because}{hint}") from None
    _C.drain()
    with contextlib.suppress(aot.MissingCompilerError):
        report._compile()
