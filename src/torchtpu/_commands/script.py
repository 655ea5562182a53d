"""Runs the user's script under a rehearsal."""

import argparse
import os
import re
import runpy
import sys
import traceback
from dataclasses import dataclass

from torchtpu import _translation
from torchtpu._locations import user_code
from torchtpu._rehearsal.observer import Observer, Stop
from torchtpu._rehearsal.report import observing
from torchtpu._targets import hardware
from torchtpu._utils import environment

_ONE_RANK = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1}


@dataclass
class Outcome:
    files_not_written: list[str]
    failure: str = ""


def add_arguments(parser: argparse.ArgumentParser, max_launches: int, is_optional: bool = False) -> None:
    parser.add_argument("--run", action="store_true", help="compute every value, on the CPU plugin")
    parser.add_argument("--cuda", action="store_true", help="the script was written for CUDA, as for `torchtpu run`")
    parser.add_argument("--max-launches", type=int, default=max_launches, metavar="N", help="default: %(default)s")
    parser.add_argument("script", nargs="?" if is_optional else None, help="a Python script, unmodified")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")


def _explain(error: Exception, script: str) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith((*user_code.INTERNALS, *user_code.libraries()))]
    place = f"{own[-1].filename}:{own[-1].lineno}" if own else script
    if re.search("cuda|nvidia|nccl", str(error), re.I) and not os.environ.get(environment.TRANSLATION):
        return f'The script calls CUDA at {place}. Pass --cuda, or use "tpu" for "cuda" and torch.tpu for torch.cuda.'
    traceback.print_exception(error)
    hint = ' Was the model or an input left on the CPU? Move both to "tpu".' if "same device" in str(error) else ""
    if isinstance(error, KeyError) and str(error).strip("'") in _ONE_RANK:
        variables = " ".join(f"{name}={value}" for name, value in _ONE_RANK.items())
        hint = f" Only a target of several devices sets torchrun's variables. For one rank, set {variables}."
    return f"The script raised {type(error).__name__} at {place}.{hint}"


def rehearse(observer: Observer, options: argparse.Namespace, target: hardware.Slice | None) -> Outcome:
    script = options.script
    if not os.path.isfile(script):
        raise FileNotFoundError(f"expected a Python script, but there is no file {script!r}")
    if options.cuda:
        _translation.translate_cuda()
    sys.argv = [script, *options.arguments]
    sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
    folder = os.getcwd()
    with observing(observer, options.run, target) as not_written:
        outcome = Outcome(not_written)
        try:
            # Its variables are held to the end, so that the last cut sees the tensors that a real run would.
            _variables = runpy.run_path(script, run_name="__main__")
            observer.flush()
        except Stop:
            observer.drop_unfinished_step()
        except SystemExit as request:
            outcome.failure = f"The script exited with {request.code!r}." if request.code else ""
        except Exception as error:
            outcome.failure = _explain(error, script)
    os.chdir(folder)
    if outcome.failure and observer.has_read_placeholder:
        outcome.failure += " It had read placeholders, which may be the cause; --run computes real values."
    return outcome
