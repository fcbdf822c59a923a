"""Building a Gradescope autograder: a zip file with the solution and this copy of bprop."""

import importlib.metadata
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

from .exercise import Exercise

_PACKAGE_ROOT = Path(__file__).parents[2]
#: Students may use the latest Python syntax, even if the instructor runs an older version.
_PYTHON_VERSION = "{}.{}".format(*max((3, 15), sys.version_info[:2]))

_SETUP_SCRIPT = """\
#!/usr/bin/env bash
# Gradescope runs this once, to build the image that marks every submission.
set -euo pipefail
root=${AUTOGRADER:-/autograder}

# Gradescope's harness needs the image's own Python unchanged, and that version is too old for
# bprop. uv downloads a separate interpreter, and everything is installed under $root.
if ! python3 -m pip --version >/dev/null 2>&1; then
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install -y python3-pip
fi
python3 -m pip install --target "$root/uv" uv
export UV_PYTHON_INSTALL_DIR="$root/python"
"$root/uv/bin/uv" venv --no-project --seed --python PYTHON_VERSION "$root/venv"
"$root/venv/bin/python" -m pip install -r "$root/source/requirements.txt"
# If the solution imports other packages, install them here in the same way.
packages=$("$root/venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')
cp -R "$root/source/bprop" "$packages/"

# Fail the image build unless the solution gets full marks.
"$root/venv/bin/python" -P -m bprop.cli grade "$root/source/solution.py" OPTIONS
"""
_RUN_SCRIPT = """\
#!/usr/bin/env bash
root=${AUTOGRADER:-/autograder}
rm -f "$root/results/results.json"
"$root/venv/bin/python" -P -m bprop.cli grade "$root/submission" OPTIONS
# The grader exits with 1 for less than full marks, so success means that it wrote the results.
test -f "$root/results/results.json"
"""


def write_autograder(exercise: Exercise, path: Path, options: str, results_option: str) -> None:
    """Write the autograder for `exercise` to `path`, which must not exist.

    `options` are shell arguments for `bprop grade`, in which `$root` expands to /autograder.
    `results_option` is the option that writes Gradescope's results file.
    """
    results = f'{results_option} "$root/results/results.json"'
    scripts = {
        "setup.sh": _SETUP_SCRIPT.replace("OPTIONS", options).replace(
            "PYTHON_VERSION", _PYTHON_VERSION
        ),
        "run_autograder": _RUN_SCRIPT.replace("OPTIONS", f"{options} {results}"),
    }
    dependencies = importlib.metadata.requires("bprop") or []
    requirements = [line for line in dependencies if "extra ==" not in line]
    with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as archive:
        for name, text in scripts.items():
            member = zipfile.ZipInfo(name)
            member.create_system = 3  # Unix, so that external_attr holds the file mode
            member.external_attr = 0o100755 << 16
            archive.writestr(member, text)
        archive.writestr("requirements.txt", "".join(f"{line}\n" for line in requirements))
        archive.writestr("solution.py", exercise.source)
        for file in _iter_package_files():
            archive.write(file, f"bprop/{file.relative_to(_PACKAGE_ROOT).as_posix()}")


def _iter_package_files() -> Iterator[Path]:
    """Yield the files of a wheel. In a checkout, `py.typed` distinguishes packages from tests."""
    yield _PACKAGE_ROOT / "docs" / "tutorial.md"
    for marker in sorted(_PACKAGE_ROOT.glob("*/py.typed")):
        for file in sorted(marker.parent.rglob("*")):
            if file.is_file() and "__pycache__" not in file.parts:
                yield file
