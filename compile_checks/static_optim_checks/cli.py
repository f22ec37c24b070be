"""The `static-optim` console script."""

import argparse
from collections.abc import Sequence

from static_optim.config import command as config_command

from . import command as check_command
from . import coordinates, sweep

_COMMANDS = {
    "check": (check_command, "check that optimizers are static"),
    "sweep": (sweep, "compare compiled steps with eager ones, for each optimizer and option"),
    "coordinates": (coordinates, "check that a step changes each layer equally at every width"),
    "config": (config_command, "show the optimizer and schedule of a ModelZoo config"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="static-optim")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, (command, summary) in _COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    return _COMMANDS[args.command][0].run(args)
