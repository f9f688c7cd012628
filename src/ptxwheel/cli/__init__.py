"""The `ptxwheel` command. Each subcommand's module has `add_arguments` and `run`."""

import argparse
import io
import json
import logging
import os
import sys
from collections.abc import Sequence

import ptxwheel
from ptxwheel.cli import cache, doctor, inspect, run, selftest, tune, warm
from ptxwheel.cli.report import FAILED, INTERRUPTED, MISUSED, Report, add_common_options
from ptxwheel.errors import ArgumentError, ArgumentTypeError, Error

__all__: list[str] = []

_COMMANDS = {
    "doctor": doctor,
    "selftest": selftest,
    "inspect": inspect,
    "warm": warm,
    "tune": tune,
    "cache": cache,
    "run": run,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ptxwheel",
        description="Check, inspect and warm GPU kernels that ship as PTX.",
        epilog="Exit status: 0 success, 1 failure or a problem found, 2 wrong usage, 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=f"ptxwheel {ptxwheel.__version__}")
    add_common_options(parser)
    parser.set_defaults(json=False, verbose=False)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        add_common_options(subparser)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def _run(arguments: argparse.Namespace) -> Report:
    try:
        report: Report = arguments.run(arguments)
    except (Error, OSError) as error:
        print(f"ptxwheel: {error}", file=sys.stderr)
        status = MISUSED if isinstance(error, ArgumentError | ArgumentTypeError) else FAILED
        return Report({"error": {"type": type(error).__name__, "message": str(error)}}, "", status)
    return report


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may not fit the terminal's encoding
    if arguments.verbose:
        logging.basicConfig(format="%(name)s: %(message)s")
        logging.getLogger("ptxwheel").setLevel(logging.DEBUG)
    try:
        report = _run(arguments)
        if text := json.dumps(report.data, indent=2) if arguments.json else report.text:
            print(text, flush=True)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except OSError as error:
        print(f"ptxwheel: cannot write the output: {error}", file=sys.stderr)
        return FAILED
    return report.status
