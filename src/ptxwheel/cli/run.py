"""Run a command so that `import flash_attn` gives ptxwheel's, in it and in its child processes."""

import argparse
import os
import shutil
import signal
import subprocess
import sys

import ptxwheel
from ptxwheel import environment, hub_kernels
from ptxwheel.cli.report import Report
from ptxwheel.errors import ArgumentError

# As a shell has them.
_NOT_RUNNABLE, _NOT_FOUND = 126, 127


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sdpa", action="store_true", help="also serve torch's scaled_dot_product_attention")
    parser.add_argument(
        "--flash-attn",
        choices=("2", "3", "4"),
        metavar="2|3|4",
        help="the newest version of flash-attn to offer (4)",
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND...", help="such as: python app.py"
    )


def _call_on_windows(command: list[str], variables: dict[str, str]) -> int:
    # Windows would look beside the running program before PATH, and there lies a virtual environment's base.
    program = shutil.which(command[0]) or command[0]
    # Ctrl+C reaches the command too, which decides whether to end.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    status = subprocess.call([program, *command[1:]], env=variables)
    return status - 2**32 if status >= 2**31 else status  # sys.exit takes a signed number


def _variables(arguments: argparse.Namespace) -> dict[str, str]:
    variables = environment.everything()
    # Python imports the sitecustomize module in this folder as it starts.
    startup = os.path.join(os.path.dirname(ptxwheel.__file__), "flash_attn", "startup")
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, environment.PYTHONPATH.read()]))
    # A later entry wins, so the user's own are kept.
    if entries := [*hub_kernels.overrides(), *filter(None, [environment.LOCAL_KERNELS.read()])]:
        variables[environment.LOCAL_KERNELS.name] = ":".join(entries)
    # Reading them here makes a wrong value an error, which Python would only print as it starts.
    if arguments.sdpa or environment.SDPA.read():
        variables[environment.SDPA.name] = "on"
    if newest := arguments.flash_attn or environment.FLASH_ATTN.read():
        variables[environment.FLASH_ATTN.name] = newest
    return variables


def run(arguments: argparse.Namespace) -> Report:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command or not command[0]:
        raise ArgumentError("Name a command to run, as in: ptxwheel run python app.py")
    variables = _variables(arguments)
    try:
        if os.name != "posix":
            sys.exit(_call_on_windows(command, variables))
        # The command takes this process's place, so signals and its exit status need no passing on.
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(command[0], command, variables)
    except OSError as error:
        message = f"Cannot run {command[0]}: {error.strerror}."
        if command[0].endswith(".py"):
            message += f" For a script, use: ptxwheel run python {command[0]}"
        print(f"ptxwheel: {message}", file=sys.stderr)
        status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
        return Report({"error": {"type": type(error).__name__, "message": message}}, "", status)
