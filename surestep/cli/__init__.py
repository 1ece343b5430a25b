"""The command line, as `surestep`, `python -m surestep` and train.py run it.

main.py dispatches, subcommands.py and flags.py read the arguments, and every command has a file of its own name.
"""

from .main import main

__all__ = ["main"]
