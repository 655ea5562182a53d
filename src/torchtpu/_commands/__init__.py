"""The `torchtpu` command."""

import argparse
import sys
from collections.abc import Sequence

from torchtpu._commands import cache, info, precompile, rehearse


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("torchtpu", description="PyTorch on Google's TPUs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (info, rehearse, precompile, cache):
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
