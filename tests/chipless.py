"""Compiles what the device ran with the real TPU compiler, which needs no chip."""

import contextlib
import os
import tempfile
from pathlib import Path
from unittest import mock

import environment  # noqa: F401

from torchtpu import _C, _platform


@contextlib.contextmanager
def compiled_programs():
    """Gives a list that, after the block, holds the text of each program that the block compiled."""
    programs = []
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TORCH_TPU_DUMP_DIR=folder):
        yield programs
        programs.extend(path.read_text() for path in sorted(Path(folder).iterdir()))


def compile_for_v5e(program):
    """Gives the bytes of HBM that the program needs."""
    return _C.compile_for_topology(_platform.libtpu(), "v5e:2x2", program)
