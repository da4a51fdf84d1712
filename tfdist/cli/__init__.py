"""The command line: flags and printing only."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import tfdist
from tfdist.cli import doctor, launch, vertex


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tfdist", description=tfdist.__doc__)
    parser.add_argument("--version", action="version", version=f"tfdist {tfdist.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    launch.add_to(commands)
    doctor.add_to(commands)
    vertex.add_to(commands)
    options = parser.parse_args(arguments)
    exit_code: int = options.run(options)
    return exit_code
