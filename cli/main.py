"""Dispatch to a subcommand, and print its errors as one line.

Each subcommand is a module of this package with `add_arguments(parser)` and `run(args)`, which
returns the exit status. Only the selected one is imported, so `bprop --help` does not load numpy.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from .._common.imports import import_eagerly

COMMANDS = {
    "tutorial": "write the tutorial as a notebook",
    "homework": "run a homework and write its report",
    "check": "check the gradients of the built-in modules, or of those in a file",
    "train": "train a network on a table",
    "predict": "apply a trained network to a table",
    "exercise": "write a fill-in-the-blanks exercise, the built-in one or your own",
    "grade": "mark filled-in exercises",
    "nn": "the iris homework's program, on standard input",
}


class _VersionAction(argparse.Action):
    """Reads the version only for `--version`, because importlib.metadata is slow to import."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        from importlib.metadata import version

        print(f"bprop {version('bprop')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="bprop", description="Backpropagation by hand, checked.")
    parser.add_argument(
        "--version", action=_VersionAction, nargs=0, help="show the version and exit"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:
            # Import eagerly: a model file can name only classes whose modules have been executed.
            command = import_eagerly(f"{__package__}.{name}")
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Redirect so that the flush at exit succeeds.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError, ArithmeticError, MemoryError) as error:
        print(f"bprop {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"bprop {args.command}: interrupted", file=sys.stderr)
        return 130
