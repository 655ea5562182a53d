"""What programs are rehearsed and precompiled for: a slice of TPUs, or the CPU plugin on this machine."""

from torchtpu import _C, _cache, _chipless, _chips, _startup


class Tpu:
    """Programs are recorded for it without libtpu. Compiling them needs libtpu, and no chip."""

    def __init__(self, tpus: _chips.Target) -> None:
        self.slice = tpus
        self.name, self.chips, self.devices = tpus.name, tpus.chips, tpus.devices
        self.capacity_bytes = tpus.generation.hbm_bytes

    def load_compiler(self) -> None:
        _chipless.topology(self.slice.generation)

    def describe_compiler(self) -> _cache.Compiler:
        return _chipless.describe_compiler(self.slice.generation)

    def placed(self, text: str) -> str:
        return _chipless.placed(self.slice, text)

    def compile(self, text: str) -> _C.Binary:
        return _chipless.compile_for(self.slice, text)


class CpuPlugin:
    """Its programs are those of a live run on that plugin. Its compiler gives their memory, and no cycles."""

    slice = None
    name, chips, devices = "cpu", 0, 1

    @property
    def capacity_bytes(self) -> int:
        """This machine's memory, beyond which a live run raises OutOfMemoryError."""
        return _C.capacity(0)

    def load_compiler(self) -> None:
        _startup.start()
        if (platform := _C.platform_name()) != "cpu":
            raise ValueError(f'the target "cpu" needs the CPU plugin, got {platform}; set TORCH_TPU_PLATFORM=cpu')

    def describe_compiler(self) -> _cache.Compiler:
        return _cache.live_compiler()

    def placed(self, text: str) -> str:
        return text

    def compile(self, text: str) -> _C.Binary:
        try:
            return _C.compile_here(text)
        except RuntimeError as error:
            raise _chipless.RefusedProgramError(str(error)) from None


Target = Tpu | CpuPlugin


def parse(name: str) -> Target:
    if isinstance(name, str) and name.strip().lower() == CpuPlugin.name:
        return CpuPlugin()
    return Tpu(_chips.parse_target(name, or_else=CpuPlugin.name))
