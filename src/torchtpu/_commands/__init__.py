"""The `torchtpu` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from torchtpu._commands import cache, info, precompile, rehearse, replay, run


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("torchtpu", description="PyTorch on Google's TPUs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (run, info, rehearse, precompile, cache, replay):
        command = commands.add_parser(
            module.__name__.rpartition(".")[2], help=module.__doc__, description=module.__doc__
        )
        module.add_arguments(command)
        command.set_defaults(command=module.run)
    options = parser.parse_args(arguments)
    try:
        return options.command(options)
    except (OSError, RuntimeError, ValueError) as error:
        print(f"torchtpu: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        sys.stdout.flush()
        print("torchtpu: interrupted", file=sys.stderr, flush=True)
        os._exit(128 + signal.SIGINT)  # Python would wait for the threads that compile.
