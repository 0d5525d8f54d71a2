"""The `torchcal` command."""

import argparse
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from torchcal import examples
from torchcal.cli import cryoem
from torchcal.cli.status import BAD_INPUT, INTERRUPTED
from torchcal.errors import InputError


def _run(command: str, *arguments: object) -> int:
    """Imports this command alone, since the libraries of the others take seconds."""
    return int(getattr(import_module(f"torchcal.cli.{command}"), command)(*arguments))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchcal", description="Fit scientific models to measurements.")
    parser.add_argument("--version", action="version", version=version("torchcal"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    fitting = commands.add_parser("fit", help="sample the problem that a YAML config names")
    fitting.add_argument("config", type=Path, help="a YAML file with at least the line `problem: file.py:function`")
    demo = commands.add_parser("demo", help="fit alpha + 44Ca elastic scattering")
    demo.set_defaults(config=examples.DEMO_CONFIG)
    for command in (fitting, demo):
        command.add_argument("--out", type=Path, help="folder for the results (default: a new one under runs/)")
        earlier = command.add_mutually_exclusive_group()
        earlier.add_argument("--overwrite", action="store_true", help="replace an earlier result")
        earlier.add_argument("--resume", action="store_true", help="continue an interrupted run")
        command.add_argument("--device", help="such as cuda (default: the config's, or cpu)")
        command.set_defaults(run=lambda a: _run("fit", a.config, a.out, a.overwrite, a.resume, a.device))
    listing = commands.add_parser("exfor", help="list the data in an EXFOR file, folder or archive")
    listing.add_argument("path", type=Path, help="a file of entries, or a folder or a tar or zip archive of them")
    listing.add_argument("--verbose", action="store_true", help="name each skipped set, and say how errors were read")
    listing.add_argument("--superseded", action="store_true", help="include superseded data")
    listing.set_defaults(run=lambda a: _run("exfor", a.path, a.verbose, a.superseded))
    cryoem.add_commands(commands)
    doctor = commands.add_parser("doctor", help="show versions and the kernels in use")
    doctor.set_defaults(run=lambda a: _run("doctor"))
    for command in commands.choices.values():
        command.add_argument("--traceback", action="store_true", help="show where an error arose")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args((sys.argv[1:] if argv is None else argv) or ["--help"])
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        try:
            return arguments.run(arguments)
        except (InputError, OSError) as error:
            if arguments.traceback:
                traceback.print_exc()
            print(f"error: {error}", file=sys.stderr)
            return BAD_INPUT
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return INTERRUPTED
