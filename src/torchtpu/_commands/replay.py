"""Compiles a program that a failure has saved, and runs it on zeros. The status is 2 if it fails again."""

import argparse
import re
from pathlib import Path

import torch

from torchtpu import _C
from torchtpu._runtime import startup
from torchtpu._targets import aot, hardware

_DTYPES = [dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help="only compile it, for a TPU that need not be there, such as v5e-1")
    parser.add_argument("program", type=Path, help="StableHLO text")


def run(options: argparse.Namespace) -> int:
    text = options.program.read_text()
    signature = re.search(r"func\.func @main\((.*)\) -> \((.*)\) {", text)
    if not signature:
        raise ValueError(f"expected a program that torchtpu has saved, got {options.program}")
    if options.target:
        aot.compile_for(hardware.parse_target(options.target), text)
        print(f"It compiles for {options.target}.")
        return 0
    startup.start()
    dtypes = {_C.element_name(dtype): dtype for dtype in _DTYPES}
    types = re.findall(r"tensor<((?:\d+x)*)(\w+(?:<\w+>)?)>", signature[1])
    if unknown := {element for _, element in types} - dtypes.keys():
        raise ValueError(f"expected arguments of PyTorch's dtypes in {options.program}, got {', '.join(unknown)}")
    inputs = [(dtypes[element], tuple(map(int, sizes.split("x")[:-1]))) for sizes, element in types]
    _C.replay(text, inputs, signature[2].count("tensor<"))
    print("It compiles, and runs on zeros.")
    return 0
