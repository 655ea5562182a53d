"""libtpu's compiler, for chips that are not there."""

import functools

from torchtpu import _C, _cache, _chips, _platform


@functools.cache
def topology(generation: _chips.Generation) -> _C.Topology:
    if not _platform.libtpu():
        raise RuntimeError("compiling for a TPU needs libtpu, though no chip: install torchtpu's extra [tpu]")
    _platform.prepare_libtpu()
    # A live v4 joins its two cores into one device, and its description does so only if asked.
    return _C.Topology(_platform.libtpu(), generation.topology, "megacore" if generation.name == "v4" else "")


def describe_compiler(generation: _chips.Generation) -> _cache.Compiler:
    return _cache.describe_compiler(_platform.libtpu(), topology(generation).device_kind())
