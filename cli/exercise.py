"""`bprop exercise DIR`"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", type=Path, metavar="DIR", help="output directory; no file is overwritten")
    help_text = "a script or a notebook of complete modules (default: the Lush homework's)"
    add("--from", dest="solution", type=Path, metavar="FILE", help=help_text)
    help_text = "add the optional questions: for the Lush homework, gradient_test and train_step"
    add("--optional", action="store_true", help=help_text)
    help_text = "also write the autograder; it contains the solution, so do not distribute it"
    add("--gradescope", type=Path, metavar="FILE.zip", help=help_text)


def run(args: argparse.Namespace) -> int:
    from ..homeworks.exercise.autograder import write_autograder
    from ..homeworks.exercise.handout import INSTRUCTIONS_FILE, Handout
    from ..homeworks.exercise.solution import read_exercise

    if args.gradescope:
        _validate_zip_path(args.gradescope, args.directory)
    exercise = read_exercise(args.solution, optional=args.optional)
    handout = Handout(exercise)
    path = handout.write_files(args.directory, include_self_test=args.solution is not None)
    optional_flag = " --optional" if args.optional else ""

    if args.solution:
        print(f"Wrote the handout into {args.directory}, with these questions:")
        for question in exercise.questions:
            parts = ", ".join(question.parts)
            print(f"  {question.name}, {question.total_points:g} marks: {parts}")
        if handout.helper_names:
            print(f"The handout includes these helpers in full: {', '.join(handout.helper_names)}")
        print(f"To grade submissions: bprop grade FILE... --against {args.solution}{optional_flag}")
    else:
        print(f"Wrote {path}. Read {path.with_name(INSTRUCTIONS_FILE)}, and fill in the blanks.")
        print(f"Then, in that directory: bprop grade {path.name}{optional_flag}")
    if args.gradescope:
        args.gradescope.parent.mkdir(parents=True, exist_ok=True)
        options = f'--against "$root/source/solution.py"{optional_flag}'
        write_autograder(exercise, args.gradescope, options, "--gradescope")
        print(f"Wrote {args.gradescope}, to upload to Gradescope as the autograder.")
    return 0


def _validate_zip_path(path: Path, handout_directory: Path) -> None:
    if path.suffix.lower() != ".zip":
        raise ValueError(f"--gradescope must be a path that ends in .zip, not {path}")
    if path.exists():
        raise FileExistsError(f"--gradescope {path} already exists, and was not overwritten")
    if path.resolve().is_relative_to(handout_directory.resolve()):
        raise ValueError(
            f"--gradescope {path} will contain the solution, and must be outside the handout "
            f"directory {handout_directory}"
        )
