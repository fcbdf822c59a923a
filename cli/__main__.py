"""`python -m bprop.cli` is the `bprop` command."""

from .main import main

if __name__ == "__main__":
    raise SystemExit(main())
