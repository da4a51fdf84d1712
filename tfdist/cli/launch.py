"""`tfdist launch`."""

from __future__ import annotations

import argparse
import signal
import sys
import threading
from typing import Any

from tfdist.launch.local import run_workers

_printing = threading.Lock()


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "launch",
        help="run a command as a cluster on this machine",
        description="Runs COMMAND once for each worker, and divides the GPUs and cores among them.",
        usage="%(prog)s --workers N -- COMMAND...",
    )
    parser.add_argument(
        "--workers", type=int, required=True, metavar="N", help="how many processes"
    )
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="such as: python train.py")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # Under nohup, it stays ignored.
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        failure = run_workers(options.command, options.workers, _show)
    except ValueError as error:
        return _fail(str(error), 2)
    except OSError as error:
        program = options.command[0]
        fix = f"Put `python` before {program}." if program.endswith(".py") else "Check its name."
        return _fail(f"Cannot run {program!r}: {error.strerror}. {fix}", 127)
    return (
        0
        if failure is None
        else _fail(f"{failure}, so the others were stopped.", failure.exit_code)
    )


def _show(worker: int, is_stderr: bool, line: str) -> None:
    with _printing:
        print(f"[worker {worker}] {line}", file=sys.stderr if is_stderr else sys.stdout, flush=True)


def _fail(message: str, exit_code: int) -> int:
    print(f"tfdist launch: {message}", file=sys.stderr)
    return exit_code
