"""Runs a script that was written for CUDA on "tpu", unedited, and sums up what was translated."""

import argparse
import importlib.util
import os
import shutil
import signal
import sys
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from torchtpu import _translation
from torchtpu._translation import callers, kernels


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--package NAME] (script.py | -m module | command) [arguments ...]"
    parser.add_argument(
        "--package", action="append", default=[], metavar="NAME", help="an installed package that is to see CUDA too"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, help="a script, a module or a command such as torchrun, with its arguments"
    )


# runpy would take `__main__` away when the code returns, from threads that go on and from files that are still open.
def _load_script(name: str) -> tuple[ModuleType, CodeType]:
    main = ModuleType("__main__")
    main.__file__ = os.path.abspath(name)
    return main, compile(Path(name).read_bytes(), main.__file__, "exec", dont_inherit=True)


def _load_module(name: str) -> tuple[ModuleType, CodeType]:
    spec: Any = importlib.util.find_spec(name)
    if not spec:
        raise SystemExit(f"torchtpu: expected a module, but there is none named {name!r}")
    if spec.submodule_search_locations is not None:
        return _load_module(f"{name}.__main__")
    main = importlib.util.module_from_spec(spec)
    main.__name__, sys.argv[0] = "__main__", spec.origin
    return main, spec.loader.get_code(name)


def _print_failure(error: BaseException) -> None:
    """As Python would for the script alone."""
    kernels.advise(error)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error.with_traceback(frames), frames
    sys.excepthook(type(error), error, frames)


def run(options: argparse.Namespace) -> int:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        raise ValueError("expected a Python script, -m and a module, or a command")
    name, packages = program[0], options.package
    if options.is_module:
        packages += {name.partition(".")[0]} - callers.KNOW_THE_DEVICE
    elif not name.endswith(".py") and shutil.which(name):
        _translation.pass_on(packages)
        os.execvp(name, program)
    elif not os.path.isfile(name):
        raise FileNotFoundError(f"expected a Python script or a command, but there is no file {name!r}")
    _translation.translate_cuda(packages)
    sys.argv = program
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if options.is_module else os.path.dirname(os.path.realpath(name))
    try:
        main, code = (_load_module if options.is_module else _load_script)(name)
        sys.modules["__main__"] = main
        exec(code, vars(main))
    except (Exception, KeyboardInterrupt) as error:
        _print_failure(error)
        return 1 if isinstance(error, Exception) else 128 + signal.SIGINT
    return 0
