"""Runs the command line as `python -m surestep`."""

from .cli import main

if __name__ == "__main__":
    main()
