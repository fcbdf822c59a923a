"""bprop nn < FILE"""

import argparse
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Standard input holds the number of inputs, the number of hidden nodes, a training matrix "
        "with its targets in the last columns, and a test matrix. A matrix is 'rows columns' and "
        "then its rows."
    )
    parser.add_argument("--threshold", action="store_true", help="print each output as 0 or 1")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="(default: 0)")


def run(args: argparse.Namespace) -> int:
    # The import is absolute, as in the drivers, so that both use the same types.
    from bprop.datasets import read_problem
    from bprop.homeworks import iris_program

    if args.seed < 0:
        raise ValueError(f"--seed must be at least 0, got {args.seed}")
    if sys.stdin.isatty():
        print("bprop nn: reading standard input; end it with Ctrl-D", file=sys.stderr)
    problem = read_problem(sys.stdin.buffer)
    solution = iris_program.learn(problem, args.seed)
    print(*iris_program.printout(problem, solution, args.threshold), sep="\n")
    return 0
