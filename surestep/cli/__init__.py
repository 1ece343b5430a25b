"""The command line interface, which is run as `surestep`, `python -m surestep` or `python train.py`.

subcommands.py and flags.py parse the arguments, and main.py dispatches to the command's module, such as fork.py.
"""

from .main import main

__all__ = ["main"]
